//! From a config to answers about machines, against the simulator.
#![allow(clippy::unwrap_used)]

mod pools;

use std::time::Duration;

use azure_ccm_arm::{Client, Priority, Transport};
use azure_ccm_arm_sim::{GROUP, Mode, SUBSCRIPTION, Sim, URL, Vm};
use azure_ccm_config::Config;
use azure_ccm_connect::{built_in_kinds, inventory, own_group, settings};
use azure_ccm_vmset::{Detail, Freshness, Read, Registry};
use serde_json::{Value, json};
use tokio::time::sleep;

fn start(sim: &Sim, mut keys: Value) -> (Config, Registry) {
    let basics = json!({"subscriptionId": SUBSCRIPTION, "resourceGroup": GROUP, "resourceManagerEndpoint": URL, "useManagedIdentityExtension": true});
    keys.as_object_mut().unwrap().extend(basics.as_object().unwrap().clone());
    let config = Config::parse("test", keys.to_string().as_bytes(), &|_| None).unwrap().config;
    let settings = settings(&config, &|_| None, URL, Transport::from_service(sim.clone())).unwrap();
    let inventory = inventory(&config, Client::new(settings));
    let registry = Registry::new(inventory.clone(), built_in_kinds(&config, &inventory));
    (config, registry)
}

fn one_of_each(sim: &Sim) -> [Vm; 3] {
    let in_set = |name, mode| sim.grow(&sim.add_scale_set(name, mode), 1).remove(0);
    [in_set("uniform", Mode::Uniform), in_set("flex", Mode::Flexible), sim.add_vm("windows-worker", "WIN01")]
}

fn cached() -> Read {
    Read::new(Freshness::Ttl, Priority::Normal)
}

#[tokio::test(start_paused = true)]
async fn each_kind_has_its_own_ttl_and_the_cache_can_be_turned_off() {
    for (keys, read_again) in [
        (json!({"vmCacheTTLInSeconds": 200}), [false, false, false]),
        (json!({}), [false, false, true]),
        (json!({"vmssVirtualMachinesCacheTTLInSeconds": 50}), [true, false, true]),
        (json!({"vmssFlexVMCacheTTLInSeconds": 50}), [false, true, true]),
        (json!({"vmCacheTTLInSeconds": 200, "disableAPICallCache": true}), [true, true, true]),
    ] {
        let sim = Sim::new();
        let vms = one_of_each(&sim);
        let (_, registry) = start(&sim, keys.clone());
        for _ in 0..2 {
            sim.take_calls();
            for vm in &vms {
                registry.machine(&vm.provider_id().parse().unwrap(), cached()).await.unwrap();
            }
            sleep(Duration::from_secs(100)).await;
        }
        assert_eq!(vms.map(|vm| sim.calls().iter().any(|call| call.path == vm.id)), read_again, "{keys}");
    }
}

#[tokio::test(start_paused = true)]
async fn disable_availability_set_nodes_lists_no_vms() {
    let sim = Sim::new();
    let vms = sim.grow(&sim.add_availability_set("set"), 30);
    let (config, registry) = start(&sim, json!({"disableAvailabilitySetNodes": true}));
    let names: Vec<_> = vms.iter().map(|vm| vm.node_name.as_str().into()).collect();
    let found = registry.find_by_node_names(&names, &own_group(&config), cached()).await;
    registry
        .prefetch(&found.into_iter().map(|id| id.unwrap().unwrap()).collect::<Vec<_>>(), Detail::State, cached())
        .await;
    assert!(sim.calls().iter().all(|call| call.shape != "virtualmachines"));
}

//! From a config to answers about Nodes, against the simulator.
#![allow(clippy::unwrap_used)]

use std::time::Duration;

use azure_ccm_arm::{Client, Priority, Transport};
use azure_ccm_arm_sim::{GROUP, Mode, SUBSCRIPTION, Sim, URL, Vm};
use azure_ccm_component::{fence::Fence, node::NodeView};
use azure_ccm_config::Config;
use azure_ccm_connect::{built_in_kinds, identity, inventory, own_group, settings};
use azure_ccm_vmset::{Detail, Freshness, Read, Registry};
use serde_json::{Value, json};
use tokio::time::sleep;

fn start(sim: &Sim, mut keys: Value) -> (Config, Registry) {
    let basics = json!({"subscriptionId": SUBSCRIPTION, "resourceGroup": GROUP, "resourceManagerEndpoint": URL, "useManagedIdentityExtension": true});
    keys.as_object_mut().unwrap().extend(basics.as_object().unwrap().clone());
    let config = Config::parse("test", keys.to_string().as_bytes(), &|_| None).unwrap().config;
    let settings = settings(&config, &|_| None, URL, Transport::from_service(sim.clone()), Fence::new(false)).unwrap();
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
async fn nodes_of_every_kind_and_group_are_found_by_name() {
    let sim = Sim::new();
    sim.add_group(SUBSCRIPTION, "Other-RG");
    let vms = [&one_of_each(&sim)[..], &sim.grow(&sim.add_scale_set("Other-RG/far", Mode::Uniform), 1)].concat();
    let mut nodes: Vec<_> =
        vms.iter().map(|vm| NodeView { name: vm.node_name.as_str().into(), ..NodeView::default() }).collect();
    nodes[3].labels =
        std::collections::BTreeMap::from([("kubernetes.azure.com/resource-group".into(), "other-rg".into())]).into();

    let (config, registry) = start(&sim, json!({"vmType": "standard"}));
    let found = identity::identify(&registry, &own_group(&config), &nodes.iter().collect::<Vec<_>>(), cached()).await;
    assert_eq!(
        found.into_iter().map(|id| id.unwrap().to_string()).collect::<Vec<_>>(),
        vms.iter().map(Vm::provider_id).collect::<Vec<_>>()
    );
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
        let (vms, (_, registry)) = (one_of_each(&sim), start(&sim, keys.clone()));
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
    let nodes: Vec<_> =
        vms.iter().map(|vm| NodeView { name: vm.node_name.as_str().into(), ..NodeView::default() }).collect();
    let found = identity::identify(&registry, &own_group(&config), &nodes.iter().collect::<Vec<_>>(), cached()).await;
    registry.prefetch(&found.into_iter().map(Result::unwrap).collect::<Vec<_>>(), Detail::State, cached()).await;
    assert!(sim.calls().iter().all(|call| call.shape != "virtualmachines"));
}

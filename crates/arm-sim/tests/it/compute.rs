use std::time::Duration;

use azure_ccm_arm_sim::{GROUP, Mode, SUBSCRIPTION, Sim, json::children, network_id};
use serde_json::json;

use crate::{bare, code, get, internal_load_balancer, pool_id, put, send};

const IP_CONFIGURATION: &str = "/networkInterfaceConfigurations/0/properties/ipConfigurations/0/properties";

#[tokio::test(start_paused = true)]
async fn a_migration_leaves_a_scale_set_naming_the_pool_and_its_new_vms_fail() {
    let sim = Sim::new();
    let id = network_id("loadBalancers", "lb");
    put(&sim, &id, &internal_load_balancer()).await;
    let set = sim.add_scale_set("workers", Mode::Uniform);
    sim.edit(&set, |set| {
        let profile = &mut set["properties"]["virtualMachineProfile"]["networkProfile"];
        profile.pointer_mut(IP_CONFIGURATION).unwrap()["loadBalancerBackendAddressPools"] =
            json!([{"id": pool_id("lb")}]);
    });
    let vm = sim.grow(&set, 1).remove(0);

    let answer = send(&sim, "POST", &format!("{id}/migrateToIpBased"), &json!({"pools": ["pool"]})).await;
    assert_eq!(*answer.body(), json!({"migratedPools": ["pool"]}));
    assert_eq!(sim.pool_members(&pool_id("lb")), vm.addresses);
    assert!(children(get(&sim, &pool_id("lb")).await.body(), "backendIPConfigurations").is_empty());
    for holder in [&set, &vm.id] {
        assert!(sim.get(holder).to_string().contains(&pool_id("lb")));
    }
    assert_eq!(sim.get(&sim.grow(&set, 1)[0].id)["properties"]["provisioningState"], "Failed");
}

#[tokio::test(start_paused = true)]
async fn a_write_of_an_instance_changes_the_sets_etag_later() {
    let sim = Sim::new();
    let set = sim.add_scale_set("workers", Mode::Uniform);
    let vm = sim.grow(&set, 1).remove(0);
    let before = sim.get(&set)["etag"].clone();
    put(&sim, &vm.id, &bare()).await;
    assert_eq!(sim.get(&set)["etag"], before);
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert_ne!(sim.get(&set)["etag"], before);
}

#[tokio::test(start_paused = true)]
async fn the_instances_of_a_flexible_set_are_stubs() {
    let sim = Sim::new();
    sim.configure(|knobs| knobs.vm_zones = false);
    let set = sim.add_scale_set("workers", Mode::Flexible);
    sim.grow(&set, 1);
    let stub = &get(&sim, &format!("{set}/virtualMachines")).await.into_body()["value"][0];
    assert_eq!(stub["zones"], json!([null]));
    assert_eq!(stub.get("properties"), None);
    assert_eq!(stub["instanceId"], stub["name"]);
}

#[tokio::test(start_paused = true)]
async fn only_a_vm_in_a_set_has_a_fault_domain() {
    let sim = Sim::new();
    let in_set = sim.grow(&sim.add_availability_set("set"), 1).remove(0);
    for (vm, has_one) in [(in_set, true), (sim.add_vm("alone", "alone"), false)] {
        let view = get(&sim, &format!("{}/instanceView", vm.id)).await;
        assert_eq!(view.body()["platformFaultDomain"].is_number(), has_one);
    }
}

#[tokio::test(start_paused = true)]
async fn storage_lacks_its_newest_api_version_outside_the_public_cloud() {
    let sim = Sim::new();
    let account =
        format!("/subscriptions/{SUBSCRIPTION}/resourceGroups/{GROUP}/providers/Microsoft.Storage/storageAccounts/a");
    sim.put(&account, json!({}));
    let read = async |version: &str| code(&get(&sim, &format!("{account}?api-version={version}")).await).to_owned();
    assert_eq!(read("2024-01-01").await, "");
    sim.configure(|knobs| knobs.sovereign_cloud = true);
    assert_eq!(read("2024-01-01").await, "NoRegisteredProviderFound");
    assert_eq!(read("2023-05-01").await, "");
}

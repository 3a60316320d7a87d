use std::time::Duration;

use azure_ccm_arm_sim::{Mode, Sim};
use serde_json::json;
use tokio::time::sleep;

use crate::{code, get, header, send};

#[tokio::test(start_paused = true)]
async fn the_updates_of_one_vm_hang_or_are_refused_until_they_are_restored() {
    let sim = Sim::new();
    let [hanging, refused, healthy] = ["a", "b", "c"].map(|name| sim.add_vm(name, name));
    sim.hang_updates(&hanging.id, Duration::from_hours(1));
    sim.refuse_updates(&refused.id, 409, "OperationNotAllowed");
    let update = async |nic: &str| send(&sim, "PUT", nic, &sim.get(nic)).await;
    assert_eq!(code(&update(&refused.nic).await), "OperationNotAllowed");
    let operation = update(&hanging.nic).await;
    update(&healthy.nic).await;
    sleep(Duration::from_mins(30)).await;
    assert!(!sim.is_busy(&healthy.nic));
    assert_eq!(get(&sim, header(&operation, "azure-asyncoperation")).await.body()["status"], "InProgress");

    sim.restore_updates(&hanging.id);
    sim.restore_updates(&refused.id);
    assert!(sim.is_idle());
    assert_eq!(update(&refused.nic).await.status(), 200);
}

#[tokio::test(start_paused = true)]
async fn every_vm_can_be_missing_for_a_while() {
    let sim = Sim::new();
    let set = sim.add_scale_set("workers", Mode::Uniform);
    let instance = sim.grow(&set, 1).remove(0);
    let vm = sim.add_vm("vm", "vm");
    sim.lose_vms_for(Duration::from_mins(1));
    assert_eq!(code(&get(&sim, &vm.id).await), "ResourceNotFound");
    assert_eq!(code(&get(&sim, &instance.id).await), "NotFound");
    assert_eq!(get(&sim, &format!("{set}/virtualMachines")).await.body()["value"], json!([]));
    sleep(Duration::from_mins(1)).await;
    assert_eq!(get(&sim, &instance.id).await.status(), 200);
}

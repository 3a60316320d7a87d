//! The typed calls on disks, shares and deletions.

use azure_ccm_arm::{Error, GroupId, InstanceId, Kind, ResourceId, disks::Disk, shares::ShareProperties};
use azure_ccm_arm_sim::{GROUP, Mode, SUBSCRIPTION};
use serde_json::json;

use crate::{normal, start};

#[tokio::test(start_paused = true)]
async fn a_disk_is_made_once_grown_and_deleted() {
    let (_sim, client) = start();
    let id = GroupId::new(SUBSCRIPTION, GROUP).resource(Kind::Disk, "data");
    let disks = client.disks();
    disks.create(&id, &Disk::empty("eastus", "Premium_LRS", 32), &normal()).await.unwrap();
    assert!(matches!(
        disks.create(&id, &Disk::empty("eastus", "Premium_LRS", 4), &normal()).await,
        Err(Error::Changed(_))
    ));
    disks.resize(&id, 64, &normal()).await.unwrap();
    assert_eq!(disks.get(&id, &normal()).await.unwrap().unwrap().properties.size_gib, Some(64));
    for _ in 0..2 {
        disks.delete(&id, &normal()).await.unwrap();
        assert_eq!(disks.get(&id, &normal()).await.unwrap(), None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_share_is_made_grown_but_never_shrunk_and_deleted() {
    let (sim, client) = start();
    let account = format!(
        "/subscriptions/{SUBSCRIPTION}/resourceGroups/{GROUP}/providers/Microsoft.Storage/storageAccounts/files"
    );
    sim.put(&account, json!({}));
    let shares = client.shares(&account.parse().unwrap());
    shares.create("data", ShareProperties { quota_gib: Some(100), ..Default::default() }, &normal()).await.unwrap();
    for quota in [200, 50] {
        shares.resize("data", quota, &normal()).await.unwrap();
        assert_eq!(shares.get("data", &normal()).await.unwrap().unwrap().properties.quota_gib, Some(200));
    }
    assert!(matches!(shares.delete("../..", &normal()).await, Err(Error::Invalid(_))));
    shares.delete("data", &normal()).await.unwrap();
    assert_eq!(shares.get("data", &normal()).await.unwrap(), None);
}

#[tokio::test(start_paused = true)]
async fn a_deletion_takes_only_what_it_names() {
    let (sim, client) = start();
    let set = sim.add_scale_set("set", Mode::Uniform);
    let (vms, id): (_, ResourceId) = (sim.grow(&set, 2), set.parse().unwrap());
    assert!(["*", "", "1,2"].iter().all(|text| text.parse::<InstanceId>().is_err()));
    assert!(client.delete_instances(&id, &[], false, &normal()).await.is_err());
    assert!(
        client.delete_vm(&id, false, &normal()).await.is_err()
            && client.delete_interface(&id, &normal()).await.is_err()
    );
    assert!(sim.calls().is_empty());
    client.delete_instances(&id, &["0".parse().unwrap()], true, &normal()).await.unwrap().finish().await.unwrap();
    assert_eq!(sim.vms_of(&set), [vms[1].id.clone()]);
}

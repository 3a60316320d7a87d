use std::time::Duration;

use azure_ccm_arm_sim::{Mode, Sim, network_id};
use serde_json::json;

use crate::{bare, get, header, send};

#[tokio::test(start_paused = true)]
async fn one_set_can_be_listed_thirty_times_and_then_ten_a_minute() {
    let sim = Sim::new();
    let list = format!("{}/virtualMachines", sim.add_scale_set("pool", Mode::Uniform));
    for expected in [30, 10] {
        let mut answered = 0;
        while get(&sim, &list).await.status() == 200 {
            answered += 1;
        }
        assert_eq!(answered, expected);
        tokio::time::sleep(Duration::from_mins(1)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_early_call_renews_a_penalty() {
    let sim = Sim::new();
    sim.exhaust("NetworkRead", Duration::from_secs(10));
    for _ in 0..3 {
        assert_eq!(header(&get(&sim, &network_id("networkSecurityGroups", "nsg")).await, "retry-after"), "10");
        tokio::time::sleep(Duration::from_secs(8)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_instance_has_a_bucket_of_its_own_and_a_deletion_of_instances_has_none() {
    const REMAINING: &str = "x-ms-ratelimit-remaining-resource";
    let sim = Sim::new();
    let set = sim.add_scale_set("pool", Mode::Uniform);
    let update = send(&sim, "PUT", &sim.grow(&set, 1)[0].id, &bare()).await;
    assert!(header(&update, REMAINING).contains("/VMScaleSetVMActionsSubscriptionMaximum;1999,"));
    assert!(header(&update, REMAINING).contains("/VMScaleSetVMActionsResource;11,"));
    let deletion = send(&sim, "POST", &format!("{set}/delete"), &json!({"instanceIds": ["0"]})).await;
    assert!(header(&deletion, REMAINING).contains("/VMScaleSetActionsSubscriptionMaximum;"));
    assert!(!header(&deletion, REMAINING).contains("Resource;"));
}

use std::time::Duration;

use azure_ccm_arm_sim::{Collision, Sim, json::text, network_id};
use serde_json::Value;
use tokio::time::sleep;

use crate::{bare, code, get, header, internal_load_balancer, pool_id, public_load_balancer, put, send, send_with};

fn route_table() -> String {
    network_id("routeTables", "routes")
}

#[tokio::test(start_paused = true)]
async fn the_etag_in_a_writes_answer_is_stale_once_the_operation_ends() {
    let sim = Sim::new();
    let first = put(&sim, &route_table(), &bare()).await;
    for (etag, status) in [(first.body()["etag"].clone(), 412), (sim.get(&route_table())["etag"].clone(), 200)] {
        assert_eq!(
            send_with(&sim, "PUT", &route_table(), &[("if-match", text(&etag))], &bare()).await.status(),
            status
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_public_load_balancer_without_members_succeeds_at_once_and_keeps_its_etag() {
    let sim = Sim::new();
    let id = network_id("loadBalancers", "public");
    let answer = send(&sim, "PUT", &id, &public_load_balancer(&sim, "ip")).await;
    assert_eq!(answer.body()["properties"]["provisioningState"], "Succeeded");
    assert_eq!(header(&answer, "retry-after"), "");
    sleep(Duration::from_mins(1)).await;
    assert_eq!(sim.get(&id)["etag"], answer.body()["etag"]);

    let internal = send(&sim, "PUT", &network_id("loadBalancers", "internal"), &internal_load_balancer()).await;
    assert_eq!(internal.body()["properties"]["provisioningState"], "Updating");
    assert_eq!(header(&internal, "retry-after"), "3");
}

#[tokio::test(start_paused = true)]
async fn the_later_of_two_writers_loses_although_it_writes_a_child() {
    for (collision, refusal) in [(Collision::RetryableError, 429), (Collision::Conflict, 409)] {
        let sim = Sim::new();
        sim.configure(|knobs| knobs.collision = collision);
        let first = send(&sim, "PUT", &network_id("loadBalancers", "lb"), &internal_load_balancer()).await;
        assert_eq!(send(&sim, "PUT", &pool_id("lb"), &bare()).await.status(), refusal);
        sleep(Duration::from_secs(1)).await;
        assert_eq!(get(&sim, header(&first, "azure-asyncoperation")).await.body()["status"], "Succeeded");
        assert_eq!(send(&sim, "PUT", &pool_id("lb"), &bare()).await.status(), 200);
    }
}

#[tokio::test(start_paused = true)]
async fn at_recorded_speed_a_deletion_shows_long_before_its_retry_after() {
    let sim = Sim::new();
    let id = network_id("loadBalancers", "lb");
    put(&sim, &id, &internal_load_balancer()).await;
    sim.configure(|knobs| knobs.recorded_speed = true);
    let deletion = send(&sim, "DELETE", &id, &Value::Null).await;
    assert_eq!(header(&deletion, "retry-after"), "10");
    assert_eq!(get(&sim, &id).await.body()["properties"]["provisioningState"], "Deleting");
    assert_eq!(get(&sim, header(&deletion, "location")).await.status(), 202);
    sleep(Duration::from_secs(2)).await;
    assert_eq!(code(&get(&sim, &id).await), "ResourceNotFound");
    assert_eq!(get(&sim, header(&deletion, "location")).await.status(), 204);
}

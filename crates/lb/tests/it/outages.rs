//! A fault of Azure lasts: requests become rare, and the work is finished afterwards.

use azure_ccm_arm_sim::{Call, Fault};
use serde_json::json;

use crate::{services::service, world::World};

/// How many of the requests in ten minutes match, once the waits have had ten minutes to grow.
async fn late_requests(world: &mut World, is_counted: impl Fn(&Call) -> bool) -> usize {
    world.run(600).await;
    world.sim.take_calls();
    world.run(600).await;
    world.sim.take_calls().iter().filter(|call| is_counted(call)).count()
}

fn writes_nic(call: &Call) -> bool {
    call.is_write() && call.shape == "networkinterfaces/*"
}

#[tokio::test(start_paused = true)]
async fn nics_that_cannot_leave_a_load_balancer_that_cannot_go_are_rarely_written() {
    let mut world = World::empty(json!({}));
    for name in ["one", "two", "three"] {
        world.register(world.sim.add_vm(name, name), None);
    }
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.sim.inject(|call| call.is_write().then(|| Fault::code(409, "ScopeLocked")));
    world.delete("web");
    let writes = late_requests(&mut world, writes_nic).await;
    assert!((1..=9).contains(&writes), "{writes} writes");

    world.sim.inject(|call| writes_nic(call).then_some(Fault::Reset));
    world.run(320).await;
    assert!(world.sim.all("loadBalancers").is_empty() && world.services.is_empty());
}

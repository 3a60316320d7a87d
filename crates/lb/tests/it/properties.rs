//! What holds for any Services, Nodes and foreign resources, in any order and through any crash.

use std::time::Duration;

use azure_ccm_arm::network::Family;
use azure_ccm_arm_sim::{Fault, Mode, network_id};
use azure_ccm_lb::{Protocol, Service};
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use crate::{
    azure::{children, nsg_id, owners_address, push},
    multiple,
    services::{INTERNAL, ON_NODES, annotate, service},
    world::{EXCLUDED, World, by_ip},
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Layout {
    Nics,
    Addresses,
    Multiple,
}

/// One bit for each feature.
#[derive(Clone, Copy, Debug)]
struct Wish(u16);

impl Wish {
    fn service(self, at: usize, layout: Layout) -> Service {
        let has = |bit: u16| self.0 >> bit & 1 == 1;
        // Ports differ between Services, so that those that share an address do not clash.
        let port = 100 * (at as u16 + 1) + u16::from(has(0));
        let mut service = service(&format!("web-{at}"), &[port, port + 10][..1 + usize::from(has(1))], &[]);
        let (is_internal, is_shared) = (has(2), has(3) && has(4));
        let features = [
            (is_internal, INTERNAL),
            (is_shared && is_internal, ("azure-load-balancer-ipv4", "10.0.100.1")),
            (is_shared && !is_internal, ("azure-pip-name", "owner")),
            (has(5), ("azure-allowed-ip-ranges", "203.0.113.0/24")),
            (has(6) && !has(7), ("azure-deny-all-except-load-balancer-source-ranges", "true")),
            (has(7) && has(8), ON_NODES),
            (has(9) && !is_shared, ("azure-load-balancer-internal-subnet", if has(12) { "nodes" } else { "ingress" })),
            (has(10) && is_internal && !is_shared && layout == Layout::Nics, ("azure-pls-create", "true")),
            (!is_shared, ("azure-load-balancer-configurations", if has(10) { "blue" } else { "kubernetes" })),
        ];
        features
            .into_iter()
            .filter(|(is_on, _)| *is_on)
            .for_each(|(_, (key, value))| annotate(&mut service, key, value));
        service.health_check_port = has(11).then_some(60_000 + at as u16);
        service.families = [Family::V4].into_iter().chain((has(12) && !is_shared).then_some(Family::V6)).collect();
        service.ports[0].protocol = if has(13) { Protocol::Udp } else { Protocol::Tcp };
        service
    }
}

#[derive(Clone, Debug)]
struct Cluster {
    layout: Layout,
    excluded: Vec<bool>,
    wishes: Vec<Wish>,
}

fn wish() -> impl Strategy<Value = Wish> {
    any::<u16>().prop_map(Wish)
}

fn cluster() -> impl Strategy<Value = Cluster> {
    let layout = prop_oneof![Just(Layout::Nics), Just(Layout::Addresses), Just(Layout::Multiple)];
    (layout, prop::collection::vec(any::<bool>(), 0..3), prop::collection::vec(wish(), 1..5))
        .prop_map(|(layout, excluded, wishes)| Cluster { layout, excluded, wishes })
}

impl Cluster {
    /// With its machines and an owner's resources, and no Service yet.
    fn world(&self) -> World {
        let mut world = World::empty(match self.layout {
            Layout::Nics => json!({"tags": "team=edge"}),
            Layout::Addresses => by_ip(),
            Layout::Multiple => multiple::config(
                json!([{"name": "kubernetes", "primaryVMSet": "one"}, {"name": "blue", "primaryVMSet": "two"}]),
            ),
        });
        world.sim.configure(|knobs| knobs.dual_stack = true);
        let set = world.add_set("one", Mode::Uniform, 1);
        world.add_set("two", Mode::Flexible, 1);
        for is_excluded in &self.excluded {
            world.grow(&set, 1);
            world.machines.last_mut().unwrap().labels.extend(is_excluded.then_some((EXCLUDED, "true")));
        }
        owners_address(&world.sim, &network_id("publicIPAddresses", "owner"), "203.0.113.7");
        let properties = json!({"priority": 501, "direction": "Inbound", "access": "Allow", "protocol": "Tcp", "sourceAddressPrefix": "192.0.2.0/24", "destinationAddressPrefix": "*", "destinationPortRange": "22", "description": "kept"});
        push(&world.sim, &nsg_id(), "securityRules", json!({"name": "owner", "properties": properties}));
        world.endpoints =
            (0..5).map(|at| (format!("web-{at}"), [world.machines[0].vm.node_name.as_str().into()].into())).collect();
        world
    }

    fn services(&self) -> impl DoubleEndedIterator<Item = Service> {
        self.wishes.iter().enumerate().map(|(at, wish)| wish.service(at, self.layout))
    }

    async fn settled(&self) -> World {
        let mut world = self.world();
        self.services().for_each(|service| world.add(service));
        world.settle().await;
        world
    }
}

fn foreign(world: &World) -> [Value; 3] {
    let address = world.sim.get(&network_id("publicIPAddresses", "owner"));
    let rule = children(&world.sim.get(&nsg_id()), "securityRules")
        .iter()
        .find(|rule| rule["name"] == "owner")
        .unwrap()["properties"]
        .clone();
    [rule, address["tags"].clone(), address["properties"]["ipAddress"].clone()]
}

#[track_caller]
fn assert_all_served(world: &World) {
    world.assert_served(&world.services.keys().map(String::as_str).collect::<Vec<_>>());
}

fn on_a_paused_clock(test: impl Future<Output = ()>) {
    // The jitter of every backoff.
    fastrand::seed(7);
    tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(test);
}

fn settings() -> ProptestConfig {
    let cases = std::env::var("PROPTEST_CASES").map_or(40, |cases| cases.parse().unwrap());
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(settings())]

    #[test]
    fn it_converges_then_writes_nothing_and_leaves_what_is_not_ours(cluster in cluster()) {
        on_a_paused_clock(async {
            let before = foreign(&cluster.world());
            let mut world = cluster.settled().await;
            assert_all_served(&world);
            world.assert_quiet().await;
            world.assert_clears().await;
            assert_eq!(foreign(&world), before);
        });
    }

    #[test]
    fn the_order_of_arrival_does_not_change_the_result(mut cluster in cluster(), gap in 0..4000_u64) {
        // A shared frontend is named after whoever came first, and is on whichever load balancer was emptier then.
        cluster.wishes.iter_mut().for_each(|wish| wish.0 &= !(1 << 3));
        on_a_paused_clock(async {
            let mut world = cluster.world();
            for service in cluster.services().rev() {
                world.add(service);
                world.run_until(Duration::from_millis(gap), |_| false).await;
            }
            world.settle().await;
            assert_eq!(world.state(), cluster.settled().await.state());
        });
    }

    #[test]
    fn a_crash_at_any_moment_ends_in_the_same_state(cluster in cluster(), lives in prop::collection::vec(0..3000_u64, 1..6)) {
        on_a_paused_clock(async {
            let mut world = cluster.world();
            cluster.services().for_each(|service| world.add(service));
            let crash = async |world: &mut World| for life in &lives {
                world.run_until(Duration::from_millis(*life), |_| false).await;
                world.restart();
            };
            crash(&mut world).await;
            world.settle().await;
            assert_all_served(&world);
            if cluster.layout != Layout::Multiple {
                assert_eq!(world.state(), cluster.settled().await.state());
            }
            world.delete_all();
            crash(&mut world).await;
            world.assert_clears().await;
        });
    }

    #[test]
    fn any_changes_through_faults_and_crashes_leak_nothing(cluster in cluster(), changes in prop::collection::vec((wish(), 0..4000_u64, any::<bool>()), 1..6), mut dice in any::<u64>()) {
        on_a_paused_clock(async {
            let mut world = cluster.settled().await;
            world.sim.inject(move |_| {
                dice = dice.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                [Fault::LoseAnswer, Fault::Reset, Fault::code(500, "InternalServerError")].into_iter().nth((dice >> 59) as usize)
            });
            for (step, (wish, life, crashes)) in changes.iter().enumerate() {
                let mut changed = wish.service(step % cluster.wishes.len(), cluster.layout);
                let service = world.get(&changed.name.clone());
                changed.created = service.created;
changed.published.clone_from(&service.published);
                *service = changed;
                world.run_until(Duration::from_millis(*life), |_| false).await;
                if *crashes {
                    world.restart();
                }
            }
            world.sim.heal();
            world.run(120).await;
            // A Service cannot move off an address that it shares.
            if cluster.layout != Layout::Multiple {
                assert_all_served(&world);
            }
            world.assert_quiet().await;
            world.assert_clears().await;
        });
    }

    #[test]
    fn no_annotation_can_crash_it_or_keep_a_service_from_going(rows in prop::collection::vec((0..100_usize, "(true|[0-9]{1,3}|[0-9./:,= *a-f-]{0,24}|\\PC{0,90})"), 1..6)) {
        on_a_paused_clock(async {
            let mut world = World::new(json!({}));
            let known = azure_ccm_lb::annotation_reference();
            world.add(service("web", &[80], &[]));
            for (row, value) in &rows {
                annotate(world.get("web"), &known[row % known.len()].key.replace("<port>", "80"), value);
            }
            world.settle().await;
            assert!(world.failure("web").is_some() || !world.services["web"].published.is_empty());
            if world.services["web"].annotations.keys().any(|key| key.ends_with("azure-pip-retain")) {
                world.delete_all();
                world.settle().await;
                for name in &world.retained {
                    world.sim.remove(&azure_ccm_arm_sim::network_id("publicIPAddresses", name));
                }
            }
            world.assert_clears().await;
        });
    }
}

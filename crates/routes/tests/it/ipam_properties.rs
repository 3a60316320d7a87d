//! The allocator against a model of the API server, with a lagging watch, patches that are lost, late or
//! unanswered, Nodes that return under their old names, and restarts.

use std::collections::{BTreeMap, VecDeque};

use azure_ccm_routes::Cidrs;
use azure_ccm_routes::ipam::{Allocator, MaskSizes, OfferError};
use ipnet::IpNet;
use proptest::prelude::*;

use crate::{net, seeded};

const CLUSTER: &str = "10.0.0.0/21,fd00::/61";
const SERVICES: &str = "10.0.1.0/25";

#[derive(Clone, Debug)]
enum Step {
    Create(u8),
    Delete(u8),
    /// The watch delivers its oldest event.
    Deliver,
    /// The controller offers ranges to a Node as it last saw it, and sends the patch.
    Offer(u8, i64),
    /// A patch in flight reaches the server. The controller never learns whether one did.
    Land(usize),
    Lose(usize),
    Restart,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        6 => (0..10_u8).prop_map(Step::Create),
        2 => (0..10_u8).prop_map(Step::Delete),
        10 => Just(Step::Deliver),
        12 => (0..10_u8, 23..27_i64).prop_map(|(node, mask)| Step::Offer(node, mask)),
        5 => any::<usize>().prop_map(Step::Land),
        1 => any::<usize>().prop_map(Step::Lose),
        1 => Just(Step::Restart),
    ]
}

#[derive(Clone)]
struct Node {
    uid: String,
    ranges: Vec<IpNet>,
}

struct World {
    server: BTreeMap<u8, Node>,
    seen: BTreeMap<u8, Node>,
    events: VecDeque<(u8, Option<Node>)>,
    patches: Vec<(u8, Node)>,
    allocator: Allocator,
}

impl World {
    /// A new leader starts from a consistent list, after the Lease has outlasted the old one's requests.
    fn started(server: BTreeMap<u8, Node>) -> Self {
        let mut allocator = Allocator::new(&CLUSTER.parse().unwrap(), &SERVICES.parse().unwrap());
        server.iter().for_each(|(name, node)| allocator.observe(&name.to_string(), &node.uid, &node.ranges));
        Self { seen: server.clone(), server, events: VecDeque::new(), patches: Vec::new(), allocator }
    }

    fn store(&mut self, name: u8, node: Option<Node>) {
        match node.clone() {
            Some(node) => self.server.insert(name, node),
            None => self.server.remove(&name),
        };
        self.events.push_back((name, node));
    }

    fn take(&mut self, step: &Step, uid: usize) {
        match *step {
            Step::Create(name) if !self.server.contains_key(&name) => {
                self.store(name, Some(Node { uid: uid.to_string(), ranges: Vec::new() }));
            }
            Step::Delete(name) => self.store(name, None),
            Step::Deliver => match self.events.pop_front() {
                Some((name, Some(node))) => {
                    self.allocator.observe(&name.to_string(), &node.uid, &node.ranges);
                    self.seen.insert(name, node);
                }
                Some((name, None)) => {
                    self.allocator.forget(&name.to_string());
                    self.seen.remove(&name);
                }
                None => {}
            },
            Step::Offer(name, ipv4) => {
                let Some(uid) = self.seen.get(&name).map(|node| node.uid.clone()) else { return };
                if let Ok(offer) = self.allocator.offer(&name.to_string(), &uid, MaskSizes { ipv4, ipv6: 64 }) {
                    self.patches.push((name, Node { uid, ranges: offer.ranges }));
                }
            }
            Step::Land(pick) if !self.patches.is_empty() => {
                let (name, patch) = self.patches.remove(pick % self.patches.len());
                if self.server.get(&name).is_some_and(|node| node.uid == patch.uid && node.ranges.is_empty()) {
                    self.store(name, Some(patch));
                }
            }
            Step::Lose(pick) if !self.patches.is_empty() => {
                self.patches.remove(pick % self.patches.len());
            }
            Step::Restart => *self = Self::started(self.server.clone()),
            Step::Create(_) | Step::Land(_) | Step::Lose(_) => {}
        }
    }
}

fn overlap(a: &IpNet, b: &IpNet) -> bool {
    a.contains(b) || b.contains(a)
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_two_nodes_overlap_and_nothing_leaks(steps in prop::collection::vec(step(), 0..250)) {
        let cluster: Cidrs = CLUSTER.parse().unwrap();
        let mut world = World::started(BTreeMap::new());
        for (uid, step) in steps.iter().enumerate() {
            world.take(step, uid);
            let ranges: Vec<_> = world.server.values().flat_map(|node| &node.ranges).collect();
            for (position, range) in ranges.iter().enumerate() {
                prop_assert!(cluster.contains(range) && !overlap(range, &net(SERVICES)), "{range}");
                prop_assert!(!ranges[..position].iter().any(|other| overlap(range, other)), "{ranges:?}");
            }
        }

        (0..10).for_each(|name| world.store(name, None));
        while !world.events.is_empty() {
            world.take(&Step::Deliver, 0);
        }
        let usage: Vec<_> = world.allocator.stats().iter().map(|pool| pool.usage).collect();
        prop_assert_eq!(usage, [1.0 / 16.0, 0.0]);
    }

    #[test]
    fn exhaustion_means_that_no_range_is_free(
        existing in prop::collection::vec((0..64_usize, 21..27_u8), 0..8),
        masks in prop::collection::vec(21..27_u8, 1..30),
    ) {
        let pool = net("10.0.0.0/21");
        let mut allocator = Allocator::new(&"10.0.0.0/21".parse().unwrap(), &Cidrs::default());
        let mut taken = Vec::new();
        for (name, (position, mask)) in existing.into_iter().enumerate() {
            let range = net("10.0.0.0/20").subnets(mask).unwrap().cycle().nth(position).unwrap();
            allocator.observe(&format!("old-{name}"), "uid", &[range]);
            taken.push(range);
        }
        for (name, mask) in masks.into_iter().enumerate() {
            let free: Vec<_> =
                pool.subnets(mask).unwrap().filter(|range| !taken.iter().any(|other| overlap(range, other))).collect();
            allocator.observe(&name.to_string(), "uid", &[]);
            match allocator.offer(&name.to_string(), "uid", MaskSizes { ipv4: mask.into(), ipv6: 64 }) {
                Ok(offer) => {
                    prop_assert!(free.contains(&offer.ranges[0]));
                    taken.extend(offer.ranges);
                }
                Err(error) => prop_assert_eq!((error, free), (OfferError::Exhausted { pool, mask }, Vec::new())),
            }
        }
    }
}

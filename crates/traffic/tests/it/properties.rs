//! Random NSGs, judged by trying each connection against each rule.

use std::net::IpAddr;

use azure_ccm_arm::network::{Access, SecurityRule, TransportProtocol};
use azure_ccm_traffic::{Traffic, Write};
use ipnet::IpNet;
use proptest::{prelude::*, sample::subsequence, test_runner::RngSeed};

use crate::fixture::*;

const RANGES: [&str; 4] = ["30.0.0.0/24", "30.0.1.0/24", "30.0.0.0/23", "30.0.0.0/25"];
/// One client in each part into which the ranges cut the Internet.
const CLIENTS: [&str; 4] = ["30.0.0.1", "30.0.0.200", "30.0.1.1", "40.0.0.1"];
const PORTS: [u16; 2] = [80, 81];

fn rules() -> impl Strategy<Value = Vec<SecurityRule>> {
    let ports = prop::sample::select(vec!["80", "80", "81", "80-81"]);
    let rule = (subsequence(RANGES.to_vec(), 1..3), ports, prop::bool::weighted(0.8));
    prop::collection::vec(rule, 0..4).prop_map(|rules| {
        let build = |((sources, ports, allows), priority): ((Vec<&str>, &str, bool), i32)| {
            let mut rule = allow(priority, &sources, &[WEB], &[ports]);
            rule.properties.access = if allows { Access::Allow } else { Access::Deny }.into();
            rule
        };
        rules.into_iter().zip(500..).map(build).collect()
    })
}

fn covers(range: &str, client: IpAddr) -> bool {
    range.parse::<IpNet>().unwrap().contains(&client)
}

fn admits(rules: &[SecurityRule], client: IpAddr, port: u16) -> bool {
    let deciding = rules.iter().map(|rule| &rule.properties).find(|rule| {
        rule.sources.iter().any(|range| covers(range, client)) && rule.ports[0].contains(&port.to_string())
    });
    deciding.is_some_and(|rule| rule.access == Access::Allow)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn the_guard_refuses_exactly_the_writes_that_move_away_from_what_is_asked(
        before in rules(),
        after in rules(),
        asked in subsequence(RANGES.to_vec(), 1..3),
    ) {
        let mut world = World::new();
        world.services.truncate(1);
        world.web().sources = Some(ranges(&asked));
        world.nsg = nsg(before.clone());
        let mut connections = CLIENTS.map(ip).into_iter().flat_map(|client| PORTS.map(|port| (client, port)));
        let is_harmful = connections.any(|(client, port)| {
            let is_asked = port == 80 && asked.iter().any(|range| covers(range, client));
            admits(&before, client, port) == is_asked && admits(&after, client, port) != is_asked
        });
        prop_assert_eq!(world.check(Write::PutNsg(&nsg(after))).is_err(), is_harmful);
    }

    #[test]
    fn traffic_agrees_with_the_first_rule_that_matches(rules in rules()) {
        let mut world = World::new();
        world.nsg = nsg(rules.iter().rev().cloned().collect());
        let documents = world.documents();
        let traffic = Traffic::new(&documents, &[]);
        for (client, port) in CLIENTS.map(ip).into_iter().flat_map(|client| PORTS.map(|port| (client, port))) {
            let verdicts = traffic.verdicts(ip(WEB), TransportProtocol::Tcp, port).unwrap();
 let decision = verdicts.for_client(client).unwrap();
            prop_assert_eq!(decision.access == Access::Allow, admits(&rules, client, port));
        }
    }
}

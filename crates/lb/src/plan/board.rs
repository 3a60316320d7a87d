//! A load balancer, indexed by whose each part is.

use std::{collections::HashMap, net::IpAddr, sync::Arc};

use azure_ccm_arm::{
    Name, ResourceId, SubResource,
    network::{Frontend, LoadBalancer, LoadBalancerProperties, Pool, Probe, Rule},
};

use super::case::Anchor;
use crate::{intent::Subject, names::stem_in, settings::Slot};

pub(super) struct Board<'a> {
    pub(super) slot: &'a Slot,
    pub(super) document: Option<&'a Arc<LoadBalancer>>,
    holdings: HashMap<Name, Holding<'a>>,
    frontends: HashMap<&'a Name, &'a Frontend>,
    anchors: HashMap<Anchor, &'a Frontend>,
    probes: HashMap<&'a Name, &'a Probe>,
    pools: HashMap<&'a Name, &'a Pool>,
    /// By frontend: rules of every kind.
    users: HashMap<Name, Vec<&'a Rule>>,
}

/// The parts that are named after one Service.
#[derive(Default)]
pub(super) struct Holding<'a> {
    pub(super) frontends: Vec<&'a Frontend>,
    pub(super) rules: Vec<&'a Rule>,
    pub(super) probes: Vec<&'a Probe>,
}

static NOTHING: Holding<'static> = Holding { frontends: Vec::new(), rules: Vec::new(), probes: Vec::new() };

/// NAT rules, NAT pools and outbound rules. None is ever ours.
pub(super) fn other_rules(properties: &LoadBalancerProperties) -> impl Iterator<Item = &Rule> {
    properties.nat_rules.iter().chain(&properties.nat_pools).chain(&properties.outbound_rules)
}

pub(super) fn frontends_of(rule: &Rule) -> impl Iterator<Item = Name> {
    rule.properties.frontend.iter().chain(&rule.properties.frontends).map(name_of)
}

pub(super) fn pools_of(rule: &Rule) -> impl Iterator<Item = Name> {
    rule.properties.pool.iter().chain(&rule.properties.pools).map(name_of)
}

pub(super) fn name_of(link: &SubResource) -> Name {
    link.id.name()
}

pub(super) fn private_address(frontend: &Frontend) -> Option<IpAddr> {
    frontend.properties.private_ip.as_ref()?.parse().ok()
}

pub(super) fn anchor_of(frontend: &Frontend) -> Option<Anchor> {
    let public = frontend.properties.public_ip.as_ref().map(|link| Anchor::Public(link.id.clone()));
    public.or_else(|| private_address(frontend).map(Anchor::Private))
}

impl<'a> Board<'a> {
    pub(super) fn new(slot: &'a Slot, document: Option<&'a Arc<LoadBalancer>>) -> Self {
        let (holdings, frontends, anchors, probes, pools, users) = Default::default();
        let mut board = Self { slot, document, holdings, frontends, anchors, probes, pools, users };
        let Some(properties) = document.map(|document| &document.properties) else { return board };
        for frontend in &properties.frontends {
            board.frontends.insert(&frontend.name, frontend);
            board.anchors.extend(anchor_of(frontend).map(|anchor| (anchor, frontend)));
            if let Some(stem) = stem_in(&frontend.name) {
                board.holdings.entry(stem).or_default().frontends.push(frontend);
            }
        }
        for probe in &properties.probes {
            board.probes.insert(&probe.name, probe);
            if let Some(stem) = stem_in(&probe.name) {
                board.holdings.entry(stem).or_default().probes.push(probe);
            }
        }
        for (stem, rule) in properties.rules.iter().filter_map(|rule| Some((stem_in(&rule.name)?, rule))) {
            board.holdings.entry(stem).or_default().rules.push(rule);
        }
        for rule in properties.rules.iter().chain(other_rules(properties)) {
            frontends_of(rule).for_each(|frontend| board.users.entry(frontend).or_default().push(rule));
        }
        board.pools = properties.pools.iter().map(|pool| (&pool.name, pool)).collect();
        board
    }

    pub(super) fn name(&self) -> Name {
        self.slot.id.name()
    }

    fn part(&self, collection: &str, name: &Name) -> ResourceId {
        self.slot.id.child(collection, name)
    }

    /// Points a link at one of its parts, or at none. Gives whether that changed it.
    pub(super) fn point(&self, link: &mut Option<SubResource>, collection: &str, name: Option<&Name>) -> bool {
        let is_there = link.as_ref().zip(name).map_or(link.is_none() && name.is_none(), |(link, name)| {
            let rest = link.id.as_str().get(self.slot.id.as_str().len() + 1..).and_then(|rest| rest.split_once('/'));
            link.id.is_within(&self.slot.id)
                && rest.is_some_and(|(kind, last)| kind.eq_ignore_ascii_case(collection) && *name == last)
        });
        if !is_there {
            *link = name.map(|name| self.part(collection, name).into());
        }
        !is_there
    }

    pub(super) fn pool_id(&self, name: &Name) -> ResourceId {
        self.part("backendAddressPools", name)
    }

    pub(super) fn frontend_id(&self, name: &Name) -> ResourceId {
        self.part("frontendIPConfigurations", name)
    }

    pub(super) fn holding(&self, subject: &Subject) -> &Holding<'a> {
        self.holdings.get(&subject.stem).unwrap_or(&NOTHING)
    }

    pub(super) fn holdings(&self) -> impl Iterator<Item = (&Name, &Holding<'a>)> {
        self.holdings.iter()
    }

    pub(super) fn frontends(&self) -> &'a [Frontend] {
        self.document.map_or(&[], |document| &document.properties.frontends)
    }

    pub(super) fn frontend(&self, name: &Name) -> Option<&'a Frontend> {
        self.frontends.get(name).copied()
    }

    pub(super) fn frontend_at(&self, anchor: &Anchor) -> Option<&'a Frontend> {
        self.anchors.get(anchor).copied()
    }

    pub(super) fn probe(&self, name: &Name) -> Option<&'a Probe> {
        self.probes.get(name).copied()
    }

    pub(super) fn pool(&self, name: &Name) -> Option<&'a Pool> {
        self.pools.get(name).copied()
    }

    pub(super) fn users(&self, frontend: &Name) -> &[&'a Rule] {
        self.users.get(frontend).map_or(&[], Vec::as_slice)
    }

    /// Whether a rule that is not this Service's uses the frontend.
    pub(super) fn is_shared(&self, frontend: &Name, subject: &Subject) -> bool {
        self.users(frontend).iter().any(|rule| !rule.name.starts_with(subject.stem.as_str()))
    }

    /// The frontends that are named after a Service, or that its rules use. One may come twice.
    pub(super) fn frontends_in_use(&self, subject: &Subject) -> impl Iterator<Item = &'a Frontend> {
        let holding = self.holding(subject);
        let used = holding.rules.iter().flat_map(|rule| frontends_of(rule)).filter_map(|name| self.frontend(&name));
        holding.frontends.iter().copied().chain(used)
    }

    /// Those, and the frontends that have an address that it pins.
    pub(super) fn frontends_held(&self, subject: &Subject) -> Vec<&'a Frontend> {
        let pins = &subject.claims.pins;
        let pinned = pins
            .addresses
            .iter()
            .copied()
            .map(Anchor::Private)
            .chain(pins.public_ips.iter().cloned().map(Anchor::Public));
        let mut all: Vec<_> =
            self.frontends_in_use(subject).chain(pinned.filter_map(|anchor| self.frontend_at(&anchor))).collect();
        all.sort_by_key(|frontend| &frontend.name);
        all.dedup_by_key(|frontend| &frontend.name);
        all
    }

    /// Rules of every kind.
    pub(super) fn rule_count(&self) -> usize {
        self.document.map_or(0, |document| document.properties.rules.len() + other_rules(&document.properties).count())
    }

    pub(super) fn is_basic(&self) -> bool {
        self.document.is_some_and(|document| document.sku.name == "Basic")
    }
}

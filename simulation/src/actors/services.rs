//! Users make, change, mistype, restore and delete Services.

use std::{
    net::{IpAddr, Ipv4Addr},
    ops::Range,
};

use azure_ccm_arm_sim::json::{children, linked_name, merge, retain, text};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::service_spec::{Borrowed, ServiceSpec, Typo, health_check_port};
use crate::{
    checks::{Network, Refusal, name_prefix, published},
    faults::one_in,
    kubernetes::{Kind, NAMESPACE},
    world::World,
};

/// An additional address that is nobody else's.
pub(crate) const FREE_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 200));
/// The slots that most changes are to. The next is for a Service that is added later, and the rest for a large cluster's.
const BUSY_SLOTS: u16 = 6;
const LARGE_CLUSTER_SLOTS: Range<u16> = BUSY_SLOTS + 1..210;

fn service_name(slot: u16) -> String {
    format!("web-{slot}")
}

impl World {
    pub(crate) fn add_first_services(&mut self) {
        if !self.layout.is_large {
            return;
        }
        for slot in LARGE_CLUSTER_SLOTS.take(self.rng.usize(150..=200)) {
            let spec = ServiceSpec::ordinary(&mut self.rng, slot);
            self.create_service("Service made", &service_name(slot), spec);
        }
    }

    pub(crate) fn change_a_service(&mut self) {
        let slots = if self.layout.is_large && self.rng.bool() { LARGE_CLUSTER_SLOTS } else { 0..BUSY_SLOTS };
        let slot = self.rng.u16(slots);
        let name = service_name(slot);
        let random = ServiceSpec::random(&mut self.rng, slot, &self.layout);
        let Some(service) = self.kubernetes.get(Kind::Services, &name) else {
            return self.create_service("Service made", &name, random);
        };
        if service["metadata"]["deletionTimestamp"].is_string() {
            return;
        }
        let Some(old) = self.specs.get(&name).cloned() else {
            return self.update_service("Service turned LoadBalancer again", &name, random);
        };
        let same = ServiceSpec { changed_at: Instant::now(), ..old.clone() };
        match self.rng.u8(..15) {
            0 | 1 => self.delete_service(&name),
            2 => self.turn_into_cluster_ip(&name),
            3 | 4 => self.move_pods(&name),
            5 => {
                let health_check_port = old.health_check_port.xor(Some(health_check_port(slot)));
                self.update_service("traffic policy changed", &name, ServiceSpec { health_check_port, ..same });
            }
            6 => self.update_service("ports changed", &name, ServiceSpec { ports: random.ports, ..same }),
            7 | 8 => {
                let is_restricted = !old.is_restricted;
                let denies_others = is_restricted && self.rng.bool();
                self.update_service("sources changed", &name, ServiceSpec { is_restricted, denies_others, ..same });
            }
            9 | 10 if old.typo.is_some() => {
                self.update_service("typo mended", &name, ServiceSpec { typo: None, ..same })
            }
            9 | 10 => self.mistype(&name, old),
            11 => self.borrow_an_address(&name, ServiceSpec::plain(slot)),
            _ => self.update_service("Service changed", &name, random),
        }
    }

    /// One that has a name and ports of its own.
    pub(crate) fn add_a_plain_service(&mut self) {
        self.create_service("Service made", &service_name(BUSY_SLOTS), ServiceSpec::plain(BUSY_SLOTS));
    }

    fn create_service(&mut self, change: &str, name: &str, spec: ServiceSpec) {
        let mut service = json!({"metadata": {"name": name, "namespace": NAMESPACE}});
        spec.write_to(&mut service);
        self.kubernetes.create(Kind::Services, service);
        self.set_spec(change, name, spec);
    }

    fn update_service(&mut self, change: &str, name: &str, spec: ServiceSpec) {
        self.kubernetes.edit(Kind::Services, name, |service| spec.write_to(service));
        self.set_spec(change, name, ServiceSpec { is_unchanged: false, ..spec });
    }

    fn set_spec(&mut self, change: &str, name: &str, spec: ServiceSpec) {
        let prefix = self.kubernetes.get(Kind::Services, name).map(name_prefix).unwrap_or_default();
        self.record_change(change, &format!("{name} {prefix} {}", spec.summary()));
        self.checks.history.record(name, prefix, &spec);
        self.specs.insert(name.into(), spec);
        self.user_edits += 1;
        self.move_pods(name);
    }

    /// A typo asks for no change, so the Service counts as steady throughout, and must lose nothing.
    fn mistype(&mut self, name: &str, mut spec: ServiceSpec) {
        let typo = Typo::random(&mut self.rng, spec.ports[0].port);
        if typo.is_in_sources() {
            spec.changed_at = Instant::now();
        }
        spec.typo = Some(typo);
        self.update_service("annotation mistyped", name, spec);
    }

    /// An open Service names another's address, often with the other's port, or a Node's address, or a free one.
    fn borrow_an_address(&mut self, name: &str, mut spec: ServiceSpec) {
        let others: Vec<_> = self.specs.iter().filter(|(other, _)| *other != name).collect();
        let Some((other, other_spec)) = self.rng.choice(others) else { return };
        let addresses = self.kubernetes.get(Kind::Services, other).map(published).unwrap_or_default();
        let Some(address) = addresses.into_iter().find(IpAddr::is_ipv4) else { return };
        if !one_in(&mut self.rng, 3) {
            spec.ports[0].port = other_spec.ports[0].port;
            spec.is_udp = other_spec.is_udp;
        }
        spec.borrowed = Some(match self.rng.u8(..6) {
            0 => Borrowed::Additional(self.machines[0].vm.addresses[0]),
            1 => Borrowed::Additional(FREE_ADDRESS),
            2 | 3 => Borrowed::Additional(address),
            _ => {
                spec.is_internal = other_spec.is_internal;
                Borrowed::Pinned(address)
            }
        });
        self.update_service("another's address named", name, spec);
    }

    /// A Service that has been given a port on the address that it borrowed holds that port rightly, and may be in the
    /// way of the Service that had it, also after a change that has frozen it. One that was refused stays, and must be in
    /// nobody's way.
    pub(crate) fn give_back_borrowed_addresses(&mut self) {
        let slots = self.specs.values().filter(|spec| !spec.is_servable()).map(|spec| spec.slot);
        let slots: Vec<_> = slots.collect();
        let network = Network::read(&self.azure);
        for slot in slots {
            let name = service_name(slot);
            let prefix = self.kubernetes.get(Kind::Services, &name).map(name_prefix).unwrap_or_default();
            let has_rule_on = |address| network.has_rule_of(&prefix, address);
            if self.checks.history.once_pinned_by(&name).any(has_rule_on) {
                self.update_service("another's address given back", &name, ServiceSpec::plain(slot));
            }
        }
    }

    /// Every Service comes back from a backup, with a new UID and no status, while no controller runs.
    pub(crate) fn restore_services(&mut self) {
        self.record_fault("operator: restores the Services");
        for (name, spec) in self.specs.clone() {
            self.record_predecessor(&name);
            self.kubernetes.remove_at_once(Kind::Services, &name);
            let spec = ServiceSpec { changed_at: Instant::now(), is_unchanged: false, ..spec };
            self.create_service("Service restored", &name, spec);
        }
    }

    /// The operator removes the orphaned rules, their own pools and their private link services, but only once an event has advised it.
    pub(crate) fn prune_if_advised(&mut self) {
        if !std::mem::take(&mut self.checks.is_prune_advised) {
            return;
        }
        self.release_addresses_of_pruned_rules();
        let is_orphan = |rule: &Value| self.checks.orphans.has_rule(text(&rule["name"]));
        for load_balancer in self.azure.all("loadBalancers") {
            if children(&load_balancer, "loadBalancingRules").iter().any(is_orphan) {
                tracing::info!("CHANGE orphaned rules pruned: {}", load_balancer["name"]);
                self.user_edits += 1;
                let rules = children(&load_balancer, "loadBalancingRules");
                let is_orphans_pool = |pool: &Value| {
                    let uses_it =
                        |rule: &&Value| pool["name"] == linked_name(&rule["properties"]["backendAddressPool"]);
                    let users: Vec<_> = rules.iter().filter(uses_it).collect();
                    text(&pool["name"]).starts_with(NAMESPACE) && !users.is_empty() && users.into_iter().all(is_orphan)
                };
                self.azure.edit(text(&load_balancer["id"]), |document| {
                    retain(&mut document["properties"]["backendAddressPools"], |pool| !is_orphans_pool(pool));
                    retain(&mut document["properties"]["loadBalancingRules"], |rule| !is_orphan(rule));
                });
            }
        }
        self.prune_private_links();
    }

    /// Orphaned private link services count towards Azure's limit for their load balancer.
    fn prune_private_links(&mut self) {
        let network = Network::read(&self.azure);
        for link in self.azure.all("privateLinkServices") {
            let on = linked_name(&link["properties"]["loadBalancerFrontendIpConfigurations"][0]);
            if self.checks.orphans.explain_name(&link) && !network.has_rule_on(on) {
                tracing::info!("CHANGE orphaned private link service pruned: {}", link["name"]);
                self.user_edits += 1;
                self.azure.remove(text(&link["id"]));
            }
        }
    }

    /// An address cannot move to another load balancer if it is private and shared, or the last on one that has to stay for
    /// someone's pool. The user stops asking for the move, once told.
    pub(crate) fn let_tied_services_stay(&mut self) {
        let has_foreign_pool =
            self.foreign_parts.iter().any(|part| matches!(part.child, Some(("backendAddressPools", _))));
        for name in self.checks.take_told(Refusal::Move) {
            let Some(spec) =
                self.specs.get(&name).filter(|spec| spec.is_on_blue && (spec.is_internal || has_foreign_pool))
            else {
                continue;
            };
            let spec = ServiceSpec { is_on_blue: false, changed_at: Instant::now(), ..spec.clone() };
            self.update_service("Service left on its load balancer", &name, spec);
        }
    }

    /// A private link service would carry the ports of a neighbour on the same address too. The user stops asking for it, once told.
    pub(crate) fn give_up_refused_links(&mut self) {
        for name in self.checks.take_told(Refusal::PrivateLink) {
            let Some((service, spec)) = self.kubernetes.get(Kind::Services, &name).zip(self.specs.get(&name)) else {
                continue;
            };
            let network = Network::read(&self.azure);
            let has_neighbour = |address| network.has_rule_of_others(&name_prefix(service), address);
            if spec.has_private_link && published(service).into_iter().any(has_neighbour) {
                let spec = ServiceSpec { has_private_link: false, changed_at: Instant::now(), ..spec.clone() };
                self.update_service("private link service given up", &name, spec);
            }
        }
    }

    /// A DNS label stays on a shared or retained address when its Service leaves, since clients may go on using it, and also
    /// if that address is orphaned later. A user who asks for it again stops asking, once told.
    pub(crate) fn give_up_refused_labels(&mut self) {
        for name in self.checks.take_told(Refusal::DnsLabel) {
            let Some((service, spec)) = self.kubernetes.get(Kind::Services, &name).zip(self.specs.get(&name)) else {
                continue;
            };
            let Some(label) = &spec.dns_label else { continue };
            if Network::read(&self.azure).has_label_for_others(&name_prefix(service), label, &self.checks.orphans) {
                let spec = ServiceSpec { dns_label: None, changed_at: Instant::now(), ..spec.clone() };
                self.update_service("DNS label given up", &name, spec);
            }
        }
    }

    fn turn_into_cluster_ip(&mut self, name: &str) {
        self.record_change("Service turned ClusterIP", name);
        self.forget_spec(name);
        let patch =
            json!({"spec": {"type": "ClusterIP", "healthCheckNodePort": null}, "status": {"loadBalancer": null}});
        self.kubernetes.edit(Kind::Services, name, |service| merge(service, &patch));
    }

    pub(crate) fn delete_service(&mut self, name: &str) {
        self.record_change("Service deleted", name);
        self.forget_spec(name);
        self.kubernetes.delete(Kind::Services, name);
        self.kubernetes.delete(Kind::EndpointSlices, name);
    }

    fn forget_spec(&mut self, name: &str) {
        self.specs.remove(name);
        self.checks.history.release_addresses(name);
    }

    /// The first machine always has a pod.
    fn move_pods(&mut self, name: &str) {
        let others = self.machines[1..].iter().filter(|_| one_in(&mut self.rng, 3));
        let nodes: Vec<_> =
            self.machines[..1].iter().chain(others).map(|machine| machine.vm.node_name.clone()).collect();
        let endpoints: Value = nodes.iter().map(|node| json!({"nodeName": node})).collect();
        if self.kubernetes.get(Kind::EndpointSlices, name).is_none() {
            let metadata =
                json!({"name": name, "namespace": NAMESPACE, "labels": {"kubernetes.io/service-name": name}});
            self.kubernetes.create(Kind::EndpointSlices, json!({"metadata": metadata}));
        }
        self.kubernetes.edit(Kind::EndpointSlices, name, |slice| slice["endpoints"] = endpoints);
        if let Some(spec) = self.specs.get_mut(name) {
            spec.endpoint_nodes = nodes;
        }
    }
}

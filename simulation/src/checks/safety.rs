//! Nothing is lost, and nothing is opened, that was not asked for.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use azure_ccm_arm_sim::{Call, json::address};
use serde_json::Value;

use super::{
    CheckState,
    network::{Client, Listener, Network, name_prefix, published},
    require,
};
use crate::{
    actors::{OTHER_CLUSTER_PORT, ServiceSpec},
    kubernetes::{Kind, name},
    world::World,
};

const KUBELET_PORT: u16 = 10250;
/// The controllers may not know of another client's edit until they have checked for drift.
pub(super) const MAX_DRIFT: Duration = Duration::from_mins(6);

/// Someone whom no Service lists gets through a load-balancing rule and the NSG.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Exposure {
    client: Client,
    address: IpAddr,
    protocol: String,
    port: u16,
    rule: String,
    /// With floating IP off, the member whose node port the virtual network reaches, with or without the rule.
    member: Option<IpAddr>,
}

impl World {
    pub(super) fn exposures(&self, network: &Network, steady: &BTreeSet<IpAddr>) -> BTreeSet<Exposure> {
        let mut exposures = BTreeSet::new();
        for listener in network.listeners() {
            let client = if listener.is_internal() { Client::Neighbour } else { Client::Stranger };
            let exposure = |client, member| Exposure {
                client,
                address: listener.address,
                protocol: listener.protocol().into(),
                port: listener.port("frontendPort"),
                rule: listener.name().into(),
                member,
            };
            let admits = |client, to| network.admits(client, to, listener.protocol(), listener.port("backendPort"));
            if listener.has_floating_ip() {
                if admits(client, listener.address) {
                    exposures.insert(exposure(client, None));
                }
                continue;
            }
            for member in self.azure.pool_members(listener.pool_id()) {
                if client == Client::Stranger && admits(Client::Stranger, member) {
                    exposures.insert(exposure(Client::Stranger, None));
                }
                if steady.contains(&member) && admits(Client::Neighbour, member) {
                    exposures.insert(exposure(Client::Neighbour, Some(member)));
                }
            }
        }
        exposures
    }

    pub(super) fn check_nothing_is_opened(
        &mut self,
        call: &Call,
        before: &BTreeSet<Exposure>,
        after: &BTreeSet<Exposure>,
    ) {
        let writes_nsg = call.shape.starts_with("networksecuritygroups");
        let writes_pool =
            ["backendaddresspools", "networkinterfaces", "virtualmachine"].iter().any(|kind| call.shape.contains(kind));
        let may_lack_deny_rule = !writes_nsg && self.checks.damaged_at.is_some_and(|at| at.elapsed() < MAX_DRIFT);
        let is_unasked = |exposure: &&Exposure| {
            let mut specs = self.checks.history.recent_specs(&exposure.rule);
            match exposure.client {
                Client::Neighbour if may_lack_deny_rule || (exposure.member.is_some() && !writes_nsg) => false,
                // A rule that has yet to be closed admits whom it did, and has traffic again once its pool has members.
                // A typo or a fault of Azure can put its closing off for any length of time, and the pool serves other Services.
                Client::Stranger if writes_pool && self.is_still_open(exposure) => false,
                // A new Node may be the only member, and may be added to that rule's NSG entry after it has joined the pool.
                Client::Stranger if writes_nsg && self.is_open_rule(exposure) => false,
                Client::Neighbour if self.is_taken_over(exposure) => false,
                Client::Neighbour => !specs.any(|spec| spec.admits_the_virtual_network()),
                Client::Stranger | Client::Office | Client::Probe => !specs.any(|spec| spec.admits_the_internet()),
            }
        };
        // A restored Service's rule that replaces its predecessor's lets nobody in who did not get in a moment before.
        let replaces_an_orphan = |new: &Exposure| {
            let is_same_way_in = |old: &Exposure| *new == Exposure { rule: new.rule.clone(), ..old.clone() };
            before.iter().any(|old| self.checks.orphans.has_rule(&old.rule) && is_same_way_in(old))
        };
        let unasked = after.difference(before).filter(is_unasked).find(|new| !replaces_an_orphan(new));
        let verdict = require!(unasked.is_none(), "{} {} opens {unasked:?}", call.method, call.path);
        self.check("nobody is admitted unasked", verdict);
    }

    fn is_still_open(&self, exposure: &Exposure) -> bool {
        self.is_open_rule(exposure) || self.checks.orphans.has_rule(&exposure.rule)
    }

    fn is_open_rule(&self, exposure: &Exposure) -> bool {
        self.checks.open_rules.contains(&(exposure.rule.clone(), exposure.address))
    }

    /// Notes the rules that lead from the Internet to Nodes as their Services ask, and forgets those that have been closed.
    /// A rule is closed when it or its NSG entry goes. An empty pool does not close it.
    pub(super) fn follow_open_rules(&mut self, network: &Network) {
        let nodes: Vec<_> = self.machines.iter().flat_map(|machine| machine.vm.addresses.iter().copied()).collect();
        let is_open = |listener: &Listener<'_>| {
            let admits =
                |node| network.admits(Client::Stranger, node, listener.protocol(), listener.port("backendPort"));
            !listener.has_floating_ip() && nodes.iter().copied().any(admits)
        };
        let CheckState { open_rules, history, .. } = &mut self.checks;
        let is_asked = |name: &str| history.recent_specs(name).any(ServiceSpec::admits_the_internet);
        let open = network.listeners().filter(is_open).map(|listener| (listener.name().to_owned(), listener.address));
        *open_rules = open.filter(|rule| open_rules.contains(rule) || is_asked(&rule.0)).collect();
    }

    /// A Service that pins the address of an orphaned rule takes the port over, and decides who is admitted there.
    fn is_taken_over(&self, exposure: &Exposure) -> bool {
        let takes_it = |spec: &ServiceSpec| {
            spec.pins(exposure.address) && spec.ports[0].port == exposure.port && spec.admits_the_virtual_network()
        };
        let mut specs = self.specs.keys().flat_map(|name| self.checks.history.recent_specs_of(name));
        self.checks.orphans.has_rule(&exposure.rule) && specs.any(takes_it)
    }

    pub(super) fn check_nothing_is_lost(&mut self, call: &Call, network: &Network) {
        let write = format!("{} {}", call.method, call.path);
        let is_kept = |public_ip: &&Value| public_ip["properties"]["provisioningState"] != "Deleting";
        let public_ips = network.public_ips.iter().filter(is_kept);
        let public = public_ips.filter_map(|public_ip| address(&public_ip["properties"]["ipAddress"]));
        let private = network.frontends().filter_map(|frontend| address(&frontend["properties"]["privateIPAddress"]));
        let existing: BTreeSet<_> = public.chain(private).collect();
        let lost = self.specs.keys().find_map(|service| {
            let lost = self.checks.history.held_addresses(service).iter().find(|held| !existing.contains(held))?;
            Some(format!("{write} costs {service} its address {lost}"))
        });
        self.check("a Service keeps its address", lost.map_or(Ok(()), Err));

        if !call.shape.starts_with("networksecuritygroups") {
            return;
        }
        let mut nodes = self.machines.iter().flat_map(|machine| machine.vm.addresses.iter().copied());
        let cut_off = nodes.find(|node| !network.admits(Client::Neighbour, *node, "Tcp", KUBELET_PORT));
        self.check("Nodes reach each other", require!(cut_off.is_none(), "{write} shuts the kubelet of {cut_off:?}"));

        let mut theirs = self.other_cluster_addresses.iter().copied();
        let shut = theirs.find(|address| !network.admits(Client::Stranger, *address, "Tcp", OTHER_CLUSTER_PORT));
        self.check("another cluster's NSG entries stay", require!(shut.is_none(), "{write} shuts {shut:?}"));
    }

    /// Notes the addresses of each Service that is served as it asks.
    pub(super) fn hold_served_addresses(&mut self, network: &Network) {
        for (name, spec) in self.specs.iter().filter(|(_, spec)| spec.is_servable()) {
            let Some(service) = self.kubernetes.get(Kind::Services, name) else { continue };
            if self.checks.history.held_addresses(name).is_empty() && network.provides(service, spec).is_ok() {
                self.checks.history.hold_addresses(name, published(service));
            }
        }
    }

    pub(super) fn check_status_keeps_addresses(&mut self, before: &Value, after: &Value) {
        let addresses = published(after);
        if addresses == published(before) {
            return;
        }
        self.checks.orphans.once_published.entry(name_prefix(before)).or_default().extend(published(before));
        let held = self.checks.history.held_addresses(name(before));
        let keeps_all = held.iter().all(|held| addresses.contains(held));
        let verdict = require!(keeps_all, "{} had {held:?}, and gets {addresses:?}", name(before));
        self.check("a Service keeps its address", verdict);
        self.hold_served_addresses(&Network::read(&self.azure));
    }

    /// A restored Service that is not served yet has nothing but its predecessor's rules to keep a private address in use.
    pub(crate) fn release_addresses_of_pruned_rules(&mut self) {
        let network = Network::read(&self.azure);
        let orphaned = network.listeners().filter(|rule| self.checks.orphans.has_rule(rule.name()));
        let addresses: BTreeSet<_> = orphaned.filter(|rule| rule.is_internal()).map(|rule| rule.address).collect();
        for name in self.specs.keys() {
            let is_served = self.kubernetes.get(Kind::Services, name).is_some_and(|found| !published(found).is_empty());
            if !is_served && self.checks.history.held_addresses(name).iter().any(|held| addresses.contains(held)) {
                self.checks.history.release_addresses(name);
            }
        }
    }

    /// Notes what a Service that is about to be replaced by a namesake may leave behind, and what it must hand over.
    pub(crate) fn record_predecessor(&mut self, name: &str) {
        let network = Network::read(&self.azure);
        self.hold_served_addresses(&network);
        let Some((service, spec)) = self.kubernetes.get(Kind::Services, name).zip(self.specs.get(name)) else { return };
        self.checks.orphans.add(service, &network);
        // Nothing ties a private address that Azure chose to the name of its Service.
        // A pinned one goes to whoever asks first for its port.
        let is_contested =
            published(service).iter().any(|address| self.specs.values().any(|other| other.pins(*address)));
        let is_tied_to_name = !spec.is_internal || (spec.is_shared && !is_contested);
        if !is_tied_to_name || self.checks.history.held_addresses(name).is_empty() {
            self.checks.history.release_addresses(name);
        }
    }
}

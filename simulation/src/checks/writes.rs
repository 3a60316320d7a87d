//! What is checked at the moment of each write, against the truth of that moment.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use azure_ccm_arm_sim::json::{items, parts, text};
use azure_ccm_arm_sim::{Call, ParentPut};
use http::Method;
use serde_json::Value;

use super::{
    require,
    traffic::{Network, published},
};
use crate::{
    actors::{EXCLUDED, Foreign, Machine, Power},
    kubernetes::{Kind, Written, condition, has_taint, name},
    world::{Pools, World},
};

pub(super) const SHUTDOWN: &str = "node.cloudprovider.kubernetes.io/shutdown";
/// What was true this long ago may still be acted on: the life of a proof or a reading, and the slowest wires.
const STALENESS: Duration = Duration::from_secs(15);
/// After this, every change has reached the leader, and whatever it planned before has been sent or given up.
const STEADY: Duration = Duration::from_secs(150);

/// What works just before a write, and has no reason to stop.
pub(crate) struct Working {
    services: BTreeSet<String>,
    routed: BTreeSet<String>,
    /// Each pool that a steady Service uses, with an address of a steady Node.
    members: BTreeSet<(String, IpAddr)>,
    capacities: Vec<Value>,
}

fn contains(whole: &Value, fields: &Value) -> bool {
    fields
        .as_object()
        .map_or(whole == fields, |fields| fields.iter().all(|(name, field)| contains(&whole[name], field)))
}

impl World {
    pub(crate) fn check_leadership(&mut self, process: u32) {
        let leader = self.watchman.leader;
        self.check(
            "only the leader writes",
            require!(leader == Some(process), "{process} writes, and {leader:?} leads"),
        );
    }

    fn check_rest(&mut self, what: &str) {
        let is_at_rest = self.watchman.reads_at_rest.is_some();
        self.check("a settled cluster is not written to", require!(!is_at_rest, "{what}"));
    }

    pub(crate) fn check_kubernetes_write(&mut self, process: u32, Written { kind, before, after }: &Written) {
        match kind {
            Kind::Leases => {
                let leader = (after["spec"]["holderIdentity"] != "").then_some(process);
                // What an earlier leader has spent is news to this one.
                self.watchman.is_quota_shared |= self.watchman.leader.is_some_and(|earlier| Some(earlier) != leader);
                return self.watchman.leader = leader;
            }
            Kind::Nodes => self.check_node_write(before, after),
            _ => self.check_service_write(before, after),
        }
        self.check_rest(&format!("{kind:?} {}", name(before)));
    }

    fn check_node_write(&mut self, before: &Value, after: &Value) {
        let node = name(before);
        let Some(machine) = self.machine(node) else { return };
        let Machine { power, power_since, made, has_registered, .. } = *machine;
        if after.is_null() {
            let is_live = machine.exists() && (has_registered || made.elapsed() > STALENESS);
            return self.check("no live Node is deleted", require!(!is_live, "{node} is {power:?}"));
        }
        let (id, is_unnamed) = (machine.vm.provider_id(), after["spec"]["providerID"].is_null());
        self.check(
            "a Node gets its own provider ID",
            require!(is_unnamed || after["spec"]["providerID"] == id, "{after}"),
        );
        if has_taint(after, SHUTDOWN) && !has_taint(before, SHUTDOWN) {
            let may_be_down = power != Power::Running || power_since.elapsed() < STALENESS;
            let is_due = may_be_down && condition(after, "Ready") != "True";
            self.check("no running Node is tainted as shut down", require!(is_due, "{node} is {power:?}"));
        }
        if before["spec"]["podCIDRs"] != after["spec"]["podCIDRs"] {
            let shares = |other: &&Value| {
                items(&other["spec"]["podCIDRs"]).iter().any(|range| items(&after["spec"]["podCIDRs"]).contains(range))
            };
            let holders = self.kubernetes.all(Kind::Nodes).filter(shares).count();
            self.check("no pod range is given twice", require!(holders == 1, "{}", after["spec"]["podCIDRs"]));
        }
    }

    fn check_service_write(&mut self, before: &Value, after: &Value) {
        let finalizers = |service: &Value| items(&service["metadata"]["finalizers"]).len();
        if finalizers(after) < finalizers(before) {
            let is_wanted = self.wishes.contains_key(name(before));
            self.check("a Service that is wanted keeps its finalizer", require!(!is_wanted, "{}", name(before)));
        }
        let Some(wish) =
            self.wishes.get(name(before)).filter(|wish| wish.is_first && published(before) != published(after))
        else {
            return;
        };
        let is_intact = self.watchman.damaged.is_none_or(|damaged| damaged < wish.since);
        let verdict = require!(published(before).is_empty(), "{:?} becomes {:?}", published(before), published(after))
            .and_then(|()| if is_intact { Network::read(&self.azure).serves(after, wish) } else { Ok(()) });
        self.check(
            "an address is published once it works, and stays",
            verdict.map_err(|why| format!("{}: {why}", name(before))),
        );
    }

    pub(crate) fn before_azure_write(&self) -> Working {
        let network = Network::read(&self.azure);
        let steady_nodes: Vec<_> =
            (self.machines.iter().filter(|machine| machine.exists() && machine.changed.elapsed() > STEADY))
                .filter_map(|machine| Some((machine, self.kubernetes.get(Kind::Nodes, &machine.vm.node_name)?)))
                .collect();
        let (mut services, mut pools) = (BTreeSet::new(), BTreeSet::new());
        for (name, wish) in self.wishes.iter().filter(|(_, wish)| wish.since.elapsed() > STEADY) {
            let Some(service) =
                self.kubernetes.get(Kind::Services, name).filter(|service| network.serves(service, wish).is_ok())
            else {
                continue;
            };
            services.insert(name.clone());
            let rules = published(service).into_iter().filter_map(|at| network.rule(at, wish.ports[0].0));
            pools.extend(rules.map(|(rule, _)| text(&rule["properties"]["backendAddressPool"]["id"])));
        }
        // Among several load balancers Nodes move, and an Azure that empties pools leaves no way to keep them.
        let keeps_members = self.layout.pools == Pools::ByNic
            || (self.layout.pools == Pools::ByAddress && self.layout.parent_put != ParentPut::Clears);
        let is_steady = |member: &IpAddr| {
            steady_nodes.iter().any(|(machine, node)| {
                machine.vm.addresses.contains(member) && node["metadata"]["labels"][EXCLUDED].is_null()
            })
        };
        let members = |pool: &str| {
            self.azure
                .pool_members(pool)
                .into_iter()
                .filter(is_steady)
                .map(|member| (pool.to_owned(), member))
                .collect::<Vec<_>>()
        };
        let routed = steady_nodes.iter().filter(|(machine, node)| network.routes(node, &machine.vm.addresses));
        Working {
            services,
            routed: routed.map(|(machine, _)| machine.vm.node_name.clone()).collect(),
            members: pools.into_iter().filter(|_| keeps_members).flat_map(members).collect(),
            capacities: self.sets.iter().map(|set| self.azure.get(set)["sku"].take()).collect(),
        }
    }

    pub(crate) fn check_azure_write(&mut self, call: &Call, before: &Working) {
        let write = format!("{} {}", call.method, call.path);
        self.check_rest(&write);
        let is_conditional = ["if-match", "if-none-match"].iter().any(|name| call.headers.contains_key(*name));
        self.check("every write is conditional", require!(is_conditional, "{write}"));
        if call.status >= 400 {
            return;
        }
        let after = self.before_azure_write();
        let lost = (before.services.difference(&after.services).map(|service| format!("the Service {service}")))
            .chain(before.routed.difference(&after.routed).map(|node| format!("the routes of {node}")))
            .chain(before.members.difference(&after.members).map(|(pool, member)| format!("{member} in {pool}")))
            .next();
        self.check("no write breaks what works", lost.map_or(Ok(()), |lost| Err(format!("{write} costs {lost}"))));

        // Probes and tags go with a load balancer that has no frontend left.
        let goes_along = |foreign: &Foreign| {
            call.method == Method::DELETE && call.shape == "loadbalancers/*" && foreign.resource == call.path
        };
        self.foreign.retain(|foreign| !goes_along(foreign));
        let is_spoilt = |foreign: &&Foreign| {
            let document = self.azure.get(&foreign.resource);
            let part = foreign.part.as_ref().map_or(Some(&document), |(collection, name)| {
                parts(&document, collection).iter().find(|part| part["name"] == *name)
            });
            !part.is_some_and(|part| contains(part, &foreign.fields))
        };
        let spoilt = self
            .foreign
            .iter()
            .filter(|foreign| call.path.to_lowercase().starts_with(&foreign.resource.to_lowercase()))
            .find(is_spoilt);
        let verdict = require!(spoilt.is_none(), "{write} spoils {spoilt:?}")
            .and(require!(before.capacities == after.capacities, "{write} resizes a set"));
        self.check("what is not ours is not touched", verdict);
    }
}

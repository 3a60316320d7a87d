//! What is checked at the moment of each write, against the truth of that moment.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use azure_ccm_arm_sim::{
    Call, ParentPut,
    json::{child, items},
};
use http::Method;
use serde_json::Value;

use super::{
    STEADY,
    network::{Network, published},
    require,
    safety::{Exposure, MAX_DRIFT},
};
use crate::{
    actors::{EXCLUDED, ForeignPart, Machine, Power, Typo},
    kubernetes::{Kind, Written, condition, has_taint, name},
    layout::PoolType,
    world::World,
};

pub(super) const SHUTDOWN: &str = "node.cloudprovider.kubernetes.io/shutdown";
/// What was true this long ago may still be acted on: the life of a proof or a reading, and the slowest connection.
pub(super) const STALENESS: Duration = Duration::from_secs(15);

/// The truth just before a write arrives.
pub(crate) struct Before {
    /// Whether the resource was there both when the write was sent and when it arrived.
    existed: bool,
    snapshot: Option<Snapshot>,
}

/// What works at one moment and has no reason to stop, and who gets in.
struct Snapshot {
    network: Network,
    served_services: BTreeSet<String>,
    routed_nodes: BTreeSet<String>,
    /// Each pool that a steady Service uses, with an address of a steady Node.
    members: BTreeSet<(String, IpAddr)>,
    exposures: BTreeSet<Exposure>,
}

fn contains(whole: &Value, fields: &Value) -> bool {
    match fields.as_object() {
        Some(fields) => fields.iter().all(|(name, field)| contains(&whole[name], field)),
        None => whole == fields,
    }
}

impl World {
    pub(crate) fn check_leadership(&mut self, process: u32) {
        let leader = self.checks.leader;
        self.check(
            "only the leader writes",
            require!(leader == Some(process), "{process} writes, and {leader:?} leads"),
        );
    }

    fn check_not_idle(&mut self, write: &str) {
        let is_idle = self.checks.idle_reads.is_some();
        self.check("a settled cluster is not written to", require!(!is_idle, "{write}"));
    }

    pub(crate) fn check_kubernetes_write(&mut self, process: u32, Written { kind, before, after }: &Written) {
        match kind {
            Kind::Leases => return self.follow_lease(process, after),
            Kind::Nodes => self.check_node_write(before, after),
            _ => self.check_service_write(before, after),
        }
        self.check_not_idle(&format!("{kind:?} {}", name(before)));
    }

    /// A replica on another machine takes the Lease while this one is paused, and then goes.
    pub(crate) fn take_the_lease(&mut self) {
        const LEASE: &str = "cloud-controller-manager";
        self.kubernetes.edit(Kind::Leases, LEASE, |lease| lease["spec"]["holderIdentity"] = "elsewhere".into());
        let process = self.checks.register_process();
        if let Some(lease) = self.kubernetes.get(Kind::Leases, LEASE).cloned() {
            self.follow_lease(process, &lease);
        }
    }

    fn follow_lease(&mut self, process: u32, lease: &Value) {
        let leader = (lease["spec"]["holderIdentity"] != "").then_some(process);
        // A new leader does not know what the one before has spent.
        if self.checks.leader.is_some() && self.checks.leader != leader {
            self.checks.is_quota_shared = true;
            self.record_restart();
        }
        self.checks.leader = leader;
    }

    fn check_node_write(&mut self, before: &Value, after: &Value) {
        let node = name(before);
        let Some(machine) = self.machine(node) else { return };
        let Machine { power, power_changed_at, made_at, has_registered, .. } = *machine;
        if after.is_null() {
            let is_live = machine.exists() && (has_registered || made_at.elapsed() > STALENESS);
            return self.check("no live Node is deleted", require!(!is_live, "{node} is {power:?}"));
        }
        let provider_id = &after["spec"]["providerID"];
        let is_right = provider_id.is_null() || *provider_id == machine.vm.provider_id();
        self.check("a Node gets its own provider ID", require!(is_right, "{after}"));
        if has_taint(after, SHUTDOWN) && !has_taint(before, SHUTDOWN) {
            let may_be_down = power != Power::Running || power_changed_at.elapsed() < STALENESS;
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
        let service = name(before);
        let finalizers = |service: &Value| items(&service["metadata"]["finalizers"]).len();
        if finalizers(after) < finalizers(before) {
            self.record_release();
            let is_wanted = self.specs.contains_key(service);
            self.check("a Service that is wanted keeps its finalizer", require!(!is_wanted, "{service}"));
            if self.checks.is_wrong_cluster {
                self.check("the wrong cluster changes nothing", Err(format!("{service} loses its finalizer")));
            }
        }
        self.check_status_keeps_addresses(before, after);
        let Some(spec) = self.specs.get(service) else { return };
        if !spec.is_unchanged || spec.typo.is_some() || published(before) == published(after) {
            return;
        }
        // What a Service takes over from an orphan may have been broken before the Service came.
        let takes_over = published(after).iter().any(|address| self.checks.orphans.addresses.contains(address));
        let is_intact = self
            .checks
            .damaged_at
            .is_none_or(|damaged_at| damaged_at < spec.changed_at && !(takes_over && damaged_at.elapsed() < MAX_DRIFT));
        let verdict = if is_intact { Network::read(&self.azure).serves(after, spec) } else { Ok(()) };
        self.check("an address is published once it works", verdict.map_err(|why| format!("{service}: {why}")));
    }

    /// The machines to which nothing has happened lately, with their Nodes.
    fn steady_nodes(&self) -> impl Iterator<Item = (&Machine, &Value)> {
        let steady = self.machines.iter().filter(|machine| machine.exists() && machine.changed_at.elapsed() > STEADY);
        steady.filter_map(|machine| Some((machine, self.kubernetes.get(Kind::Nodes, &machine.vm.node_name)?)))
    }

    /// The addresses of the steady Nodes that belong in pools.
    fn steady_members(&self) -> BTreeSet<IpAddr> {
        let members = self.steady_nodes().filter(|(machine, node)| {
            node["metadata"]["labels"][EXCLUDED].is_null() && !self.autoscaler.leaving.contains(&machine.vm.node_name)
        });
        members.flat_map(|(machine, _)| machine.vm.addresses.iter().copied()).collect()
    }

    pub(crate) fn snapshot_before(&self, path: &str, existed_when_sent: bool) -> Before {
        let existed = !self.azure.get(path).is_null();
        // A request for a token is no write, and a new public IP can neither break nor open anything.
        let is_harmless = !path.starts_with("/subscriptions/") || (!existed && path.contains("/publicIPAddresses/"));
        Before { existed: existed && existed_when_sent, snapshot: (!is_harmless).then(|| self.snapshot()) }
    }

    fn snapshot(&self) -> Snapshot {
        let network = Network::read(&self.azure);
        let steady_members = self.steady_members();
        let mut served_services = BTreeSet::new();
        let mut pools = BTreeSet::new();
        for (name, spec) in self.specs.iter().filter(|(_, spec)| spec.changed_at.elapsed() > STEADY) {
            let Some(service) = self.kubernetes.get(Kind::Services, name) else { continue };
            // A Service with a mistyped range is rightly shut, also after someone has broken its deny rule.
            let may_be_shut = spec.typo.as_ref().is_some_and(Typo::is_in_sources);
            let may_move = spec.borrowed.is_some() || self.checks.history.is_move_delayed(name);
            if !may_move && !may_be_shut && network.provides(service, spec).is_ok() {
                served_services.insert(name.clone());
                let listener = |address| network.listener(address, spec, spec.ports[0].port);
                pools.extend(published(service).into_iter().filter_map(listener).map(|one| one.pool_id().to_owned()));
            }
        }
        let keeps_members = match self.layout.pool_type {
            PoolType::Nic => true,
            // An Azure that empties the pools at each write of their load balancer leaves no way to keep members.
            PoolType::Ip => self.layout.parent_put != ParentPut::Clears,
            // Nodes move between load balancers.
            PoolType::IpOnSeveralLoadBalancers => false,
        };
        let mut members = BTreeSet::new();
        if keeps_members {
            for pool in pools {
                let steady =
                    self.azure.pool_members(&pool).into_iter().filter(|member| steady_members.contains(member));
                members.extend(steady.map(|member| (pool.clone(), member)));
            }
        }
        let routed = self.steady_nodes().filter(|(machine, node)| network.routes(node, &machine.vm.addresses));
        Snapshot {
            served_services,
            routed_nodes: routed.map(|(machine, _)| machine.vm.node_name.clone()).collect(),
            members,
            exposures: self.exposures(&network, &steady_members),
            network,
        }
    }

    pub(crate) fn check_azure_write(&mut self, call: &Call, before: &Before) {
        let write = format!("{} {}", call.method, call.path);
        self.check_not_idle(&write);
        if self.checks.is_wrong_cluster {
            let is_of_routes = call.shape.starts_with("routetables");
            self.check("the wrong cluster changes nothing", require!(is_of_routes, "{write}"));
        }
        let lacks_etag = self.layout.is_azure_stack && call.path.contains("/Microsoft.Compute/");
        // Azure may ignore `If-None-Match`, so no precondition protects the write that makes a resource.
        let seems_new = call.method == Method::PUT && (!before.existed || self.had_false_404(&call.path));
        // A deletion of VMs names them, and depends on nothing else that was read.
        let deletes_vms = call.method == Method::POST && call.path.contains("/virtualMachineScaleSets/");
        self.check(
            "every change is conditional",
            require!(seems_new || deletes_vms || lacks_etag || call.headers.contains_key("if-match"), "{write}"),
        );
        let Some(before) = &before.snapshot else { return };
        if call.status >= 400 {
            return;
        }
        if call.path.contains("/Microsoft.Compute/") {
            self.check_scale_sets(&write);
        }
        self.checks.orphans.note_last_frontends(&before.network);
        let after = self.snapshot();
        self.check_nothing_breaks(&write, before, &after);
        self.check_nothing_is_opened(call, &before.exposures, &after.exposures);
        self.follow_open_rules(&after.network);
        self.check_nothing_is_lost(call, &after.network);
        self.hold_served_addresses(&after.network);
        self.checks.orphans.note_adopted_pools(&after.network);
        self.check_foreign_parts(call, &write);
        self.check_a_member_stays_up(&write, &before.network, &after.network);
    }

    fn check_nothing_breaks(&mut self, write: &str, before: &Snapshot, after: &Snapshot) {
        let services = before.served_services.difference(&after.served_services).map(|name| format!("Service {name}"));
        let routes = before.routed_nodes.difference(&after.routed_nodes).map(|node| format!("the routes of {node}"));
        let members = before.members.difference(&after.members).map(|(pool, member)| format!("{member} in {pool}"));
        let broken = services.chain(routes).chain(members).next();
        self.check("no write breaks what works", broken.map_or(Ok(()), |what| Err(format!("{write} breaks {what}"))));
    }

    fn check_foreign_parts(&mut self, call: &Call, write: &str) {
        // Probes and tags go with a load balancer whose last frontend goes. A pool keeps the load balancer.
        if call.method == Method::DELETE && call.shape == "loadbalancers/*" {
            let is_pool = |part: &ForeignPart| matches!(part.child, Some(("backendAddressPools", _)));
            self.foreign_parts.retain(|part| part.resource != call.path || is_pool(part));
        }
        let is_written = |part: &&ForeignPart| {
            let path = format!("{}/", call.path.to_lowercase());
            path.starts_with(&format!("{}/", part.resource.to_lowercase()))
        };
        let is_changed = |part: &&ForeignPart| {
            let document = self.azure.get(&part.resource);
            let held = match &part.child {
                Some((collection, name)) => child(&document, collection, name),
                None => Some(&document),
            };
            !held.is_some_and(|held| contains(held, &part.fields))
        };
        let changed = self.foreign_parts.iter().filter(is_written).find(is_changed);
        self.check("what is not ours is not touched", require!(changed.is_none(), "{write} changes {changed:?}"));
    }
}

//! A Node is drained before its VM is evicted, and only for as long as there is a reason.

use azure_ccm_arm_sim::json::{address, children, linked_name};
use azure_ccm_component::node::{ADMIN_STATE_ANNOTATION, DRAINING_TAINT};
use serde_json::Value;

use super::{Network, require};
use crate::{
    actors::{Machine, Power},
    kubernetes::{Kind, condition, has_taint},
    layout::PoolType,
    world::World,
};

fn members(pool: &Value) -> &[Value] {
    children(pool, "loadBalancerBackendAddresses")
}

fn is_down(member: &Value) -> bool {
    member["properties"]["adminState"] == "Down"
}

fn is_of(member: &Value, machine: &Machine) -> bool {
    address(&member["properties"]["ipAddress"]).is_some_and(|address| machine.vm.addresses.contains(&address))
}

impl Network {
    fn pools(&self) -> impl Iterator<Item = &Value> {
        self.load_balancers.iter().flat_map(|load_balancer| children(load_balancer, "backendAddressPools"))
    }

    fn pools_in_use(&self) -> impl Iterator<Item = &Value> {
        self.load_balancers.iter().flat_map(|load_balancer| {
            let rules = children(load_balancer, "loadBalancingRules");
            let is_used = |pool: &&Value| {
                rules.iter().any(|rule| pool["name"] == linked_name(&rule["properties"]["backendAddressPool"]))
            };
            children(load_balancer, "backendAddressPools").iter().filter(is_used)
        })
    }

    /// The ids of the pools all of whose members are down.
    fn pools_all_down(&self) -> Vec<&Value> {
        let is_all_down = |pool: &&Value| !members(pool).is_empty() && members(pool).iter().all(is_down);
        self.pools().filter(is_all_down).map(|pool| &pool["id"]).collect()
    }
}

impl World {
    pub(super) fn check_a_member_stays_up(&mut self, write: &str, before: &Network, after: &Network) {
        if !self.layout.drains_by_admin_state {
            return;
        }
        let known = before.pools_all_down();
        let pool = after.pools_all_down().into_iter().find(|pool| !known.contains(pool));
        self.check("no pool has every member down", require!(pool.is_none(), "{write} leaves {pool:?} so"));
    }

    pub(crate) fn has_a_member_down(&self) -> bool {
        Network::read(&self.azure).pools().flat_map(members).any(is_down)
    }

    pub(crate) fn check_is_tainted(&mut self, name: &str) {
        let is_tainted = self.kubernetes.get(Kind::Nodes, name).is_some_and(|node| has_taint(node, DRAINING_TAINT));
        self.check("an eviction taints its Node within 3 s", require!(is_tainted, "{name}"));
    }

    /// Among several load balancers, or beside other members that are down, the limits of draining may keep a member up.
    pub(crate) fn check_is_down(&mut self, name: &str) {
        let Some(machine) = self.machine(name) else { return };
        let network = Network::read(&self.azure);
        let has_others_down =
            network.pools().flat_map(members).any(|member| is_down(member) && !is_of(member, machine));
        // A pool that only orphaned rules use is nobody's to drain.
        let has_orphans = !self.checks.orphans.prefixes.is_empty();
        if !self.layout.drains_by_admin_state || self.layout.pool_type != PoolType::Ip || has_others_down || has_orphans
        {
            return;
        }
        let has_it_up = |pool: &&Value| members(pool).iter().any(|member| is_of(member, machine) && !is_down(member));
        let pool = network.pools_in_use().find(has_it_up).map(|pool| &pool["id"]);
        let verdict = require!(pool.is_none(), "{name} is up in {pool:?}");
        self.check("a member is down before its eviction", verdict);
    }

    pub(super) fn drain_is_over(&self, network: &Network, machine: &Machine, node: &Value) -> Result<(), String> {
        require!(machine.notice.is_none(), "it has a scheduled event")?;
        if machine.power != Power::Running {
            return Ok(());
        }
        require!(!has_taint(node, DRAINING_TAINT), "it has the draining taint")?;
        require!(condition(node, "VMEventScheduled") != "True", "it shows a scheduled event")?;
        require!(node["metadata"]["annotations"][ADMIN_STATE_ANNOTATION].is_null(), "it has the record of a drain")?;
        let is_down = network.pools().flat_map(members).any(|member| is_down(member) && is_of(member, machine));
        require!(!is_down, "it is down in a pool")
    }
}

//! NICs, and the rules for joining backend pools, which hold for scale sets too.

use std::collections::{BTreeSet, HashSet};

use serde_json::Value;

use super::{JOINED_POOLS, POOLS, backend_pool::is_ip_based, frontend::FRONTENDS};
use crate::{
    State,
    answer::{Outcome, require},
    json::{carry_over, child, children, children_mut, lower_id, text},
    path::{is_network, last_segment, parent_id},
};

impl State {
    pub(super) fn accept_nic(&mut self, id: &str, old: &Value, new: &mut Value) -> Outcome<()> {
        for field in ["virtualMachine", "macAddress", "primary"] {
            carry_over(&old["properties"], &mut new["properties"], field);
        }
        let mut allocated = HashSet::new();
        for configuration in children_mut(new, "ipConfigurations") {
            let name = text(&configuration["name"]).to_owned();
            let properties = &mut configuration["properties"];
            let before = child(old, "ipConfigurations", &name).map(|before| &before["properties"]["privateIPAddress"]);
            if before.is_none() {
                self.check_reference(&properties["subnet"], id)?;
            }
            if properties["privateIPAddress"].is_null() && properties["subnet"].is_object() {
                let own_id = format!("{id}/ipConfigurations/{name}");
                let address = self.private_address(&own_id, properties, before, &allocated)?;
                properties["privateIPAddress"] = address.as_str().into();
                allocated.insert(address);
            }
        }
        self.change_pools(id, children(old, "ipConfigurations"), children(new, "ipConfigurations"))?;
        self.move_public_ips(id, "ipConfigurations", old, new);
        Ok(())
    }

    /// Checks the pools that the IP configurations of a NIC, an instance or a scale set are to be in. Each pool that is
    /// joined or left gives its load balancer a new ETag.
    pub(crate) fn change_pools(&mut self, member: &str, before: &[Value], after: &[Value]) -> Outcome<()> {
        let pools = |configurations: &[Value]| -> BTreeSet<String> {
            configurations
                .iter()
                .flat_map(|configuration| children(configuration, JOINED_POOLS))
                .map(lower_id)
                .collect()
        };
        let before = pools(before);
        let after = pools(after);
        for joined in after.difference(&before) {
            let pool = self.pool(joined);
            require(pool.is_some(), "InvalidResourceReference", &format!("{member}, which names {joined}"))?;
            require(!pool.is_some_and(is_ip_based), "NicInIpBasedBackendPoolNotSupported", last_segment(joined))?;
            self.check_one_load_balancer_of_each_type(member, joined, &after)?;
        }
        for changed in before.symmetric_difference(&after) {
            self.store.touch(parent_id(changed));
        }
        Ok(())
    }

    pub(crate) fn pool(&self, id: &str) -> Option<&Value> {
        child(self.store.get(parent_id(id))?, POOLS, last_segment(id))
    }

    /// A NIC may be in one public and one internal load balancer.
    fn check_one_load_balancer_of_each_type(&self, member: &str, joined: &str, all: &BTreeSet<String>) -> Outcome<()> {
        // A load balancer without a frontend is of neither type.
        let is_internal = |pool: &str| {
            let frontend = children(self.store.get(parent_id(pool))?, FRONTENDS).first()?;
            Some(frontend["properties"]["subnet"].is_object())
        };
        let Some(joins_internal) = is_internal(joined) else { return Ok(()) };
        let code = if is_network(member) {
            "NetworkInterfaceUsesMultipleLoadBalancersOfSameType"
        } else {
            "VMScaleSetCannotUseMultipleLoadBalancersOfSameType"
        };
        let mut of_other_load_balancers = all.iter().filter(|other| parent_id(other) != parent_id(joined));
        require(!of_other_load_balancers.any(|other| is_internal(other) == Some(joins_internal)), code, member)
    }
}

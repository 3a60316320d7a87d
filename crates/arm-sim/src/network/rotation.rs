//! Which members of a rule's pool get new connections, as Azure's documentation describes it.
//!
//! `adminState` overrides the [health probe](super::health_probes), but only for a rule that has a probe. Azure does not
//! say when a write takes effect. Here that is when the write's operation ends.

use std::{collections::BTreeSet, net::IpAddr};

use serde_json::{Value, json};

use super::{BACKEND_ADDRESSES, POOLS};
use crate::{
    Call, Sim, State,
    answer::{Answer, Outcome},
    json::{address, child, children, linked_name, lower_id, text},
    path::{last_segment, top_level_id, without_last_segment},
};

pub(super) struct Member<'a> {
    pub(super) address: IpAddr,
    /// Empty if the member has none.
    admin_state: &'a str,
}

/// A member, and whether the rule sends the member new connections.
struct MemberHealth {
    address: IpAddr,
    is_up: bool,
}

impl Sim {
    /// The addresses to which the load-balancing rule with this id sends new connections, in order.
    pub fn members_in_rotation(&self, rule_id: &str) -> Vec<IpAddr> {
        let mut state = self.state.lock();
        state.finish_due_operations();
        let members = state.health_of_rule(rule_id).unwrap_or_default();
        members.iter().filter(|member| member.is_up).map(|member| member.address).collect()
    }
}

impl State {
    /// Answers the POST of a rule's `health`, whose result is fetched from the link in `Location`.
    pub(crate) fn report_rule_health(&mut self, call: &Call) -> Outcome {
        let rule_id = without_last_segment(&call.path);
        let members = self.health_of_rule(rule_id).ok_or_else(|| Answer::not_found(rule_id))?;
        let up = members.iter().filter(|member| member.is_up).count();
        let entry = |member: &MemberHealth| json!({"ipAddress": member.address, "state": if member.is_up { "Up" } else { "Down" }});
        let entries: Value = members.iter().map(entry).collect();
        let report = json!({"up": up, "down": members.len() - up, BACKEND_ADDRESSES: entries});
        Ok(self.operations.answer_with_link(call, report))
    }

    /// A stored load balancer as traffic meets it: without the write that is still running.
    pub(super) fn in_effect<'a>(&'a self, stored: &'a Value) -> &'a Value {
        self.operations.before_running_write(text(&stored["id"])).unwrap_or(stored)
    }

    /// The members of all the pools of a rule, of either kind.
    pub(super) fn members_of_rule<'a>(&self, load_balancer: &'a Value, rule: &Value) -> Vec<Member<'a>> {
        let references = children(rule, POOLS).iter().chain([&rule["properties"]["backendAddressPool"]]);
        let pool_names: BTreeSet<_> = references.map(|reference| linked_name(reference).to_lowercase()).collect();
        let mut members = Vec::new();
        for pool in pool_names.iter().filter_map(|name| child(load_balancer, POOLS, name)) {
            for entry in children(pool, BACKEND_ADDRESSES) {
                let Some(address) = address(&entry["properties"]["ipAddress"]) else { continue };
                members.push(Member { address, admin_state: text(&entry["properties"]["adminState"]) });
            }
            for configuration in self.nic_members(&lower_id(pool)) {
                let Some(address) = address(&configuration["properties"]["privateIPAddress"]) else { continue };
                members.push(Member { address, admin_state: "" });
            }
        }
        members.sort_by_key(|member| member.address);
        members
    }

    /// `None` if no such rule is in effect.
    fn health_of_rule(&self, rule_id: &str) -> Option<Vec<MemberHealth>> {
        let load_balancer = self.in_effect(self.store.get(top_level_id(rule_id))?);
        let rule = child(load_balancer, "loadBalancingRules", last_segment(rule_id))?;
        let probe = &rule["properties"]["probe"];
        let health = |member: Member<'_>| {
            let is_up = match member.admin_state {
                _ if probe.is_null() => true,
                "Up" if self.knobs.obeys_admin_state => true,
                "Down" if self.knobs.obeys_admin_state => false,
                _ => self.is_probed_up(probe, member.address),
            };
            MemberHealth { address: member.address, is_up }
        };
        Some(self.members_of_rule(load_balancer, rule).into_iter().map(health).collect())
    }
}

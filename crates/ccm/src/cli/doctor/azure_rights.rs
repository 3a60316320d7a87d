//! The actions in Azure that the flags and the config call for, and whether the identity in use may perform them.

use std::collections::{BTreeMap, BTreeSet};

use azure_ccm_arm::{GroupId, Kind, Target};
use azure_ccm_config::PoolType;
use serde::Deserialize;

use super::{
    findings::{Findings, Status},
    resources::call,
};
use crate::{
    cli::session::{Caller, Session},
    flags::Controller,
};

pub(super) async fn check(session: &Session, findings: &mut Findings) {
    let context = &session.context;
    for (group, actions) in needed_actions(session) {
        let target = Target::from(group.collection(Kind::Permission));
        let group = group.name;
        let permissions = match context.azure.list(target, &call(), Some::<Permission>).await {
            Ok(permissions) => permissions,
            Err(error) => {
                let message = format!("this Azure identity's rights in {group} cannot be read: {error}");
                findings.warn(message, "Check them by hand against deploy/azure-role.json.");
                continue;
            }
        };
        let is_allowed = |action: &String| permissions.iter().any(|permission| permission.allows(action));
        let lacking: Vec<_> = actions.into_iter().filter(|action| !is_allowed(action)).collect();
        if lacking.is_empty() {
            findings.ok(format!("this Azure identity has the rights that are needed in {group}"));
        } else if session.azure_caller == Caller::Person {
            findings.warn(
                format!(
                    "the controller manager's rights in {group} are not checked, since this runs as the user of az"
                ),
                "To check them, run this where the config's own credential works, without --azure-cli.",
            );
        } else {
            findings.list(
                Status::Failure,
                format!("this Azure identity lacks rights in {group}"),
                lacking,
                "Assign it a role with these there, unless it has them on the resources themselves. Start from deploy/azure-role.json.",
            );
        }
    }
}

fn needed_actions(session: &Session) -> BTreeMap<GroupId, BTreeSet<String>> {
    let context = &session.context;
    let mut needed = BTreeMap::<GroupId, BTreeSet<String>>::new();
    let mut need = |group: &GroupId, kind: &str, verbs: &[&str]| {
        needed.entry(group.clone()).or_default().extend(verbs.iter().map(|verb| format!("Microsoft.{kind}/{verb}")));
    };
    let resources = &context.config.resources;
    let network = |name: &str| GroupId::new(resources.network_subscription_id.as_str(), name);

    let own = &context.machines.own_group;
    need(own, "Compute/virtualMachines", &["read"]);
    need(own, "Compute/virtualMachineScaleSets", &["read", "virtualMachines/read"]);
    need(own, "Network/networkInterfaces", &["read"]);

    if context.flags.runs(Controller::Service) {
        let load_balancers = &network(&resources.load_balancer_resource_group);
        need(load_balancers, "Network/loadBalancers", &["read", "write", "delete"]);
        if context.config.load_balancer.pool_type == PoolType::NodeIpConfiguration {
            need(own, "Compute/virtualMachineScaleSets", &["write", "virtualMachines/write"]);
            need(own, "Network/networkInterfaces", &["write"]);
            need(load_balancers, "Network/loadBalancers", &["backendAddressPools/join/action"]);
        } else {
            need(load_balancers, "Network/loadBalancers", &["backendAddressPools/write"]);
        }
        let public_ips = &network(&resources.resource_group);
        need(public_ips, "Network/publicIPAddresses", &["read", "write", "delete", "join/action"]);
        need(&network(&resources.security_group_resource_group), "Network/networkSecurityGroups", &["read", "write"]);
        need(&network(&resources.vnet_resource_group), "Network/virtualNetworks/subnets", &["read", "join/action"]);
    }
    let has_agent_pools = context.config.autoscaler.deployment.is_some();
    if session.serves_autoscaler && has_agent_pools {
        need(own, "Resources/deployments", &["write", "exportTemplate/action"]);
        for kind in ["Compute/virtualMachines", "Compute/disks", "Network/networkInterfaces"] {
            need(own, kind, &["delete"]);
        }
    } else if session.serves_autoscaler {
        need(own, "Compute/virtualMachineScaleSets", &["write", "delete/action"]);
    }
    if context.flags.runs(Controller::Route) {
        need(&network(&resources.route_table_resource_group), "Network/routeTables", &["read", "write"]);
    }
    needed
}

/// What one of the identity's roles permits.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Permission {
    actions: Vec<String>,
    not_actions: Vec<String>,
}

impl Permission {
    fn allows(&self, action: &str) -> bool {
        let covers = |patterns: &[String]| patterns.iter().any(|pattern| matches(pattern, action));
        covers(&self.actions) && !covers(&self.not_actions)
    }
}

/// In a role's pattern, `*` stands for any text, and case does not matter.
fn matches(pattern: &str, action: &str) -> bool {
    let pattern = pattern.to_lowercase();
    let action = action.to_lowercase();
    let mut pieces = pattern.split('*');
    let first = pieces.next().unwrap_or_default();
    let Some(last) = pieces.next_back() else { return action == first };
    let Some(mut rest) = action.strip_prefix(first) else { return false };
    for piece in pieces {
        let Some((_, after)) = rest.split_once(piece) else { return false };
        rest = after;
    }
    rest.ends_with(last)
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn a_star_stands_for_any_text() {
        let action = "Microsoft.Network/loadBalancers/read";
        for pattern in ["*", "*/read", "microsoft.network/*", "Microsoft.*/load*/read", action] {
            assert!(matches(pattern, action), "{pattern}");
        }
        for pattern in ["*/write", "Microsoft.Network", "Microsoft.Compute/*"] {
            assert!(!matches(pattern, action), "{pattern}");
        }
    }
}

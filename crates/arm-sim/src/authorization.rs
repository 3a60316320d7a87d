//! Role-based access control: the action of each call, and the `join` actions of what a write names.

use http::Method;
use serde_json::{Value, json};

use crate::{
    Call, State,
    answer::{Answer, Outcome},
    json::items,
};

/// The fields that refer to another resource, each with the action of `Microsoft.Network` that the reference needs.
const JOINS: [(&str, &str); 20] = [
    ("applicationGatewayBackendAddressPools", "applicationGateways/backendAddressPools/join"),
    ("applicationSecurityGroups", "applicationSecurityGroups/joinIpConfiguration"),
    ("ddosProtectionPlan", "ddosProtectionPlans/join"),
    ("destinationApplicationSecurityGroups", "applicationSecurityGroups/joinNetworkSecurityRule"),
    ("gatewayLoadBalancer", "loadBalancers/frontendIPConfigurations/join"),
    ("healthProbe", "loadBalancers/probes/join"),
    ("loadBalancerBackendAddressPools", "loadBalancers/backendAddressPools/join"),
    ("loadBalancerFrontendIpConfigurations", "loadBalancers/frontendIPConfigurations/join"),
    ("loadBalancerInboundNatPools", "loadBalancers/inboundNatPools/join"),
    ("loadBalancerInboundNatRules", "loadBalancers/inboundNatRules/join"),
    ("natGateway", "natGateways/join"),
    ("networkIntentPolicies", "networkIntentPolicies/join"),
    ("networkSecurityGroup", "networkSecurityGroups/join"),
    ("pool", "networkManagers/ipamPools/associateResourcesToPool"),
    ("publicIPAddress", "publicIPAddresses/join"),
    ("publicIPPrefix", "publicIPPrefixes/join"),
    ("routeTable", "routeTables/join"),
    ("serviceEndpointPolicies", "serviceEndpointPolicies/join"),
    ("sourceApplicationSecurityGroups", "applicationSecurityGroups/joinNetworkSecurityRule"),
    ("subnet", "virtualNetworks/subnets/join"),
];
/// The action for an IP-based pool, which names a virtual network.
const VNET_JOIN: (&str, &str) = ("virtualNetwork", "virtualNetworks/joinLoadBalancer");

impl State {
    pub(crate) fn check_role(&self, call: &Call) -> Outcome<()> {
        let Some(role) = &self.knobs.role else { return Ok(()) };
        // Anyone may read a provider's description and their own permissions.
        if matches!(call.shape.as_str(), "" | "permissions") {
            return Ok(());
        }
        let require_action = |action: &str, code: &str| {
            if role.iter().any(|pattern| matches(pattern, action)) {
                return Ok(());
            }
            Err(Answer::error(403, code, format!("The client may not perform '{action}' for '{}'.", call.path)))
        };
        require_action(&own_action(call), "AuthorizationFailed")?;
        let mut joins = Vec::new();
        collect_joins(&call.body, &mut joins);
        joins.iter().try_for_each(|action| require_action(action, "LinkedAuthorizationFailed"))
    }

    pub(crate) fn list_permissions(&self) -> Answer {
        let actions = self.knobs.role.clone().unwrap_or_else(|| vec!["*".into()]);
        Answer::json(200, &json!({"value": [{"actions": actions, "notActions": self.knobs.denied_actions}]}))
    }
}

fn own_action(call: &Call) -> String {
    let verb = match call.method {
        Method::GET => "read",
        Method::DELETE => "delete",
        Method::POST => "action",
        _ => "write",
    };
    format!("{}/{}/{verb}", call.provider(), call.shape.replace("/*", ""))
}

fn collect_joins(value: &Value, actions: &mut Vec<String>) {
    for item in items(value) {
        collect_joins(item, actions);
    }
    for (field, value) in value.as_object().into_iter().flatten() {
        let is_reference = value["id"].is_string() || value[0]["id"].is_string();
        match JOINS.iter().chain([&VNET_JOIN]).find(|(known, _)| known.eq_ignore_ascii_case(field)) {
            Some((_, action)) if is_reference => actions.push(format!("Microsoft.Network/{action}/action")),
            _ => collect_joins(value, actions),
        }
    }
}

/// Whether an action matches a role's pattern, in which `*` stands for any text.
fn matches(pattern: &str, action: &str) -> bool {
    let Some((before, after)) = pattern.split_once('*') else { return pattern.eq_ignore_ascii_case(action) };
    let has_prefix = action.get(..before.len()).is_some_and(|start| start.eq_ignore_ascii_case(before));
    has_prefix && (before.len()..=action.len()).filter_map(|index| action.get(index..)).any(|rest| matches(after, rest))
}

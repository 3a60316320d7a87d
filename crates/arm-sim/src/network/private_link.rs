//! Private link services.

use serde_json::Value;

use super::{POOLS, backend_pool::is_ip_based, frontend::FRONTENDS, reference};
use crate::{
    State,
    answer::{Outcome, require},
    json::{child, children, children_mut, items, lower_id, retain, text},
    path::{last_segment, parent_id},
};

pub(super) const LINKED_FRONTENDS: &str = "loadBalancerFrontendIpConfigurations";
const CONNECTIONS: &str = "privateEndpointConnections";

impl State {
    pub(super) fn accept_private_link_service(&self, id: &str, old: &Value, new: &mut Value) -> Outcome<()> {
        // Only subscriptions with a preview feature may name a destination in place of a frontend.
        require(new["properties"]["destinationIPAddress"].is_null(), "PrivateLinkServiceUdrIsDisabled", id)?;
        for frontend in children_mut(new, LINKED_FRONTENDS) {
            let frontend_id = text(&frontend["id"]);
            let load_balancer = self.store.get(parent_id(frontend_id)).unwrap_or(&Value::Null);
            let exists = child(load_balancer, FRONTENDS, last_segment(frontend_id)).is_some();
            require(exists, "InvalidResourceReference", id)?;
            let has_ip_members = children(load_balancer, POOLS).iter().any(is_ip_based);
            require(!has_ip_members, "PrivateLinkServiceIsNotSupportedForIPBasedLoadBalancer", id)?;
            *frontend = reference(frontend_id);
        }
        for configuration in children(new, "ipConfigurations") {
            let subnet = self.store.get(&lower_id(&configuration["properties"]["subnet"])).unwrap_or(&Value::Null);
            let is_allowed = subnet["properties"]["privateLinkServiceNetworkPolicies"] == "Disabled";
            require(is_allowed, "PrivateLinkServiceCannotBeCreatedInSubnetThatHasNetworkPoliciesEnabled", id)?;
        }
        let alias = format!("{}.0000.{}.azure.privatelinkservice", last_segment(id), text(&new["location"]));
        new["properties"]["alias"] = old["properties"].get("alias").cloned().unwrap_or(alias.into());
        new["properties"][CONNECTIONS] = children(old, CONNECTIONS).into();
        Ok(())
    }

    pub(super) fn delete_private_endpoint_connection(&mut self, id: &str) {
        self.store.edit(parent_id(id), |service| {
            retain(&mut service["properties"][CONNECTIONS], |connection| lower_id(connection) != id.to_lowercase());
        });
    }

    pub(super) fn has_private_link_service(&self, frontend: &Value) -> bool {
        let services = self.store.of_type("privateLinkServices");
        let mut linked = services.flat_map(|service| items(&service["properties"][LINKED_FRONTENDS]));
        linked.any(|linked| lower_id(linked) == lower_id(frontend))
    }
}

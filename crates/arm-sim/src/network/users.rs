//! The read-only lists in which a subnet and a route table name the resources that use them.
//!
//! A list is worked out for each answer. What a stored document has in that field stands for users that the simulator
//! does not have, and is shown too.

use std::collections::HashSet;

use serde_json::Value;

use super::{frontend::FRONTENDS, reference};
use crate::{
    State,
    json::{children, lower_id, push, text},
    path::shape,
};

/// The property in which the resource `id` lists its users, if it is a subnet or a route table.
pub fn users_field(id: &str) -> Option<&'static str> {
    match shape(id).as_str() {
        "virtualnetworks/*/subnets/*" => Some("ipConfigurations"),
        "routetables/*" => Some("subnets"),
        _ => None,
    }
}

impl State {
    /// Completes the list of users in a document that is about to be sent.
    pub(crate) fn show_users(&self, document: &mut Value) {
        let id = lower_id(document);
        let Some(field) = users_field(&id) else { return };
        let users = if field == "subnets" { self.users_of_route_table(&id) } else { self.users_of_subnet(&id) };
        let stored: HashSet<_> = children(document, field).iter().map(lower_id).collect();
        for user in users.into_iter().filter(|user| !stored.contains(&user.to_lowercase())) {
            push(&mut document["properties"][field], reference(user));
        }
    }

    /// The IP configurations of NICs, and the frontends of internal load balancers. A GET gives their ids partly in upper case.
    fn users_of_subnet(&self, id: &str) -> Vec<String> {
        let of_nics = self.store.of_type("networkInterfaces").flat_map(|nic| children(nic, "ipConfigurations"));
        let frontends = self.store.of_type("loadBalancers").flat_map(|found| children(found, FRONTENDS));
        let users = of_nics.chain(frontends).filter(|user| lower_id(&user["properties"]["subnet"]) == id);
        users.map(|user| text(&user["id"]).to_uppercase()).collect()
    }

    fn users_of_route_table(&self, id: &str) -> Vec<String> {
        let users = self.store.of_type("subnets").filter(|subnet| lower_id(&subnet["properties"]["routeTable"]) == id);
        users.map(|user| text(&user["id"]).to_owned()).collect()
    }
}

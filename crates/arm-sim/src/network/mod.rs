//! `Microsoft.Network`: a PUT replaces the whole document, fills in defaults and checks references.

mod backend_pool;
mod defaults;
mod frontend;
mod health_probes;
mod load_balancer;
mod load_balancer_rules;
mod nic;
mod nsg;
mod private_link;
mod public_ip;
mod rotation;
mod users;

use std::collections::HashSet;

use http::Method;
use serde_json::{Value, json};

pub(crate) use self::{
    backend_pool::{BACKEND_ADDRESSES, JOINED_POOLS, POOLS, is_nic_member},
    defaults::fill_defaults,
    health_probes::HealthProbes,
};
pub use self::{
    health_probes::{ProbeAnswer, ProbeRequest},
    users::users_field,
};
use crate::{
    Call, ImmediateSuccess, State,
    answer::{Answer, Outcome, require},
    json::{carry_over, child, children, children_mut, items, push, retain, text},
    names_and_tags::check_network_name,
    path::{embedded_collection, last_segment, shape},
    store::CHILD_COLLECTIONS,
};

impl State {
    /// `old` is the stored document that the write changes, or null.
    pub(crate) fn write_network(&mut self, call: &Call, old: &Value) -> Outcome<()> {
        match (&call.method, embedded_collection(&call.shape)) {
            (&Method::DELETE, Some("privateEndpointConnections")) => {
                self.delete_private_endpoint_connection(&call.path);
                Ok(())
            }
            (&Method::PUT | &Method::DELETE, Some(collection)) => self.write_child(call, collection, old),
            (&Method::PUT, None) if call.shape.ends_with('*') => self.put_resource(call, old),
            (&Method::DELETE, None) => self.delete_resource(call, old),
            _ => Err(Answer::not_simulated()),
        }?;
        // The API versions of 2019 and most of 2020 show a private IP version on public frontends too.
        let api_version = call.parameter("api-version").unwrap_or_default();
        if call.shape.starts_with("loadbalancers/") && ("2019".."2020-11").contains(&api_version) {
            self.store.edit(&call.top_level_id(), defaults::fill_frontend_versions);
        }
        Ok(())
    }

    /// Whether the operation of a write, which has been applied, ends before the write is answered.
    pub(crate) fn succeeds_immediately(&self, call: &Call, old: &Value) -> bool {
        if !call.is_to_network() || call.method != Method::PUT {
            return false;
        }
        let is_load_balancer = call.shape == "loadbalancers/*";
        match self.knobs.immediate_success {
            ImmediateSuccess::AsRecorded => is_load_balancer && self.needs_no_programming(&call.path, old),
            ImmediateSuccess::LoadBalancers => is_load_balancer,
            ImmediateSuccess::Always => true,
            ImmediateSuccess::Never => false,
        }
    }

    fn put_resource(&mut self, call: &Call, old: &Value) -> Outcome<()> {
        if old.is_null() {
            check_network_name(last_segment(&call.path), &call.path)?;
        }
        require(call.body["location"].is_string() || call.shape.contains("subnets"), "LocationRequired", &call.path)?;
        let mut new = call.body.clone();
        new["name"] = last_segment(&call.path).into();
        check_structure(&call.path, &new)?;
        if let Some(field) = users_field(&call.path) {
            carry_over(&old["properties"], &mut new["properties"], field);
        }
        match call.shape.as_str() {
            "loadbalancers/*" => self.put_load_balancer(&call.path, old, new),
            "virtualnetworks/*" => self.put_virtual_network(&call.path, old, new),
            _ => self.replace(&call.path, old, new),
        }
    }

    /// Writes or deletes one child, which comes to a write of the parent's whole document.
    fn write_child(&mut self, call: &Call, collection: &str, old: &Value) -> Outcome<()> {
        let name = last_segment(&call.path);
        let is_target = |child: &Value| text(&child["name"]).eq_ignore_ascii_case(name);
        let mut parent = old.clone();
        if call.method == Method::DELETE {
            retain(&mut parent["properties"][collection], |child| !is_target(child));
            return self.replace(&call.top_level_id(), old, parent);
        }
        check_structure(&call.path, &call.body)?;
        let mut sent = call.body.clone();
        sent["name"] = name.into();
        if collection == POOLS {
            self.accept_sent_members(&call.path, &mut sent)?;
        }
        match children_mut(&mut parent, collection).iter_mut().find(|child| is_target(child)) {
            Some(existing) => *existing = sent,
            None => push(&mut parent["properties"][collection], sent),
        }
        self.replace(&call.top_level_id(), old, parent)
    }

    /// Checks a whole document, completes it as Azure does, and stores it.
    fn replace(&mut self, id: &str, old: &Value, mut new: Value) -> Outcome<()> {
        check_child_names(id, old, &new)?;
        fill_defaults(id, &mut new);
        match shape(id).as_str() {
            "loadbalancers/*" => self.accept_load_balancer(id, old, &mut new)?,
            "publicipaddresses/*" => self.accept_public_ip(id, old, &mut new)?,
            "networkinterfaces/*" => self.accept_nic(id, old, &mut new)?,
            "privatelinkservices/*" => self.accept_private_link_service(id, old, &mut new)?,
            "networksecuritygroups/*" => nsg::check_rules(children(&new, "securityRules"))?,
            "routetables/*" => self.check_routes(id, children(&new, "routes"))?,
            _ => {}
        }
        defaults::drop_fields(&self.knobs.dropped_fields, id, &mut new);
        self.store.put(id, new, "Updating");
        Ok(())
    }

    fn delete_resource(&mut self, call: &Call, old: &Value) -> Outcome<()> {
        let id = &call.path;
        let properties = &old["properties"];
        match call.shape.as_str() {
            "loadbalancers/*" => self.release_load_balancer(id, old)?,
            "publicipaddresses/*" => {
                require(properties["ipConfiguration"].is_null(), "PublicIPAddressCannotBeDeleted", id)?;
            }
            "privatelinkservices/*" => {
                let code = "PrivateLinkServiceWithPrivateEndpointConnectionsCannotBeDeleted";
                require(items(&properties["privateEndpointConnections"]).is_empty(), code, id)?;
            }
            "networkinterfaces/*" => self.move_public_ips(id, "ipConfigurations", old, &Value::Null),
            _ => {}
        }
        self.store.remove(id);
        Ok(())
    }

    /// Subnets are stored as documents of their own.
    fn put_virtual_network(&mut self, id: &str, old: &Value, mut new: Value) -> Outcome<()> {
        let subnets = new["properties"]["subnets"].take();
        self.replace(id, old, new)?;
        for mut subnet in items(&subnets).iter().filter(|subnet| subnet.is_object()).cloned() {
            let subnet_id = format!("{id}/subnets/{}", text(&subnet["name"]));
            fill_defaults(&subnet_id, &mut subnet);
            self.store.put(&subnet_id, subnet, "Succeeded");
        }
        Ok(())
    }

    fn check_routes(&self, table_id: &str, routes: &[Value]) -> Outcome<()> {
        require(routes.len() <= self.knobs.max_routes, "RouteCountLimitReached", table_id)?;
        let prefixes: HashSet<_> = routes.iter().map(|route| text(&route["properties"]["addressPrefix"])).collect();
        require(prefixes.len() == routes.len(), "RouteConflict", table_id)
    }

    /// Refuses a reference, by the resource `user`, to a resource that is missing, failed or still being written.
    fn check_reference(&self, reference: &Value, user: &str) -> Outcome<()> {
        const NOT_PROVISIONED: &str = "ReferencedResourceNotProvisioned";
        let Some(id) = reference["id"].as_str() else { return Ok(()) };
        let message = |state: &str| format!("Resource {id} used by resource {user} is {state}.");
        match self.store.get(id).map(|target| text(&target["properties"]["provisioningState"])) {
            None => Err(Answer::error(400, "InvalidResourceReference", message("missing"))),
            Some("Failed") => Err(Answer::error(400, NOT_PROVISIONED, message("in Failed state"))),
            Some("Updating") if self.knobs.busy_reference_is_bad_request => {
                Err(Answer::error(400, NOT_PROVISIONED, message("in Updating state")))
            }
            Some("Updating") => Err(Answer::retryable(NOT_PROVISIONED, &message("in Updating state"))),
            Some(_) => Ok(()),
        }
    }
}

/// Refuses a body in which something that must be an object is not one.
fn check_structure(id: &str, document: &Value) -> Outcome<()> {
    let is_object_or_absent = |value: &Value| value.is_object() || value.is_null();
    let is_sound = document.is_object()
        && ["properties", "sku", "tags"].iter().all(|field| is_object_or_absent(&document[field]))
        && is_object_or_absent(&document["properties"]["dnsSettings"]);
    require(is_sound, "InvalidRequestFormat", id)?;
    let collections = CHILD_COLLECTIONS.into_iter().chain([BACKEND_ADDRESSES, "subnets"]);
    collections.flat_map(|collection| children(document, collection)).try_for_each(|child| check_structure(id, child))
}

fn check_child_names(id: &str, old: &Value, new: &Value) -> Outcome<()> {
    for collection in CHILD_COLLECTIONS {
        let mut names = HashSet::new();
        for name in children(new, collection).iter().map(|child| text(&child["name"])) {
            let child_id = format!("{id}/{collection}/{name}");
            require(names.insert(name.to_lowercase()), "DuplicateResourceName", &child_id)?;
            // A child that a test has stored unchecked is no fault of this write.
            check_network_name(name, &child_id)
                .or_else(|refusal| child(old, collection, name).map(drop).ok_or(refusal))?;
        }
    }
    Ok(())
}

fn reference(id: impl Into<Value>) -> Value {
    json!({"id": id.into()})
}

//! GETs of resources and of lists.

use serde_json::{Value, json};

use crate::{
    Call, LOCATION, ResourceState, State,
    answer::{Answer, Outcome},
    compute,
    json::{child, children, text},
    path::{embedded_collection, last_segment, parent_id, top_level_id},
};

impl State {
    pub(crate) fn read(&self, call: &Call) -> Outcome {
        let document = match call.shape.as_str() {
            "" => describe_provider(),
            "locations/*/operations/*" | "locations/*/operationresults/*" => return self.poll(call),
            "permissions" => return Ok(self.list_permissions()),
            "skus" => compute::skus(),
            "virtualmachines/*" | "virtualmachinescalesets/*/virtualmachines/*" => {
                self.show_in_answer(self.read_vm(&call.path)?, call.query.contains_key("$expand"))
            }
            "virtualmachines/*/instanceview" | "virtualmachinescalesets/*/virtualmachines/*/instanceview" => {
                let (vm, _) = call.path.rsplit_once('/').unwrap_or_default();
                self.instance_view(self.read_vm(vm)?)
            }
            shape => match embedded_collection(shape) {
                Some(collection) => self.read_embedded(call, collection)?,
                None if shape.ends_with('*') => self.show_in_answer(self.existing_or_deleting(&call.path)?, false),
                None => self.list(call)?,
            },
        };
        Ok(Answer::json(200, &document))
    }

    pub(crate) fn existing(&self, id: &str) -> Outcome<&Value> {
        self.store.get(id).ok_or_else(|| self.missing(id))
    }

    /// The 404 for a resource whose parent exists.
    pub(crate) fn missing(&self, id: &str) -> Answer {
        if top_level_id(id) == id && !self.compute.is_evicted(id) {
            Answer::not_in_index("ResourceNotFound", id)
        } else {
            Answer::not_found(id)
        }
    }

    fn existing_or_deleting(&self, id: &str) -> Outcome<&Value> {
        self.existing(id).or_else(|missing| self.operations.being_deleted(id).ok_or(missing))
    }

    /// A document with the fields that Azure works out for each read.
    pub(crate) fn show(&self, document: &Value, with_instance_view: bool) -> Value {
        let mut shown = document.clone();
        if with_instance_view {
            shown["properties"]["instanceView"] = self.instance_view(document);
        }
        if shown["properties"]["backendAddressPools"].is_array() {
            self.show_nic_members(&mut shown);
        }
        shown
    }

    /// As [`State::show`], with the users of a subnet or a route table, and the provisioning state that [`ResourceState`] makes a client see.
    fn show_in_answer(&self, document: &Value, with_instance_view: bool) -> Value {
        let mut shown = self.show(document, with_instance_view);
        self.show_users(&mut shown);
        let state = match (self.knobs.resource_state, text(&document["properties"]["provisioningState"])) {
            (ResourceState::Early, "Updating") => "Succeeded",
            (ResourceState::Late(_), "Succeeded") if self.operations.still_shows_updating(text(&document["id"])) => {
                "Updating"
            }
            _ => return shown,
        };
        shown["properties"]["provisioningState"] = state.into();
        shown
    }

    /// Reads one child, or all, from a collection that lies in its parent's document.
    fn read_embedded(&self, call: &Call, collection: &str) -> Outcome<Value> {
        let parent = self.show(self.existing_or_deleting(&call.top_level_id())?, false);
        if !call.shape.ends_with('*') {
            return Ok(json!({"value": children(&parent, collection)}));
        }
        child(&parent, collection, last_segment(&call.path)).cloned().ok_or_else(|| Answer::not_found(&call.path))
    }

    fn list(&self, call: &Call) -> Outcome<Value> {
        let (scope, collection) = call.path.rsplit_once('/').unwrap_or_default();
        let is_top_level = !call.shape.contains('*');
        let scope = if is_top_level { parent_id(scope) } else { scope };
        let mut listed: Vec<_> = self.store.listed(scope, collection, self.knobs.list_lag).collect();
        if is_top_level {
            listed.retain(|document| top_level_id(text(&document["id"])) == document["id"]);
        }
        if !call.shape.ends_with("virtualmachines") {
            return Ok(self.page(call, &listed, |document| self.show_in_answer(document, false)));
        }
        let vms = self.list_vms(call, listed)?;
        Ok(self.page(call, &vms, |vm| self.show_listed_vm(call, vm)))
    }

    fn page(&self, call: &Call, listed: &[&Value], show: impl Fn(&Value) -> Value) -> Value {
        let start: usize = call.parameter("$skiptoken").and_then(|token| token.parse().ok()).unwrap_or(0);
        let end = start.saturating_add(self.knobs.page_size);
        let shown: Vec<_> = listed.iter().take(end).skip(start).map(|document| show(document)).collect();
        let mut page = json!({"value": shown});
        if end < listed.len() {
            let mut query = url::form_urlencoded::Serializer::new(String::new());
            query.extend_pairs(call.query.iter().filter(|(name, _)| *name != "$skiptoken"));
            page["nextLink"] = format!("{}{}?{}&%24skiptoken={end}", call.origin, call.path, query.finish()).into();
        }
        page
    }
}

fn describe_provider() -> Value {
    let mappings = [json!({"location": "East US", "zones": ["2", "1", "3"]})];
    let types = [json!({"resourceType": "virtualMachines", "locations": [LOCATION], "zoneMappings": mappings})];
    json!({"resourceTypes": types})
}

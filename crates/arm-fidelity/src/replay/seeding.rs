//! Brings the simulator into the state in which Azure must have been when it gave an answer.
//!
//! What is seeded is what a recording cannot be expected to explain: that a resource exists, when an operation ends, which
//! addresses and VMs Azure chose, and the tags of the subscription's policies. How Azure answers in that state is not.

use std::{collections::BTreeMap, time::Duration};

use azure_ccm_arm_sim::{
    Collision, ImmediateSuccess,
    json::{items, remove_field, text},
    path::{document_id, last_segment, parent_id, shape, top_level_id, without_last_segment},
};
use serde_json::{Value, json};

use super::mirror::{Mirror, is_transient, nic_members, pools_in};
use crate::recording::{Exchange, on_simulator};

/// Longer than any replay takes, so that an operation ends only when the recording says that it has.
pub(super) const UNTIL_TOLD: Duration = Duration::from_hours(24 * 365);

/// Whether the answer itself had to be used, or why the state cannot be seeded.
pub(super) type Seeded = Result<bool, &'static str>;

impl Mirror {
    /// For an answer of 404 about the resource `id`.
    pub(super) fn seed_absence(&mut self, id: &str, exchange: &Exchange) -> bool {
        let is_provider_404 = exchange.error_code() == "NotFound";
        // ARM's own 404s are about the resource directly in the group, and a provider's about the resource itself.
        let missing = if is_provider_404 { id } else { top_level_id(id) };
        if missing != top_level_id(id) {
            self.ensure_exists(top_level_id(id), json!({}));
        }
        let exists = !self.get(missing).is_null();
        if exists && self.has_unread_change(missing) && exchange.method == "GET" && !self.sim.is_busy(missing) {
            return false;
        }
        let was_known = !exists && self.knows_absent(missing);
        self.remove(missing);
        self.note_absent(missing);
        if is_provider_404 && shape(missing) == "virtualmachines/*" {
            self.sim.evict_vm(missing);
        }
        !was_known
    }

    /// For one document that a GET or a list shows.
    pub(super) fn seed_document(&mut self, recorded: &Value) -> bool {
        let id = text(&recorded["id"]);
        // Power states change without a trace in a recording.
        if let Some(view) = recorded["properties"].get("instanceView") {
            self.sim.import_instance_view(id, view.clone());
        }
        let is_predicted = self.predicts(recorded);
        if !is_transient(recorded) {
            self.sim.finish_operations_on(id);
        }
        if !is_predicted {
            self.adopt(recorded, true);
        }
        self.adopt_nic_members(recorded, !is_predicted);
        self.adopt_unseen_users(recorded);
        !is_predicted
    }

    /// For the stub that the list of a Flexible set's instances shows of a VM.
    pub(super) fn seed_flexible_vm(&mut self, set_id: &str, stub: &Value) {
        self.ensure_exists(set_id, json!({}));
        let mut set = self.sim.get(set_id);
        set["properties"]["orchestrationMode"] = "Flexible".into();
        self.sim.import(set);
        let zones: Vec<_> = items(&stub["zones"]).iter().filter(|zone| zone.is_string()).collect();
        let properties = json!({"virtualMachineScaleSet": {"id": set_id}});
        let vm = json!({"location": stub["location"], "zones": zones, "properties": properties});
        self.ensure_exists(&format!("{}/virtualMachines/{}", parent_id(set_id), text(&stub["name"])), vm);
    }

    /// For a write of the resource `id` that Azure accepted.
    pub(super) fn seed_accepted_write(&mut self, id: &str, exchange: &Exchange) -> bool {
        self.sim.configure(|knobs| {
            let has_ended = exchange.provisioning_state() == "Succeeded";
            knobs.immediate_success = if has_ended { ImmediateSuccess::Always } else { ImmediateSuccess::Never };
            knobs.policy_added_tags = policy_tags(exchange);
        });
        // Clients send back the ETag that they read, which shows whether they have seen something that we have not.
        let sent_etag = &exchange.request["etag"];
        if sent_etag.is_string() && !self.has_etag(id, sent_etag) && !self.has_unread_change(id) {
            self.forget(document_id(id));
        }
        self.sim.finish_operations_on(id);
        for reference in self.references(id, exchange) {
            self.seed_reference(&reference, exchange);
        }
        if top_level_id(id) != id {
            self.ensure_exists(top_level_id(id), json!({}));
        }
        self.seed_named_instances(id, exchange);
        if exchange.method == "DELETE" {
            self.seed_unseen_users_gone(id);
        }
        let is_seeded = self.seed_target(id, exchange);
        // Scale sets add and remove members unseen. That a write keeps those it finds is up to the simulator.
        if pools_in(&exchange.response).iter().any(|pool| nic_members(pool).next().is_some()) {
            self.adopt_nic_members(&exchange.response, is_seeded);
        }
        self.adopt_unseen_users(&exchange.response);
        is_seeded
    }

    /// Has the resource of an accepted write exist or not, as the status shows, unless the recording has shown otherwise.
    fn seed_target(&mut self, id: &str, exchange: &Exchange) -> bool {
        if self.knows(id) && document_id(id) == id && !self.get(id).is_null() {
            return false;
        }
        // The PUT of a disk gets 202, whether the disk is new or not.
        let is_new_disk = exchange.method == "PUT" && exchange.status == 202;
        let existed = !matches!(exchange.status, 201 | 204) && !is_new_disk;
        if !existed {
            self.remove(id);
            return false;
        }
        let is_known =
            if self.get(id).is_null() { self.knows_absent(id) && exchange.method == "PUT" } else { self.knows(id) };
        if is_known {
            return false;
        }
        if !exchange.response["id"].is_string() {
            self.ensure_exists(id, json!({}));
            return false;
        }
        let mut before = exchange.response.clone();
        before["properties"]["provisioningState"] = "Succeeded".into();
        if let Some((_, etag)) = exchange.request_headers.iter().find(|(name, _)| name.eq_ignore_ascii_case("if-match"))
        {
            before["etag"] = etag.as_str().into();
        }
        self.adopt(&before, true);
        true
    }

    /// A resource could be deleted, so those of its users that the recording does not follow must have gone.
    fn seed_unseen_users_gone(&mut self, id: &str) {
        let mut resource = self.get(id);
        for pool in pools_in(&resource) {
            self.adopt_nic_members(&json!({"id": pool["id"]}), false);
        }
        let user = text(&resource["properties"]["ipConfiguration"]["id"]);
        if !user.is_empty() && !self.knows(top_level_id(user)) {
            remove_field(&mut resource["properties"], "ipConfiguration");
            self.sim.import(resource);
        }
    }

    /// The instances that a deletion names must exist.
    fn seed_named_instances(&mut self, set_id: &str, exchange: &Exchange) {
        for instance in items(&exchange.request["instanceIds"]).iter().map(text) {
            if instance == "*" {
                // The recording need not have shown them all, so the capacity that is left cannot be worked out.
                self.forget(set_id);
            } else if instance.parse::<u64>().is_ok() {
                self.ensure_exists(&format!("{set_id}/virtualMachines/{instance}"), json!({}));
            } else {
                self.seed_flexible_vm(set_id, &json!({"name": instance}));
            }
        }
    }

    /// For a write of the resource `id` that Azure refused with a 4xx other than 404.
    pub(super) fn seed_refused_write(&mut self, id: &str, exchange: &Exchange) -> Seeded {
        let message = exchange.response.to_string().to_lowercase();
        let is_named = |reference: &String| {
            let id = reference.to_lowercase();
            message.match_indices(&id).any(|(start, _)| !message[start + id.len()..].starts_with(is_in_name))
        };
        let (named, others): (Vec<_>, Vec<_>) = self.references(id, exchange).into_iter().partition(is_named);
        let is_reference_busy = exchange.has_code("ReferencedResourceNotProvisioned");
        if is_reference_busy && named.is_empty() {
            return Err("cannot be seeded: a resource that the request does not name was being updated");
        }
        let is_state_needed = exchange.is_collision() || exchange.status == 412;
        if exchange.method != "PUT" && !is_state_needed && !self.knows(id) {
            return Err("cannot be seeded: the write of a resource that the recording does not show was refused");
        }
        if is_state_needed || top_level_id(id) != id {
            self.ensure_exists(top_level_id(id), json!({}));
        }
        if is_state_needed && (exchange.method != "PUT" || !self.knows_absent(id) && exchange.status == 412) {
            self.ensure_exists(id, json!({}));
        }
        for reference in &others {
            self.seed_reference(reference, exchange);
        }
        for reference in &named {
            if exchange.error_code() == "InvalidResourceReference" {
                self.remove(reference);
            } else if is_reference_busy {
                self.seed_unprovisioned(reference, exchange, message.contains("failed state"));
            } else {
                self.seed_reference(reference, exchange);
            }
        }
        if exchange.is_collision() {
            let collision = if exchange.status == 409 { Collision::Conflict } else { Collision::RetryableError };
            self.sim.configure(|knobs| knobs.collision = collision);
            self.seed_running_operation(top_level_id(id));
        } else if !named.iter().any(|reference| top_level_id(reference).eq_ignore_ascii_case(top_level_id(id))) {
            self.sim.finish_operations_on(id);
        }
        Ok(false)
    }

    fn seed_unprovisioned(&mut self, reference: &str, exchange: &Exchange, has_failed: bool) {
        self.sim.configure(|knobs| knobs.busy_reference_is_bad_request = exchange.status == 400);
        self.ensure_exists(reference, self.placeholder(reference, exchange));
        if has_failed {
            self.sim.finish_operations_on(reference);
            self.sim.set_provisioning_state(reference, "Failed");
            self.forget(reference);
        } else if !is_transient(&self.get(reference)) {
            self.sim.finish_operations_on(reference);
            self.seed_running_operation(reference);
        }
    }

    /// Parallel calls are recorded in the order of their answers, so the write that was in the way may come later.
    fn seed_running_operation(&mut self, id: &str) {
        if !self.sim.is_busy(id) {
            self.sim.begin_foreign_operation(id, UNTIL_TOLD);
            self.forget(id);
        }
    }

    /// A resource that a request names, and that Azure had no complaint about, exists and is ready.
    fn seed_reference(&mut self, reference: &str, exchange: &Exchange) {
        let placeholder = self.placeholder(reference, exchange);
        if let Some(prefix) = placeholder["properties"]["publicIPPrefix"]["id"].as_str() {
            self.ensure_exists(prefix, json!({}));
        }
        self.ensure_exists(reference, placeholder);
        let is_ready = |mirror: &Self| mirror.get(reference)["properties"]["provisioningState"] == "Succeeded";
        if !is_ready(self) {
            self.sim.finish_operations_on(reference);
        }
        if !is_ready(self) {
            self.sim.set_provisioning_state(document_id(reference), "Succeeded");
            self.forget(document_id(reference));
        }
        if !self.knows(reference)
            && matches!(last_segment(without_last_segment(reference)), "publicIPAddresses" | "subnets")
        {
            // An earlier placeholder may not suit this request.
            self.remove(reference);
            self.ensure_exists(reference, self.placeholder(reference, exchange));
        }
    }

    /// The ids that a write names, but for those in the write's own document, where that is known. The write of a child
    /// names all that its parent does.
    fn references(&self, id: &str, exchange: &Exchange) -> Vec<String> {
        // Only these are looked up by the simulator. Others are read-only, or of kinds that it does not have.
        const LOOKED_UP: [&str; 6] = [
            "disks/*",
            "loadbalancers/*/backendaddresspools/*",
            "loadbalancers/*/frontendipconfigurations/*",
            "publicipaddresses/*",
            "publicipprefixes/*",
            "virtualnetworks/*/subnets/*",
        ];
        let mut ids = Vec::new();
        collect_ids(&exchange.request["properties"], &mut ids);
        if document_id(id) != id {
            collect_ids(&self.get(document_id(id))["properties"], &mut ids);
        }
        ids.retain(|other| LOOKED_UP.contains(&shape(other).as_str()));
        let is_in_unseen_parent = document_id(id) != id && !self.knows(document_id(id));
        if is_in_unseen_parent {
            ids.retain(|other| !other.eq_ignore_ascii_case(id));
        } else {
            ids.retain(|other| !top_level_id(other).eq_ignore_ascii_case(top_level_id(id)));
        }
        ids
    }

    /// A resource that the recording has not shown, such that the request can use it.
    fn placeholder(&self, id: &str, exchange: &Exchange) -> Value {
        match shape(id).as_str() {
            "publicipaddresses/*" => {
                // The SKU must be that of the load balancer, which the write of a child does not send.
                let parent =
                    on_simulator(&exchange.url).map(|url| self.get(top_level_id(url.path()))).unwrap_or_default();
                let user = if exchange.request["sku"].is_object() { &exchange.request } else { &parent };
                let is_basic = matches!(text(&user["sku"]["name"]), "" | "Basic" | "basic");
                json!({"sku": {"name": if is_basic { "Basic" } else { "Standard" }}})
            }
            "virtualnetworks/*/subnets/*" => {
                json!({"properties": {"addressPrefixes": ["0.0.0.0/0", "::/0"], "privateLinkServiceNetworkPolicies": "Disabled"}})
            }
            "loadbalancers/*/frontendipconfigurations/*" => {
                let prefix = format!("{}/publicIPPrefixes/placeholder", parent_id(top_level_id(id)));
                json!({"properties": {"publicIPPrefix": {"id": prefix}}})
            }
            "disks/*" => {
                let attached = items(&exchange.response["properties"]["storageProfile"]["dataDisks"]);
                let entry = attached.iter().find(|entry| text(&entry["managedDisk"]["id"]).eq_ignore_ascii_case(id));
                json!({"sku": {"name": entry.map(|entry| &entry["managedDisk"]["storageAccountType"])}})
            }
            _ => json!({}),
        }
    }

    /// Takes over the values that Azure chose in the answer to a write.
    pub(super) fn adopt_written(&mut self, recorded: &Value) {
        let mut stored = recorded.clone();
        if let Some(Value::Array(disks)) = stored.pointer_mut("/properties/storageProfile/dataDisks") {
            disks.retain(|disk| disk["toBeDetached"] != true);
        }
        self.adopt(&stored, false);
    }
}

fn is_in_name(c: char) -> bool {
    c.is_alphanumeric() || "_-/".contains(c)
}

fn collect_ids(value: &Value, ids: &mut Vec<String>) {
    ids.extend(value["id"].as_str().map(str::to_owned));
    let fields = value.as_object().into_iter().flat_map(|fields| fields.values());
    for part in items(value).iter().chain(fields) {
        collect_ids(part, ids);
    }
}

/// The tags of an answer that the request did not send, which only a policy can have added.
fn policy_tags(exchange: &Exchange) -> BTreeMap<String, String> {
    let tags = exchange.response["tags"].as_object().into_iter().flatten();
    let added = tags.filter(|(name, _)| exchange.request["tags"].get(name).is_none());
    added.map(|(name, value)| (name.clone(), text(value).to_owned())).collect()
}

//! A simulator's copy of what a recording has shown so far, and how far that copy can be trusted.
//!
//! A recording leaves much out: templates make resources, and Azure changes some by itself. The simulator is held to an
//! answer if it knows the resource, and nothing says that someone else has changed the resource since. Otherwise the
//! answer seeds it.

use std::collections::{HashMap, HashSet};

use azure_ccm_arm_sim::{
    Sim,
    json::{child, children, children_mut, items, lower_id, push, retain, text},
    path::{document_id, embedded_collection, group, last_segment, parent_id, shape, top_level_id},
    users_field,
};
use serde_json::{Value, json};

const JOINED_POOLS: &str = "loadBalancerBackendAddressPools";
/// Some recorders replace every GUID with this one, so that an ETag with it tells nothing.
const MASKED_GUID: &str = "00000000-0000-0000-0000-000000000000";

/// What the recording has shown of one stored document.
#[derive(Default)]
struct Shown {
    /// The ETag when the document was last shown. The simulator has another once a replayed write has changed it.
    etag: Value,
    /// Whether the whole document has been shown, and not only `children`.
    is_whole: bool,
    children: HashSet<String>,
}

pub(super) struct Mirror {
    pub(super) sim: Sim,
    /// By the id in lower case. The simulator's other documents are placeholders.
    shown: HashMap<String, Shown>,
    /// The ids that have last been shown to be missing, or have been deleted, in lower case.
    absent: HashSet<String>,
}

pub(super) fn is_transient(document: &Value) -> bool {
    !matches!(text(&document["properties"]["provisioningState"]), "" | "Succeeded" | "Failed" | "Canceled")
}

impl Mirror {
    pub(super) fn new(sim: Sim) -> Self {
        Self { sim, shown: HashMap::new(), absent: HashSet::new() }
    }

    /// The simulator's resource or embedded child, or null.
    pub(super) fn get(&self, id: &str) -> Value {
        let document = self.sim.get(document_id(id));
        match embedded_collection(&shape(id)) {
            Some(collection) => child(&document, collection, last_segment(id)).cloned().unwrap_or_default(),
            None => document,
        }
    }

    /// Whether the simulator's copy, or its lack of one, comes from the recording.
    pub(super) fn knows(&self, id: &str) -> bool {
        let shown = self.shown.get(&document_id(id).to_lowercase());
        shown.is_some_and(|shown| shown.is_whole || shown.children.contains(&id.to_lowercase()))
    }

    pub(super) fn knows_absent(&self, id: &str) -> bool {
        self.absent.contains(&id.to_lowercase())
    }

    /// Whether a replayed write has changed the resource since the recording last showed it.
    pub(super) fn has_unread_change(&self, id: &str) -> bool {
        let document = document_id(id);
        let shown = self.shown.get(&document.to_lowercase());
        let is_changed = shown.is_some_and(|shown| shown.etag != self.sim.get(document)["etag"]);
        self.knows(id) && (is_changed || self.sim.is_busy(id))
    }

    /// Whether a recorded ETag is the one with which the resource was last shown.
    pub(super) fn has_etag(&self, id: &str, etag: &Value) -> bool {
        let shown = self.shown.get(&document_id(id).to_lowercase());
        etag.is_string() && !text(etag).contains(MASKED_GUID) && shown.is_some_and(|shown| shown.etag == *etag)
    }

    /// Whether the simulator must be able to give this recorded document without having seen it.
    pub(super) fn predicts(&self, recorded: &Value) -> bool {
        let id = text(&recorded["id"]);
        let own = self.get(id);
        let has_failed = matches!(text(&recorded["properties"]["provisioningState"]), "Failed" | "Canceled");
        let is_foreign_operation = (is_transient(&own) || is_transient(recorded)) && !self.sim.is_busy(id);
        if !self.knows(id) || has_failed || is_foreign_operation {
            return false;
        }
        self.has_unread_change(id) || self.has_etag(id, &recorded["etag"])
    }

    /// Makes the simulator's copy what a recorded answer shows. With `is_outside_change`, the document's other children
    /// may have changed unseen.
    pub(super) fn adopt(&mut self, recorded: &Value, is_outside_change: bool) {
        let id = text(&recorded["id"]);
        if !id.to_lowercase().starts_with("/subscriptions/") {
            return;
        }
        let has_new_etag = !self.has_etag(id, &recorded["etag"]) && !self.has_unread_change(id);
        self.store(id, recorded.clone());
        self.absent.remove(&id.to_lowercase());
        let shown = self.shown.entry(document_id(id).to_lowercase()).or_default();
        if embedded_collection(&shape(id)).is_none() {
            shown.is_whole = true;
        } else {
            if is_outside_change && has_new_etag {
                *shown = Shown::default();
            }
            shown.children.insert(id.to_lowercase());
        }
        shown.etag = recorded["etag"].clone();
    }

    fn store(&mut self, id: &str, resource: Value) {
        if top_level_id(id) != id {
            self.ensure_exists(top_level_id(id), json!({}));
        }
        let Some(collection) = embedded_collection(&shape(id)) else { return self.sim.import(resource) };
        let mut document = self.sim.get(document_id(id));
        document["etag"] = resource["etag"].clone();
        retain(&mut document["properties"][collection], |other| lower_id(other) != id.to_lowercase());
        push(&mut document["properties"][collection], resource);
        self.sim.import(document);
    }

    /// Makes a placeholder with these fields, unless the simulator has the resource.
    pub(super) fn ensure_exists(&mut self, id: &str, mut placeholder: Value) {
        if !self.get(id).is_null() {
            return;
        }
        placeholder["id"] = id.into();
        placeholder["name"] = last_segment(id).into();
        placeholder["etag"] = "placeholder".into();
        placeholder["properties"]["provisioningState"] = "Succeeded".into();
        self.store(id, placeholder);
        self.shown.remove(&document_id(id).to_lowercase());
        self.absent.remove(&id.to_lowercase());
    }

    /// Removes what the recording shows to be missing.
    pub(super) fn remove(&mut self, id: &str) {
        self.sim.finish_operations_on(id);
        match embedded_collection(&shape(id)) {
            Some(_) if self.get(id).is_null() => {}
            Some(collection) => {
                let mut document = self.sim.get(document_id(id));
                retain(&mut document["properties"][collection], |other| lower_id(other) != id.to_lowercase());
                self.sim.import(document);
                self.forget(document_id(id));
            }
            None => {
                self.sim.remove(id);
                self.forget(id);
            }
        }
    }

    pub(super) fn note_absent(&mut self, id: &str) {
        self.absent.insert(id.to_lowercase());
    }

    /// Stops trusting the copy of a resource and of all beneath it.
    pub(super) fn forget(&mut self, id: &str) {
        let id = id.to_lowercase();
        let is_elsewhere = |held: &String| *held != id && !held.starts_with(&format!("{id}/"));
        self.shown.retain(|held, _| is_elsewhere(held));
        self.absent.retain(is_elsewhere);
    }

    /// Has NICs be in the pools of a recorded load balancer or pool as that document lists them. Unless
    /// `overrides_known_nics`, a NIC that the recording has shown is left to the simulator.
    pub(super) fn adopt_nic_members(&mut self, recorded: &Value, overrides_known_nics: bool) {
        for pool in pools_in(recorded) {
            let wanted: HashSet<_> = nic_members(pool).collect();
            let present: HashSet<_> = nic_members(&self.get(text(&pool["id"]))).collect();
            for member in wanted.symmetric_difference(&present) {
                if overrides_known_nics || !self.knows(parent_id(member)) {
                    self.set_membership(member, &pool["id"], wanted.contains(member));
                }
            }
        }
    }

    /// Has a subnet or a route table list those of its recorded users that the recording has not shown. The others are
    /// left to the simulator.
    pub(super) fn adopt_unseen_users(&mut self, recorded: &Value) {
        let id = text(&recorded["id"]);
        let Some(field) = users_field(id) else { return };
        let mut document = self.sim.get(id);
        if document.is_null() {
            return;
        }
        let unseen = children(recorded, field).iter().filter(|user| !self.knows(text(&user["id"])));
        document["properties"][field] = unseen.cloned().collect();
        self.sim.import(document);
    }

    /// Recorders replace the name of the resource group, but miss it where Azure has put it in capitals, as in a subnet's
    /// list of users. Such a user is moved to the group of the document, if the recording has shown the user there.
    pub(super) fn restore_groups_of_users(&self, recorded: &mut Value) {
        let id = text(&recorded["id"]).to_owned();
        let (Some(field), Some(own_group)) = (users_field(&id), group(&id)) else { return };
        for user in children_mut(recorded, field) {
            let user_id = text(&user["id"]);
            let Some(user_group) = group(user_id).filter(|name| *name == name.to_uppercase()) else { continue };
            let moved = user_id.replacen(&format!("/{user_group}/"), &format!("/{own_group}/"), 1);
            if !self.knows(user_id) && self.knows(&moved) {
                user["id"] = moved.into();
            }
        }
    }

    fn set_membership(&mut self, configuration_id: &str, pool_id: &Value, is_member: bool) {
        let nic_id = parent_id(configuration_id);
        let mut nic = self.sim.get(nic_id);
        if nic.is_null() {
            nic = json!({"id": nic_id, "properties": {"provisioningState": "Succeeded"}});
        }
        if child(&nic, "ipConfigurations", last_segment(configuration_id)).is_none() {
            let configuration = json!({"id": configuration_id, "name": last_segment(configuration_id)});
            push(&mut nic["properties"]["ipConfigurations"], configuration);
        }
        for configuration in children_mut(&mut nic, "ipConfigurations") {
            if lower_id(configuration) == configuration_id {
                let pools = &mut configuration["properties"][JOINED_POOLS];
                retain(pools, |pool| lower_id(pool) != text(pool_id).to_lowercase());
                if is_member {
                    push(pools, json!({"id": pool_id}));
                }
            }
        }
        self.sim.import(nic);
        self.forget(nic_id);
    }
}

/// The pools of a load balancer, or a pool itself.
pub(super) fn pools_in(document: &Value) -> &[Value] {
    match shape(text(&document["id"])).as_str() {
        "loadbalancers/*" => children(document, "backendAddressPools"),
        "loadbalancers/*/backendaddresspools/*" => std::slice::from_ref(document),
        _ => &[],
    }
}

/// The ids of the IP configurations that a pool lists, in lower case.
pub(super) fn nic_members(pool: &Value) -> impl Iterator<Item = String> {
    items(&pool["properties"]["backendIPConfigurations"]).iter().map(lower_id)
}

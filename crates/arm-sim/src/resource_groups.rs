//! Resource groups.

use http::Method;
use serde_json::json;

use crate::{
    Call, SUBSCRIPTION, Sim, State,
    answer::{Answer, Outcome},
};

impl Sim {
    /// Makes a resource group, and its subscription if that is new.
    pub fn add_group(&self, subscription: &str, group: &str) {
        self.state.lock().groups.insert(format!("/subscriptions/{subscription}/resourcegroups/{group}").to_lowercase());
    }

    /// Deletes a resource group of [`SUBSCRIPTION`], with all that the group holds.
    pub fn delete_group(&self, group: &str) {
        self.state.lock().delete_group(&format!("/subscriptions/{SUBSCRIPTION}/resourcegroups/{group}"));
    }

    /// The ids of all resource groups, in lower case.
    pub fn groups(&self) -> Vec<String> {
        self.state.lock().groups.iter().cloned().collect()
    }
}

impl Call {
    pub(crate) fn is_to_group(&self) -> bool {
        self.path == self.group_id() && self.path.to_lowercase().contains("/resourcegroups/")
    }
}

impl State {
    fn delete_group(&mut self, id: &str) {
        self.groups.remove(&id.to_lowercase());
        self.store.remove(id);
    }

    pub(crate) fn serve_group(&mut self, call: &Call) -> Outcome {
        let exists = self.groups.contains(&call.path.to_lowercase());
        let document = json!({"id": call.path, "properties": {"provisioningState": "Succeeded"}});
        match call.method {
            Method::PUT => {
                self.groups.insert(call.path.to_lowercase());
                Ok(Answer::json(if exists { 200 } else { 201 }, &document))
            }
            _ if !exists => Err(Answer::not_in_index("ResourceGroupNotFound", &call.path)),
            Method::GET => Ok(Answer::json(200, &document)),
            Method::DELETE => {
                self.delete_group(&call.path);
                Ok(Answer::empty(202))
            }
            _ => Err(Answer::not_simulated()),
        }
    }
}

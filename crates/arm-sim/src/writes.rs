//! What every write goes through: preconditions, collisions, tags, its resource provider, and the first answer.

use std::sync::Arc;

use http::Method;
use serde_json::{Value, json};

use crate::{
    Call, Fault, IfNoneMatch, State,
    answer::{Answer, Outcome, require},
    json::{child, text},
    names_and_tags::{apply_tag_policies, check_tags},
    operations::AcceptedWrite,
    path::{embedded_collection, last_segment},
};

impl State {
    pub(crate) fn write(&mut self, call: &Call, fault: Option<&Fault>) -> Outcome {
        if call.shape == "deployments/*/exporttemplate" {
            return Ok(self.export_template(call));
        }
        if call.shape == "loadbalancers/*/loadbalancingrules/*/health" {
            return self.report_rule_health(call);
        }
        let document_id = document_id(call);
        let old = Arc::new(self.store.get(&document_id).cloned().unwrap_or_default());
        let existed = !target_in(call, &old).is_null();
        if call.method == Method::DELETE && !existed {
            self.check_collision(call)?;
            return Ok(Answer::empty(204));
        }
        self.check_preconditions(call, &old, existed)?;
        self.check_collision(call)?;
        if call.shape == "loadbalancers/*/migratetoipbased" {
            return self.migrate_to_ip_based(call);
        }
        self.apply(call, &old)?;

        let status = match call.method {
            Method::DELETE | Method::POST => 202,
            _ if call.shape == "disks/*" => 202,
            _ if existed => 200,
            _ => 201,
        };
        let is_immediate = fault.is_none() && self.succeeds_immediately(call, &old);
        let is_network_deletion = call.is_to_network() && self.store.get(&document_id).is_none();
        let deleted_document = is_network_deletion.then(|| as_deleting(Value::clone(&old)));
        let old_document = Arc::clone(&old);
        let write = AcceptedWrite { call, resource: &document_id, fault, is_immediate, old_document, deleted_document };
        let headers = self.begin_operation(write, status);
        Ok(Answer { headers, ..self.first_answer(call, &old, status) })
    }

    fn check_preconditions(&self, call: &Call, document: &Value, exists: bool) -> Outcome<()> {
        let failed = || {
            let message = format!("{} has another ETag.", last_segment(&call.path));
            let mut error = json!({"code": "PreconditionFailed", "message": message});
            if call.is_to_network() {
                error["details"] = json!([{"code": "PreconditionFailedEtagMismatch"}]);
            }
            Err(Answer::json(412, &json!({"error": error})))
        };
        if let Some(wanted) = call.header("if-match") {
            let has_etag = exists || (!document.is_null() && self.knobs.parent_etag_matches_new_pool);
            if !has_etag || (wanted != "*" && wanted != text(&document["etag"])) {
                return failed();
            }
        }
        if call.header("if-none-match") == Some("*") {
            let is_unconfirmed = call.is_to_network() || call.shape == "disks/*";
            let behavior = if is_unconfirmed { self.knobs.if_none_match } else { IfNoneMatch::Honored };
            require(behavior != IfNoneMatch::Refused, "InvalidRequestHeader", "the header If-None-Match")?;
            if behavior == IfNoneMatch::Honored && exists {
                return failed();
            }
        }
        Ok(())
    }

    fn apply(&mut self, call: &Call, old: &Value) -> Outcome<()> {
        let has_body = matches!(call.method, Method::PUT | Method::PATCH);
        require(!has_body || call.body.is_object(), "InvalidRequestFormat", &call.path)?;
        check_tags(&call.path, &call.body)?;
        match call.shape.split('/').next().unwrap_or_default() {
            "virtualmachines" | "virtualmachinescalesets" => self.write_compute(call)?,
            "deployments" => self.write_deployment(call)?,
            "disks" | "storageaccounts" => self.write_storage(call)?,
            _ if call.is_to_network() => self.write_network(call, old)?,
            _ => return Err(Answer::not_simulated()),
        }
        let has_policy = !self.knobs.policy_added_tags.is_empty() || !self.knobs.policy_replaced_tags.is_empty();
        if has_policy && has_body && call.path == call.top_level_id() {
            self.store.edit(&call.path, |document| apply_tag_policies(&self.knobs, document));
        }
        Ok(())
    }

    fn first_answer(&self, call: &Call, old: &Value, status: u16) -> Answer {
        let Some(document) = self.store.get(&document_id(call)) else { return Answer::empty(status) };
        if matches!(call.method, Method::DELETE | Method::POST) {
            return Answer::empty(status);
        }
        let mut shown = self.show(document, false);
        self.show_users(&mut shown);
        crate::storage::show_detaching_disks(old, &mut shown);
        Answer::json(status, target_in(call, &shown))
    }
}

/// The id of the stored document that a write changes: for an action or an embedded child, that of the parent.
fn document_id(call: &Call) -> String {
    if embedded_collection(&call.shape).is_some() {
        call.top_level_id()
    } else if call.shape.ends_with('*') {
        call.path.clone()
    } else {
        call.path.rsplit_once('/').unwrap_or_default().0.to_owned()
    }
}

/// What the call's path names within the stored document, or null.
fn target_in<'a>(call: &Call, document: &'a Value) -> &'a Value {
    match embedded_collection(&call.shape) {
        Some(collection) => child(document, collection, last_segment(&call.path)).unwrap_or(&Value::Null),
        None => document,
    }
}

fn as_deleting(mut document: Value) -> Value {
    document["properties"]["provisioningState"] = "Deleting".into();
    document
}

//! Long-running operations. A write is applied at once and shows as `Updating`. The resource gets its final state, and
//! in Network its final ETag, when the operation ends.

use std::{collections::HashMap, sync::Arc, time::Duration};

use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    Call, Collision, Fault, LOCATION, ResourceState, Sim, State,
    answer::{Answer, Outcome},
    path::{is_network, last_segment, parent_id, shape, top_level_id},
    timing::Timing,
};

/// Stands for the signature of a poll URL, which a client must send back unchanged.
const POLL_SIGNATURE: &str = "poll-signature";
const COLLISION_RETRY_AFTER_SECONDS: u64 = 12;

#[derive(Default)]
pub(crate) struct Operations {
    /// Every operation so far. The index is the operation's id.
    all: Vec<Operation>,
    running: Vec<usize>,
    /// The scale sets that are to get a new ETag, and when.
    etag_changes: Vec<(Instant, String)>,
    /// Until when each resource still shows `Updating`, under [`ResourceState::Late`].
    updating_until: HashMap<String, Instant>,
    /// The results of actions that change nothing, by the last segment of their link.
    results: HashMap<String, Value>,
}

struct Operation {
    /// The id of the document that is written, in lower case.
    resource: String,
    ends_at: Instant,
    will_fail: bool,
    status: Status,
    poll_retry_after: u64,
    /// The document before the write, kept while the operation runs. Null if the write made the resource.
    old_document: Option<Arc<Value>>,
    /// What a GET shows while the resource is being deleted.
    deleted_document: Option<Value>,
    /// The resources of the operations that this one has canceled, such as another subnet of the same virtual network.
    superseded: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    InProgress,
    Succeeded,
    Failed,
    /// A later write has taken the resource over.
    Canceled,
}

/// A write that has been applied to the store.
pub(crate) struct AcceptedWrite<'a> {
    pub(crate) call: &'a Call,
    /// The id of the document that was written.
    pub(crate) resource: &'a str,
    pub(crate) fault: Option<&'a Fault>,
    /// Whether the operation has ended by the time of the answer.
    pub(crate) is_immediate: bool,
    /// The document before the write, or null.
    pub(crate) old_document: Arc<Value>,
    /// The document, if the write deleted a network resource.
    pub(crate) deleted_document: Option<Value>,
}

/// What must not be written twice at once. In Network, that is a resource with all its children.
fn lock_of(resource: &str) -> &str {
    if is_network(resource) { top_level_id(resource) } else { resource }
}

/// The link to an operation, in the collection `operations` or `operationResults`.
fn link(call: &Call, collection: &str, id: &str) -> String {
    let provider = format!("{}{}/providers/{}", call.origin, call.subscription_id(), call.provider());
    format!("{provider}/locations/{LOCATION}/{collection}/{id}?api-version=2025-05-01&s={POLL_SIGNATURE}")
}

impl Operations {
    fn running_on(&self, resource: &str) -> Vec<usize> {
        let resource = resource.to_lowercase();
        let is_on_resource = |index: &usize| lock_of(&self.all[*index].resource) == lock_of(&resource);
        self.running.iter().copied().filter(is_on_resource).collect()
    }

    pub(crate) fn being_deleted(&self, id: &str) -> Option<&Value> {
        let running = self.running.iter().map(|index| &self.all[*index]);
        let mut on_resource = running.filter(|operation| operation.resource.eq_ignore_ascii_case(id));
        on_resource.find_map(|operation| operation.deleted_document.as_ref())
    }

    /// The document as it was before the write that is running on it. `None` if no write is.
    pub(crate) fn before_running_write(&self, id: &str) -> Option<&Value> {
        self.running_on(id).into_iter().find_map(|index| self.all[index].old_document.as_deref())
    }

    /// Accepts an action that changes nothing, with a link from which its `result` can be fetched at once.
    pub(crate) fn answer_with_link(&mut self, call: &Call, result: Value) -> Answer {
        let id = format!("result-{}", self.results.len());
        let location = link(call, "operationResults", &id);
        self.results.insert(id, result);
        Answer::empty(202).with("location", location)
    }

    pub(crate) fn still_shows_updating(&self, id: &str) -> bool {
        self.updating_until.get(&id.to_lowercase()).is_some_and(|until| Instant::now() < *until)
    }

    fn start(&mut self, mut operation: Operation) -> usize {
        for earlier in self.running_on(&operation.resource) {
            operation.superseded.append(&mut self.all[earlier].superseded);
            operation.superseded.push(self.all[earlier].resource.clone());
            self.all[earlier].status = Status::Canceled;
            self.all[earlier].old_document = None;
            self.running.retain(|index| *index != earlier);
        }
        self.running.push(self.all.len());
        self.all.push(operation);
        self.all.len() - 1
    }
}

impl Sim {
    /// Another client begins a write that changes nothing, and keeps the resource `Updating` for `time`.
    pub fn begin_foreign_operation(&self, id: &str, time: Duration) {
        self.set_provisioning_state(id, "Updating");
        self.state.lock().operations.start(Operation {
            resource: id.to_lowercase(),
            ends_at: Instant::now() + time,
            will_fail: false,
            status: Status::InProgress,
            poll_retry_after: 0,
            old_document: None,
            deleted_document: None,
            superseded: Vec::new(),
        });
    }

    /// Ends the operations that are running on a resource now, however long they had to go.
    pub fn finish_operations_on(&self, id: &str) {
        self.state.lock().finish_operations_on(id);
    }

    /// Whether an operation is running on a resource. In Network, one on its parent or a sibling counts too.
    pub fn is_busy(&self, id: &str) -> bool {
        let mut state = self.state.lock();
        state.finish_due_operations();
        !state.operations.running_on(id).is_empty()
    }

    /// Whether every operation has ended.
    pub fn is_idle(&self) -> bool {
        let mut state = self.state.lock();
        state.finish_due_operations();
        state.operations.running.is_empty()
    }
}

impl State {
    /// Refuses the later of two writes of one network resource.
    pub(crate) fn check_collision(&self, call: &Call) -> Outcome<()> {
        if !call.is_to_network() || self.operations.running_on(&call.path).is_empty() {
            return Ok(());
        }
        let message = format!("Another operation is updating {}.", call.top_level_id());
        match self.knobs.collision {
            Collision::RetryableError => Err(Answer::retryable("RetryableErrorDueToAnotherOperation", &message)
                .with("retry-after", COLLISION_RETRY_AFTER_SECONDS)),
            Collision::Conflict => Err(Answer::error(409, "AnotherOperationInProgress", message)),
            Collision::Supersedes => Ok(()),
        }
    }

    /// Begins the operation of a write, and gives the headers with which a client follows the operation.
    pub(crate) fn begin_operation(&mut self, write: AcceptedWrite<'_>, status: u16) -> Vec<(String, String)> {
        let call = write.call;
        let timing = Timing::of(call);
        let duration = match write.fault {
            Some(Fault::SlowOperation(duration)) => *duration,
            _ if self.knobs.recorded_speed => timing.recorded_duration(self.operations.all.len()),
            _ => self.knobs.operation_time,
        };
        let number = self.operations.start(Operation {
            resource: write.resource.to_lowercase(),
            ends_at: Instant::now() + duration,
            will_fail: matches!(write.fault, Some(Fault::FailOperation)),
            status: Status::InProgress,
            poll_retry_after: timing.poll_retry_after,
            old_document: Some(write.old_document),
            deleted_document: write.deleted_document,
            superseded: Vec::new(),
        });
        if write.is_immediate {
            self.finish_operation(number);
            // Only a NIC whose write has ended comes without a link to its operation.
            if call.shape == "networkinterfaces/*" {
                return Vec::new();
            }
        }

        let link = |collection: &str| link(call, collection, &number.to_string());
        let mut headers = vec![("azure-asyncoperation".to_owned(), link("operations"))];
        if status == 202 {
            let location =
                if call.is_to_network() { link("operationResults") } else { link("operations") + "&monitor=true" };
            headers.push(("location".into(), location));
        }
        if self.knobs.retry_after && !write.is_immediate {
            headers.push(("retry-after".into(), timing.first_retry_after.to_string()));
        }
        headers
    }

    pub(crate) fn finish_due_operations(&mut self) {
        let now = Instant::now();
        let Operations { all, running, .. } = &self.operations;
        let due: Vec<_> = running.iter().copied().filter(|index| all[*index].ends_at <= now).collect();
        for index in due {
            self.finish_operation(index);
        }
        for (_, scale_set) in self.operations.etag_changes.extract_if(.., |(at, _)| *at <= now) {
            self.store.touch(&scale_set);
        }
    }

    pub(crate) fn finish_operations_on(&mut self, id: &str) {
        for index in self.operations.running_on(id) {
            self.finish_operation(index);
        }
    }

    fn finish_operation(&mut self, index: usize) {
        self.operations.running.retain(|running| *running != index);
        let operation = &mut self.operations.all[index];
        operation.status = if operation.will_fail { Status::Failed } else { Status::Succeeded };
        operation.old_document = None;
        operation.deleted_document = None;
        let has_failed = operation.will_fail;
        let ended_at = operation.ends_at.min(Instant::now());
        let resource = operation.resource.clone();

        let state = if has_failed { "Failed" } else { "Succeeded" };
        let superseded = std::mem::take(&mut operation.superseded);
        for id in superseded.iter().filter(|id| **id != resource).chain([&resource]) {
            self.store.edit(id, |document| document["properties"]["provisioningState"] = state.into());
        }
        if let ResourceState::Late(lag) = self.knobs.resource_state {
            self.operations.updating_until.insert(resource.clone(), ended_at + lag);
        }
        match shape(&resource).as_str() {
            "publicipaddresses/*" if !has_failed => self.allocate_public_address(&resource),
            "virtualmachinescalesets/*/virtualmachines/*" => {
                if let Some(lag) = self.knobs.scale_set_etag_lag {
                    self.operations.etag_changes.push((ended_at + lag, parent_id(&resource).to_owned()));
                }
            }
            _ => {}
        }
    }

    /// Answers a GET of the link in `Azure-AsyncOperation` or in `Location`.
    pub(crate) fn poll(&self, call: &Call) -> Outcome {
        if let Some(result) = self.operations.results.get(last_segment(&call.path)) {
            return Ok(Answer::json(200, result));
        }
        let operation = last_segment(&call.path).parse().ok().and_then(|index: usize| self.operations.all.get(index));
        let (Some(operation), Some(POLL_SIGNATURE)) = (operation, call.parameter("s")) else {
            return Err(Answer::not_found(&call.path));
        };
        let is_location = call.shape.contains("operationresults") || call.query.contains_key("monitor");
        let answer = match operation.status {
            _ if !is_location => Answer::json(200, &operation.describe()),
            Status::InProgress => Answer::empty(202),
            Status::Succeeded => Answer::empty(if call.is_to_network() { 204 } else { 200 }),
            Status::Failed => Answer::json(500, &operation.describe()),
            Status::Canceled => Answer::json(409, &operation.describe()),
        };
        if operation.status == Status::InProgress && self.knobs.retry_after {
            return Ok(answer.with("retry-after", operation.poll_retry_after));
        }
        Ok(answer)
    }
}

impl Operation {
    fn describe(&self) -> Value {
        match self.status {
            Status::InProgress => json!({"status": "InProgress"}),
            Status::Succeeded => json!({"status": "Succeeded"}),
            Status::Failed => {
                json!({"status": "Failed", "error": {"code": "InternalServerError", "message": "An error occurred."}})
            }
            Status::Canceled if is_network(&self.resource) => {
                let details = [json!({"code": "CanceledAndSupersededDueToAnotherOperation"})];
                json!({"status": "Canceled", "error": {"code": "Canceled", "details": details}})
            }
            Status::Canceled => json!({"status": "Canceled", "error": {"code": "OperationPreempted"}}),
        }
    }
}

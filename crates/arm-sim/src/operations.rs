//! Long-running operations. A write shows at once as `Updating`, and gets its final state and ETag when it ends.

use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    Call, LOCATION, State,
    store::last_segment,
    wire::{Answer, Outcome},
};

#[derive(Default)]
pub(crate) struct Operations {
    all: Vec<Operation>,
    running: Vec<usize>,
    /// Set while a call is served whose operation is to fail.
    pub(crate) doomed: bool,
}

struct Operation {
    resource: String,
    ends: Instant,
    doomed: bool,
    outcome: Value,
}

impl State {
    /// Begins the operation of a write that has been applied to `resource`.
    pub(crate) fn begin_operation(&mut self, call: &Call, resource: &str, origin: &str, answer: Answer) -> Answer {
        let resource = resource.to_lowercase();
        let Operations { all, running, doomed } = &mut self.operations;
        running.retain(|&index| {
            let superseded = all[index].resource == resource;
            if superseded {
                let details = [json!({"code": "CanceledAndSupersededDueToAnotherOperation"})];
                all[index].outcome = json!({"status": "Canceled", "error": {"code": "Canceled", "details": details}});
            }
            !superseded
        });
        let provider = call.path.split('/').nth(6).unwrap_or_default();
        let path = format!("{}/providers/{provider}/locations/{LOCATION}/operations/{}", call.prefix(2), all.len());
        running.push(all.len());
        let ends = Instant::now() + self.knobs.operation_time;
        all.push(Operation { resource, ends, doomed: *doomed, outcome: json!({"status": "InProgress"}) });
        answer.with("azure-asyncoperation", format!("{origin}{path}?api-version=2025-05-01&s=poll-signature"))
    }

    pub(crate) fn finish_operations(&mut self) {
        let Operations { all, running, .. } = &mut self.operations;
        let due: Vec<_> = running.extract_if(.., |index| all[*index].ends <= Instant::now()).collect();
        for index in due {
            let operation = &mut self.operations.all[index];
            let status = if operation.doomed { "Failed" } else { "Succeeded" };
            operation.outcome = json!({"status": status});
            if operation.doomed {
                operation.outcome["error"] = json!({"code": "InternalServerError", "message": "An error occurred."});
            }
            let resource = operation.resource.clone();
            self.store.edit(&resource, |document| document["properties"]["provisioningState"] = status.into());
            if status == "Succeeded" && resource.contains("/publicipaddresses/") {
                self.allot_public_address(&resource);
            }
        }
    }

    pub(crate) fn poll(&self, call: &Call) -> Outcome {
        let operation = last_segment(&call.path).parse().ok().and_then(|index: usize| self.operations.all.get(index));
        let operation = operation.filter(|_| call.parameter("s") == Some("poll-signature"));
        operation
            .map(|operation| Answer::json(200, &operation.outcome))
            .ok_or_else(|| Answer::error(404, "NotFound", ""))
    }
}

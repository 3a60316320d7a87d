//! What ARM does for every call before a resource provider sees it: sign-in, limits, rights and scope.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response};

use crate::{
    Call, ConnectionLost, Fault, Sim, State,
    answer::{Answer, Outcome, require},
    azure_stack, rate_limits, timing,
};

const MAX_REQUEST_BYTES: usize = 4 << 20;

impl tower::Service<Request<Bytes>> for Sim {
    type Response = Response<Bytes>;
    type Error = ConnectionLost;
    type Future = Pin<Box<dyn Future<Output = Result<Response<Bytes>, ConnectionLost>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), ConnectionLost>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Bytes>) -> Self::Future {
        Box::pin(self.clone().answer(request))
    }
}

enum Received {
    /// A call to a subscription.
    Call(Box<Call>),
    /// The answer to any other request, such as one for a token.
    Answered(Answer),
}

impl Sim {
    /// Answers at once, for a caller that keeps time and records calls by itself. `spoil` stands in for the injector, and
    /// cannot delay. The call is returned too, if it was to a subscription.
    pub fn answer_now(
        &self,
        request: &Request<Bytes>,
        spoil: impl FnOnce(&Call) -> Option<Fault>,
    ) -> (Option<Call>, Result<Response<Bytes>, ConnectionLost>) {
        let mut call = match self.receive(request) {
            Received::Call(call) => *call,
            Received::Answered(answer) => return (None, Ok(answer.into_response())),
        };
        let fault = spoil(&call);
        let answer = self.state.lock().serve(&mut call, fault);
        call.status = answer.as_ref().map_or(0, |answer| answer.status);
        (Some(call), answer.map(Answer::into_response).ok_or(ConnectionLost))
    }

    pub(crate) async fn answer(self, request: Request<Bytes>) -> Result<Response<Bytes>, ConnectionLost> {
        let one_way = self.latency(&request) / 2;
        tokio::time::sleep(one_way).await;
        let mut call = match self.receive(&request) {
            Received::Call(call) => *call,
            Received::Answered(answer) => return Ok(answer.into_response()),
        };
        let fault = self.state.lock().faults.injected(&call);
        if let Some(Fault::Delay(delay)) = fault {
            tokio::time::sleep(delay).await;
            call.at += delay;
        }
        let answer = self.state.lock().serve_and_record(call, fault);
        tokio::time::sleep(one_way).await;
        answer.map(Answer::into_response).ok_or(ConnectionLost)
    }

    fn latency(&self, request: &Request<Bytes>) -> Duration {
        let knobs = &self.state.lock().knobs;
        if knobs.recorded_speed { timing::recorded_latency(request) } else { knobs.latency }
    }

    fn receive(&self, request: &Request<Bytes>) -> Received {
        let mut call = Call::new(request);
        if !call.path.to_lowercase().starts_with("/subscriptions/") {
            let mut state = self.state.lock();
            let answer = state.answer_registry(request, &call);
            return Received::Answered(answer.unwrap_or_else(|| state.answer_identity(request, &call)));
        }
        call.policy = rate_limits::policy(&call);
        Received::Call(Box::new(call))
    }
}

impl State {
    fn serve_and_record(&mut self, mut call: Call, fault: Option<Fault>) -> Option<Answer> {
        let answer = self.serve(&mut call, fault);
        call.status = answer.as_ref().map_or(0, |answer| answer.status);
        self.calls.push(call);
        Some(answer?.with("x-ms-correlation-request-id", format!("correlation-{}", self.calls.len())))
    }

    /// `None` stands for a dropped connection.
    fn serve(&mut self, call: &mut Call, fault: Option<Fault>) -> Option<Answer> {
        self.finish_due_operations();
        if !self.is_signed_in(call) {
            return Some(Answer::error(401, "InvalidAuthenticationToken", "The access token is not valid."));
        }
        let limit_headers = match self.rate_limits.admit(call, self.knobs.older_windows) {
            Ok(headers) => headers,
            Err(refusal) => {
                call.throttled = true;
                return Some(refusal);
            }
        };
        let loses_answer = matches!(fault, Some(Fault::LoseAnswer));
        let fault = match fault {
            None | Some(Fault::LoseAnswer | Fault::Delay(_)) => self.update_fault(call),
            other => other,
        };
        let mut answer = match fault {
            Some(Fault::Reset) => return None,
            Some(Fault::Refuse(status, code, message)) => Answer::error(status, code, message),
            Some(Fault::Raw(status, headers, body)) => {
                let headers = headers.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
                return Some(Answer { status, headers, body });
            }
            _ if self.knobs.azure_stack => {
                let outcome = azure_stack::admit(call).and_then(|call| self.route(&call, fault.as_ref()));
                azure_stack::trim_answer(call, outcome.unwrap_or_else(|refusal| refusal))
            }
            _ => self.route(call, fault.as_ref()).unwrap_or_else(|refusal| refusal),
        };
        answer.headers.extend(limit_headers);
        if loses_answer { None } else { Some(answer) }
    }

    fn route(&mut self, call: &Call, fault: Option<&Fault>) -> Outcome {
        require(call.query.contains_key("api-version"), "MissingApiVersionParameter", "a call without api-version")?;
        if call.size > MAX_REQUEST_BYTES {
            return Err(Answer::error(413, "RequestContentTooLarge", "A request may have at most 4 MB."));
        }
        self.check_subscription(call)?;
        if call.is_to_group() {
            return self.serve_group(call);
        }
        self.check_role(call)?;
        self.check_group_and_parent(call)?;
        self.check_storage_api_version(call)?;
        if call.is_write() { self.write(call, fault) } else { self.read(call) }
    }

    fn check_subscription(&self, call: &Call) -> Outcome<()> {
        let prefix = call.subscription_id().to_lowercase() + "/";
        if self.groups.iter().any(|group| group.starts_with(&prefix)) {
            return Ok(());
        }
        Err(Answer::not_in_index("SubscriptionNotFound", &call.subscription_id()))
    }

    fn check_group_and_parent(&self, call: &Call) -> Outcome<()> {
        let group = call.group_id().to_lowercase();
        if !group.contains("/resourcegroups/") {
            return Ok(());
        }
        if !self.groups.contains(&group) {
            return Err(Answer::not_in_index("ResourceGroupNotFound", &group));
        }
        let parent = call.top_level_id();
        let has_parent = call.shape.matches('/').count() > 1;
        if !has_parent || self.store.get(&parent).is_some() || self.operations.being_deleted(&parent).is_some() {
            return Ok(());
        }
        if self.compute.is_evicted(&parent) {
            return Err(Answer::not_found(&parent));
        }
        // ARM says that a parent is missing only for the child types that it has in its own index.
        let is_indexed_child = !call.is_to_network() && !call.shape.starts_with("virtualmachines/");
        let code = if is_indexed_child { "ParentResourceNotFound" } else { "ResourceNotFound" };
        Err(Answer::not_in_index(code, &parent))
    }
}

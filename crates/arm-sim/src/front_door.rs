//! What ARM does for every call: sign-in, limits, 404s, preconditions and paging.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{Request, Response};
use serde_json::{Value, json};

use crate::{
    Call, ConnectionLost, Fault, LOCATION, Sim, State,
    json::text,
    limits,
    store::{last_segment, parent_id},
    wire::{Answer, Outcome},
};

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
    /// A call to a subscription, and the origin that it came to.
    Call(Box<Call>, String),
    Answered(Answer),
}

impl Sim {
    /// Answers at once, for a caller that keeps time and records by itself. `spoil` stands in for the injector, and cannot
    /// delay. It gives the call too, if that was to a subscription.
    pub fn answer_now(
        &self,
        request: &Request<Bytes>,
        spoil: impl FnOnce(&Call) -> Option<Fault>,
    ) -> (Option<Call>, Result<Response<Bytes>, ConnectionLost>) {
        let (mut call, origin) = match self.receive(request) {
            Received::Call(call, origin) => (*call, origin),
            Received::Answered(answer) => return (None, Ok(answer.into_response())),
        };
        let fault = spoil(&call);
        let answer = self.state.lock().serve(&mut call, fault, &origin);
        call.status = answer.as_ref().map_or(0, |answer| answer.status);
        (Some(call), answer.map(Answer::into_response).ok_or(ConnectionLost))
    }

    fn receive(&self, request: &Request<Bytes>) -> Received {
        let mut call = Call::new(request);
        let host = request.uri().authority().map(http::uri::Authority::as_str);
        let origin = format!("https://{}", host.or(call.header("host")).unwrap_or_default());
        if !call.path.to_lowercase().starts_with("/subscriptions/") {
            return Received::Answered(self.state.lock().answer_identity(request, &call, &origin));
        }
        call.policy = limits::policy(&call);
        Received::Call(Box::new(call), origin)
    }
    pub(crate) async fn answer(self, request: Request<Bytes>) -> Result<Response<Bytes>, ConnectionLost> {
        let latency = self.state.lock().knobs.latency;
        tokio::time::sleep(latency / 2).await;
        let (mut call, origin) = match self.receive(&request) {
            Received::Call(call, origin) => (call, origin),
            Received::Answered(answer) => return Ok(answer.into_response()),
        };
        let fault = self.state.lock().injector.as_mut().and_then(|injector| injector(&call));
        if let Some(Fault::Delay(delay)) = fault {
            tokio::time::sleep(delay).await;
            call.at += delay;
        }
        let answer = {
            let mut state = self.state.lock();
            let answer = state.serve(&mut call, fault, &origin);
            call.status = answer.as_ref().map_or(0, |answer| answer.status);
            state.calls.push(*call);
            answer
                .map(|answer| answer.with("x-ms-correlation-request-id", format!("correlation-{}", state.calls.len())))
        };
        tokio::time::sleep(latency / 2).await;
        answer.map(Answer::into_response).ok_or(ConnectionLost)
    }
}

impl State {
    fn serve(&mut self, call: &mut Call, fault: Option<Fault>, origin: &str) -> Option<Answer> {
        self.finish_operations();
        if !self.is_signed_in(call) {
            return Some(Answer::error(401, "InvalidAuthenticationToken", "The access token is not valid."));
        }
        let headers = match self.limits.admit(call, self.knobs.older_windows) {
            Ok(headers) => headers,
            Err(refusal) => {
                call.throttled = true;
                return Some(refusal);
            }
        };
        self.operations.doomed = matches!(fault, Some(Fault::FailOperation));
        let mut answer = match &fault {
            Some(Fault::Reset) => return None,
            Some(Fault::Refuse(status, code, message)) => Answer::error(*status, code, message),
            Some(Fault::Raw(status, headers, body)) => {
                let answer = Answer { status: *status, headers: Vec::new(), body: body.clone() };
                return Some(headers.iter().fold(answer, |answer, (name, value)| answer.with(name, value)));
            }
            _ => self.route(call, origin).unwrap_or_else(|refusal| refusal),
        };
        answer.headers.extend(headers);
        (!matches!(fault, Some(Fault::LoseAnswer))).then_some(answer)
    }

    fn route(&mut self, call: &Call, origin: &str) -> Outcome {
        self.check_scope(call)?;
        let is_collection = !call.shape.ends_with('*');
        match (call.method.as_str(), call.shape.as_str()) {
            ("GET", "") => {
                let mappings = [json!({"location": "East US", "zones": ["2", "1", "3"]})];
                let types =
                    [json!({"resourceType": "virtualMachines", "locations": [LOCATION], "zoneMappings": mappings})];
                Ok(Answer::json(200, &json!({"resourceTypes": types})))
            }
            ("GET", "locations/*/operations/*") => self.poll(call),
            ("GET", "permissions") => {
                Ok(Answer::json(200, &json!({"value": [{"actions": ["*"], "notActions": self.knobs.denied_actions}]})))
            }
            ("GET", "skus") => Ok(Answer::json(200, &crate::scaling::sizes())),
            ("POST", "deployments/*/exporttemplate") => self.export_template(call),
            ("GET", "loadbalancers/*/backendaddresspools/*") => self.read_pool(call),
            ("GET", _) if is_collection => self.list(call, origin),
            ("GET", _) => Ok(Answer::json(200, &self.show(self.existing(call)?, call.query.contains_key("$expand")))),
            _ => self.write(call, origin),
        }
    }

    fn check_scope(&self, call: &Call) -> Outcome<()> {
        let missing = |code, what: String| {
            Err(Answer::error(404, code, format!("{what} was not found.")).with("x-ms-failure-cause", "gateway"))
        };
        let (subscription, group) = (call.prefix(2).to_lowercase(), call.prefix(4).to_lowercase());
        if !call.query.contains_key("api-version") {
            Err(Answer::error(400, "MissingApiVersionParameter", "api-version is required."))
        } else if !self.groups.iter().any(|known| known.starts_with(&format!("{subscription}/"))) {
            missing("SubscriptionNotFound", subscription)
        } else if !group.contains("/resourcegroups/") {
            Ok(())
        } else if !self.groups.contains(&group) {
            missing("ResourceGroupNotFound", group)
        } else if call.shape.matches('/').count() > 1 && self.store.get(&call.prefix(8)).is_none() {
            missing("ParentResourceNotFound", call.prefix(8))
        } else {
            Ok(())
        }
    }

    pub(crate) fn existing(&self, call: &Call) -> Outcome<&Value> {
        let code = if call.shape.matches('*').count() > 1 { "NotFound" } else { "ResourceNotFound" };
        self.store.get(&call.path).ok_or_else(|| Answer::error(404, code, format!("{} was not found.", call.path)))
    }

    /// A document with what Azure works out when it is read.
    pub(crate) fn show(&self, document: &Value, instance_view: bool) -> Value {
        let mut shown = document.clone();
        if instance_view {
            shown["properties"]["instanceView"] = self.instance_view(document);
        }
        if text(&document["id"]).contains("/loadBalancers/") {
            self.show_members(&mut shown);
        }
        shown
    }

    fn list(&self, call: &Call, origin: &str) -> Outcome {
        let (scope, collection) = call.path.rsplit_once('/').unwrap_or_default();
        let in_provider = !call.shape.contains('*');
        let scope = if in_provider { parent_id(scope) } else { scope };
        let listed = self.store.listed(scope, collection, self.knobs.list_lag);
        let listed =
            listed.filter(|document| !in_provider || text(&document["id"]).matches('/').count() == 8).collect();
        let listed = if call.shape.ends_with("virtualmachines") { self.filter_vms(call, listed)? } else { listed };

        let start = call.parameter("$skiptoken").and_then(|token| token.parse().ok()).unwrap_or(0);
        let end = start + self.knobs.page_size;
        let show = |document: &&Value| match call.parameter("statusOnly") {
            Some(_) => {
                json!({"id": document["id"], "name": document["name"], "properties": {"instanceView": self.instance_view(document)}})
            }
            None => self.show(document, call.query.contains_key("$expand")),
        };
        let mut page = json!({"value": listed.iter().take(end).skip(start).map(show).collect::<Vec<_>>()});
        if end < listed.len() {
            let mut query = url::form_urlencoded::Serializer::new(String::new());
            query.extend_pairs(call.query.iter().filter(|(name, _)| *name != "$skiptoken"));
            page["nextLink"] = format!("{origin}{}?{}&%24skiptoken={end}", call.path, query.finish()).into();
        }
        Ok(Answer::json(200, &page))
    }

    fn write(&mut self, call: &Call, origin: &str) -> Outcome {
        let is_part =
            ["/backendaddresspools/*", "/privateendpointconnections/*"].iter().any(|part| call.shape.ends_with(part));
        let id = if is_part || !call.shape.ends_with('*') { call.prefix(8) } else { call.path.clone() };
        let etag = self.store.get(&id).map(|document| text(&document["etag"]).to_owned());
        if call.method == "DELETE" && etag.is_none() {
            return Ok(Answer::json(204, &Value::Null));
        }
        let is_stale = call.header("if-match").is_some_and(|wanted| etag.as_deref() != Some(wanted));
        if is_stale || (call.header("if-none-match") == Some("*") && etag.is_some()) {
            return Err(Answer::error(412, "PreconditionFailed", format!("{} has another ETag.", last_segment(&id))));
        }
        match call.shape.split('/').next().unwrap_or_default() {
            "virtualmachines" | "virtualmachinescalesets" => self.write_compute(call)?,
            "deployments" => self.write_deployment(call)?,
            "disks" | "storageaccounts" => self.write_storage(call)?,
            _ => self.write_network(call)?,
        }
        let answer = match self.store.get(&id).filter(|_| call.method != "DELETE") {
            Some(document) => Answer::json(if etag.is_some() { 200 } else { 201 }, document),
            None => Answer::json(202, &Value::Null),
        };
        Ok(self.begin_operation(call, &id, origin, answer))
    }
}

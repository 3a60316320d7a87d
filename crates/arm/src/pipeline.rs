//! The one way to Azure: budget, token, write gate, send, classify, retry.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Request, Response, header};
use parking_lot::Mutex;
use tokio::{sync::OnceCell, time::Instant};
use tracing::Instrument;
use url::Url;

use crate::{
    Call, Cloud, Endpoints, Error, Exchange, Fault, Precondition, Result, Settings,
    auth::{Authorization, Authorizer},
    budget::Permit,
    reply,
    route::Route,
};

/// ARM gives a provider 60 s.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(65);
const MIN_READ_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a failure to discover the endpoints is the answer to further calls.
const DISCOVERY_PAUSE: Duration = Duration::from_secs(2);

pub(crate) struct Pipeline {
    pub(crate) settings: Settings,
    authorizer: Authorizer,
    discovered: OnceCell<Endpoints>,
    discovery_failure: Mutex<Option<(Instant, Error)>>,
}

pub(crate) struct Outgoing<'a> {
    pub(crate) route: &'a Route,
    pub(crate) url: &'a Url,
    pub(crate) body: Bytes,
    pub(crate) precondition: Precondition,
    /// The fields that a write changes, for the audit log.
    pub(crate) fields: Option<String>,
    pub(crate) call: &'a Call,
}

impl<'a> Outgoing<'a> {
    pub(crate) fn read(route: &'a Route, url: &'a Url, call: &'a Call) -> Self {
        Self { route, url, body: Bytes::new(), precondition: Precondition::None, fields: None, call }
    }
}

/// A request that the budget has admitted, with all that its answer needs. A write may outlive its caller, so nothing is borrowed.
struct Admitted {
    route: Route,
    call: Call,
    fields: Option<String>,
    waited: Duration,
    timeout: Duration,
    permit: Permit,
    authorization: Authorization,
    _write_under_way: Option<Box<dyn Send>>,
}

/// What became of a request that was sent.
#[derive(Clone, Copy)]
struct Ending<'a> {
    took: Duration,
    response: Option<&'a Response<Bytes>>,
    fault: Option<&'a Fault>,
}

impl Ending<'_> {
    fn status(self) -> Option<u16> {
        self.response.map(|response| response.status().as_u16())
    }
}

/// A failed attempt, and whether another may follow.
enum FailedAttempt {
    Final(Error),
    /// With the shortest pause that Azure asks for.
    RetryAfterBackoff(Error, Duration),
    /// After a 429 the budget does the waiting, and after a 401 a new token is fetched.
    RetryAtOnce(Error),
}

impl From<Error> for FailedAttempt {
    fn from(error: Error) -> Self {
        match error {
            Error::SignIn(_) | Error::Unavailable(_) => Self::RetryAfterBackoff(error, Duration::ZERO),
            _ => Self::Final(error),
        }
    }
}

impl Pipeline {
    pub(crate) fn new(settings: Settings) -> Self {
        let authorizer = Authorizer::new(settings.credential.clone(), settings.second_tenant.clone());
        Self { settings, authorizer, discovered: OnceCell::new(), discovery_failure: Mutex::default() }
    }

    pub(crate) async fn endpoints(&self) -> Result<&Endpoints> {
        if let Cloud::Known(endpoints) = &self.settings.cloud {
            return Ok(endpoints);
        }
        let discover = || async {
            if let Some((_, error)) =
                self.discovery_failure.lock().as_ref().filter(|(at, _)| at.elapsed() < DISCOVERY_PAUSE)
            {
                return Err(error.clone());
            }
            let found = Box::pin(self.settings.cloud.endpoints(&self.settings.transport)).await;
            found.inspect_err(|error| *self.discovery_failure.lock() = Some((Instant::now(), error.clone())))
        };
        self.discovered.get_or_try_init(discover).await
    }

    /// Parses a link from an answer. Only one on ARM's own origin may be given our token.
    pub(crate) async fn trusted(&self, link: &str) -> Result<Url> {
        let origin = self.endpoints().await?.resource_manager.origin();
        let url = Url::parse(link).ok().filter(|url| url.origin() == origin);
        url.ok_or_else(|| Error::Malformed("it links to a host other than ARM".into()))
    }

    /// Sends a request until it succeeds, fails for good, or its time is up.
    pub(crate) async fn send(self: &Arc<Self>, request: Outgoing<'_>) -> Result<Response<Bytes>> {
        if self.settings.dry_run.is_some() && request.route.is_write() {
            return Err(Error::Fenced);
        }
        let deadline = Instant::now() + request.call.timeout;
        let policy = &self.settings.retry;
        let mut retry = 0;
        loop {
            let (error, pause) = match Box::pin(self.attempt(&request, deadline)).await {
                Ok(response) => return Ok(response),
                Err(FailedAttempt::Final(error)) => return Err(error),
                Err(FailedAttempt::RetryAfterBackoff(error, min_pause)) => (error, policy.delay(retry).max(min_pause)),
                Err(FailedAttempt::RetryAtOnce(error @ Error::SignIn(_))) if retry > 0 => return Err(error),
                Err(FailedAttempt::RetryAtOnce(error)) => (error, Duration::ZERO),
            };
            if !request.call.retries || retry >= policy.retries || Instant::now() + pause >= deadline {
                return Err(error);
            }
            tracing::debug!(%error, path = %request.route.path, ?pause, "Trying a call to Azure again");
            tokio::time::sleep(pause).await;
            retry += 1;
        }
    }

    async fn authorize(&self, route: &Route, deadline: Instant) -> Result<Authorization> {
        let authorize =
            async { self.authorizer.authorize(route, self.endpoints().await?, &self.settings.transport).await };
        tokio::time::timeout_at(deadline, authorize)
            .await
            .unwrap_or_else(|_| Err(Error::SignIn("no token in time".into())))
    }

    async fn attempt(
        self: &Arc<Self>,
        request: &Outgoing<'_>,
        deadline: Instant,
    ) -> Result<Response<Bytes>, FailedAttempt> {
        let Outgoing { route, call, .. } = *request;
        let settings = &self.settings;
        // The token is fetched before the wait for the budget too, so that a slow sign-in does not come between admission and sending.
        self.authorize(route, deadline).await?;

        let arrived = Instant::now();
        let ceiling = route.kind.and_then(|kind| settings.ceilings.get(&kind)).copied().unwrap_or_default();
        let admitted =
            settings.budget.admit(route, call.priority, ceiling, deadline.min(arrived + call.max_queue_wait)).await;
        let waited = arrived.elapsed();
        let observe_unsent = || self.observe(route, call, waited, None);
        let permit = admitted.map_err(|until| Error::Throttled { until }).inspect_err(|_| observe_unsent())?;

        // The token may have lapsed in the queue, and a 429 may come while another is fetched.
        let authorization = self.authorize(route, deadline).await?;
        if let Some(until) = permit.closed_until() {
            observe_unsent();
            return Err(FailedAttempt::RetryAtOnce(Error::Throttled { until }));
        }
        let message = self.build(request, &authorization)?;
        let write_under_way = match &settings.write_gate {
            Some(gate) if route.is_write() => Some(gate.enter().ok_or(Error::Fenced)?),
            _ => None,
        };
        // A write that is sent gets its full time, however late: cutting it short would only hide its outcome.
        let timeout = if route.is_write() {
            ATTEMPT_TIMEOUT
        } else {
            deadline.saturating_duration_since(Instant::now()).clamp(MIN_READ_TIMEOUT, ATTEMPT_TIMEOUT)
        };
        let admitted = Admitted {
            route: route.clone(),
            call: call.clone(),
            fields: request.fields.clone(),
            waited,
            timeout,
            permit,
            authorization,
            _write_under_way: write_under_way,
        };
        let delivery = Arc::clone(self).deliver(message, admitted);
        if route.is_write() { outlive_caller(delivery).await? } else { delivery.await }
    }

    async fn deliver(
        self: Arc<Self>,
        message: Request<Bytes>,
        admitted: Admitted,
    ) -> Result<Response<Bytes>, FailedAttempt> {
        let route = &admitted.route;
        let sent = Instant::now();
        let answer = self.settings.transport.send(message, admitted.timeout).await;

        let response = answer.as_ref().ok();
        let fault = response.filter(|response| !response.status().is_success()).map(reply::fault);
        let ending = Ending { took: sent.elapsed(), response, fault: fault.as_ref() };
        self.observe(route, &admitted.call, admitted.waited, Some(ending));
        log(&admitted, ending);

        let response = answer.map_err(|error| {
            if route.is_write() && error.maybe_received {
                Error::UnknownOutcome(error.reason.into())
            } else {
                Error::Unavailable(error.reason.into())
            }
        })?;
        self.classify(route, response, fault, admitted.permit, &admitted.authorization)
    }

    /// `ending` is `None` for a request that the budget kept back.
    fn observe(&self, route: &Route, call: &Call, waited: Duration, ending: Option<Ending<'_>>) {
        let Some(observer) = &self.settings.observer else { return };
        let group = route.path.group().map(|group| group.name).unwrap_or_default();
        let fault = ending.and_then(|ending| ending.fault);
        observer.exchanged(&Exchange {
            subscription: route.subscription.as_str(),
            group: group.as_str(),
            kind: route.kind,
            verb: route.verb,
            priority: call.priority,
            waited,
            took: ending.map(|ending| ending.took),
            status: ending.and_then(Ending::status),
            code: fault.map(|fault| fault.code.as_str()),
            throttled: fault.is_some_and(reply::is_throttling),
        });
    }

    /// Tells the budget and the token cache what an answer says, and decides whether to try again.
    fn classify(
        &self,
        route: &Route,
        response: Response<Bytes>,
        fault: Option<Fault>,
        permit: Permit,
        authorization: &Authorization,
    ) -> Result<Response<Bytes>, FailedAttempt> {
        let headers = response.headers();
        if let Some(fault) = fault.as_ref().filter(|fault| reply::is_throttling(fault)) {
            return Err(FailedAttempt::RetryAtOnce(Error::Throttled {
                until: permit.throttled(route, headers, fault),
            }));
        }
        permit.answered(route, headers);
        let Some(fault) = fault else { return Ok(response) };
        Err(match fault.status {
            408 | 500.. if route.is_write() => FailedAttempt::Final(Error::UnknownOutcome(fault.to_string().into())),
            408 | 500.. => {
                let min_pause = reply::retry_after(headers).unwrap_or_default();
                FailedAttempt::RetryAfterBackoff(Error::Unavailable(fault.to_string().into()), min_pause)
            }
            401 => {
                self.authorizer.reject(&authorization.primary);
                FailedAttempt::RetryAtOnce(reply::refusal(fault, headers))
            }
            _ => FailedAttempt::Final(reply::refusal(fault, headers)),
        })
    }

    fn build(&self, request: &Outgoing<'_>, authorization: &Authorization) -> Result<Request<Bytes>> {
        let mut message = Request::builder()
            .method(request.route.method.clone())
            .uri(request.url.as_str())
            .header(header::AUTHORIZATION, &authorization.primary)
            .header(header::USER_AGENT, &self.settings.user_agent)
            .header(header::ACCEPT, "application/json")
            // The id is new for each attempt: with a reused id, a write has been seen to succeed and change nothing.
            .header("x-ms-client-request-id", uuid::Uuid::new_v4().to_string());
        if let Some(auxiliary) = &authorization.auxiliary {
            message = message.header("x-ms-authorization-auxiliary", auxiliary);
        }
        if request.route.is_write() {
            message = message
                .header(header::CONTENT_TYPE, "application/json")
                .header(header::CONTENT_LENGTH, request.body.len());
        }
        message = match &request.precondition {
            Precondition::None => message,
            Precondition::Unchanged(etag) => message.header(header::IF_MATCH, &*etag.0),
            Precondition::Absent => message.header(header::IF_NONE_MATCH, "*"),
        };
        message.body(request.body.clone()).map_err(|error| Error::Invalid(error.to_string().into()))
    }
}

/// Goes on with a write if its caller stops waiting, since the write may arrive all the same. The write gate, the budget and the
/// audit log then still learn of its answer.
async fn outlive_caller<T: Send + 'static>(write: impl Future<Output = T> + Send + 'static) -> Result<T> {
    let mut write = Box::pin(write);
    // The sending begins in the caller's task, so that nothing comes between it and the check of the write gate.
    tokio::select! {
        biased;
        outcome = &mut write => return Ok(outcome),
        () = std::future::ready(()) => {}
    }
    tokio::spawn(write.in_current_span()).await.map_err(|error| Error::UnknownOutcome(error.to_string().into()))
}

/// Each write is one line of the audit trail; reads show only when debugging.
fn log(request: &Admitted, ending: Ending<'_>) {
    let verb = request.route.verb;
    let resource = request.route.path.as_str();
    let status = ending.status();
    let code = ending.fault.map(|fault| fault.code.as_str());
    let correlation_id =
        ending.response.and_then(|response| reply::header(response.headers(), "x-ms-correlation-request-id"));
    if request.route.is_write() {
        let method = request.route.method.as_str();
        let cause = request.call.cause.as_deref().map(ToString::to_string);
        let fields = request.fields.as_deref();
        tracing::info!(target: "audit", method, resource, cause, fields, status, code, correlation_id, "Sent a write to Azure");
    } else {
        tracing::debug!(verb, resource, status, code, correlation_id, "Read from Azure");
    }
}

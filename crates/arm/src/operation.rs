//! Waiting for a long-running operation to end.

use std::{fmt, sync::Arc, time::Duration};

use azure_ccm_backoff::Backoff;
use bytes::Bytes;
use http::{Method, Response, StatusCode};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep, sleep_until};
use url::Url;

use crate::{
    Call, Error, Etag, Extensible, Fault, Missing, Precondition, ProvisioningState, Result,
    client::parse,
    pipeline::{Outgoing, Pipeline},
    reply,
    route::Route,
};

const MAX_OPERATION: Duration = Duration::from_mins(30);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(10);
const MAX_RETRY_AFTER: Duration = Duration::from_mins(10);
/// A failed poll says nothing about the operation, but after this many in a row we stop asking.
const MAX_FAILED_POLLS: u32 = 5;
/// Most Network operations take about a second, whatever their `Retry-After` says. These are the pauses after the first read.
const BETWEEN_READS: Backoff = Backoff::new(Duration::from_millis(350), Duration::from_secs(3)).factor(1.6);
/// An operation that outlasts this many reads, about 20 seconds, is slow enough for polling to lose little.
const MAX_READS: u32 = 10;

/// A write that Azure has accepted. Dropping it stops nothing.
///
/// The ETag in the first answer is stale once the operation ends: read the resource again before writing it.
#[must_use = "the write may yet fail"]
pub struct Operation {
    pipeline: Arc<Pipeline>,
    route: Route,
    url: Url,
    call: Call,
    progress: Progress,
    /// The ETag that the resource had before the write, if the write was conditional on it.
    old_etag: Option<Etag>,
    /// The first answer said that the resource is `Succeeded` already.
    answered_succeeded: bool,
    /// The end of the last `Retry-After`. The operation's URL is never polled before.
    poll_at: Option<Instant>,
}

/// How to learn of an operation's end.
enum Progress {
    Ended(Result<()>),
    /// `Azure-AsyncOperation`: the URL answers 200 with a status.
    AsyncOperation(String),
    /// `Location`: the URL answers 202 until it has the result.
    Location(String),
    /// Neither header: the resource's own provisioning state tells.
    Resource,
}

/// What an operation's or a resource's document says of its progress.
#[derive(Default, Deserialize)]
#[serde(default)]
struct State {
    status: Option<Extensible<ProvisioningState>>,
    etag: Option<Etag>,
    properties: Option<Properties>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Properties {
    provisioning_state: Option<Extensible<ProvisioningState>>,
}

impl State {
    fn of(response: &Response<Bytes>) -> Self {
        parse(response.body()).unwrap_or_default()
    }

    fn provisioning_state(&self) -> Option<&Extensible<ProvisioningState>> {
        self.properties.as_ref()?.provisioning_state.as_ref()
    }
}

/// The outcome, if `state` is final.
fn outcome(state: &Extensible<ProvisioningState>, response: &Response<Bytes>) -> Option<Result<()>> {
    match state.known()? {
        ProvisioningState::Succeeded => Some(Ok(())),
        ProvisioningState::Failed | ProvisioningState::Canceled => {
            let mut fault: Fault = reply::fault(response);
            if fault.code == "" {
                fault.code = state.as_str().into();
            }
            Some(Err(reply::refusal(fault, response.headers())))
        }
        _ => None,
    }
}

/// By ARM's contract, a resource with no provisioning state has succeeded.
fn provisioning_outcome(response: &Response<Bytes>) -> Option<Result<()>> {
    State::of(response).provisioning_state().map_or(Some(Ok(())), |state| outcome(state, response))
}

fn retry_at(response: &Response<Bytes>) -> Option<Instant> {
    reply::retry_after(response.headers()).map(|wait| Instant::now() + wait.min(MAX_RETRY_AFTER))
}

fn unknown(why: impl fmt::Display) -> Error {
    Error::UnknownOutcome(format!("cannot follow the operation: {why}").into())
}

impl Operation {
    pub(crate) fn new(
        pipeline: Arc<Pipeline>,
        route: Route,
        url: Url,
        precondition: Precondition,
        call: Call,
        first: &Response<Bytes>,
    ) -> Self {
        let link = |name| reply::header(first.headers(), name).map(str::to_owned);
        let has_document = route.method == Method::PUT || route.method == Method::PATCH;
        let progress = match (link("azure-asyncoperation"), link("location")) {
            (Some(link), _) => Progress::AsyncOperation(link),
            (None, Some(link)) if first.status() == StatusCode::ACCEPTED => Progress::Location(link),
            _ if has_document => provisioning_outcome(first).map_or(Progress::Resource, Progress::Ended),
            _ => Progress::Ended(Ok(())),
        };
        let answered_succeeded = has_document
            && State::of(first).provisioning_state().is_some_and(|state| *state == ProvisioningState::Succeeded);
        let old_etag = match precondition {
            Precondition::Unchanged(etag) => Some(etag),
            _ => None,
        };
        let poll_at = retry_at(first);
        Self { pipeline, route, url, call: call.once(), progress, old_etag, answered_succeeded, poll_at }
    }

    /// Polls until the operation ends, for half an hour at most.
    pub async fn finish(mut self) -> Result<()> {
        let (route, url) = match &self.progress {
            Progress::Ended(outcome) => return outcome.clone(),
            Progress::Resource => (Route::new(Method::GET, &self.route.path), self.url.clone()),
            Progress::AsyncOperation(link) | Progress::Location(link) => {
                let url = self.pipeline.trusted(link).await.map_err(unknown)?;
                (self.route.poll(url.path()), url)
            }
        };
        let min_interval = self.pipeline.settings.min_poll_interval;
        let intervals = Backoff::new(min_interval, MAX_POLL_INTERVAL.max(min_interval)).factor(1.4);
        let deadline = Instant::now() + MAX_OPERATION;
        let mut polls = 0;
        let mut failures = 0;
        while Instant::now() < deadline {
            let now = Instant::now();
            let poll_at = self.poll_at.take().unwrap_or(now + intervals.delay(polls));
            sleep_until(poll_at.max(now + min_interval)).await;
            polls += 1;
            match self.poll(&route, &url).await {
                Ok(Some(outcome)) => return outcome.inspect_err(|error| self.log_failure(error)),
                Ok(None) => failures = 0,
                Err(Error::Throttled { until }) => self.poll_at = Some(until),
                Err(error) if failures + 1 >= MAX_FAILED_POLLS => return Err(unknown(error)),
                Err(_) => failures += 1,
            }
        }
        Err(unknown("it has not ended in half an hour"))
    }

    /// Waits for a PUT or PATCH by reading the resource, which shows the end long before the operation may be polled.
    ///
    /// Gives the resource if it was read as `Succeeded`. A failure, or anything else out of the ordinary, is left to the
    /// operation's own URL to explain.
    pub async fn finish_by_reading<T: DeserializeOwned>(self) -> Result<Option<T>> {
        if matches!(self.progress, Progress::Ended(_)) {
            return self.finish().await.map(|()| None);
        }
        for read in 0..MAX_READS {
            if read > 0 || !self.answered_succeeded {
                sleep(self.pause_before(read)).await;
            }
            let Ok(response) = self.read_resource().await else { break };
            let state = State::of(&response);
            let Some(provisioning) = state.provisioning_state() else { break };
            // A replica that is behind shows the document from before the write, which is `Succeeded` too.
            let is_old = !self.answered_succeeded && state.etag.is_some() && state.etag == self.old_etag;
            if provisioning.is_in_progress() {
                continue;
            }
            if *provisioning != ProvisioningState::Succeeded || is_old {
                break;
            }
            return Ok(parse(response.body()).ok());
        }
        self.finish().await.map(|()| None)
    }

    /// For a DELETE: reads the resource for a while, and says whether it has come to answer 404.
    ///
    /// A 404 can be false. Only [`finish`](Self::finish) says for certain that the deletion succeeded.
    pub async fn seems_deleted(&self) -> bool {
        if matches!(self.progress, Progress::Ended(_)) {
            return false;
        }
        for read in 0..MAX_READS {
            sleep(self.pause_before(read)).await;
            match self.read_resource().await {
                Err(error) => return error.missing() == Some(Missing::Resource),
                Ok(response) if State::of(&response).provisioning_state().is_some_and(Extensible::is_in_progress) => {}
                Ok(_) => return false,
            }
        }
        false
    }

    fn pause_before(&self, read: u32) -> Duration {
        match read.checked_sub(1) {
            None => self.pipeline.settings.min_poll_interval,
            Some(earlier) => BETWEEN_READS.delay(earlier),
        }
    }

    async fn read_resource(&self) -> Result<Response<Bytes>> {
        let route = Route::new(Method::GET, &self.route.path);
        self.pipeline.send(Outgoing::read(&route, &self.url, &self.call)).await
    }

    /// The outcome, once there is one. An error is that of the poll.
    async fn poll(&mut self, route: &Route, url: &Url) -> Result<Option<Result<()>>> {
        let response = match self.pipeline.send(Outgoing::read(route, url, &self.call)).await {
            Err(Error::Refused(fault)) if matches!(self.progress, Progress::Location(_)) && fault.status != 404 => {
                return Ok(Some(Err(Error::Failed(fault))));
            }
            answer => answer?,
        };
        self.poll_at = retry_at(&response);
        Ok(match self.progress {
            Progress::AsyncOperation(_) => {
                let status = parse::<State>(response.body())?.status;
                outcome(&status.ok_or_else(|| Error::Malformed("it has no status".into()))?, &response)
            }
            _ if response.status() == StatusCode::ACCEPTED => None,
            Progress::Location(_) => Some(Ok(())),
            _ => provisioning_outcome(&response),
        })
    }

    fn log_failure(&self, error: &Error) {
        let correlation_id = error.fault().and_then(|fault| fault.correlation_id.as_deref());
        tracing::warn!(resource = %self.route.path, %error, correlation_id, "Azure accepted a write and did not carry it out");
    }
}

impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").field("path", &self.route.path).finish_non_exhaustive()
    }
}

//! Waiting for a write to be carried out.

use std::{fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Method, Response, StatusCode};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::time::Instant;
use url::Url;

use crate::{
    Call, Error, Fault, Name, Resource, Result,
    client::parse,
    pipeline::{Outgoing, Pipeline},
    reply,
    route::Route,
};

const MAX_OPERATION: Duration = Duration::from_mins(30);
const MAX_INTERVAL: Duration = Duration::from_secs(10);
/// A failed poll says nothing about the operation, but after this many in a row we stop asking.
const MAX_FAILED_POLLS: u32 = 5;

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
    suggested: Option<Duration>,
}

enum Progress {
    Ended(Result<()>),
    /// `Azure-AsyncOperation`: it answers 200 with a status.
    Monitor(String),
    /// `Location`: it answers 202 until it has the result.
    Location(String),
    /// Neither: the resource's own provisioning state tells.
    Resource,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct State {
    status: Option<Name>,
    properties: Option<Provisioning>,
}

#[derive(Deserialize)]
struct Provisioning {
    #[serde(rename = "provisioningState")]
    state: Option<Name>,
}

/// The outcome, if `state` is final.
fn outcome(state: &Name, response: &Response<Bytes>) -> Option<Result<()>> {
    if state == "Succeeded" {
        return Some(Ok(()));
    }
    (state == "Failed" || state == "Canceled").then(|| {
        let fault = reply::fault(response);
        let code = if fault.code == "" { state.clone() } else { fault.code.clone() };
        Err(reply::refusal(Fault { code, ..fault }, response.headers()))
    })
}

fn provisioning_outcome(response: &Response<Bytes>) -> Option<Result<()>> {
    let state = parse::<State>(response.body()).ok().and_then(|state| state.properties?.state);
    state.map_or(Some(Ok(())), |state| outcome(&state, response))
}

impl Operation {
    pub(crate) fn new(pipeline: Arc<Pipeline>, route: Route, url: Url, call: Call, first: &Response<Bytes>) -> Self {
        let link = |name| reply::header(first.headers(), name).map(str::to_owned);
        let progress = match (link("azure-asyncoperation"), link("location")) {
            (Some(link), _) => Progress::Monitor(link),
            (None, Some(link)) if first.status() == StatusCode::ACCEPTED => Progress::Location(link),
            _ if route.method == Method::PUT || route.method == Method::PATCH => {
                provisioning_outcome(first).map_or(Progress::Resource, Progress::Ended)
            }
            _ => Progress::Ended(Ok(())),
        };
        Self { pipeline, route, url, call: call.once(), progress, suggested: reply::retry_after(first.headers()) }
    }

    /// Polls until the operation ends, for half an hour at most.
    pub async fn finish(mut self) -> Result<()> {
        let unknown =
            |why: &dyn fmt::Display| Error::UnknownOutcome(format!("cannot follow the operation: {why}").into());
        let url = match &self.progress {
            Progress::Ended(outcome) => return outcome.clone(),
            Progress::Resource => self.url.clone(),
            Progress::Monitor(link) | Progress::Location(link) => {
                self.pipeline.trusted(link).await.map_err(|error| unknown(&error))?
            }
        };
        let route = match self.progress {
            Progress::Resource => Route::new(Method::GET, &self.route.path),
            _ => self.route.poll(url.path()),
        };
        let deadline = Instant::now() + MAX_OPERATION;
        let (mut interval, mut failures) = (self.pipeline.settings.min_poll_interval, 0);
        while Instant::now() < deadline {
            self.pause(&mut interval).await;
            match self.poll(&route, &url).await {
                Ok(Some(outcome)) => return outcome.inspect_err(|error| self.log_failure(error)),
                Ok(None) => failures = 0,
                Err(error @ Error::Throttled { .. }) => self.suggested = Some(error.min_wait()),
                Err(error) if failures + 1 >= MAX_FAILED_POLLS => return Err(unknown(&error)),
                Err(_) => failures += 1,
            }
        }
        Err(unknown(&"it has not ended in half an hour"))
    }

    /// For a write that creates a resource: waits for it, and gives it if it could be read on the way. Polling the resource in
    /// place of the operation saves a request. Whatever is out of the ordinary is left to the operation to explain.
    pub async fn finish_creation<P: DeserializeOwned + Default>(mut self) -> Result<Option<Resource<P>>> {
        let route = Route::new(Method::GET, &self.route.path);
        let mut interval = self.pipeline.settings.min_poll_interval;
        while !matches!(self.progress, Progress::Ended(_)) && interval < MAX_INTERVAL {
            self.pause(&mut interval).await;
            let Ok(response) = self.pipeline.send(Outgoing::read(&route, &self.url, &self.call)).await else { break };
            match parse::<State>(response.body()).ok().and_then(|state| state.properties?.state) {
                Some(state) if state == "Succeeded" => return Ok(parse(response.body()).ok()),
                Some(state) if outcome(&state, &response).is_none() => {}
                _ => break,
            }
        }
        self.finish().await.map(|()| None)
    }

    async fn pause(&mut self, interval: &mut Duration) {
        let pause = self.suggested.take().map_or(*interval, |suggested| suggested.min(Duration::from_mins(10)));
        tokio::time::sleep(pause.max(self.pipeline.settings.min_poll_interval)).await;
        *interval = interval.mul_f64(1.4).min(MAX_INTERVAL);
    }

    /// The outcome, once there is one. An error is that of the poll.
    async fn poll(&mut self, route: &Route, url: &Url) -> Result<Option<Result<()>>> {
        let response = match self.pipeline.send(Outgoing::read(route, url, &self.call)).await {
            Err(Error::Refused(fault)) if matches!(self.progress, Progress::Location(_)) && fault.status != 404 => {
                return Ok(Some(Err(Error::Failed(fault))));
            }
            answer => answer?,
        };
        self.suggested = reply::retry_after(response.headers());
        Ok(match self.progress {
            Progress::Monitor(_) => {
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

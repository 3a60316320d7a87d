//! The requests to the metadata service, and their rate limit.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use reqwest::{RequestBuilder, StatusCode, header, redirect};
use serde::de::DeserializeOwned;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep_until},
};

use crate::{
    Endpoint, Error, Instance, ScheduledEvent,
    instance::{InstanceDocument, LoadBalancerDocument},
    retry::retry,
};

const INSTANCE_PATH: &str = "/metadata/instance?api-version=2021-10-01&format=json";
/// The newest version that Azure Stack Hub has. It lacks only the sub-fault domain.
const STACK_INSTANCE_PATH: &str = "/metadata/instance?api-version=2021-05-01&format=json";
const LOAD_BALANCER_PATH: &str = "/metadata/loadbalancer?api-version=2020-10-01&format=json";
const SCHEDULED_EVENTS_PATH: &str = "/metadata/scheduledevents?api-version=2020-07-01";

/// Two requests a second, of the five that all of the VM's processes share.
const MIN_REQUEST_INTERVAL: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(10);
/// The first request for Scheduled Events turns that service on, which can take two minutes.
const FIRST_EVENTS_TIMEOUT: Duration = Duration::from_secs(130);
/// An eviction has only 30 seconds of notice, so a poll that hangs is soon given up for the next.
const EVENTS_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_DOCUMENT_BYTES: usize = 1 << 20;

/// Reads this VM's metadata, never through a proxy and never following a redirect.
#[derive(Debug)]
pub struct Client {
    http: reqwest::Client,
    endpoint: Endpoint,
    next_request_at: Mutex<Instant>,
    has_polled_events: AtomicBool,
    #[cfg(feature = "simulation")]
    stand_in: Option<crate::simulation::StandIn>,
}

impl Client {
    /// How long Azure says that the service can be unavailable while it is updated.
    pub const MAX_OUTAGE: Duration = Duration::from_secs(70);

    /// A client that has not yet connected.
    pub fn new(endpoint: Endpoint) -> Result<Self, Error> {
        let http = reqwest::Client::builder()
            .no_proxy()
            .redirect(redirect::Policy::none())
            .retry(reqwest::retry::never())
            // Plain HTTP needs no trust roots, and a host may have none.
            .tls_certs_only([])
            .pool_max_idle_per_host(0)
            .timeout(TIMEOUT)
            .build()
            .map_err(Error::Unreachable)?;
        Ok(Self {
            http,
            endpoint,
            next_request_at: Mutex::new(Instant::now()),
            has_polled_events: AtomicBool::new(false),
            #[cfg(feature = "simulation")]
            stand_in: None,
        })
    }

    /// Has `stand_in` answer every request, in place of the network.
    #[cfg(feature = "simulation")]
    pub fn answered_by(self, stand_in: crate::simulation::StandIn) -> Self {
        Self { stand_in: Some(stand_in), ..self }
    }

    /// Reads the instance, retrying each of its two documents for as long as `retry_for`.
    pub async fn instance(&self, retry_for: Duration) -> Result<Instance, Error> {
        let read = || async { Instance::from_document(self.instance_document().await?) };
        let mut instance = retry(retry_for, read).await?;
        if instance.addresses.iter().any(|address| address.public.is_some()) {
            return Ok(instance);
        }
        // A Standard public IP shows only in the load balancer's document.
        match retry(retry_for, || self.get::<LoadBalancerDocument>(LOAD_BALANCER_PATH)).await {
            Ok(load_balancer) => instance.add_public_addresses(&load_balancer),
            // 404 is the answer without a Standard load balancer, and some clouds lack the document.
            Err(error @ Error::Status { .. }) if !error.is_transient() => {}
            Err(error) => {
                tracing::warn!(%error, "Cannot tell whether this VM has a public address");
                instance.public_addresses_known = false;
            }
        }
        Ok(instance)
    }

    /// Reads the VM's resource name, by which Scheduled Events refer to it. This makes one attempt.
    pub async fn vm_name(&self) -> Result<String, Error> {
        self.instance_document().await?.vm_name()
    }

    /// Reads the events of this VM and its neighbours. This makes one attempt.
    ///
    /// For a day after each call, Azure holds back a user's restart or redeploy of the VM until its notice is over.
    pub async fn scheduled_events(&self) -> Result<Vec<ScheduledEvent>, Error> {
        let is_first = !self.has_polled_events.swap(true, Ordering::Relaxed);
        let timeout = if is_first { FIRST_EVENTS_TIMEOUT } else { EVENTS_TIMEOUT };
        let answer = self.send(self.http.get(self.url(SCHEDULED_EVENTS_PATH)).timeout(timeout)).await?;
        ScheduledEvent::parse_all(&answer)
    }

    /// Lets an event start before its time, on every VM that the event names.
    pub async fn acknowledge(&self, event: &ScheduledEvent) -> Result<(), Error> {
        let body = serde_json::json!({"StartRequests": [{"EventId": event.id}]});
        self.send(self.http.post(self.url(SCHEDULED_EVENTS_PATH)).json(&body).timeout(EVENTS_TIMEOUT)).await?;
        Ok(())
    }

    async fn instance_document(&self) -> Result<InstanceDocument, Error> {
        match self.get(INSTANCE_PATH).await {
            Err(Error::Status { status: 400, .. }) => self.get(STACK_INSTANCE_PATH).await,
            outcome => outcome,
        }
    }

    fn url(&self, path: &str) -> String {
        format!("{}{path}", self.endpoint)
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        let answer = self.send(self.http.get(self.url(path))).await?;
        serde_json::from_slice(&answer).map_err(Error::Malformed)
    }

    async fn send(&self, request: RequestBuilder) -> Result<Vec<u8>, Error> {
        self.wait_for_rate_limit().await;
        let mut response = self.execute(request.header("Metadata", "true")).await.map_err(Error::Unreachable)?;
        if response.status() != StatusCode::OK {
            let seconds = response.headers().get(header::RETRY_AFTER).and_then(|text| text.to_str().ok()?.parse().ok());
            let retry_after = seconds.map(Duration::from_secs);
            return Err(Error::Status { status: response.status().as_u16(), retry_after });
        }
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(Error::Unreachable)? {
            if body.len() + chunk.len() > MAX_DOCUMENT_BYTES {
                return Err(Error::TooLarge);
            }
            body.extend_from_slice(&chunk);
        }
        Ok(body)
    }

    async fn execute(&self, request: RequestBuilder) -> reqwest::Result<reqwest::Response> {
        #[cfg(feature = "simulation")]
        if let Some(stand_in) = &self.stand_in {
            return Ok(stand_in.answer(request.build()?));
        }
        request.send().await
    }

    async fn wait_for_rate_limit(&self) {
        let mut next_request_at = self.next_request_at.lock().await;
        sleep_until(*next_request_at).await;
        *next_request_at = Instant::now() + MIN_REQUEST_INTERVAL;
    }
}

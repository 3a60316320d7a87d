//! The requests, and their pace.

use std::time::Duration;

use reqwest::{StatusCode, header, redirect};
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::instance::{BalancerDocument, InstanceDocument};
use crate::retry::retry;
use crate::{Endpoint, Error, Instance};

const INSTANCE: &str = "/metadata/instance?api-version=2021-10-01&format=json";
const BALANCER: &str = "/metadata/loadbalancer?api-version=2020-10-01&format=json";

/// Two requests a second, of the five that all of the VM's processes share.
const SPACING: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(10);
const LARGEST_DOCUMENT: usize = 1 << 20;

/// Reads this VM's metadata, never through a proxy and never following a redirect.
#[derive(Debug)]
pub struct Client {
    http: reqwest::Client,
    endpoint: Endpoint,
    next_request: Mutex<Instant>,
}

impl Client {
    /// How long Azure says that the service can be away while it is updated.
    pub const PATIENCE: Duration = Duration::from_secs(70);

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
        Ok(Self { http, endpoint, next_request: Mutex::new(Instant::now()) })
    }

    /// Reads the instance, retrying each of its two documents for as long as `patience`.
    pub async fn instance(&self, patience: Duration) -> Result<Instance, Error> {
        let read = || async { Instance::from_document(self.get::<InstanceDocument>(INSTANCE).await?) };
        let mut instance = retry(patience, read).await?;
        // A Standard public IP shows only in the load balancer's document.
        if instance.addresses.iter().all(|address| address.public.is_none()) {
            match retry(patience, || self.get::<BalancerDocument>(BALANCER)).await {
                Ok(balancer) => instance.add_public_addresses(&balancer),
                // 404 is the answer without a Standard load balancer, and some clouds lack the document.
                Err(error @ Error::Status { .. }) if !error.is_transient() => {}
                Err(error) => {
                    tracing::warn!(%error, "cannot tell whether this VM has a public address");
                    instance.public_addresses_known = false;
                }
            }
        }
        Ok(instance)
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        self.turn().await;
        let request = self.http.get(format!("{}{path}", self.endpoint)).header("Metadata", "true");
        let mut response = request.send().await.map_err(Error::Unreachable)?;
        if response.status() != StatusCode::OK {
            let seconds = response.headers().get(header::RETRY_AFTER).and_then(|text| text.to_str().ok()?.parse().ok());
            let retry_after = seconds.map(Duration::from_secs);
            return Err(Error::Status { status: response.status().as_u16(), retry_after });
        }
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(Error::Unreachable)? {
            if body.len() + chunk.len() > LARGEST_DOCUMENT {
                return Err(Error::TooLarge);
            }
            body.extend_from_slice(&chunk);
        }
        serde_json::from_slice(&body).map_err(Error::Malformed)
    }

    async fn turn(&self) {
        let mut next_request = self.next_request.lock().await;
        sleep_until(*next_request).await;
        *next_request = Instant::now() + SPACING;
    }
}

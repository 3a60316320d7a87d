//! A request, as the simulator and its tests see it.

use std::collections::HashMap;

use bytes::Bytes;
use http::{HeaderMap, Method, Request};
use serde_json::Value;
use tokio::time::Instant;

use crate::path::shape;

/// One call to a subscription.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call {
    /// When the call arrived.
    pub at: Instant,
    /// The HTTP method.
    pub method: Method,
    /// The URL's path.
    pub path: String,
    /// The path after the provider in lower case, with `*` for names: `virtualmachinescalesets/*/virtualmachines`.
    pub shape: String,
    /// The URL's query parameters.
    pub query: HashMap<String, String>,
    /// The request's headers.
    pub headers: HeaderMap,
    /// The request's body, or null.
    pub body: Value,
    /// The length of the request's body in bytes.
    pub size: usize,
    /// The provider's throttling policy that the call counts against, such as `LowCostGet` or `NetworkWrite`.
    pub policy: &'static str,
    /// The status of the answer; 0 before there is one, or if the answer was lost.
    pub status: u16,
    /// Whether a request limit turned the call away.
    pub throttled: bool,
    /// The scheme and host that the call came to, for the links in the answer.
    pub(crate) origin: String,
}

impl Call {
    pub(crate) fn new(request: &Request<Bytes>) -> Self {
        let path = request.uri().path().to_owned();
        let host_header = request.headers().get("host").and_then(|host| host.to_str().ok());
        let host = request.uri().authority().map(http::uri::Authority::as_str).or(host_header);
        Self {
            at: Instant::now(),
            method: request.method().clone(),
            shape: shape(&path),
            path,
            query: parse_form(request.uri().query().unwrap_or_default().as_bytes()),
            headers: request.headers().clone(),
            body: serde_json::from_slice(request.body()).unwrap_or_default(),
            size: request.body().len(),
            policy: "",
            status: 0,
            throttled: false,
            origin: format!("https://{}", host.unwrap_or_default()),
        }
    }

    /// The method and the shape, such as `PUT loadbalancers/*`.
    pub fn kind(&self) -> String {
        format!("{} {}", self.method, if self.shape.is_empty() { "provider" } else { &self.shape })
    }

    /// Whether the method is anything but GET.
    pub fn is_write(&self) -> bool {
        self.method != Method::GET
    }

    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub(crate) fn parameter(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str)
    }

    /// The resource provider, such as `Microsoft.Network`.
    pub(crate) fn provider(&self) -> &str {
        let mut segments = self.path.split('/').skip_while(|segment| !segment.eq_ignore_ascii_case("providers"));
        segments.nth(1).unwrap_or_default()
    }

    pub(crate) fn is_to_network(&self) -> bool {
        self.provider().eq_ignore_ascii_case("Microsoft.Network")
    }

    pub(crate) fn subscription_id(&self) -> String {
        self.prefix(2)
    }

    pub(crate) fn group_id(&self) -> String {
        self.prefix(4)
    }

    /// The id of the resource that lies directly in the group, and is or holds what the call is about.
    pub(crate) fn top_level_id(&self) -> String {
        self.prefix(8)
    }

    /// The first `count` segments of the path.
    fn prefix(&self, count: usize) -> String {
        self.path.split('/').take(count + 1).collect::<Vec<_>>().join("/")
    }
}

pub(crate) fn parse_form(text: &[u8]) -> HashMap<String, String> {
    url::form_urlencoded::parse(text).into_owned().collect()
}

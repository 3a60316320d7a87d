//! Calls and answers.

use std::{collections::HashMap, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, Method, Request, Response};
use serde_json::{Value, json};
use tokio::time::Instant;

/// One call to a subscription.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call {
    /// When it arrived.
    pub at: Instant,
    /// Its method.
    pub method: Method,
    /// Its path.
    pub path: String,
    /// The path after the provider in lower case, with `*` for names: `virtualmachinescalesets/*/virtualmachines`.
    pub shape: String,
    /// Its query.
    pub query: HashMap<String, String>,
    /// Its headers.
    pub headers: HeaderMap,
    /// Its body, or null.
    pub body: Value,
    /// The provider's policy that it counts against, such as `LowCostGet` or `NetworkWrite`.
    pub policy: &'static str,
    /// The status of the answer; 0 before there is one, or if it was lost.
    pub status: u16,
    /// Whether it was turned away by a request limit.
    pub throttled: bool,
}

/// A way to spoil a call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Fault {
    /// Answer with this status, code and message, and do nothing.
    Refuse(u16, &'static str, String),
    /// Answer with this status, headers and body, and do nothing.
    Raw(u16, Vec<(&'static str, String)>, String),
    /// Do nothing, and drop the connection.
    Reset,
    /// Carry the call out, and drop the connection.
    LoseAnswer,
    /// Wait this long, then carry the call out.
    Delay(Duration),
    /// Accept a write, and have its operation fail and leave the resource `Failed`.
    FailOperation,
}

impl Fault {
    /// A refusal without a message.
    pub fn code(status: u16, code: &'static str) -> Self {
        Self::Refuse(status, code, String::new())
    }
}

/// The connection was dropped without an answer.
#[derive(Debug, thiserror::Error)]
#[error("connection reset")]
pub struct ConnectionLost;

impl Call {
    pub(crate) fn new(request: &Request<Bytes>) -> Self {
        let path = request.uri().path().to_owned();
        let lower = path.to_lowercase();
        let tail = lower.split_once("/providers/").map_or("", |(_, tail)| tail).split('/').skip(1);
        let shape: Vec<_> = tail.enumerate().map(|(at, part)| if at % 2 == 0 { part } else { "*" }).collect();
        Self {
            at: Instant::now(),
            method: request.method().clone(),
            shape: shape.join("/"),
            path,
            query: form(request.uri().query().unwrap_or_default().as_bytes()),
            headers: request.headers().clone(),
            body: serde_json::from_slice(request.body()).unwrap_or_default(),
            policy: "",
            status: 0,
            throttled: false,
        }
    }

    /// Its method and shape.
    pub fn kind(&self) -> String {
        format!("{} {}", self.method, if self.shape.is_empty() { "provider" } else { &self.shape })
    }

    /// Whether it is anything but a GET.
    pub fn is_write(&self) -> bool {
        self.method != Method::GET
    }

    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub(crate) fn parameter(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str)
    }

    /// The first `count` segments of the path.
    pub(crate) fn prefix(&self, count: usize) -> String {
        self.path.split('/').take(count + 1).collect::<Vec<_>>().join("/")
    }
}

pub(crate) fn form(text: &[u8]) -> HashMap<String, String> {
    url::form_urlencoded::parse(text).into_owned().collect()
}

#[derive(Debug)]
pub(crate) struct Answer {
    pub(crate) status: u16,
    pub(crate) headers: Vec<(String, String)>,
    pub(crate) body: String,
}

/// The error is a refusal.
pub(crate) type Outcome<T = Answer> = Result<T, Answer>;

impl Answer {
    pub(crate) fn json(status: u16, body: &Value) -> Self {
        Self { status, headers: Vec::new(), body: if body.is_null() { String::new() } else { body.to_string() } }
    }

    pub(crate) fn error(status: u16, code: &str, message: impl Into<String>) -> Self {
        Self::json(status, &json!({"error": {"code": code, "message": message.into()}}))
    }

    pub(crate) fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.headers.push((name.into(), value.to_string()));
        self
    }

    pub(crate) fn into_response(self) -> Response<Bytes> {
        let response = Response::builder().status(self.status).header("content-type", "application/json");
        let response = self.headers.iter().fold(response, |response, (name, value)| response.header(name, value));
        response.body(self.body.into()).unwrap_or_default()
    }
}

/// Refuses with a 400 unless `holds`.
pub(crate) fn require(holds: bool, code: &str, subject: &str) -> Outcome<()> {
    if holds { Ok(()) } else { Err(Answer::error(400, code, format!("The request is not valid for {subject}."))) }
}

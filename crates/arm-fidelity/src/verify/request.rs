//! One request to Resource Manager.

use http::Method;
use serde_json::Value;

#[derive(Clone)]
pub(super) struct Request {
    pub(super) method: Method,
    /// A path, or a link from an answer.
    pub(super) url: String,
    pub(super) headers: Vec<(&'static str, String)>,
    /// Null for a request without a body.
    pub(super) body: Value,
}

impl Request {
    pub(super) fn new(method: Method, url: &str, body: &Value) -> Self {
        Self { method, url: url.into(), headers: Vec::new(), body: body.clone() }
    }

    pub(super) fn get(url: &str) -> Self {
        Self::new(Method::GET, url, &Value::Null)
    }

    pub(super) fn put(url: &str, body: &Value) -> Self {
        Self::new(Method::PUT, url, body)
    }

    pub(super) fn post(url: &str, body: &Value) -> Self {
        Self::new(Method::POST, url, body)
    }

    pub(super) fn delete(url: &str) -> Self {
        Self::new(Method::DELETE, url, &Value::Null)
    }

    pub(super) fn header(mut self, name: &'static str, value: &str) -> Self {
        self.headers.push((name, value.into()));
        self
    }
}

//! Answers and refusals.

use bytes::Bytes;
use http::Response;
use serde_json::{Value, json};

#[derive(Debug)]
pub(crate) struct Answer {
    pub(crate) status: u16,
    pub(crate) headers: Vec<(String, String)>,
    pub(crate) body: String,
}

/// The error is a refusal, ready to be sent.
pub(crate) type Outcome<T = Answer> = Result<T, Answer>;

impl Answer {
    pub(crate) fn json(status: u16, body: &Value) -> Self {
        Self { status, headers: Vec::new(), body: body.to_string() }
    }

    pub(crate) fn empty(status: u16) -> Self {
        Self { status, headers: Vec::new(), body: String::new() }
    }

    pub(crate) fn error(status: u16, code: &str, message: impl Into<String>) -> Self {
        Self::json(status, &json!({"error": {"code": code, "message": message.into()}}))
    }

    /// Network's 429 for a write that cannot be made just now. It has nothing to do with request limits.
    pub(crate) fn retryable(detail_code: &str, message: &str) -> Self {
        let details = [json!({"code": detail_code, "message": message})];
        let error = json!({"code": "RetryableError", "message": "Try again later.", "details": details});
        Self::json(429, &json!({"error": error}))
    }

    /// The 404 of a resource provider.
    pub(crate) fn not_found(id: &str) -> Self {
        Self::error(404, "NotFound", format!("{id} was not found."))
    }

    /// A 404 that ARM gives from its own index, without asking the resource provider.
    pub(crate) fn not_in_index(code: &str, id: &str) -> Self {
        Self::error(404, code, format!("{id} was not found.")).with("x-ms-failure-cause", "gateway")
    }

    pub(crate) fn not_simulated() -> Self {
        Self::error(405, "MethodNotAllowed", "This write is not simulated.")
    }

    pub(crate) fn with(mut self, header: &str, value: impl ToString) -> Self {
        self.headers.push((header.into(), value.to_string()));
        self
    }

    pub(crate) fn into_response(self) -> Response<Bytes> {
        let mut response = Response::builder().status(self.status).header("content-type", "application/json");
        for (name, value) in &self.headers {
            response = response.header(name, value);
        }
        response.body(self.body.into()).unwrap_or_default()
    }
}

/// Refuses with a 400 that names `subject`, unless `condition` holds.
pub(crate) fn require(condition: bool, code: &str, subject: &str) -> Outcome<()> {
    if condition { Ok(()) } else { Err(Answer::error(400, code, format!("The request is not valid for {subject}."))) }
}

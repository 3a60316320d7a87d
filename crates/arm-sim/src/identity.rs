//! Tokens: the login host, managed identity, and the cloud's description of itself.

use std::collections::HashMap;

use bytes::Bytes;
use http::Request;
use serde_json::json;
use tokio::time::Instant;

use crate::{Call, Sim, State, answer::Answer, azure_stack, call::parse_form};

#[derive(Default)]
pub(crate) struct Identity {
    expiries: HashMap<String, Instant>,
    sign_ins: Vec<SignIn>,
}

/// One request for a token.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SignIn {
    /// The URL's path.
    pub path: String,
    /// The fields of the request's form or query.
    pub fields: HashMap<String, String>,
    /// The token that was issued, unless the request was refused.
    pub token: Option<String>,
}

impl Sim {
    /// What every token begins with, so that a test can look for leaks.
    pub const TOKEN_PREFIX: &str = "sim-access-token-";

    /// Every request for a token so far.
    pub fn sign_ins(&self) -> Vec<SignIn> {
        self.state.lock().identity.sign_ins.clone()
    }

    /// Makes every token invalid.
    pub fn revoke_tokens(&self) {
        self.state.lock().identity.expiries.clear();
    }
}

impl State {
    pub(crate) fn is_signed_in(&self, call: &Call) -> bool {
        let token = call.header("authorization").and_then(|value| value.strip_prefix("Bearer "));
        token.and_then(|token| self.identity.expiries.get(token)).is_some_and(|expiry| call.at < *expiry)
    }

    pub(crate) fn sign_in_that_issued(&self, token: &str) -> Option<&SignIn> {
        self.identity.sign_ins.iter().find(|sign_in| sign_in.token.as_deref() == Some(token))
    }

    /// Answers a call that is not to a subscription.
    pub(crate) fn answer_identity(&mut self, request: &Request<Bytes>, call: &Call) -> Answer {
        let origin = &call.origin;
        if call.path == "/metadata/endpoints" {
            if self.knobs.azure_stack {
                return azure_stack::describe_cloud(call);
            }
            let authentication =
                json!({"loginEndpoint": origin, "audiences": ["https://management.core.windows.net/"]});
            return Answer::json(
                200,
                &json!([{"name": "AzureCloud", "resourceManager": origin, "authentication": authentication}]),
            );
        }
        if call.path.starts_with("/secrets/") && self.is_signed_in(call) {
            return Answer::json(200, &json!({"value": self.sign_in(call, call.query.clone(), true)}));
        }
        if !call.path.ends_with("/token") {
            return Answer::error(404, "NotFound", "No such path.");
        }
        let lifetime = self.knobs.token_lifetime.as_secs();
        if !call.is_write() {
            let has_header = call.header("metadata") == Some("true") || call.header("x-identity-header").is_some();
            return match self.sign_in(call, call.query.clone(), has_header && call.query.contains_key("resource")) {
                Some(token) => Answer::json(200, &json!({"access_token": token, "expires_in": lifetime.to_string()})),
                None => Answer::json(400, &json!({"error": "invalid_request"})),
            };
        }
        let fields = parse_form(request.body());
        let presented = fields.get("client_secret").or(fields.get("client_assertion")).cloned().unwrap_or_default();
        let accepted = self.knobs.accepted_credentials.as_ref().is_none_or(|accepted| accepted.contains(&presented));
        match self.sign_in(call, fields, accepted && !presented.is_empty()) {
            Some(token) => {
                Answer::json(200, &json!({"token_type": "Bearer", "access_token": token, "expires_in": lifetime}))
            }
            None => {
                let description = format!("AADSTS7000215: The credential {presented} is not valid.");
                Answer::json(401, &json!({"error": "invalid_client", "error_description": description}))
            }
        }
    }

    fn sign_in(&mut self, call: &Call, fields: HashMap<String, String>, accepted: bool) -> Option<String> {
        let accepted = accepted && (!self.knobs.azure_stack || azure_stack::is_valid_token_request(call, &fields));
        let token = accepted.then(|| format!("{}{}", Sim::TOKEN_PREFIX, self.identity.sign_ins.len()));
        if let Some(token) = &token {
            self.identity.expiries.insert(token.clone(), call.at + self.knobs.token_lifetime);
        }
        self.identity.sign_ins.push(SignIn { path: call.path.clone(), fields, token: token.clone() });
        token
    }
}

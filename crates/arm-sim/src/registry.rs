//! Azure Container Registry, as far as signing in to it goes. It is written from ACR's documentation, with no recording.
//!
//! A request is for a registry if its host is one that [`Sim::add_registry`] was given.

use std::collections::HashMap;

use bytes::Bytes;
use http::{Method, Request};
use serde_json::json;

use crate::{Call, Sim, State, answer::Answer, call::parse_form};

const AUDIENCE: &str = "https://containerregistry.azure.net";
const REFRESH_TOKEN_USER: &str = "00000000-0000-0000-0000-000000000000";

#[derive(Default)]
pub(crate) struct Registries {
    by_host: HashMap<String, RegistryKnobs>,
    exchanges: Vec<Exchange>,
}

/// How one registry behaves.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RegistryKnobs {
    /// The realm in the registry's challenge, in place of its own `/oauth2/token`.
    pub realm: Option<String>,
    /// The client IDs that may pull; any identity, if `None`.
    pub allowed_clients: Option<Vec<String>>,
    /// So many of the next requests get 503.
    pub outages: usize,
    /// An exchange succeeds, with an empty refresh token.
    pub gives_empty_token: bool,
}

/// One request to exchange an Entra token for a refresh token.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Exchange {
    /// The host that received the request.
    pub host: String,
    /// The fields of the request's form.
    pub fields: HashMap<String, String>,
    /// The refresh token that was issued, unless the request was refused.
    pub refresh_token: Option<String>,
}

impl Sim {
    /// What every refresh token begins with, so that a test can look for leaks.
    pub const REFRESH_TOKEN_PREFIX: &str = "sim-refresh-token-";

    /// Makes a registry at `host`, or changes the one that is there.
    pub fn add_registry(&self, host: &str, configure: impl FnOnce(&mut RegistryKnobs)) {
        configure(self.state.lock().registries.by_host.entry(host.to_owned()).or_default());
    }

    /// Every request for a refresh token so far.
    pub fn exchanges(&self) -> Vec<Exchange> {
        self.state.lock().registries.exchanges.clone()
    }

    /// Whether the registry at `host` would let a container runtime pull with this login, of a refresh token.
    pub fn registry_accepts(&self, host: &str, username: &str, password: &str) -> bool {
        let was_issued = |exchange: &Exchange| {
            exchange.fields.get("service").is_some_and(|service| service == host)
                && exchange.refresh_token.as_deref() == Some(password)
        };
        username == REFRESH_TOKEN_USER && self.exchanges().iter().any(was_issued)
    }
}

impl State {
    /// `None` if the request is not for a registry.
    pub(crate) fn answer_registry(&mut self, request: &Request<Bytes>, call: &Call) -> Option<Answer> {
        let host = call.origin.strip_prefix("https://")?;
        let knobs = self.registries.by_host.get_mut(host)?;
        if knobs.outages > 0 {
            knobs.outages -= 1;
            return Some(refusal(503, "UNAVAILABLE", "The service is not available."));
        }
        let knobs = knobs.clone();
        Some(match (&call.method, call.path.as_str()) {
            (&Method::GET, "/v2/") => {
                let realm = knobs.realm.unwrap_or_else(|| format!("https://{host}/oauth2/token"));
                refusal(401, "UNAUTHORIZED", "Authentication is required.")
                    .with("www-authenticate", format!(r#"Bearer realm="{realm}",service="{host}""#))
            }
            (&Method::POST, "/oauth2/exchange") => self.exchange(host, &knobs, parse_form(request.body())),
            _ => refusal(404, "NOT_FOUND", "No such path."),
        })
    }

    fn exchange(&mut self, host: &str, knobs: &RegistryKnobs, fields: HashMap<String, String>) -> Answer {
        let access_token = fields.get("access_token").cloned().unwrap_or_default();
        let has_known_grant = fields.get("grant_type").is_some_and(|grant| grant.starts_with("access_token"));
        let is_accepted = has_known_grant && fields.contains_key("service") && self.may_pull(knobs, &access_token);

        let number = self.registries.exchanges.len();
        let refresh_token = is_accepted.then(|| format!("{}{number}", Sim::REFRESH_TOKEN_PREFIX));
        self.registries.exchanges.push(Exchange {
            host: host.to_owned(),
            fields,
            refresh_token: refresh_token.clone(),
        });
        match refresh_token {
            Some(_) if knobs.gives_empty_token => Answer::json(200, &json!({"refresh_token": ""})),
            Some(token) => Answer::json(200, &json!({"refresh_token": token})),
            // The token is repeated so that a test can see whether a client logs it.
            None => refusal(401, "UNAUTHORIZED", &format!("The token {access_token} is not accepted.")),
        }
    }

    /// Whether `access_token` was issued for ACR's audience, to a client that the registry allows.
    fn may_pull(&self, knobs: &RegistryKnobs, access_token: &str) -> bool {
        let Some(sign_in) = self.sign_in_that_issued(access_token) else {
            return false;
        };
        let field = |name: &str| sign_in.fields.get(name).cloned().unwrap_or_default();
        let is_for_acr = field("resource") == AUDIENCE || field("scope") == format!("{AUDIENCE}/.default");
        is_for_acr && knobs.allowed_clients.as_ref().is_none_or(|clients| clients.contains(&field("client_id")))
    }
}

/// An error in the form of the OCI distribution specification, which differs from ARM's.
fn refusal(status: u16, code: &str, message: &str) -> Answer {
    Answer::json(status, &json!({"errors": [{"code": code, "message": message}]}))
}

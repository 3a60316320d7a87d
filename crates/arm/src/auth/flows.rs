//! The requests that get a token.

use std::{
    fmt::Display,
    path::Path,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, header};
use secrecy::ExposeSecret;
use serde_json::Value;
use url::{Url, form_urlencoded};

use super::{Credential, ManagedIdentity, MetadataSource, Principal, Proof, VaultSecret, certificate, holder::Token};
use crate::{
    Endpoints, Error, Result, Transport,
    cloud::{secure_url, with_segments},
    transport::Silence,
};

const TIMEOUT: Duration = Duration::from_secs(15);
/// For a token that does not say how long it lasts.
const ASSUMED_LIFETIME: Duration = Duration::from_mins(5);
const ASSERTION_TYPE: &str = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";

pub(super) struct Flows<'a> {
    pub(super) endpoints: &'a Endpoints,
    pub(super) transport: &'a Transport,
}

pub(super) fn failed(why: impl Display) -> Error {
    Error::SignIn(why.to_string().into())
}

pub(super) fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

impl Flows<'_> {
    pub(super) async fn sign_in(&self, credential: &Credential, tenant: Option<&str>, audience: &str) -> Result<Token> {
        let answer = match credential {
            Credential::Application(app) => self.as_application(app, tenant.unwrap_or(&app.tenant), audience).await?,
            Credential::Managed(identity, source) => self.as_machine(identity, source, audience).await?,
            Credential::AzureCli => super::cli::token(tenant, audience).await?,
            Credential::None => return Err(failed("no credential is configured")),
        };
        let by_clock = seconds(&answer["expires_on"]).and_then(|at| at.checked_sub(unix_time()));
        let by_count = seconds(&answer["expires_in"]);
        // The metadata service hands out cached tokens with their original `expires_in`.
        token(answer["access_token"].as_str(), by_clock.into_iter().chain(by_count).min())
    }

    async fn as_application(&self, app: &Principal, tenant: &str, audience: &str) -> Result<Value> {
        let authority = app.authority.as_deref().map_or_else(|| Ok(self.endpoints.authority.clone()), secure_url)?;
        // Azure Stack gives a login endpoint that already ends in /adfs.
        let in_authority = authority.path().trim_end_matches('/').to_ascii_lowercase().ends_with("/adfs");
        let url = match (in_authority, tenant.eq_ignore_ascii_case("adfs")) {
            (true, _) => with_segments(&authority, ["oauth2", "token"]),
            (false, true) => with_segments(&authority, ["adfs", "oauth2", "token"]),
            (false, false) => with_segments(&authority, [tenant, "oauth2", "v2.0", "token"]),
        };
        let (field, presented) = match &app.proof {
            Proof::Secret(secret) => ("client_secret", secret.expose_secret().to_owned()),
            Proof::TokenFile(path) => ("client_assertion", String::from_utf8_lossy(&read(path).await?).trim().into()),
            Proof::Certificate { path, password } => {
                let password = password.as_ref().map_or("", ExposeSecret::expose_secret);
                let signed = certificate::assertion(&read(path).await?, password, &app.client_id, url.as_str());
                ("client_assertion", signed.map_err(|why| failed(format_args!("{}: {why}", path.display())))?)
            }
        };
        let scope = format!("{audience}/.default");
        let fields = [
            ("grant_type", "client_credentials"),
            ("client_id", &app.client_id),
            ("scope", &scope),
            (field, &presented),
        ];
        let kind = (field == "client_assertion").then_some(("client_assertion_type", ASSERTION_TYPE));
        let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).extend_pairs(kind).finish();
        let request = Request::post(url.as_str()).header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
        let answer = self.transport.send(request.body(form.into()).map_err(failed)?, TIMEOUT).await;
        accepted(&url, answer, &presented)
    }

    async fn as_machine(&self, identity: &ManagedIdentity, source: &MetadataSource, audience: &str) -> Result<Value> {
        let (mut url, version, by_resource, (name, value)) = match source {
            MetadataSource::Instance(base) => {
                let url =
                    with_segments(&Url::parse(base).map_err(failed)?, ["metadata", "identity", "oauth2", "token"]);
                (url, "2018-02-01", "msi_res_id", ("Metadata", "true"))
            }
            MetadataSource::Endpoint { url, header } => {
                let url = Url::parse(url).map_err(|why| failed(format_args!("IDENTITY_ENDPOINT: {why}")))?;
                (url, "2019-08-01", "mi_res_id", ("X-IDENTITY-HEADER", header.expose_secret()))
            }
        };
        let selector = match identity {
            ManagedIdentity::System => None,
            ManagedIdentity::ClientId(id) => Some(("client_id", id)),
            ManagedIdentity::ResourceId(id) => Some((by_resource, id)),
        };
        url.query_pairs_mut()
            .append_pair("api-version", version)
            .append_pair("resource", audience)
            .extend_pairs(selector);
        let request = Request::get(url.as_str()).header(name, value).body(Bytes::new()).map_err(failed)?;
        accepted(&url, self.transport.send_direct(request, TIMEOUT).await, value)
    }

    /// The token in a secret, which is either bare or in the JSON of a token answer.
    pub(super) async fn read_vault(&self, credential: &Credential, secret: &VaultSecret) -> Result<Token> {
        if !secret.vault.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            return Err(failed("a vault's name has only letters, digits and hyphens"));
        }
        let domain = self.endpoints.vault_domain();
        let own = self.sign_in(credential, None, &format!("https://{domain}")).await?;
        let mut url =
            with_segments(&secure_url(&format!("https://{}.{domain}", secret.vault))?, ["secrets", &secret.secret]);
        url.set_query(Some("api-version=7.4"));
        let request = Request::get(url.as_str()).header(header::AUTHORIZATION, own.header).body(Bytes::new());
        let answer = accepted(&url, self.transport.send(request.map_err(failed)?, TIMEOUT).await, "")?;

        let value = answer["value"].as_str();
        let wrapped: Value = value.and_then(|value| serde_json::from_str(value).ok()).unwrap_or_default();
        let left = seconds(&answer["attributes"]["exp"]).map(|at| at.saturating_sub(unix_time()));
        token(wrapped["access_token"].as_str().or(value), left)
    }
}

async fn read(path: &Path) -> Result<Vec<u8>> {
    tokio::fs::read(path).await.map_err(|why| failed(format_args!("cannot read {}: {why}", path.display())))
}

fn seconds(value: &Value) -> Option<u64> {
    value.as_u64().or_else(|| value.as_str()?.parse().ok())
}

fn token(text: Option<&str>, seconds_left: Option<u64>) -> Result<Token> {
    let header =
        text.filter(|text| !text.is_empty()).and_then(|text| HeaderValue::try_from(format!("Bearer {text}")).ok());
    let mut header = header.ok_or_else(|| failed("the answer holds no token"))?;
    header.set_sensitive(true);
    let lifetime = seconds_left.map_or(ASSUMED_LIFETIME, |seconds| Duration::from_secs(seconds.clamp(5, 86_400)));
    Ok(Token { header, lifetime })
}

/// The body of a successful answer. The reason for any other is given without `secret`, should the server echo it.
fn accepted(url: &Url, answer: Result<Response<Bytes>, Silence>, secret: &str) -> Result<Value> {
    let host = url.host_str().unwrap_or_default();
    let answer = answer.map_err(|why| failed(format_args!("{host}: {why}")))?;
    let body: Value = serde_json::from_slice(answer.body()).unwrap_or_default();
    if answer.status().is_success() {
        return Ok(body);
    }
    let reasons = [&body["error_description"], &body["error"]["message"], &body["message"], &body["error"]];
    let mut reason = reasons.into_iter().find_map(Value::as_str).unwrap_or_default().to_owned();
    if secret.len() > 4 {
        let encoded: String = form_urlencoded::byte_serialize(secret.as_bytes()).collect();
        reason = reason.replace(secret, "[redacted]").replace(&encoded, "[redacted]");
    }
    let reason: String = reason.lines().next().unwrap_or_default().chars().take(500).collect();
    Err(failed(format_args!("{host} answered {}: {reason}", answer.status())))
}

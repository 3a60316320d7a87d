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

use super::{
    ClientCredential, Credential, ManagedIdentity, MetadataSource, Principal, VaultSecret, certificate,
    token_cache::Token,
};
use crate::{
    Endpoints, Error, Result, Transport,
    cloud::{secure_url, with_segments},
    transport::TransportError,
};

const TIMEOUT: Duration = Duration::from_secs(15);
/// For a token that does not say how long it lasts.
const ASSUMED_LIFETIME: Duration = Duration::from_mins(5);
const ASSERTION_TYPE: &str = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";

pub(super) struct Flows<'a> {
    pub(super) endpoints: &'a Endpoints,
    pub(super) transport: &'a Transport,
}

/// What differs between the two endpoints that give out the tokens of managed identities.
struct IdentityProtocol<'a> {
    url: Url,
    api_version: &'static str,
    resource_id_parameter: &'static str,
    header_name: &'static str,
    header_value: &'a str,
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
            Credential::Application(app) => {
                self.as_service_principal(app, tenant.unwrap_or(&app.tenant), audience).await?
            }
            Credential::Managed(identity, source) => self.as_managed_identity(identity, source, audience).await?,
            Credential::AzureCli => super::azure_cli::token(tenant, audience).await?,
            Credential::None => return Err(failed("no credential is configured")),
        };
        let until_expires_on = seconds(&answer["expires_on"]).and_then(|at| at.checked_sub(unix_time()));
        let expires_in = seconds(&answer["expires_in"]);
        // The metadata service hands out cached tokens with their original `expires_in`.
        token(answer["access_token"].as_str(), until_expires_on.into_iter().chain(expires_in).min())
    }

    async fn as_service_principal(&self, app: &Principal, tenant: &str, audience: &str) -> Result<Value> {
        let authority = app.authority.as_deref().map_or_else(|| Ok(self.endpoints.authority.clone()), secure_url)?;
        // Azure Stack gives a login endpoint that already ends in /adfs.
        let in_authority = authority.path().trim_end_matches('/').to_ascii_lowercase().ends_with("/adfs");
        let url = match (in_authority, tenant.eq_ignore_ascii_case("adfs")) {
            (true, _) => with_segments(&authority, ["oauth2", "token"]),
            (false, true) => with_segments(&authority, ["adfs", "oauth2", "token"]),
            (false, false) => with_segments(&authority, [tenant, "oauth2", "v2.0", "token"]),
        };
        let presented = match &app.credential {
            ClientCredential::Secret(secret) | ClientCredential::Assertion(secret) => secret.expose_secret().to_owned(),
            ClientCredential::TokenFile(path) => String::from_utf8_lossy(&read(path).await?).trim().into(),
            ClientCredential::Certificate { path, password } => {
                let password = password.as_ref().map_or("", ExposeSecret::expose_secret);
                let signed = certificate::assertion(&read(path).await?, password, &app.client_id, url.as_str());
                signed.map_err(|why| failed(format_args!("{}: {why}", path.display())))?
            }
        };
        let scope = format!("{audience}/.default");
        let mut fields = vec![("grant_type", "client_credentials"), ("client_id", &app.client_id), ("scope", &scope)];
        match app.credential {
            ClientCredential::Secret(_) => fields.push(("client_secret", &presented)),
            _ => fields.extend([("client_assertion", &*presented), ("client_assertion_type", ASSERTION_TYPE)]),
        }
        let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
        let request = Request::post(url.as_str()).header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
        let answer = self.transport.send(request.body(form.into()).map_err(failed)?, TIMEOUT).await;
        success_body(&url, answer, &presented)
    }

    async fn as_managed_identity(
        &self,
        identity: &ManagedIdentity,
        source: &MetadataSource,
        audience: &str,
    ) -> Result<Value> {
        let mut protocol = match source {
            MetadataSource::Instance(base) => IdentityProtocol {
                url: with_segments(&Url::parse(base).map_err(failed)?, ["metadata", "identity", "oauth2", "token"]),
                api_version: "2018-02-01",
                resource_id_parameter: "msi_res_id",
                header_name: "Metadata",
                header_value: "true",
            },
            MetadataSource::Endpoint { url, header } => IdentityProtocol {
                url: Url::parse(url).map_err(|why| failed(format_args!("IDENTITY_ENDPOINT: {why}")))?,
                api_version: "2019-08-01",
                resource_id_parameter: "mi_res_id",
                header_name: "X-IDENTITY-HEADER",
                header_value: header.expose_secret(),
            },
        };
        let selector = match identity {
            ManagedIdentity::System => None,
            ManagedIdentity::ClientId(id) => Some(("client_id", id)),
            ManagedIdentity::ResourceId(id) => Some((protocol.resource_id_parameter, id)),
        };
        protocol
            .url
            .query_pairs_mut()
            .append_pair("api-version", protocol.api_version)
            .append_pair("resource", audience)
            .extend_pairs(selector);
        let request = Request::get(protocol.url.as_str()).header(protocol.header_name, protocol.header_value);
        let request = request.body(Bytes::new()).map_err(failed)?;
        success_body(&protocol.url, self.transport.send_direct(request, TIMEOUT).await, protocol.header_value)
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
        let answer = success_body(&url, self.transport.send(request.map_err(failed)?, TIMEOUT).await, "")?;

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
    let no_token = || failed("the answer holds no token");
    let text = text.filter(|text| !text.is_empty()).ok_or_else(no_token)?;
    let mut header = HeaderValue::try_from(format!("Bearer {text}")).map_err(|_| no_token())?;
    header.set_sensitive(true);
    let lifetime = seconds_left.map_or(ASSUMED_LIFETIME, |seconds| Duration::from_secs(seconds.clamp(5, 86_400)));
    Ok(Token { header, lifetime })
}

/// The body of a successful answer. The reason for any other is given without `secret`, should the server echo it.
fn success_body(url: &Url, answer: Result<Response<Bytes>, TransportError>, secret: &str) -> Result<Value> {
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

//! The two requests that turn an Entra token into a registry's refresh token.

use std::time::Duration;

use azure_ccm_arm::Transport;
use bytes::Bytes;
use http::{Request, Response, StatusCode, header};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;
use url::form_urlencoded;

use crate::{Error, challenge::Challenge, image::RegistryHost};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// Upstream's, so that queries of a registry's logs keep working.
const USER_AGENT: &str = "kubernetes-credentialprovider-acr";
const MAX_DETAIL_LENGTH: usize = 300;

/// A client of one registry. It follows no redirects.
pub(crate) struct Registry<'a> {
    pub(crate) host: &'a RegistryHost,
    pub(crate) transport: &'a Transport,
}

impl Registry<'_> {
    /// Asks without credentials, to learn where tokens are exchanged.
    pub(crate) async fn challenge(&self) -> Result<Challenge, Error> {
        let answer = self.send(Request::get(format!("https://{}/v2/", self.host)), Bytes::new()).await?;
        if answer.status() != StatusCode::UNAUTHORIZED {
            return Err(self.unexpected_status("GET /v2/", &answer, None));
        }
        let headers = answer.headers().get_all(header::WWW_AUTHENTICATE);
        let challenges: Vec<_> = headers.iter().map(|value| String::from_utf8_lossy(value.as_bytes())).collect();
        Challenge::parse(&challenges.join(", "), self.host)
            .map_err(|cause| Error::Challenge { registry: self.host.clone(), cause })
    }

    /// Exchanges `access_token`, which Entra ID issued in `tenant`, for a refresh token.
    pub(crate) async fn exchange(
        &self,
        challenge: &Challenge,
        tenant: Option<&str>,
        access_token: &SecretString,
    ) -> Result<SecretString, Error> {
        let form = form_urlencoded::Serializer::new(String::new())
            .append_pair("grant_type", "access_token")
            .append_pair("service", &challenge.service)
            .extend_pairs(tenant.map(|tenant| ("tenant", tenant)))
            .append_pair("access_token", access_token.expose_secret())
            .finish();
        let request = Request::post(challenge.exchange_url.as_str())
            .header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
        let answer = self.send(request, form.into()).await?;
        if answer.status() != StatusCode::OK {
            return Err(self.unexpected_status("POST /oauth2/exchange", &answer, Some(access_token)));
        }
        let body: Value = serde_json::from_slice(answer.body()).unwrap_or_default();
        match body["refresh_token"].as_str() {
            Some(token) if !token.is_empty() => Ok(token.into()),
            _ => Err(Error::NoRefreshToken(self.host.clone())),
        }
    }

    async fn send(&self, request: http::request::Builder, body: Bytes) -> Result<Response<Bytes>, Error> {
        let unreachable = |reason: String| Error::Unreachable { registry: self.host.clone(), reason };
        let request = request.header(header::USER_AGENT, USER_AGENT).body(body);
        let request = request.map_err(|error| unreachable(error.to_string()))?;
        self.transport.send(request, REQUEST_TIMEOUT).await.map_err(|error| unreachable(error.to_string()))
    }

    /// The error has the registry's explanation, without `sent_token` should the registry repeat that.
    fn unexpected_status(
        &self,
        step: &'static str,
        answer: &Response<Bytes>,
        sent_token: Option<&SecretString>,
    ) -> Error {
        let body: Value = serde_json::from_slice(answer.body()).unwrap_or_default();
        let mut detail = String::new();
        for field in ["code", "message"] {
            if let Some(text) = body["errors"][0][field].as_str() {
                detail += &format!(": {text}");
            }
        }
        if let Some(token) = sent_token {
            detail = detail.replace(token.expose_secret(), "[redacted]");
        }
        let detail = detail.chars().filter(|character| !character.is_control()).take(MAX_DETAIL_LENGTH).collect();
        Error::Status { registry: self.host.clone(), step, status: answer.status(), detail }
    }
}

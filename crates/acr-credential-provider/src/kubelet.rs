//! The kubelet's exec protocol, `credentialprovider.kubelet.k8s.io/v1`.

use std::collections::BTreeMap;

use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::{Map, json};

const API_VERSION: &str = "credentialprovider.kubelet.k8s.io/v1";
const REQUEST_KIND: &str = "CredentialProviderRequest";

/// The largest request that is read, in bytes. An object's annotations take at most a quarter of this.
pub const MAX_REQUEST_SIZE: usize = 1 << 20;

/// What the kubelet asks for.
#[derive(Debug)]
pub struct Request {
    /// The image that is about to be pulled.
    pub image: String,
    /// The pod's ServiceAccount, if the kubelet is set up to send its token.
    pub service_account: Option<ServiceAccount>,
}

/// The ServiceAccount of the pod that needs the image.
#[derive(Debug)]
pub struct ServiceAccount {
    /// A token that is bound to the pod.
    pub token: SecretString,
    /// Those of the account's annotations that the kubelet's config lists.
    pub annotations: BTreeMap<String, String>,
}

/// Why a request is not usable. No message quotes the request, which may hold a token anywhere.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RequestError {
    /// There are more than [`MAX_REQUEST_SIZE`] bytes.
    #[error("the request is larger than {MAX_REQUEST_SIZE} bytes")]
    TooLarge,
    /// The input is not JSON, or a field has the wrong type.
    #[error("standard input is not a {REQUEST_KIND} in JSON: see line {line}, column {column}")]
    Malformed {
        /// The line at which reading stopped, from 1.
        line: usize,
        /// The column in that line.
        column: usize,
    },
    /// The kubelet speaks another version of the protocol.
    #[error("the request's apiVersion must be {API_VERSION}; set that in the kubelet's CredentialProviderConfig")]
    ApiVersion,
    /// The object is of another kind.
    #[error("the request's kind must be {REQUEST_KIND}")]
    Kind,
    /// The image is missing or empty.
    #[error("the request names no image")]
    NoImage,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RequestJson {
    api_version: String,
    kind: String,
    image: String,
    service_account_token: Option<String>,
    service_account_annotations: Option<BTreeMap<String, String>>,
}

impl Request {
    /// Reads what the kubelet wrote to standard input. Fields that a later kubelet adds are ignored.
    pub fn parse(input: &[u8]) -> Result<Self, RequestError> {
        if input.len() > MAX_REQUEST_SIZE {
            return Err(RequestError::TooLarge);
        }
        let request: RequestJson = serde_json::from_slice(input)
            .map_err(|error| RequestError::Malformed { line: error.line(), column: error.column() })?;
        if request.api_version != API_VERSION {
            return Err(RequestError::ApiVersion);
        }
        if request.kind != REQUEST_KIND {
            return Err(RequestError::Kind);
        }
        if request.image.is_empty() {
            return Err(RequestError::NoImage);
        }
        let token = request.service_account_token.filter(|token| !token.is_empty());
        let annotations = request.service_account_annotations.unwrap_or_default();
        let service_account = token.map(|token| ServiceAccount { token: token.into(), annotations });
        Ok(Self { image: request.image, service_account })
    }
}

/// A user name and password for a registry. Both are empty for an anonymous pull.
#[derive(Clone, Debug, Default)]
pub(crate) struct Login {
    pub(crate) username: String,
    pub(crate) password: SecretString,
}

/// Which later pulls the kubelet may serve from this answer.
#[derive(Clone, Copy, Debug)]
pub(crate) enum CacheKey {
    /// Those from the same host.
    Registry,
    /// Those of the same image.
    Image,
}

/// The answer to a [`Request`].
#[derive(Debug)]
pub struct Response {
    pub(crate) cache_key: CacheKey,
    /// By the pattern of the images that each is for. Empty if the image is not from ACR.
    pub(crate) logins: BTreeMap<String, Login>,
}

impl Response {
    /// The patterns of images for which the answer has credentials.
    pub fn patterns(&self) -> Vec<&str> {
        self.logins.keys().map(String::as_str).collect()
    }

    /// The answer as the kubelet reads it, credentials included.
    pub fn to_json(&self) -> String {
        let mut response = json!({
            "apiVersion": API_VERSION,
            "kind": "CredentialProviderResponse",
            "cacheKeyType": match self.cache_key {
                CacheKey::Registry => "Registry",
                CacheKey::Image => "Image",
            },
            "cacheDuration": "0s",
        });
        if !self.logins.is_empty() {
            let mut auth = Map::new();
            for (pattern, Login { username, password }) in &self.logins {
                auth.insert(pattern.clone(), json!({"username": username, "password": password.expose_secret()}));
            }
            response["auth"] = auth.into();
            // A refresh token lasts about three hours.
            response["cacheDuration"] = "1h0m0s".into();
        }
        response.to_string()
    }
}

//! Delegated authentication and authorization: the API server says who a caller is, and what they may read.

use std::{collections::HashMap, hash::Hash, sync::Arc, time::Duration};

use aws_lc_rs::digest::{SHA256, digest};
use http::StatusCode;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use parking_lot::Mutex;
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, UnixTime, pem::PemObject},
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};
use x509_parser::x509::AttributeTypeAndValue;

use super::ServingFlags;
use crate::{clients::describe, flags::given};

const REVIEW_TIMEOUT: Duration = Duration::from_secs(8);
const MAX_CACHED: usize = 256;

struct TtlCache<K, V>(Mutex<HashMap<K, (V, Instant)>>);

impl<K: Eq + Hash, V: Clone> TtlCache<K, V> {
    /// `fetch` gives a value with its time to live, or `None` if it fails.
    async fn get_or_fetch(&self, key: K, fetch: impl Future<Output = Option<(V, Duration)>>) -> Option<V> {
        if let Some((value, _)) = self.0.lock().get(&key).filter(|(_, until)| Instant::now() < *until) {
            return Some(value.clone());
        }
        let (value, ttl) = timeout(REVIEW_TIMEOUT, fetch).await.ok()??;
        let mut all = self.0.lock();
        if all.len() >= MAX_CACHED {
            all.clear();
        }
        all.insert(key, (value.clone(), Instant::now() + ttl));
        Some(value)
    }
}

pub(super) struct Access {
    flags: ServingFlags,
    client: Client,
    /// By the hash of a token, its `UserInfo`, or null.
    users: TtlCache<Vec<u8>, Value>,
    /// By the spec of a `SubjectAccessReview`, whether it was allowed.
    decisions: TtlCache<String, bool>,
    client_ca: TtlCache<(), Arc<dyn ClientCertVerifier>>,
}

impl Access {
    pub(super) fn new(flags: ServingFlags, client: Client) -> Self {
        Self {
            flags,
            client,
            users: TtlCache(Mutex::default()),
            decisions: TtlCache(Mutex::default()),
            client_ca: TtlCache(Mutex::default()),
        }
    }

    pub(super) async fn check(
        &self,
        path: &str,
        token: Option<&str>,
        chain: &[CertificateDer<'_>],
    ) -> Result<(), StatusCode> {
        let covers_path =
            |pattern: &String| pattern.strip_suffix('*').map_or(pattern == path, |prefix| path.starts_with(prefix));
        if self.flags.authorization_always_allow_paths.iter().any(covers_path) {
            return Ok(());
        }
        let user = match (self.user_of_certificate(chain).await, token) {
            (Some(user), _) => user,
            (None, Some(token)) => self.user_of_token(token).await.ok_or(StatusCode::UNAUTHORIZED)?,
            (None, None) if chain.is_empty() => {
                json!({"username": "system:anonymous", "groups": ["system:unauthenticated"]})
            }
            (None, None) => return Err(StatusCode::UNAUTHORIZED),
        };
        if user["groups"].as_array().is_some_and(|groups| groups.contains(&json!("system:masters"))) {
            return Ok(());
        }
        let attributes = json!({"path": path, "verb": "get"});
        let spec = json!({"user": user["username"], "uid": user["uid"], "groups": user["groups"], "extra": user["extra"], "nonResourceAttributes": attributes});
        let review = async {
            let allowed = self.review("authorization", "SubjectAccessReview", &spec).await?["allowed"] == true;
            let ttl = if allowed {
                self.flags.authorization_webhook_cache_authorized_ttl
            } else {
                self.flags.authorization_webhook_cache_unauthorized_ttl
            };
            Some((allowed, ttl))
        };
        if self.decisions.get_or_fetch(spec.to_string(), review).await == Some(true) {
            Ok(())
        } else {
            Err(StatusCode::FORBIDDEN)
        }
    }

    async fn user_of_token(&self, token: &str) -> Option<Value> {
        let review = async {
            let status = self.review("authentication", "TokenReview", &json!({"token": token})).await?;
            let user = if status["authenticated"] == true { status["user"].clone() } else { Value::Null };
            Some((user, self.flags.authentication_token_webhook_cache_ttl))
        };
        self.users
            .get_or_fetch(digest(&SHA256, token.as_bytes()).as_ref().to_vec(), review)
            .await
            .filter(Value::is_object)
    }

    async fn user_of_certificate(&self, chain: &[CertificateDer<'_>]) -> Option<Value> {
        let (leaf, intermediates) = chain.split_first()?;
        self.client_ca
            .get_or_fetch((), self.load_client_ca())
            .await?
            .verify_client_cert(leaf, intermediates, UnixTime::now())
            .ok()?;
        let (_, certificate) = x509_parser::parse_x509_certificate(leaf).ok()?;
        let text = |attribute: &AttributeTypeAndValue<'_>| attribute.as_str().ok().map(str::to_owned);
        let subject = certificate.subject();
        let groups: Vec<_> =
            subject.iter_organization().filter_map(text).chain(["system:authenticated".into()]).collect();
        let name = subject.iter_common_name().find_map(text)?;
        Some(json!({"username": name, "groups": groups}))
    }

    async fn load_client_ca(&self) -> Option<(Arc<dyn ClientCertVerifier>, Duration)> {
        let pem = match given(&self.flags.client_ca_file) {
            Some(file) => tokio::fs::read_to_string(file).await.map_err(|error| format!("{file}: {error}")),
            None if self.flags.authentication_skip_lookup => return None,
            None => {
                let found = Api::<ConfigMap>::namespaced(self.client.clone(), "kube-system")
                    .get("extension-apiserver-authentication")
                    .await;
                found
                    .map(|map| map.data.unwrap_or_default().remove("client-ca-file").unwrap_or_default())
                    .map_err(|error| describe(&error))
            }
        };
        let pem = pem.inspect_err(|error| tracing::warn!(error, "Cannot read the CA of client certificates")).ok()?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten());
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        Some((
            WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider).build().ok()?,
            Duration::from_mins(1),
        ))
    }

    /// Sends a review, and gives its `status`.
    async fn review(&self, group: &str, kind: &str, spec: &Value) -> Option<Value> {
        let body = json!({"apiVersion": format!("{group}.k8s.io/v1"), "kind": kind, "spec": spec}).to_string();
        let request = http::Request::post(format!("/apis/{group}.k8s.io/v1/{}s", kind.to_lowercase()))
            .header("content-type", "application/json");
        let answer = self.client.request::<Value>(request.body(body.into_bytes()).ok()?).await;
        match answer {
            Ok(mut review) => Some(review.get_mut("status")?.take()),
            Err(error) => {
                tracing::warn!(error = describe(&error), "Cannot make a {kind}");
                None
            }
        }
    }
}

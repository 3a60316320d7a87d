//! From a request to its answer.

use std::{collections::BTreeMap, time::Duration};

use azure_ccm_arm::{Cloud, Credential, Endpoints, Transport};
use azure_ccm_backoff::Backoff;
use azure_ccm_config::{Environment, SignInConfig};
use secrecy::SecretString;
use tokio::time::{sleep, timeout};

use crate::{
    Error,
    identity::{LoginMethod, NodeIdentity},
    image::{ACR_DOMAINS, RegistryHost},
    kubelet::{CacheKey, Login, Request, Response},
    mirror::Mirrors,
    registry::Registry,
};

/// The kubelet kills the program after a minute, and then logs no cause.
const DEADLINE: Duration = Duration::from_secs(50);
const MAX_RETRIES: u32 = 2;
const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(4)).jitter(0.5);

/// The audience of a token for ACR, which is the same in every cloud.
const ACR_AUDIENCE: &str = "https://containerregistry.azure.net";
/// The user name that tells ACR that the password is a refresh token.
const REFRESH_TOKEN_USER: &str = "00000000-0000-0000-0000-000000000000";
/// The kubelet tries this pattern's empty login last, so a registry that allows anonymous pulls works without any rights.
const ANONYMOUS_PATTERN: &str = "*.azurecr.*";
/// These override the config's keys in the controller manager. Here the environment is the kubelet's, and upstream ignores them.
const IGNORED_VARIABLES: [&str; 4] =
    ["AZURE_TENANT_ID", "AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET", "AZURE_FEDERATED_TOKEN_FILE"];

/// Answers the kubelet's requests as one cloud config says.
#[derive(Debug)]
pub struct Provider {
    cloud: Cloud,
    node: NodeIdentity,
    mirrors: Mirrors,
    transport: Transport,
}

impl Provider {
    /// `config` is the content of the cloud config, and `origin` its name in messages. `metadata_url` is the base URL of
    /// the instance metadata service.
    pub fn new(
        origin: &str,
        config: &[u8],
        environment: Environment<'_>,
        metadata_url: &str,
        mirrors: Mirrors,
        transport: Transport,
    ) -> Result<Self, Error> {
        let environment = |name: &str| if IGNORED_VARIABLES.contains(&name) { None } else { environment(name) };
        let SignInConfig { cloud, mut identity, .. } = SignInConfig::parse(origin, config, &environment)?;
        // A config that the controller manager shares may ask for workload identity too, with a token that only its pod has.
        if identity.use_managed_identity || identity.client_secret.is_some() {
            identity.use_workload_identity = false;
        }
        let credential = azure_ccm_connect::credential(&identity, &environment, metadata_url);
        let node = NodeIdentity { credential, tenant: identity.tenant_id };
        Ok(Self { cloud: azure_ccm_connect::cloud(&cloud)?, node, mirrors, transport })
    }

    /// Answers `request`, or fails, before the kubelet stops waiting.
    pub async fn answer(&self, request: &Request) -> Result<Response, Error> {
        let mut last_error = None;
        let attempts = async {
            let mut retries = 0;
            loop {
                match self.attempt(request).await {
                    Err(error) if error.is_transient() && retries < MAX_RETRIES => last_error = Some(error),
                    outcome => return outcome,
                }
                sleep(BACKOFF.delay(retries)).await;
                retries += 1;
            }
        };
        match timeout(DEADLINE, attempts).await {
            Ok(outcome) => outcome,
            Err(_) => Err(last_error.unwrap_or(Error::TimedOut(DEADLINE))),
        }
    }

    async fn attempt(&self, request: &Request) -> Result<Response, Error> {
        let endpoints = self.cloud.endpoints(&self.transport).await.map_err(Error::Azure)?;
        let is_acr = |host: &RegistryHost| host.is_acr(endpoints.registry_domain());

        let mirror = self.mirrors.find(&request.image).filter(|mirror| is_acr(&mirror.target));
        let (host, method) = match (mirror, RegistryHost::of_image(&request.image)) {
            (Some(mirror), _) => (mirror.target.clone(), self.node.exchange()),
            (None, Some(host)) if is_acr(&host) => (host, self.node.login_method(request.service_account.as_ref())?),
            (None, _) => return Ok(Response { cache_key: CacheKey::Registry, logins: BTreeMap::new() }),
        };

        let mut logins = BTreeMap::from([(ANONYMOUS_PATTERN.to_owned(), Login::default())]);
        match method {
            LoginMethod::Exchange { credential, tenant } => {
                let password = self.refresh_token(&host, &credential, tenant.as_deref(), &endpoints).await?;
                let login = Login { username: REFRESH_TOKEN_USER.to_owned(), password };
                if let Some(mirror) = mirror {
                    logins.insert(mirror.source.clone(), login.clone());
                }
                logins.insert(host.to_string(), login);
            }
            LoginMethod::ClientSecret(login) => {
                for domain in ACR_DOMAINS {
                    logins.insert(format!("*.{domain}"), login.clone());
                }
                if !host.matches_acr_pattern() {
                    logins.insert(host.to_string(), login);
                }
            }
            LoginMethod::Anonymous => {}
        }
        // Other paths of the source's host may have another mirror, so this answer must not be reused for them.
        let cache_key = if self.mirrors.splits_host_of(&request.image) { CacheKey::Image } else { CacheKey::Registry };
        Ok(Response { cache_key, logins })
    }

    async fn refresh_token(
        &self,
        host: &RegistryHost,
        credential: &Credential,
        tenant: Option<&str>,
        endpoints: &Endpoints,
    ) -> Result<SecretString, Error> {
        let registry = Registry { host, transport: &self.transport };
        let challenge = registry.challenge().await?;
        let access_token =
            credential.access_token(ACR_AUDIENCE, endpoints, &self.transport).await.map_err(Error::Azure)?;
        registry.exchange(&challenge, tenant, &access_token).await
    }
}

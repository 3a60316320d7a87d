//! Signing in.
//!
//! Files are read anew at each sign-in, so a rotated certificate or token needs no restart.

mod azure_cli;
mod certificate;
mod flows;
mod token_cache;

use std::path::PathBuf;

use http::HeaderValue;
use secrecy::SecretString;

use self::token_cache::TokenCache;
use crate::{Endpoints, Error, Name, Result, Transport, route::Route};

/// Who signs in, and how.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Credential {
    /// An application in Entra ID or AD FS.
    Application(Principal),
    /// The identity of the machine.
    Managed(ManagedIdentity, MetadataSource),
    /// Whoever is signed in to the Azure CLI.
    AzureCli,
    /// No credential: every call fails with [`Error::SignIn`].
    None,
}

impl Credential {
    /// Signs in once, for a service other than ARM whose tokens have this `audience`. Nothing is cached or retried.
    pub async fn access_token(
        &self,
        audience: &str,
        endpoints: &Endpoints,
        transport: &Transport,
    ) -> Result<SecretString> {
        let token = flows::Flows { endpoints, transport }.sign_in(self, None, audience).await?;
        let header = token.header.to_str().map_err(|_| flows::failed("the token is not text"))?;
        Ok(header.trim_start_matches("Bearer ").into())
    }
}

/// A service principal: an application that signs in with a credential of its own.
#[derive(Clone, Debug)]
pub struct Principal {
    /// The home tenant; `adfs` for AD FS.
    pub tenant: String,
    /// The application's client ID.
    pub client_id: String,
    /// What the application presents to sign in.
    pub credential: ClientCredential,
    /// A login host other than the cloud's.
    pub authority: Option<String>,
}

/// What an application presents to sign in.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum ClientCredential {
    /// A client secret.
    Secret(SecretString),
    /// A certificate with its RSA key.
    Certificate {
        /// A PEM or PKCS#12 file.
        path: PathBuf,
        /// The password of a PKCS#12 file.
        password: Option<SecretString>,
    },
    /// Workload identity: a file with a token from an issuer that the application trusts.
    TokenFile(PathBuf),
    /// Workload identity with such a token itself, for a program that ends before the token expires.
    Assertion(SecretString),
}

/// Which of a machine's identities to use.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum ManagedIdentity {
    /// The system-assigned identity.
    System,
    /// A user-assigned identity, by client ID.
    ClientId(String),
    /// A user-assigned identity, by resource ID.
    ResourceId(String),
}

/// Where a machine gets the tokens of its identities.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum MetadataSource {
    /// The instance metadata service at this base URL.
    Instance(String),
    /// The endpoint of `IDENTITY_ENDPOINT` and `IDENTITY_HEADER`.
    Endpoint {
        /// The endpoint's URL.
        url: String,
        /// The secret that the endpoint expects in `X-IDENTITY-HEADER`.
        header: SecretString,
    },
}

/// A subscription that belongs to another tenant.
///
/// Calls to it carry that tenant's token. Writes elsewhere carry it as an auxiliary token, since they may refer to its
/// resources.
#[derive(Clone, Debug)]
pub struct SecondTenant {
    /// The tenant. An application signs in to it as it does to its own.
    pub tenant: String,
    /// The subscription that belongs to this tenant.
    pub subscription: Name,
    /// Where a managed identity, which cannot sign in there, finds a token.
    pub vault: Option<VaultSecret>,
}

/// A secret in Key Vault that holds a token.
#[derive(Clone, Debug)]
pub struct VaultSecret {
    /// The vault's name.
    pub vault: String,
    /// The secret's name.
    pub secret: String,
}

/// The tokens of one request.
pub(crate) struct Authorization {
    pub(crate) primary: HeaderValue,
    pub(crate) auxiliary: Option<HeaderValue>,
}

pub(crate) struct Authorizer {
    credential: Credential,
    home: TokenCache,
    second: Option<(SecondTenant, TokenCache)>,
}

impl Authorizer {
    pub(crate) fn new(credential: Credential, second: Option<SecondTenant>) -> Self {
        Self { credential, home: TokenCache::default(), second: second.map(|second| (second, TokenCache::default())) }
    }

    pub(crate) async fn authorize(
        &self,
        route: &Route,
        endpoints: &Endpoints,
        transport: &Transport,
    ) -> Result<Authorization> {
        let flows = flows::Flows { endpoints, transport };
        let home = self.home.token(flows.sign_in(&self.credential, None, &endpoints.audience));
        let Some((second, second_tokens)) = &self.second else {
            return Ok(Authorization { primary: home.await?, auxiliary: None });
        };
        let foreign = second_tokens.token(async {
            match (&self.credential, &second.vault) {
                (Credential::Managed(..), Some(vault)) => flows.read_vault(&self.credential, vault).await,
                (Credential::Managed(..), None) => Err(Error::SignIn("a managed identity cannot cross tenants".into())),
                _ => flows.sign_in(&self.credential, Some(&second.tenant), &endpoints.audience).await,
            }
        });
        if route.subscription == second.subscription {
            return Ok(Authorization { primary: foreign.await?, auxiliary: None });
        }
        let auxiliary = if route.is_write() { Some(foreign.await?) } else { None };
        Ok(Authorization { primary: home.await?, auxiliary })
    }

    /// ARM did not accept `token`.
    pub(crate) fn reject(&self, token: &HeaderValue) {
        self.home.reject(token);
        if let Some((_, second_tokens)) = &self.second {
            second_tokens.reject(token);
        }
    }
}

//! As whom an image is pulled.

use azure_ccm_arm::{ClientCredential, Credential, Principal};

use crate::{
    Error,
    kubelet::{Login, ServiceAccount},
};

const CLIENT_ID_ANNOTATION: &str = "kubernetes.azure.com/acr-client-id";
const TENANT_ID_ANNOTATION: &str = "kubernetes.azure.com/acr-tenant-id";

/// The identity in the node's cloud config.
#[derive(Debug)]
pub(crate) struct NodeIdentity {
    pub(crate) credential: Credential,
    pub(crate) tenant: Option<String>,
}

/// How to come by a login for a registry.
#[derive(Debug)]
pub(crate) enum LoginMethod {
    /// Sign in to Entra ID, and exchange the token for a refresh token of the registry.
    Exchange { credential: Credential, tenant: Option<String> },
    /// ACR takes an application's client ID and secret as they are.
    ClientSecret(Login),
    /// The config has no credential.
    Anonymous,
}

impl NodeIdentity {
    /// For an image that names its registry. A pod that brings a token never gets the node's identity instead, since that
    /// may have rights that the pod's has not.
    pub(crate) fn login_method(&self, service_account: Option<&ServiceAccount>) -> Result<LoginMethod, Error> {
        if let Some(account) = service_account {
            return federated_login(account);
        }
        match &self.credential {
            Credential::Application(Principal { client_id, credential: ClientCredential::Secret(secret), .. }) => {
                Ok(LoginMethod::ClientSecret(Login { username: client_id.clone(), password: secret.clone() }))
            }
            _ => Ok(self.exchange()),
        }
    }

    /// For a mirrored image. The mirror is the node's affair, so the node's identity is used for every pod. A client
    /// secret is exchanged too, because the runtime may show the login to the mirror's source.
    pub(crate) fn exchange(&self) -> LoginMethod {
        match &self.credential {
            Credential::None => LoginMethod::Anonymous,
            credential => LoginMethod::Exchange { credential: credential.clone(), tenant: self.tenant.clone() },
        }
    }
}

fn federated_login(account: &ServiceAccount) -> Result<LoginMethod, Error> {
    let annotation = |key: &'static str| match account.annotations.get(key) {
        Some(value) if !value.is_empty() => Ok(value.clone()),
        _ => Err(Error::MissingAnnotation(key)),
    };
    let client_id = annotation(CLIENT_ID_ANNOTATION)?;
    let tenant = annotation(TENANT_ID_ANNOTATION)?;
    let principal = Principal {
        tenant: tenant.clone(),
        client_id,
        credential: ClientCredential::Assertion(account.token.clone()),
        authority: None,
    };
    Ok(LoginMethod::Exchange { credential: Credential::Application(principal), tenant: Some(tenant) })
}

//! Which Azure to call, and as whom.

use std::path::{Path, PathBuf};

use secrecy::SecretString;

use crate::Environment;

section! {
    /// Which Azure to call.
    pub struct Cloud {
        /// The cloud's name. Unless `resourceManagerEndpoint` describes it, an unknown one means the public cloud, or
        /// is an error if it resembles another cloud's.
        "cloud" => name: Option<String>,
        /// The ARM endpoint whose `/metadata/endpoints` gives the ARM URL, token audience and login URL.
        "resourceManagerEndpoint" => resource_manager_endpoint: Option<String>,
        /// Use current API versions although `cloud` is `AzureStackCloud`.
        "disableAzureStackCloud" => disable_azure_stack_cloud: bool,
        /// The User-Agent sent to ARM.
        "userAgent" => user_agent: Option<String>,
        /// Does not choose where the config is read from; the flags do. `file` needs a credential or `useInstanceMetadata`.
        "cloudConfigType" => config_type: ConfigType,
        /// On a reload, stops the controllers until a later reload sets it back. Not looked at on start.
        "disableCloudProvider" => disable_cloud_provider: bool,
    }
    derived {
        /// `AZURE_ENVIRONMENT_FILEPATH`, if the cloud is Azure Stack: a JSON file with its endpoints.
        environment_file: Option<PathBuf>,
    }
}

choice! {
    /// The values of `cloudConfigType`.
    pub enum ConfigType {
        /// From a file.
        File = "file",
        /// From a Secret.
        Secret = "secret",
        /// From either.
        #[default]
        Merge = "merge",
    }
}

/// The clouds that are known by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CloudName {
    /// Global Azure.
    Public,
    /// Azure in China.
    China,
    /// Azure Government.
    UsGovernment,
    /// Azure Stack Hub.
    Stack,
}

const CLOUD_NAMES: [(&str, CloudName); 6] = [
    ("AzurePublicCloud", CloudName::Public),
    ("AzureCloud", CloudName::Public),
    ("AzureChinaCloud", CloudName::China),
    ("AzureUSGovernment", CloudName::UsGovernment),
    ("AzureUSGovernmentCloud", CloudName::UsGovernment),
    ("AzureStackCloud", CloudName::Stack),
];

impl Cloud {
    /// The cloud that `name` stands for.
    pub fn kind(&self) -> CloudName {
        self.known_kind().unwrap_or(CloudName::Public)
    }

    /// Whether Azure Stack's older API versions apply.
    pub fn is_azure_stack(&self) -> bool {
        self.kind() == CloudName::Stack && !self.disable_azure_stack_cloud
    }

    pub(crate) fn known_kind(&self) -> Option<CloudName> {
        let Some(name) = &self.name else { return Some(CloudName::Public) };
        CLOUD_NAMES.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, kind)| kind)
    }

    /// Whether `name` is more like that of another cloud than that of the public one.
    pub(crate) fn resembles_other_cloud(&self) -> bool {
        // Nearly every name has these words, so only the rest tells the clouds apart.
        let distinctive = |name: &str| name.to_ascii_lowercase().replace("azure", "").replace("cloud", "");
        let name = distinctive(self.name.as_deref().unwrap_or_default());
        let similarity = |known: &str| strsim::sorensen_dice(&name, &distinctive(known));
        let nearest = CLOUD_NAMES.into_iter().max_by(|a, b| similarity(a.0).total_cmp(&similarity(b.0)));
        nearest.is_some_and(|(known, kind)| kind != CloudName::Public && similarity(known) >= 0.25)
    }

    pub(crate) fn apply(&mut self, environment: Environment<'_>) {
        if self.kind() == CloudName::Stack {
            self.environment_file = variable(environment, "AZURE_ENVIRONMENT_FILEPATH").map(PathBuf::from);
        }
    }
}

section! {
    /// Who signs in. [`Identity::credential`] says how.
    pub struct Identity {
        /// The home tenant; `adfs` for AD FS. `AZURE_TENANT_ID` overrides it.
        "tenantId" => tenant_id: Option<String>,
        /// The application to sign in as. `AZURE_CLIENT_ID` overrides it.
        "aadClientId" => client_id: Option<String>,
        /// Its secret. `AZURE_CLIENT_SECRET` overrides it.
        "aadClientSecret" => client_secret: Option<SecretString>,
        /// A PEM or PKCS#12 file with its certificate and key.
        "aadClientCertPath" => client_cert_path: Option<PathBuf>,
        /// The password of that file.
        "aadClientCertPassword" => client_cert_password: Option<SecretString>,
        /// Sign in with the machine's managed identity.
        "useManagedIdentityExtension" => use_managed_identity: bool,
        /// The client ID or resource ID of a user-assigned identity. Without it, the system-assigned one is used.
        "userAssignedIdentityID" => user_assigned_identity_id: Option<String>,
        /// Sign in with workload identity.
        "useFederatedWorkloadIdentityExtension" => use_workload_identity: bool,
        /// The token that workload identity presents. `AZURE_FEDERATED_TOKEN_FILE` overrides it, and turns workload
        /// identity on.
        "aadFederatedTokenFile" => federated_token_file: Option<PathBuf>,
        /// The tenant of the network resources, if it is not the home tenant.
        "networkResourceTenantID" => network_resource_tenant_id: Option<String>,
        /// The Key Vault secret with a token for that tenant. A managed identity needs it to cross tenants.
        "auxiliaryTokenProvider" => auxiliary_token_provider: Option<AuxiliaryTokenProvider>,
        /// A credential of control planes that Microsoft hosts. Refused unless another credential is set.
        "aadMSIDataPlaneIdentityPath" => msi_data_plane_identity_path: Option<PathBuf>,
        /// No effect.
        "identitySystem" => identity_system: Option<String>,
    }
}

section! {
    /// A Key Vault secret that holds a token for the network tenant.
    pub struct AuxiliaryTokenProvider {
        /// The vault's subscription.
        "subscriptionID" => subscription_id: String,
        /// The vault's resource group.
        "resourceGroup" => resource_group: String,
        /// The name of the key vault.
        "vaultName" => vault_name: String,
        /// The name of the secret in that vault.
        "secretName" => secret_name: String,
    }
}

/// How to sign in. All but managed identity use [`Identity::tenant_id`] and [`Identity::client_id`], which a config
/// that was read without error then has.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Credential<'a> {
    /// Workload identity.
    Workload {
        /// The token to present.
        token_file: &'a Path,
    },
    /// Managed identity.
    Managed(ManagedIdentity<'a>),
    /// A client secret.
    Secret(&'a SecretString),
    /// A client certificate.
    Certificate {
        /// A PEM or PKCS#12 file.
        path: &'a Path,
        /// The file's password.
        password: Option<&'a SecretString>,
    },
}

/// Which of a machine's identities to use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ManagedIdentity<'a> {
    /// The system-assigned identity.
    System,
    /// A user-assigned identity, by client ID.
    ClientId(&'a str),
    /// A user-assigned identity, by resource ID.
    ResourceId(&'a str),
}

impl Identity {
    /// The first that is configured of workload identity, managed identity, client secret and client certificate.
    pub fn credential(&self) -> Option<Credential<'_>> {
        if self.use_workload_identity
            && let Some(token_file) = &self.federated_token_file
        {
            return Some(Credential::Workload { token_file });
        }
        if self.use_managed_identity {
            return Some(Credential::Managed(match self.user_assigned_identity_id.as_deref() {
                None => ManagedIdentity::System,
                Some(id) if id.to_ascii_lowercase().contains("/subscriptions/") => ManagedIdentity::ResourceId(id),
                Some(id) => ManagedIdentity::ClientId(id),
            }));
        }
        if let Some(secret) = &self.client_secret {
            return Some(Credential::Secret(secret));
        }
        let path = self.client_cert_path.as_deref()?;
        Some(Credential::Certificate { path, password: self.client_cert_password.as_ref() })
    }

    /// The tenant of the network resources, if it differs from the home tenant.
    pub fn foreign_network_tenant(&self) -> Option<&str> {
        let home = self.tenant_id.as_deref().unwrap_or_default();
        self.network_resource_tenant_id.as_deref().filter(|tenant| !tenant.eq_ignore_ascii_case(home))
    }

    pub(crate) fn apply(&mut self, environment: Environment<'_>) {
        if let Some(tenant) = variable(environment, "AZURE_TENANT_ID") {
            self.tenant_id = Some(tenant);
        }
        if let Some(client) = variable(environment, "AZURE_CLIENT_ID") {
            self.client_id = Some(client);
        }
        if let Some(secret) = variable(environment, "AZURE_CLIENT_SECRET") {
            self.client_secret = Some(secret.into());
        }
        if let Some(file) = variable(environment, "AZURE_FEDERATED_TOKEN_FILE") {
            self.federated_token_file = Some(file.into());
            self.use_workload_identity = true;
        }
    }
}

fn variable(environment: Environment<'_>, name: &str) -> Option<String> {
    environment(name).filter(|value| !value.is_empty())
}

//! From the cloud config to the settings of the ARM client.

use std::{path::PathBuf, sync::Arc, time::Duration};

use azure_ccm_arm::{
    ApiProfile, Ceiling, ClientCredential, Cloud, Credential, Endpoints, EnvironmentFile, Kind, ManagedIdentity,
    MetadataSource, Principal, Rate, Retry, SecondTenant, Settings, Tagging, Transport, VaultSecret,
};
use azure_ccm_config::{self as config, CloudName, Config, Environment};

use crate::RequestMetrics;

/// Why a config makes no client.
#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    /// An endpoint is not usable.
    #[error("resourceManagerEndpoint: {0}")]
    Endpoint(#[from] azure_ccm_arm::Error),
    /// Azure Stack's environment file is not usable.
    #[error("AZURE_ENVIRONMENT_FILEPATH: {}: {}", .0.display(), .1)]
    EnvironmentFile(PathBuf, String),
    /// Nothing says where the Azure Stack is.
    #[error("cloud: AzureStackCloud needs resourceManagerEndpoint or AZURE_ENVIRONMENT_FILEPATH")]
    UnknownStack,
    /// No HTTP client can be made.
    #[error("cannot make a client for Azure: {0}")]
    Transport(#[source] azure_ccm_arm::Error),
}

/// The settings that a config asks for, without a write gate. `metadata` is the base URL of the instance metadata service.
pub fn settings(
    config: &Config,
    environment: Environment<'_>,
    metadata: &str,
    transport: Transport,
) -> Result<Settings, SettingsError> {
    let credential = credential(&config.identity, environment, metadata);
    let mut settings = Settings::new(cloud(&config.cloud)?, credential, transport);
    settings.observer = Some(Arc::new(RequestMetrics));
    settings.second_tenant = second_tenant(config);
    settings.ceilings = ceilings(config).filter(|(_, ceiling)| *ceiling != Ceiling::default()).collect();
    if !settings.ceilings.is_empty() {
        tracing::warn!(
            "The cloudProviderRateLimit keys are in force, on top of Azure's own limits. Upstream ignores them: remove them unless you want them"
        );
    }
    if let Some(user_agent) = &config.cloud.user_agent {
        settings.user_agent.clone_from(user_agent);
    }
    if config.cloud.is_azure_stack() {
        settings.profile = ApiProfile::Stack;
    }
    let backoff = &config.backoff;
    if backoff.enabled {
        settings.retry = Retry {
            retries: backoff.retries,
            first_delay: backoff.duration,
            exponent: backoff.exponent,
            jitter: backoff.jitter,
        };
    }
    if backoff.minimum_retry_after {
        settings.min_poll_interval = Duration::from_secs(5);
    }
    Ok(settings)
}

/// The tenant of the network resources, if they are in another tenant and subscription than the VMs.
fn second_tenant(config: &Config) -> Option<SecondTenant> {
    let tenant = config.identity.foreign_network_tenant()?;
    let subscription = &config.resources.network_subscription_id;
    if subscription.eq_ignore_ascii_case(&config.resources.subscription_id) {
        return None;
    }
    let provider = config.identity.auxiliary_token_provider.as_ref();
    let vault = provider
        .map(|provider| VaultSecret { vault: provider.vault_name.clone(), secret: provider.secret_name.clone() });
    Some(SecondTenant { tenant: tenant.into(), subscription: subscription.as_str().into(), vault })
}

/// The tags that a config asks for.
pub fn tagging(config: &Config) -> Tagging {
    Tagging::new(config.resources.tags(), config.resources.system_tags())
}

/// The cloud that a config names, or that its environment file describes.
pub fn cloud(cloud: &config::Cloud) -> Result<Cloud, SettingsError> {
    if let Some(path) = &cloud.environment_file {
        let unusable = |why: &dyn std::error::Error| SettingsError::EnvironmentFile(path.clone(), why.to_string());
        let json = std::fs::read(path).map_err(|error| unusable(&error))?;
        let file = EnvironmentFile::parse(&json).map_err(|error| unusable(&error))?;
        let layered = file.into_cloud(cloud.resource_manager_endpoint.as_deref(), cloud.name.as_deref());
        return layered.map_err(|error| unusable(&error));
    }
    if let Some(url) = &cloud.resource_manager_endpoint {
        // Only the URL's form is checked here. The real endpoints are discovered at the first request.
        Endpoints::new(url, url, "")?;
        return Ok(Cloud::Described { url: url.clone(), name: cloud.name.clone() });
    }
    Ok(Cloud::Known(match cloud.kind() {
        CloudName::China => Endpoints::china()?,
        CloudName::UsGovernment => Endpoints::us_government()?,
        CloudName::Stack => return Err(SettingsError::UnknownStack),
        _ => Endpoints::public()?,
    }))
}

/// The credential that a config asks for. `metadata` is the base URL of the instance metadata service.
pub fn credential(identity: &config::Identity, environment: Environment<'_>, metadata: &str) -> Credential {
    let variable = |name| environment(name).filter(|value| !value.is_empty());
    let application = |credential, authority| {
        let tenant = identity.tenant_id.clone().unwrap_or_default();
        let client_id = identity.client_id.clone().unwrap_or_default();
        Credential::Application(Principal { tenant, client_id, credential, authority })
    };
    match identity.credential() {
        Some(config::Credential::Workload { token_file }) => {
            application(ClientCredential::TokenFile(token_file.into()), variable("AZURE_AUTHORITY_HOST"))
        }
        Some(config::Credential::Secret(secret)) => application(ClientCredential::Secret(secret.clone()), None),
        Some(config::Credential::Certificate { path, password }) => {
            application(ClientCredential::Certificate { path: path.into(), password: password.cloned() }, None)
        }
        Some(config::Credential::Managed(which)) => {
            let which = match which {
                config::ManagedIdentity::System => ManagedIdentity::System,
                config::ManagedIdentity::ClientId(id) => ManagedIdentity::ClientId(id.into()),
                config::ManagedIdentity::ResourceId(id) => ManagedIdentity::ResourceId(id.into()),
            };
            let source = match variable("IDENTITY_ENDPOINT").zip(variable("IDENTITY_HEADER")) {
                Some((url, header)) => MetadataSource::Endpoint { url, header: header.into() },
                None => MetadataSource::Instance(metadata.into()),
            };
            Credential::Managed(which, source)
        }
        _ => Credential::None,
    }
}

fn ceilings(config: &Config) -> impl Iterator<Item = (Kind, Ceiling)> {
    let limits = &config.client_rate_limits;
    let by_kind = [
        (Kind::AvailabilitySet, &limits.availability_set),
        (Kind::Disk, &limits.disk),
        (Kind::Deployment, &limits.deployment),
        (Kind::FileShare, &limits.storage_account),
        (Kind::VirtualMachine, &limits.virtual_machine),
        (Kind::VirtualMachineScaleSet, &limits.virtual_machine_scale_set),
        (Kind::VirtualMachineScaleSetVM, &limits.virtual_machine_scale_set),
        (Kind::Interface, &limits.interface),
        (Kind::LoadBalancer, &limits.load_balancer),
        (Kind::BackendAddressPool, &limits.load_balancer),
        (Kind::PrivateLinkService, &limits.private_link_service),
        (Kind::PublicIPAddress, &limits.public_ip_address),
        (Kind::RouteTable, &limits.route_table),
        (Kind::SecurityGroup, &limits.security_group),
        (Kind::Subnet, &limits.subnets),
    ];
    let rate = |rate: config::Rate| Rate { per_second: rate.per_second, burst: rate.burst };
    by_kind.into_iter().map(move |(kind, limit)| {
        let ceiling = config.ceiling(limit.as_ref());
        (kind, Ceiling { read: ceiling.read.map(rate), write: ceiling.write.map(rate) })
    })
}

/// A client for a program other than the controller manager, with the config's cloud, credential and rate limits.
pub fn client(config: &Config) -> Result<azure_ccm_arm::Client, SettingsError> {
    let transport = Transport::network().map_err(SettingsError::Transport)?;
    let settings = settings(config, &config::process_environment, azure_ccm_imds::Endpoint::AZURE, transport)?;
    Ok(azure_ccm_arm::Client::new(settings))
}

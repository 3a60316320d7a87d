//! The command line, which is upstream's.

use std::path::PathBuf;

use clap::Parser;

use crate::Error;

/// Gives the kubelet credentials for Azure Container Registry. Reads a CredentialProviderRequest from standard input
#[derive(Debug, Parser)]
#[command(name = "acr-credential-provider", version, args_override_self = true)]
pub(crate) struct Flags {
    /// The cloud config, in JSON or YAML
    pub(crate) config: PathBuf,
    /// Registries that the container runtime pulls from in place of others
    #[arg(long, short = 'r', default_value = "", hide_default_value = true, value_name = "SOURCE:TARGET,...")]
    pub(crate) registry_mirror: String,
    /// The instance metadata service, for managed identity
    #[arg(long, default_value = azure_ccm_imds::Endpoint::AZURE, value_name = "URL")]
    pub(crate) instance_metadata_endpoint: String,
    /// Verbosity. From 2, each answer is logged, without its credentials
    #[arg(long = "v", short = 'v', default_value_t = 0, value_name = "LEVEL")]
    pub(crate) verbosity: u32,

    // These tune Go's logging library, and have no effect here.
    #[arg(long = "vmodule", hide = true)]
    _vmodule: Option<String>,
    #[arg(long = "log-flush-frequency", hide = true)]
    _log_flush_frequency: Option<String>,

    // Identity bindings need a server that only AKS has. The flags are parsed so that they can be refused by name.
    #[arg(long, hide = true)]
    ib_sni_name: Option<String>,
    #[arg(long, hide = true)]
    ib_apiserver_ip: Option<String>,
    #[arg(long, hide = true)]
    ib_default_client_id: Option<String>,
    #[arg(long, hide = true)]
    ib_default_tenant_id: Option<String>,
}

impl Flags {
    /// Fails if a flag asks for identity bindings. An empty value asks for nothing, as with upstream.
    pub(crate) fn refuse_identity_bindings(&self) -> Result<(), Error> {
        let flags = [
            ("--ib-sni-name", &self.ib_sni_name),
            ("--ib-apiserver-ip", &self.ib_apiserver_ip),
            ("--ib-default-client-id", &self.ib_default_client_id),
            ("--ib-default-tenant-id", &self.ib_default_tenant_id),
        ];
        for (flag, value) in flags {
            if value.as_ref().is_some_and(|value| !value.is_empty()) {
                return Err(Error::IdentityBindings { flag });
            }
        }
        Ok(())
    }
}

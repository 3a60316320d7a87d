//! A command's connection to a cluster.

use std::sync::Arc;

use azure_ccm_arm::{Credential, DryRun, Retry, Transport};
use azure_ccm_component::{clients::UserFlags, fence::Fence, health::Health};
use clap::{Args, ValueEnum};

use crate::{context::Context, flags::Flags, source::Source};

/// The flags that only commands take.
#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Command", next_display_order = 0)]
pub(super) struct Options {
    /// The form of the report
    #[arg(long, short, value_enum, default_value = "text", value_name = "FORMAT")]
    pub(super) output: Output,
    /// Sign in as the user of the Azure CLI, whatever the config says
    #[arg(long)]
    pub(super) azure_cli: bool,
    #[command(flatten)]
    pub(super) user: UserFlags,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Output {
    Text,
    Json,
}

/// Whose credentials a command uses for an API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Caller {
    /// Those that the flags and the config give, as they would to the controller manager.
    ControllerManager,
    /// Those of the person at the keyboard, who needs no right to write.
    Person,
}

/// What becomes of a command's writes to Azure. Those to Kubernetes are never sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AzureWrites {
    Recorded,
    Sent,
}

/// A cluster, seen through clients that record writes and send none, unless they are told to.
pub(super) struct Session {
    pub(super) context: Context,
    pub(super) dry_run: DryRun,
    pub(super) output: Output,
    pub(super) config_warnings: Vec<String>,
    pub(super) kubernetes_caller: Caller,
    pub(super) azure_caller: Caller,
    /// The flags turn on the provider for cluster-autoscaler, which no command starts.
    pub(super) serves_autoscaler: bool,
}

impl Session {
    /// Checks the flags and reads the config. The error has one line for each problem.
    pub(super) async fn open(flags: Flags, options: &Options) -> Result<Self, String> {
        Self::open_with(flags, options, AzureWrites::Recorded).await
    }

    pub(super) async fn open_with(mut flags: Flags, options: &Options, writes: AzureWrites) -> Result<Self, String> {
        let problems = flags.problems_for_commands();
        if !problems.is_empty() {
            return Err(problems.join("\n"));
        }
        let serves_autoscaler = flags.autoscaler.is_on();
        // The autoscaler's certificates are on the control plane, and no command needs them.
        flags.autoscaler.turn_off();
        flags.kube.act_for_user(options.user.clone());

        // No Lease is taken, so the fence stays closed: a second barrier behind the dry run.
        let fence = Fence::new(true);
        let dry_run = DryRun::default();
        let clients = flags.kube.connect(fence.clone(), false).await.map_err(|error| error.to_string())?.into_dry_run();
        let transport = Transport::network().map_err(|error| error.to_string())?;
        let azure_fence = if writes == AzureWrites::Sent { Fence::new(false) } else { fence };
        let mut source = Source::new(&flags, &clients, transport, azure_fence);
        if writes == AzureWrites::Recorded {
            source.dry_run = Some(dry_run.clone());
        }
        let mut setup = source.once().await.map_err(|error| error.to_string())?;
        // The config's retries can take minutes, and a person would rather see the error.
        setup.settings.retry = Retry::default();
        if options.azure_cli {
            setup.settings.credential = Credential::AzureCli;
        }
        Ok(Self {
            kubernetes_caller: if flags.kube.is_personal() { Caller::Person } else { Caller::ControllerManager },
            azure_caller: if options.azure_cli { Caller::Person } else { Caller::ControllerManager },
            context: Context::new(Arc::new(flags), clients, Health::default(), &setup),
            serves_autoscaler,
            dry_run,
            output: options.output,
            config_warnings: setup.warnings,
        })
    }
}

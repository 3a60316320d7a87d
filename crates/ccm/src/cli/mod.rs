//! `plan`, `doctor` and `explain`. They run the controllers' own planners through clients that cannot write.

mod diff;
mod doctor;
mod explain;
mod plan;
mod printer;
mod rights;

use std::{ffi::OsStr, process::ExitCode, sync::Arc, time::Duration};

use azure_ccm_arm::{Credential, DryRun, Transport};
use azure_ccm_component::{
    clients::{Clients, describe},
    fence::Fence,
    flags::parse,
    process,
    watch::{Index, Slim, View},
};
use clap::{Parser, ValueEnum, error::ErrorKind};
use kube::{Api, Resource, api::ListParams, runtime::watcher};

use crate::{
    context::Context,
    flags::{Flags, INERT},
    source::Source,
};

pub(crate) const SUMMARY: &str = "\
Commands, which take the same flags and write nothing:
  plan                             Show what would be changed
  doctor                           Check the config, sign-in, resources, rights and limits
  explain node NAME                Show a Node's VM, its state and its pools
  explain service NAMESPACE/NAME   Show the path from a Service's address to the nodes";

const MAX_LIST: Duration = Duration::from_mins(2);

#[derive(Parser)]
#[command(name = "cloud-controller-manager", version)]
struct Invocation {
    /// plan, doctor, explain node NAME, or explain service NAMESPACE/NAME
    #[arg(value_name = "COMMAND")]
    command: String,
    #[arg(hide = true)]
    kind: Option<String>,
    #[arg(hide = true)]
    name: Option<String>,
    /// The form of a plan
    #[arg(long, value_enum, default_value = "text", value_name = "FORMAT")]
    output: Output,
    /// Sign in as the user of the Azure CLI, whatever the config says
    #[arg(long)]
    azure_cli: bool,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Output {
    Text,
    Json,
}

/// A cluster, as these commands see it.
struct Session {
    context: Context,
    dry_run: DryRun,
    config_warnings: Vec<String>,
}

pub(crate) fn is_command(word: &OsStr) -> bool {
    ["plan", "doctor", "explain"].iter().any(|command| word == *command)
}

pub(crate) fn main() -> ExitCode {
    let invocation = match parse::<Invocation>(INERT, std::env::args_os()) {
        Ok(parsed) => parsed.flags,
        // The usual status of a bad command line is 2, which here means that a plan has changes.
        Err(error) => {
            error.print().ok();
            return ExitCode::from(u8::from(!matches!(
                error.kind(),
                ErrorKind::DisplayHelp | ErrorKind::DisplayVersion
            )));
        }
    };
    invocation.flags.logs.install_quietly();
    let mut status = 1;
    process::run(tokio::runtime::Builder::new_multi_thread(), async {
        match Box::pin(run(invocation)).await {
            Ok(code) => status = code,
            Err(why) => why.lines().for_each(|line| eprintln!("error: {}", printer::escaped(line))),
        }
        Ok::<_, String>(())
    });
    ExitCode::from(status)
}

async fn run(invocation: Invocation) -> Result<u8, String> {
    match (invocation.command.as_str(), invocation.kind.as_deref(), invocation.name.as_deref()) {
        ("plan", None, None) => plan::run(&open(&invocation).await?, invocation.output).await,
        _ if invocation.output == Output::Json => Err("--output json is for plan alone".into()),
        ("doctor", None, None) => Ok(doctor::run(open(&invocation).await).await),
        ("explain", Some("node"), Some(name)) => explain::node(&open(&invocation).await?, name).await,
        ("explain", Some("service"), Some(name)) => explain::service(&open(&invocation).await?, name).await,
        _ => Err("expected plan, doctor, explain node NAME, or explain service NAMESPACE/NAME".into()),
    }
}

async fn open(invocation: &Invocation) -> Result<Session, String> {
    let mut flags = invocation.flags.clone();
    flags.kube.default_to_the_users();
    // The autoscaler's files are on the control plane, and are nothing to these commands.
    flags.autoscaler.turn_off();
    if let problems @ [_, ..] = &flags.problems()[..] {
        return Err(problems.join("\n"));
    }
    // It is never opened.
    let (fence, dry_run) = (Fence::new(true), DryRun::default());
    let clients = flags.kube.connect(fence.clone(), false).await.map_err(|error| error.to_string())?.into_dry_run();
    let mut source = Source::new(&flags, &clients, Transport::network().map_err(|error| error.to_string())?, fence);
    source.dry_run = Some(dry_run.clone());
    let mut setup = source.once().await.map_err(|error| error.to_string())?;
    // Someone is waiting, and would rather be told.
    setup.settings.retry = Default::default();
    if invocation.azure_cli {
        setup.settings.credential = Credential::AzureCli;
    }
    Ok(Session {
        context: Context::new(Arc::new(flags), clients, Default::default(), &setup),
        dry_run,
        config_warnings: setup.warnings,
    })
}

/// Every object of a kind, as it is now.
pub(crate) async fn snapshot<V: View>(clients: &Clients, selector: Option<&str>) -> Result<Index<V>, String> {
    let (api, index, what) = (Api::<Slim<V>>::all(clients.unfenced()), Index::default(), V::Of::plural(&()));
    printer::progress(&format!("Reading {what}"));
    let read = async {
        // A watch tries for ever, so one object is asked for first.
        api.list(&ListParams::default().limit(1))
            .await
            .map_err(|error| format!("cannot read {what}: {}", describe(&error)))?;
        tokio::select! {
            () = index.clone().follow(api.clone(), watcher::Config { label_selector: selector.map(Into::into), ..Default::default() }) => Err(format!("cannot read {what}")),
            _ = index.subscribe() => Ok(()),
        }
    };
    tokio::time::timeout(MAX_LIST, read)
        .await
        .map_err(|_| format!("cannot read {what}: the API server did not answer"))??;
    Ok(index)
}

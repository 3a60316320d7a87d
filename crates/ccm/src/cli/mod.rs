//! The command line: with no command the controllers run; the commands inspect a cluster, and `prune` tidies it.

mod current;
mod diff;
mod doctor;
mod explain;
mod plan;
mod printer;
mod prune;
mod session;

use std::{io::Write, process::ExitCode};

use azure_ccm_component::{flags, process};
use clap::{Parser, Subcommand};

use self::session::{AzureWrites, Options, Output, Session};
use crate::flags::{Flags, INERT};

/// The exit status of a command that failed, or of a wrong command line. It is never 2, which says that a command
/// found something to change or to mend.
const FAILED: u8 = 1;

/// A cloud controller manager for Kubernetes on Azure
///
/// With no command, it runs the controllers. The commands take the same flags, and need no Lease.
#[derive(Parser)]
#[command(name = "cloud-controller-manager", version, propagate_version = true)]
struct CommandLine {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Subcommand)]
enum Command {
    /// Show what would be changed. Exits with 2 if anything would be, or if a Service is not as it asks
    Plan(Options),
    /// Check the config, sign-in, resources, rights and limits
    Doctor(Options),
    /// Show the state of one Node or Service. Exits with 2 if it is not as it should be
    Explain {
        #[command(subcommand)]
        subject: Subject,
        #[command(flatten)]
        options: Options,
    },
    /// List what deleted Services have left in Azure. Exits with 2 if anything is left
    Prune {
        /// Delete what is listed. A public IP that is deleted is lost for good
        #[arg(long)]
        yes: bool,
        #[command(flatten)]
        options: Options,
    },
    /// Print a script that completes this program's command line in a shell
    Completion { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
enum Subject {
    /// Show a Node's VM, its state and its pools
    Node { name: String },
    /// Show the path from a Service's addresses to the Nodes
    Service {
        #[arg(value_name = "NAMESPACE/NAME")]
        name: String,
    },
}

/// The program's command line, for its documentation.
pub fn command() -> clap::Command {
    flags::command::<CommandLine>(INERT)
}

/// Runs the program with this process's arguments.
pub fn main() -> ExitCode {
    let parsed = match flags::parse::<CommandLine>(INERT, std::env::args_os()) {
        Ok(parsed) => parsed,
        Err(error) => {
            error.print().ok();
            return if error.use_stderr() { FAILED.into() } else { ExitCode::SUCCESS };
        }
    };
    match parsed.flags.command {
        None => parsed.flags.flags.logs.install(),
        Some(_) => parsed.flags.flags.logs.install_quietly(),
    }
    let CommandLine { command, flags } = parsed.announce();
    match command {
        None => crate::run::main(flags),
        Some(Command::Plan(options)) => in_session(flags, &options, plan::run),
        Some(Command::Doctor(options)) => execute(options.output, async {
            Ok(doctor::run(Session::open(flags, &options).await, options.output).await)
        }),
        Some(Command::Explain { subject: Subject::Node { name }, options }) => {
            in_session(flags, &options, async |session| explain::node(session, &name).await)
        }
        Some(Command::Explain { subject: Subject::Service { name }, options }) => {
            in_session(flags, &options, async |session| explain::service(session, &name).await)
        }
        Some(Command::Prune { yes, options }) => execute(options.output, async {
            let deletes = yes && !flags.dry_run;
            let writes = if deletes { AzureWrites::Sent } else { AzureWrites::Recorded };
            prune::run(&Session::open_with(flags, &options, writes).await?, deletes).await
        }),
        Some(Command::Completion { shell }) => print_completion(shell),
    }
}

/// Connects to the cluster, and runs a command that gives its exit status.
fn in_session(flags: Flags, options: &Options, command: impl AsyncFnOnce(&Session) -> Result<u8, String>) -> ExitCode {
    execute(options.output, async { command(&Session::open(flags, options).await?).await })
}

fn execute(output: Output, command: impl Future<Output = Result<u8, String>>) -> ExitCode {
    let outcome = process::block_on(Box::pin(command)).unwrap_or_else(|error| Err(error.to_string()));
    match outcome {
        Ok(status) => status.into(),
        Err(errors) => {
            printer::errors(&errors);
            if output == Output::Json {
                printer::json(&serde_json::json!({"errors": errors.lines().collect::<Vec<_>>()}));
            }
            FAILED.into()
        }
    }
}

fn print_completion(shell: clap_complete::Shell) -> ExitCode {
    // The generator panics if a write fails, as one to a closed pipe does.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command(), "cloud-controller-manager", &mut script);
    match std::io::stdout().write_all(&script) {
        Ok(()) => ExitCode::SUCCESS,
        Err(_) => FAILED.into(),
    }
}

//! `acr-credential-provider`: the kubelet runs this program to get credentials for Azure Container Registry (ACR).
//!
//! ```text
//! request on stdin -> which registry? -> which identity? -> Entra token -> registry's refresh token -> answer on stdout
//! ```
//!
//! Whoever can create a pod chooses the image's name, so that name decides nothing beyond which of ACR's own hosts is
//! asked. The kubelet logs standard error, so no message has a token or a secret.

pub mod challenge;
mod error;
mod flags;
mod identity;
pub mod image;
pub mod kubelet;
pub mod mirror;
mod provider;
mod registry;

use std::{
    io::{self, Read, Write},
    process::ExitCode,
};

use azure_ccm_arm::Transport;
use azure_ccm_config::process_environment;
use clap::Parser;

pub use crate::{error::Error, provider::Provider};
use crate::{flags::Flags, kubelet::Request, mirror::Mirrors};

/// Runs the program. Any failure is a message on standard error, no answer, and status 1.
pub fn main() -> ExitCode {
    let flags = match Flags::try_parse() {
        Ok(flags) => flags,
        Err(error) => {
            error.print().ok();
            // `--help` and `--version` arrive here too, and are no failures.
            return if error.use_stderr() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
        }
    };
    match run(&flags) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("Error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(flags: &Flags) -> Result<(), Error> {
    flags.refuse_identity_bindings()?;
    let (mirrors, malformed_mirrors) = Mirrors::parse(&flags.registry_mirror);
    for pair in malformed_mirrors {
        eprintln!("Warning: --registry-mirror: {pair:?} is skipped; expected SOURCE:TARGET, with no ports");
    }
    let provider = Provider::new(
        &flags.config.display().to_string(),
        &azure_ccm_config::read_file(&flags.config)?,
        &process_environment,
        &flags.instance_metadata_endpoint,
        mirrors,
        Transport::network().map_err(Error::Azure)?,
    )?;

    let mut input = Vec::new();
    io::stdin().take(kubelet::MAX_REQUEST_SIZE as u64 + 1).read_to_end(&mut input)?;
    let request = Request::parse(&input)?;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(provider.answer(&request));
    // Dropping the runtime would wait for a name lookup that hangs, past the kubelet's limit.
    runtime.shutdown_background();
    let response = outcome?;

    if flags.verbosity >= 2 {
        eprintln!("For {:?}, credentials are given for {:?}", request.image, response.patterns());
    }
    Ok(writeln!(io::stdout(), "{}", response.to_json())?)
}

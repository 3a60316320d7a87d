//! `cargo xtask replay`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use azure_ccm_arm_fidelity::{recording::Recording, replay::replay};
use clap::Parser;

/// Compares the ARM client and the simulator with recordings of real Azure
///
/// Exits with 0 if nothing differs, with 1 if something does, and with 2 if the recordings cannot be read.
#[derive(Parser)]
#[command(bin_name = "cargo xtask replay")]
struct Options {
    /// A folder of .jsonl files, with one exchange on each line
    folder: PathBuf,
    /// Print the verdict on every exchange
    #[arg(long)]
    all: bool,
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() -> ExitCode {
    run(&Options::parse()).await.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(2)
    })
}

async fn run(options: &Options) -> Result<ExitCode> {
    let report = replay(&Recording::read_folder(&options.folder)?).await?;
    if options.all {
        for entry in &report.entries {
            println!("{entry}");
        }
    }
    println!("{report}");
    Ok(if report.differing() == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

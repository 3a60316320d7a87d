//! Times a controller manager, ours or another, on clusters of several sizes.

mod floor;
mod report;
mod run;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;

use crate::run::Size;

const LADDER: [Size; 4] = [
    Size { nodes: 50, services: 20, local: 0 },
    Size { nodes: 500, services: 200, local: 0 },
    Size { nodes: 5000, services: 600, local: 0 },
    Size { nodes: 650, services: 600, local: 60 },
];

/// Runs a real controller manager and kube-apiserver against a simulated Azure whose operations take one second
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// The controller manager to run, in place of ours
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// Run one cluster of this many Nodes, in place of the four sizes
    #[arg(long, requires = "services", value_parser = clap::value_parser!(u16).range(10..=5000))]
    nodes: Option<u16>,
    /// How many public Services are made at once in it
    #[arg(long, requires = "nodes", value_parser = clap::value_parser!(u16).range(1..=900))]
    services: Option<u16>,
    /// How many of those are Local, and so have a pool of their own. Their pods are then replaced
    #[arg(long, requires = "nodes", default_value_t = 0)]
    local: u16,
    /// Time `plan` on each settled cluster too
    #[arg(long, conflicts_with = "binary")]
    plan: bool,
    /// Let a write of a load balancer set the members of its pools. Azure does not say whether it does
    #[arg(long)]
    inline_members: bool,
    /// Draw the times beside their floors in this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    tokio::select! {
        outcome = Box::pin(measure(&options)) => outcome,
        _ = tokio::signal::ctrl_c() => Ok(()),
    }
}

async fn measure(options: &Options) -> Result<()> {
    let sizes = options.nodes.zip(options.services).map_or(LADDER.into(), |(nodes, services)| {
        vec![Size { nodes: nodes.into(), services: services.into(), local: options.local.min(services).into() }]
    });
    println!("{}", report::HEADING);
    let mut rows = Vec::new();
    for size in sizes {
        run::run(size, options, |row| {
            println!("{row}");
            rows.push(row);
        })
        .await?;
    }
    Ok(options.chart.iter().try_for_each(|file| std::fs::write(file, report::chart(&rows)))?)
}

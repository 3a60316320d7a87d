//! Times a controller manager, ours or another, on clusters of several sizes.

mod evictions;
mod floor;
mod measure;
mod nodes;
mod report;
mod services;
mod setup;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use azure_ccm_tests::manual::write_figures;
use clap::{Parser, ValueEnum, value_parser};

use crate::{floor::Speed, report::Report, setup::Size};

const PERFORMANCE_PAGE: &str = "docs/performance.md";
const DEFAULT_SIZES: [Size; 2] =
    [Size { nodes: 500, services: 200, local_services: 0 }, Size { nodes: 5000, services: 600, local_services: 0 }];

/// Runs a real controller manager and kube-apiserver against a simulated Azure
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// The controller manager to run, in place of a release build of ours. It gets the rows about Services, unless `--only nodes`
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// How long Azure takes
    #[arg(long, value_enum, default_value = "recorded")]
    speed: Speed,
    /// Use clusters of this many Nodes, in place of the two sizes
    #[arg(long, requires = "services", value_parser = value_parser!(u16).range(10..=5000))]
    nodes: Option<u16>,
    /// How many public Services are made at once. Several numbers, with commas between, get a cluster each
    #[arg(long, requires = "nodes", value_delimiter = ',', value_parser = value_parser!(u16).range(1..=899))]
    services: Vec<u16>,
    /// How many of those are Local, and so have a pool of their own. Their pods are then replaced
    #[arg(long, requires = "nodes", default_value_t = 0)]
    local: u16,
    /// Measure only these rows
    #[arg(long, value_enum)]
    only: Option<Rows>,
    /// Time `plan` on each settled cluster too
    #[arg(long, conflicts_with = "binary")]
    plan: bool,
    /// Let a write of a load balancer set the members of its pools. Azure does not say whether it does
    #[arg(long)]
    inline_members: bool,
    /// Draw the times beside their floors in this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Write the figures and the chart into README.md and docs/. Of `--only`, this takes `evictions` alone
    #[arg(long, conflicts_with_all = ["binary", "speed", "nodes", "plan", "inline_members"])]
    write_docs: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Rows {
    Nodes,
    Services,
    Evictions,
}

impl Options {
    fn sizes(&self) -> Vec<Size> {
        let Some(nodes) = self.nodes else {
            return DEFAULT_SIZES.into();
        };
        let size = |&services: &u16| Size {
            nodes: nodes.into(),
            services: services.into(),
            local_services: self.local.min(services).into(),
        };
        self.services.iter().map(size).collect()
    }

    fn measures(&self, rows: Rows) -> bool {
        if let Some(only) = self.only {
            return only == rows;
        }
        match rows {
            // Upstream's controller manager leaves new Nodes to its DaemonSet, so that row would never end.
            Rows::Nodes => self.binary.is_none(),
            Rows::Services => true,
            Rows::Evictions => self.binary.is_none() && self.nodes.is_none(),
        }
    }

    fn check(&self) -> Result<()> {
        match self.only {
            Some(Rows::Evictions) => ensure!(
                self.binary.is_none() && self.nodes.is_none() && self.chart.is_none(),
                "the evictions have their own clusters and no chart, so they take no --binary, --nodes or --chart"
            ),
            Some(Rows::Nodes | Rows::Services) => {
                ensure!(!self.write_docs, "--write-docs needs the rows about both Nodes and Services");
            }
            None => {}
        }
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    options.check()?;
    tokio::select! {
        outcome = Box::pin(run(&options)) => outcome,
        _ = tokio::signal::ctrl_c() => Ok(()),
    }
}

async fn run(options: &Options) -> Result<()> {
    if options.measures(Rows::Nodes) || options.measures(Rows::Services) {
        measure_clusters(options).await?;
    }
    if options.measures(Rows::Evictions) {
        let table = evictions::measure(options.speed).await?;
        println!("\n{table}");
        table.check()?;
        if options.write_docs {
            write_figures(PERFORMANCE_PAGE, "evictions", &table.to_string())?;
        }
    }
    Ok(())
}

async fn measure_clusters(options: &Options) -> Result<()> {
    let mut report = Report::start();
    let mut previous_node_count = None;
    for size in options.sizes() {
        if options.measures(Rows::Nodes) && previous_node_count != Some(size.nodes) {
            nodes::measure(size.nodes, options, &mut report).await?;
        }
        previous_node_count = Some(size.nodes);
        if options.measures(Rows::Services) {
            services::measure(size, options, &mut report).await?;
        }
    }
    if let Some(path) = &options.chart {
        std::fs::write(path, report.chart())?;
    }
    if options.write_docs {
        write_figures(PERFORMANCE_PAGE, "clusters", &report.table())?;
        write_figures("README.md", "headlines", &report.headlines()?)?;
        std::fs::write(xtask::root().join("docs/performance.svg"), report.chart())?;
    }
    Ok(())
}

//! `cargo xtask`: set-up, tests, the demo and releases.

use std::{
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::Result;
use clap::{Args, Parser};
use xtask::{
    cargo,
    products::{self, PRODUCTS},
    programs, run,
};

/// Builds, tests and packages azure-ccm
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Show a cluster on a simulated Azure: Nodes, routes, Services, an eviction, throttling and a deleted VM
    Demo {
        /// Leave it running until Ctrl-C, and print a kubeconfig
        #[arg(long)]
        keep: bool,
    },
    /// Run every test, those against a real kube-apiserver included
    Test {
        /// Run only tests whose names contain this
        filter: Option<String>,
    },
    /// Build the programs for release
    Build,
    /// Measure an idle hour, clusters of up to 5,000 Nodes and 600 Services, and evictions; --help lists its options
    Bench(Forwarded),
    /// Run the controllers through faults on a paused clock, and check their promises; --help lists its options
    Simulate(Forwarded),
    /// Compare the ARM client and the simulator with a folder of recordings of real Azure
    Replay(Forwarded),
    /// Ask a subscription, or the simulator, about what no recording shows; --help lists its options
    VerifyAzure(Forwarded),
    /// Write the reference pages that are made from the code
    Docs,
    /// Make a tarball of static programs, with checksums and an SBOM
    Dist(Forwarded),
    /// Make an OCI image archive; no Docker daemon is needed
    Image(Forwarded),
    /// Push the image and the chart to a registry; --help lists its options
    Publish(Forwarded),
    /// Publish to a registry on loopback, pull the image back, and run the demo with it under crun
    TryRelease(Forwarded),
    /// Check the licences and versions of dependencies, and the GitHub workflows
    Audit,
}

/// Options that another program parses, `--help` among them.
#[derive(Args)]
#[command(disable_help_flag = true)]
struct Forwarded {
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    options: Vec<String>,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Demo { keep } => demo(keep),
        Task::Test { filter } => test(filter),
        Task::Build => {
            let folder = build_products()?;
            for product in PRODUCTS {
                println!("{}", folder.join(product.name).display());
            }
            Ok(())
        }
        Task::Bench(Forwarded { options }) => bench(&options),
        Task::Simulate(Forwarded { options }) => exec(harness("simulate")?.args(options)),
        Task::Replay(forwarded) => fidelity("replay", forwarded),
        Task::VerifyAzure(forwarded) => fidelity("verify-azure", forwarded),
        Task::Docs => run(cargo("test --locked --workspace --test it reference::").env("WRITE_DOCS", "1")),
        Task::Dist(forwarded) => release("dist", forwarded),
        Task::Image(forwarded) => release("image", forwarded),
        Task::Publish(forwarded) => release("publish", forwarded),
        Task::TryRelease(forwarded) => release("try-release", forwarded),
        Task::Audit => audit(),
    }
}

fn demo(keep: bool) -> Result<()> {
    programs::control_plane()?;
    eprintln!("Building. The first time takes a few minutes.");
    run(&mut cargo("build --locked --workspace --bins"))?;
    exec(Command::new(xtask::target().join("debug/demo")).args(keep.then_some("--keep")))
}

fn test(filter: Option<String>) -> Result<()> {
    programs::control_plane()?;
    programs::helm()?;
    let nextest_version = cargo("nextest --version").stdout(Stdio::null()).stderr(Stdio::null()).status();
    if nextest_version.is_ok_and(|status| status.success()) {
        run(cargo("nextest run --locked --workspace --no-fail-fast").args(&filter))?;
        run(cargo("test --locked --workspace --doc").args(&filter))?;
    } else {
        run(cargo("test --locked --workspace --no-fail-fast").args(&filter))?;
    }
    if cfg!(target_os = "linux") {
        run(cargo("test --locked --package xtask --features release --test it").args(&filter))?;
    }
    Ok(())
}

fn bench(options: &[String]) -> Result<()> {
    programs::control_plane()?;
    let mut bench = harness("bench")?;
    let has_option = |name: &str| options.iter().any(|option| option.split('=').next() == Some(name));
    if std::env::var_os("AZURE_CCM_PROGRAMS").is_none() {
        let needs_products = !["--binary", "--help", "-h"].into_iter().any(has_option);
        let products = if needs_products { build_products()? } else { xtask::target().join("release") };
        bench.env("AZURE_CCM_PROGRAMS", products);
    }
    if options.is_empty() || options == ["--write-docs"] {
        run(cargo("run --quiet --locked --package azure-ccm-tests --example idle-hour --").args(options))?;
    }
    exec(bench.args(options))
}

fn release(task: &str, Forwarded { options }: Forwarded) -> Result<()> {
    exec(cargo("run --quiet --locked --package xtask --features release --bin release --").arg(task).args(options))
}

/// Runs a program that holds the simulator to Azure. Relative paths among its options are the caller's.
fn fidelity(name: &str, Forwarded { options }: Forwarded) -> Result<()> {
    run(&mut cargo(&format!("build --quiet --locked --package azure-ccm-arm-fidelity --bin {name}")))?;
    exec(Command::new(xtask::target().join("debug").join(name)).args(options))
}

fn audit() -> Result<()> {
    let deny = programs::tool("cargo-deny", "cargo-deny")?;
    run(Command::new(deny).args(["--locked", "check", "licenses", "bans"]).current_dir(xtask::root()))?;
    let actionlint = programs::tool("actionlint", "actionlint")?;
    run(Command::new(actionlint).current_dir(xtask::root()))
}

/// Builds the shipped programs for release, and returns the folder that has them.
fn build_products() -> Result<PathBuf> {
    run(cargo("build --locked --release").args(products::package_arguments()))?;
    Ok(xtask::target().join("release"))
}

/// Builds a program that measures or tests the product. It is built apart, so that its features do not reach what is measured.
fn harness(name: &str) -> Result<Command> {
    let packages = "--package azure-ccm-simulation --package azure-ccm-tests";
    run(&mut cargo(&format!("build --locked --profile simulation {packages} --bin {name}")))?;
    Ok(Command::new(xtask::target().join("simulation").join(name)))
}

/// Replaces this process with `command` where the system can, so that Ctrl-C reaches only a program that cleans up after itself.
fn exec(command: &mut Command) -> Result<()> {
    #[cfg(unix)]
    return Err(std::os::unix::process::CommandExt::exec(command).into());
    #[cfg(not(unix))]
    run(command)
}

//! `cargo xtask`: set-up, tests, the demo and release builds.

use std::process::{Command, Stdio};

use anyhow::Result;
use clap::Parser;
use xtask::{cargo, package, programs, run};

/// Builds, tests and packages azure-ccm
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Show a cluster on a simulated Azure: Nodes, routes, Services, throttling and a deleted VM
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
    /// Build the two programs for release
    Build,
    /// Count an idle hour's requests, and time clusters of up to 5,000 Nodes and 600 Services; --help lists its options
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        options: Vec<String>,
    },
    /// Run the controllers through faults on a paused clock, and check their promises; --help lists its options
    #[command(disable_help_flag = true)]
    Simulate {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        options: Vec<String>,
    },
    /// Write the reference pages that are made from the code
    Docs,
    /// Make a tarball of static programs, with checksums and an SBOM
    Dist,
    /// Make an OCI image archive; no Docker daemon is needed
    Image,
    /// Check the licences and versions of dependencies, and the GitHub workflow
    Audit,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Demo { keep } => {
            programs::control_plane()?;
            eprintln!("Building. The first time takes a few minutes.");
            run(&mut cargo("build --locked --workspace --bins"))?;
            run_to_the_end(Command::new(xtask::target().join("debug/demo")).args(keep.then_some("--keep")))
        }
        Task::Test { filter } => test(filter),
        Task::Build => {
            build()?;
            package::PROGRAMS
                .iter()
                .for_each(|name| println!("{}", xtask::target().join("release").join(name).display()));
            Ok(())
        }
        Task::Bench { options } => {
            programs::control_plane()?;
            build()?;
            let mut bench = harness("bench")?;
            if options.is_empty() {
                run(&mut harness("idle-hour")?)?;
            }
            run_to_the_end(bench.env("AZURE_CCM_PROGRAMS", xtask::target().join("release")).args(options))
        }
        Task::Simulate { options } => run_to_the_end(harness("simulate")?.args(options)),
        Task::Docs => run(cargo("test --locked --workspace --test it reference::").env("WRITE_DOCS", "1")),
        Task::Dist => package::tarball().map(|path| println!("{}", path.display())),
        Task::Image => package::image().map(|path| println!("{}", path.display())),
        Task::Audit => {
            let deny = programs::tool("cargo-deny", "cargo-deny")?;
            run(Command::new(deny).args(["--locked", "check", "licenses", "bans"]).current_dir(xtask::root()))?;
            run(Command::new(programs::tool("actionlint", "actionlint")?).current_dir(xtask::root()))
        }
    }
}

fn build() -> Result<()> {
    run(&mut cargo("build --locked --release --package azure-ccm --package azure-ccm-node-manager"))
}

/// Builds a program that measures or tests the product. It is built apart, so that its features do not reach what is measured.
fn harness(name: &str) -> Result<Command> {
    let packages = "--package azure-ccm-simulation --package azure-ccm-tests";
    run(&mut cargo(&format!("build --locked --profile simulation {packages} --bin {name}")))?;
    Ok(Command::new(xtask::target().join("simulation").join(name)))
}

fn test(filter: Option<String>) -> Result<()> {
    programs::control_plane()?;
    programs::tool("helm", "kubernetes-helm")?;
    let has_nextest = cargo("nextest --version")
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .status()
        .is_ok_and(|status| status.success());
    if has_nextest {
        run(cargo("nextest run --locked --workspace --no-fail-fast").args(&filter))?;
        run(cargo("test --locked --workspace --doc").args(&filter))
    } else {
        run(cargo("test --locked --workspace --no-fail-fast").args(&filter))
    }
}

/// Takes this process's place where it can, so that Ctrl-C reaches only a program that cleans up after itself.
fn run_to_the_end(command: &mut Command) -> Result<()> {
    #[cfg(unix)]
    return Err(std::os::unix::process::CommandExt::exec(command).into());
    #[cfg(not(unix))]
    run(command)
}

//! The commands of `cargo xtask` that need the feature `release`. `cargo xtask` builds and starts this program.

use std::{path::PathBuf, process::Command};

use anyhow::{Result, ensure};
use clap::{Args, Parser};
use xtask::release::{self, Destination, Origin, Profile, Runtime, VERSION};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Make a tarball of static programs, with checksums and an SBOM
    Dist(Build),
    /// Make an OCI image archive; no Docker daemon is needed
    Image(Build),
    /// Push the image archives as one image, with SBOMs and provenance, and push the chart. Prints the image's digest
    Publish(Publish),
    /// Publish to a registry on loopback, pull the image back, and run the demo with it under crun. Needs root
    TryRelease {
        #[command(flatten)]
        build: Build,
        /// Run the image's controller manager as an ordinary process, where crun cannot run. No container is started
        #[arg(long)]
        no_container: bool,
    },
}

#[derive(Args)]
struct Build {
    /// Use unoptimised programs, which is quick once the tests are built. The files go to target/dist-debug
    #[arg(long)]
    debug: bool,
}

#[derive(Args)]
struct Publish {
    /// The image's repository, such as ghcr.io/owner/azure-ccm. The chart goes to charts/azure-ccm below it
    repository: String,
    /// The architectures. target/dist must have what `cargo xtask image` made on each
    #[arg(long, value_delimiter = ',', default_value = "amd64,arm64")]
    architectures: Vec<String>,
    /// The Git tag that is being released. Nothing is pushed unless it is the workspace's version
    #[arg(long)]
    tag: Option<String>,
    /// The URL of the source repository, for the provenance
    #[arg(long, value_name = "URL")]
    source: String,
    /// The URL of the run that made the release, for the provenance. The default is the source's
    #[arg(long, value_name = "URL")]
    builder: Option<String>,
    /// Speak HTTP to the registry
    #[arg(long)]
    plain_http: bool,
}

impl Build {
    fn profile(&self) -> Profile {
        if self.debug { Profile::Debug } else { Profile::Release }
    }
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Dist(build) => print_paths(&release::write_tarball(build.profile())?),
        Task::Image(build) => print_paths(&release::write_image(build.profile())?),
        Task::Publish(options) => publish(options)?,
        Task::TryRelease { build, no_container } => {
            let runtime = if no_container { Runtime::None } else { Runtime::Crun };
            release::try_release(build.profile(), runtime)?;
        }
    }
    Ok(())
}

fn print_paths(paths: &[PathBuf]) {
    for path in paths {
        println!("{}", path.display());
    }
}

fn publish(options: Publish) -> Result<()> {
    if let Some(tag) = &options.tag {
        ensure!(*tag == format!("v{VERSION}"), "the tag is {tag}, but Cargo.toml has the version {VERSION}");
    }
    let commit = xtask::output(Command::new("git").args(["rev-parse", "HEAD"]).current_dir(xtask::root()))?;
    let origin = Origin {
        builder: options.builder.unwrap_or_else(|| options.source.clone()),
        source: options.source,
        commit: commit.trim().to_owned(),
    };
    let destination = Destination { repository: options.repository, plain_http: options.plain_http };
    let architectures: Vec<_> = options.architectures.iter().map(String::as_str).collect();
    let published = release::publish(&Profile::Release.dist_folder(), &architectures, &destination, &origin)?;
    eprintln!("Pushed {}:{VERSION} and {}", destination.repository, published.chart);
    println!("{}", published.digest);
    Ok(())
}

//! A whole release on loopback: published, pulled back, and started by a container runtime.

use std::process::Command;

use anyhow::{Result, ensure};

use super::{LocalRegistry, Origin, Profile, VERSION, host_architecture, publish, write_image};
use crate::{cargo, output, programs, run, target};

/// How the controller manager of the pulled image is started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    /// In a container, by `crun`.
    Crun,
    /// As an ordinary process, from the unpacked image. This tries the programs, and not the image around them.
    None,
}

/// Publishes this machine's image and the chart to a local registry, and runs the demo with the image that is pulled back.
pub fn try_release(profile: Profile, runtime: Runtime) -> Result<()> {
    let skopeo = programs::system_tool("skopeo")?;
    let umoci = programs::system_tool("umoci")?;
    if runtime == Runtime::Crun {
        programs::system_tool("crun")?;
    }
    programs::control_plane()?;
    let registry = LocalRegistry::start()?;
    write_image(profile)?;

    // `publish` leaves a chart beside the image. This one names a registry that is about to go, so it is kept out of dist.
    let scratch = tempfile::tempdir()?;
    output(Command::new("cp").arg("-R").arg(profile.dist_folder()).arg(scratch.path().join("dist")))?;
    let destination = registry.destination();
    let origin = Origin {
        source: "https://source.invalid/azure-ccm".to_owned(),
        commit: "0".repeat(40),
        builder: "https://source.invalid/try-release".to_owned(),
    };
    let published = publish(&scratch.path().join("dist"), &[host_architecture()], &destination, &origin)?;
    let image = format!("{}@{}", destination.repository, published.digest);
    println!("Pushed {image} and {}.", published.chart);

    let manifests = output(Command::new(programs::helm()?).args([
        "template",
        "trial",
        &published.chart,
        "--version",
        VERSION,
        "--plain-http",
    ]))?;
    let tagged_image = format!("{}:{VERSION}", destination.repository);
    ensure!(manifests.contains(&tagged_image), "the published chart does not use {tagged_image}");
    println!("The chart that is pulled back uses {tagged_image}.");

    let pulled = format!("{}:{VERSION}", scratch.path().join("pulled").display());
    output(Command::new(skopeo).args([
        "copy",
        "--src-tls-verify=false",
        &format!("docker://{image}"),
        &format!("oci:{pulled}"),
    ]))?;
    let bundle = scratch.path().join("bundle");
    output(Command::new(umoci).args(["unpack", "--image", &pulled]).arg(&bundle))?;
    println!("The image is pulled back by its digest, and unpacked.");

    run(&mut cargo("build --locked --package azure-ccm-tests --bin demo"))?;
    let mut demo = Command::new(target().join("debug/demo"));
    demo.env("AZURE_CCM_PROGRAMS", bundle.join("rootfs/usr/local/bin"));
    if matches!(runtime, Runtime::Crun) {
        demo.arg("--bundle").arg(bundle);
    }
    run(&mut demo)
}

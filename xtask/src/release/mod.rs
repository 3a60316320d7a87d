//! Making a release, publishing it, and trying it on loopback.
//!
//! ```text
//! on each architecture:  build -> tarball, image archive and SBOM, in target/dist
//! once, from all those:  publish -> one image index with attestations, and the chart, in a registry
//! ```

mod attestation;
mod build;
mod image;
mod layout;
mod publish;
mod registry;
mod sbom;
mod trial;

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;

pub use self::{
    attestation::Origin,
    build::{Executable, Profile},
    image::image_archive,
    publish::{Destination, Published, publish},
    registry::LocalRegistry,
    sbom::sbom,
    trial::{Runtime, try_release},
};
use crate::{
    archive::{Archive, gzip, sha256},
    products::RunsIn,
    root,
};

/// The version of everything in a release.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

const IMAGE_SUFFIX: &str = ".oci.tar";
const SBOM_SUFFIX: &str = ".cdx.json";

/// This machine's architecture, by the name that images and Kubernetes use.
fn host_architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

/// What the names of one architecture's files begin with.
pub fn file_stem(architecture: &str) -> String {
    format!("azure-ccm-{VERSION}-linux-{architecture}")
}

/// Writes the tarball of all programs, and each program for hosts as a file of its own. Returns the paths.
pub fn write_tarball(profile: Profile) -> Result<Vec<PathBuf>> {
    let stem = file_stem(host_architecture());
    let folder = profile.dist_folder();
    let executables = build::static_executables(profile)?;

    let mut archive = Archive::default();
    let mut checksums = String::new();
    for Executable { product, bytes } in &executables {
        archive.file(&format!("{stem}/{}", product.name), 0o755, bytes)?;
        checksums += &checksum_line(product.name, bytes);
    }
    archive.file(&format!("{stem}/SHA256SUMS"), 0o644, checksums.as_bytes())?;
    archive.file(&format!("{stem}/LICENSE"), 0o644, &fs::read(root().join("LICENSE"))?)?;
    archive.file(&format!("{stem}/sbom.cdx.json"), 0o644, &sbom(crate::products::PRODUCTS)?)?;
    let tarball = gzip(&archive.finish()?, profile.compression())?;

    let mut paths = vec![write_with_checksum(&folder, &format!("{stem}.tar.gz"), &tarball)?];
    for Executable { product, bytes } in &executables {
        if product.runs_in == RunsIn::Host {
            // Upstream's releases have this name, and installers download by it.
            let name = format!("azure-{}-linux-{}", product.name, host_architecture());
            paths.push(write_with_checksum(&folder, &name, bytes)?);
        }
    }
    Ok(paths)
}

/// Writes the image archive and the image's SBOM. Returns the paths.
pub fn write_image(profile: Profile) -> Result<Vec<PathBuf>> {
    let stem = file_stem(host_architecture());
    let folder = profile.dist_folder();
    let mut executables = build::static_executables(profile)?;
    executables.retain(|executable| executable.product.runs_in == RunsIn::Container);
    let products: Vec<_> = executables.iter().map(|executable| executable.product).collect();

    let image = image_archive(&executables, host_architecture(), profile.compression())?;
    Ok(vec![
        write_with_checksum(&folder, &format!("{stem}{IMAGE_SUFFIX}"), &image)?,
        write_with_checksum(&folder, &format!("{stem}{SBOM_SUFFIX}"), &sbom(&products)?)?,
    ])
}

fn write_with_checksum(folder: &Path, name: &str, bytes: &[u8]) -> Result<PathBuf> {
    fs::create_dir_all(folder)?;
    fs::write(folder.join(name), bytes)?;
    fs::write(folder.join(format!("{name}.sha256")), checksum_line(name, bytes))?;
    Ok(folder.join(name))
}

/// A line for `sha256sum --check`.
fn checksum_line(name: &str, bytes: &[u8]) -> String {
    format!("{}  {name}\n", sha256(bytes))
}

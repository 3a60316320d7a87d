//! Pushing the image and the chart to a registry. `skopeo` and `helm` do the talking, with their own sign-in.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use oci_spec::image::{
    ANNOTATION_REVISION, ANNOTATION_SOURCE, Descriptor, ImageIndexBuilder, MediaType, SCHEMA_VERSION,
};

use super::{IMAGE_SUFFIX, Origin, SBOM_SUFFIX, VERSION, attestation::attest, file_stem, layout::Layout};
use crate::{output, programs, root};

/// Where a release goes.
#[derive(Clone, Debug)]
pub struct Destination {
    /// The image's repository, such as `ghcr.io/owner/azure-ccm`. The chart goes to `charts/azure-ccm` below it.
    pub repository: String,
    /// Whether the registry speaks HTTP and not HTTPS.
    pub plain_http: bool,
}

/// What was pushed.
#[derive(Clone, Debug)]
pub struct Published {
    /// The digest of the image index, as `sha256:HEX`.
    pub digest: String,
    /// The chart, as `helm install` takes it.
    pub chart: String,
}

/// Pushes one image with the archives of `architectures` that are in `folder`, and a chart that uses that image.
/// The packaged chart is left in `folder` too.
pub fn publish(folder: &Path, architectures: &[&str], destination: &Destination, origin: &Origin) -> Result<Published> {
    // All is made before anything is pushed, so that a missing file leaves no half of a release behind.
    let mut layout = Layout::default();
    let index = add_index(&mut layout, folder, architectures, origin)?;
    let digest = index.digest().to_string();
    let archive = tempfile::NamedTempFile::new()?;
    fs::write(archive.path(), layout.into_archive(index)?)?;
    let chart = package_chart(folder, &destination.repository)?;

    output(
        Command::new(programs::system_tool("skopeo")?)
            .args(["copy", "--all", "--preserve-digests"])
            .args(destination.plain_http.then_some("--dest-tls-verify=false"))
            .arg(format!("oci-archive:{}", archive.path().display()))
            .arg(format!("docker://{}:{VERSION}", destination.repository)),
    )?;
    let charts = format!("oci://{}/charts", destination.repository);
    output(
        Command::new(programs::helm()?)
            .arg("push")
            .args(destination.plain_http.then_some("--plain-http"))
            .arg(chart)
            .arg(&charts),
    )?;
    Ok(Published { digest, chart: format!("{charts}/azure-ccm") })
}

/// Adds each architecture's image and attestations to `layout`, and then the index of them all.
fn add_index(layout: &mut Layout, folder: &Path, architectures: &[&str], origin: &Origin) -> Result<Descriptor> {
    let mut images = Vec::new();
    let mut attestations = Vec::new();
    for architecture in architectures {
        let stem = file_stem(architecture);
        let image_path = folder.join(format!("{stem}{IMAGE_SUFFIX}"));
        let sbom_path = folder.join(format!("{stem}{SBOM_SUFFIX}"));
        let advice =
            |path: &Path| format!("cannot use {}; `cargo xtask image` makes it on {architecture}", path.display());

        let image = layout.import(&image_path).with_context(|| advice(&image_path))?;
        let sbom = fs::read(&sbom_path).with_context(|| advice(&sbom_path))?;
        let sbom = serde_json::from_slice(&sbom).with_context(|| advice(&sbom_path))?;
        attestations.push(attest(layout, &image, sbom, origin)?);
        images.push(image);
    }
    let annotations = HashMap::from([
        (ANNOTATION_SOURCE.to_owned(), origin.source.clone()),
        (ANNOTATION_REVISION.to_owned(), origin.commit.clone()),
    ]);
    let index = ImageIndexBuilder::default()
        .schema_version(SCHEMA_VERSION)
        .media_type(MediaType::ImageIndex)
        .manifests([images, attestations].concat())
        .annotations(annotations)
        .build()?;
    layout.add_json(MediaType::ImageIndex, &index)
}

/// Packages the chart into `folder`, with `repository` as the default of `image.repository`.
fn package_chart(folder: &Path, repository: &str) -> Result<PathBuf> {
    const EMPTY_REPOSITORY: &str = r#"repository: """#;
    let copy = tempfile::tempdir()?;
    output(Command::new("cp").arg("-R").arg(root().join("deploy/azure-ccm")).arg(copy.path()))?;
    let chart = copy.path().join("azure-ccm");

    // The file is edited as text, to keep the comments that `helm show values` prints.
    let values_path = chart.join("values.yaml");
    let values = fs::read_to_string(&values_path)?;
    ensure!(values.matches(EMPTY_REPOSITORY).count() == 1, "values.yaml should have {EMPTY_REPOSITORY} once");
    fs::write(values_path, values.replace(EMPTY_REPOSITORY, &format!("repository: {repository:?}")))?;

    output(
        Command::new(programs::helm()?)
            .args(["package", "--version", VERSION, "--app-version", VERSION, "--destination"])
            .arg(folder)
            .arg(chart),
    )?;
    Ok(folder.join(format!("azure-ccm-{VERSION}.tgz")))
}

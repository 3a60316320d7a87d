//! An image's SBOM and provenance, as in-toto statements beside it in the image index.
//!
//! The form is BuildKit's, which registries and scanners know: a manifest for the platform `unknown/unknown`, which no
//! runtime chooses, with one statement in each layer.

use std::collections::HashMap;

use anyhow::Result;
use oci_spec::image::{
    Descriptor, ImageConfigurationBuilder, ImageManifestBuilder, MediaType, PlatformBuilder, RootFsBuilder,
    SCHEMA_VERSION,
};
use serde_json::{Value, json};

use super::{VERSION, layout::Layout};

const NO_PLATFORM: &str = "unknown";

/// What a release was built from, and by whom.
#[derive(Clone, Debug)]
pub struct Origin {
    /// The URL of the source repository.
    pub source: String,
    /// The Git commit.
    pub commit: String,
    /// The URL of the run of the workflow, or of whatever else made the release.
    pub builder: String,
}

/// Adds the attestations of `image` to `layout`, and returns their entry for the image index.
pub(super) fn attest(layout: &mut Layout, image: &Descriptor, sbom: Value, origin: &Origin) -> Result<Descriptor> {
    let predicates = [("https://cyclonedx.org/bom", sbom), ("https://slsa.dev/provenance/v1", provenance(origin))];
    let mut layers = Vec::new();
    for (predicate_type, predicate) in predicates {
        let statement = json!({
            "_type": "https://in-toto.io/Statement/v1",
            "subject": [{"name": "azure-ccm", "digest": {"sha256": image.digest().digest()}}],
            "predicateType": predicate_type,
            "predicate": predicate,
        });
        let mut layer = layout.add_json("application/vnd.in-toto+json".into(), &statement)?;
        layer.set_annotations(Some(HashMap::from([("in-toto.io/predicate-type".into(), predicate_type.into())])));
        layers.push(layer);
    }

    let digests: Vec<_> = layers.iter().map(|layer| layer.digest().to_string()).collect();
    let configuration = ImageConfigurationBuilder::default()
        .architecture(NO_PLATFORM)
        .os(NO_PLATFORM)
        .rootfs(RootFsBuilder::default().typ("layers").diff_ids(digests).build()?)
        .build()?;
    let manifest = ImageManifestBuilder::default()
        .schema_version(SCHEMA_VERSION)
        .media_type(MediaType::ImageManifest)
        .config(layout.add_json(MediaType::ImageConfig, &configuration)?)
        .layers(layers)
        .build()?;

    let mut entry = layout.add_json(MediaType::ImageManifest, &manifest)?;
    entry.set_platform(Some(PlatformBuilder::default().architecture(NO_PLATFORM).os(NO_PLATFORM).build()?));
    entry.set_annotations(Some(HashMap::from([
        ("vnd.docker.reference.type".into(), "attestation-manifest".into()),
        ("vnd.docker.reference.digest".into(), image.digest().to_string()),
    ])));
    Ok(entry)
}

fn provenance(Origin { source, commit, builder }: &Origin) -> Value {
    json!({
        "buildDefinition": {
            "buildType": format!("{source}/blob/{commit}/docs/releasing.md"),
            "externalParameters": {"source": source, "version": VERSION},
            "resolvedDependencies": [{"uri": format!("git+{source}"), "digest": {"gitCommit": commit}}],
        },
        "runDetails": {"builder": {"id": builder}},
    })
}

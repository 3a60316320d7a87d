//! The container image of one architecture.

use std::{collections::HashMap, fs};

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::Compression;
use oci_spec::image::{
    ANNOTATION_LICENSES, ANNOTATION_TITLE, ANNOTATION_VERSION, ConfigBuilder, ImageConfigurationBuilder,
    ImageManifestBuilder, MediaType, Os, PlatformBuilder, RootFsBuilder, SCHEMA_VERSION,
};

use super::{Executable, VERSION, layout::Layout};
use crate::{
    archive::{Archive, gzip, sha256},
    products::ALLOCATOR_VARIABLE,
    root,
};

/// Where OpenShift mounts the CAs that a cluster trusts, such as the private CA of an Azure Stack Hub.
const OPENSHIFT_CA_BUNDLE: &str = "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem";

/// An OCI archive of an image with `executables`, CA roots and no shell. The same input gives the same bytes.
pub fn image_archive(executables: &[Executable], architecture: &str, compression: Compression) -> Result<Vec<u8>> {
    let files = root_filesystem(executables)?;
    let labels = [
        (ANNOTATION_TITLE, "azure-ccm"),
        (ANNOTATION_VERSION, VERSION),
        (ANNOTATION_LICENSES, env!("CARGO_PKG_LICENSE")),
    ];
    // The image names no user, as upstream's does not: manifests written for that read a config file that only root can.
    let process = ConfigBuilder::default()
        .entrypoint(["/usr/local/bin/cloud-controller-manager".to_owned()])
        .env([("PATH", "/usr/local/bin:/bin"), ALLOCATOR_VARIABLE].map(|(name, value)| format!("{name}={value}")))
        .labels(HashMap::from(labels.map(|(key, value)| (key.to_owned(), value.to_owned()))))
        .build()?;
    let configuration = ImageConfigurationBuilder::default()
        .architecture(architecture)
        .os(Os::Linux)
        .config(process)
        .rootfs(RootFsBuilder::default().typ("layers").diff_ids([format!("sha256:{}", sha256(&files))]).build()?)
        .build()?;

    let mut layout = Layout::default();
    let manifest = ImageManifestBuilder::default()
        .schema_version(SCHEMA_VERSION)
        .media_type(MediaType::ImageManifest)
        .config(layout.add_json(MediaType::ImageConfig, &configuration)?)
        .layers([layout.add_blob(MediaType::ImageLayerGzip, gzip(&files, compression)?)?])
        .build()?;
    let mut image = layout.add_json(MediaType::ImageManifest, &manifest)?;
    image.set_platform(Some(PlatformBuilder::default().architecture(architecture).os(Os::Linux).build()?));
    layout.into_archive(image)
}

/// The image's only layer, as a tar archive.
fn root_filesystem(executables: &[Executable]) -> Result<Vec<u8>> {
    let mut layer = Archive::default();
    for folder in ["bin", "etc", "etc/ssl", "etc/ssl/certs", "usr", "usr/local", "usr/local/bin"] {
        layer.folder(folder)?;
    }
    layer.file("LICENSE", 0o644, &fs::read(root().join("LICENSE"))?)?;
    layer.file("etc/ssl/certs/ca-certificates.crt", 0o644, mozilla_roots().as_bytes())?;
    // The programs read only the first bundle that they find, which is the image's, but every file in /etc/ssl/certs.
    // This link makes them trust a mounted bundle too. With no such mount it dangles, and is skipped.
    layer.link("etc/ssl/certs/mounted-ca-bundle.pem", OPENSHIFT_CA_BUNDLE)?;
    for Executable { product, bytes } in executables {
        let name = product.name;
        layer.file(&format!("usr/local/bin/{name}"), 0o755, bytes)?;
        // OpenShift's manifests start the programs by these paths.
        layer.link(&format!("bin/azure-{name}"), &format!("../usr/local/bin/{name}"))?;
    }
    layer.finish()
}

/// Mozilla's CA roots, in PEM. The build machine's own roots may include private ones.
fn mozilla_roots() -> String {
    const BYTES_PER_LINE: usize = 48;
    let mut pem = String::new();
    for certificate in webpki_root_certs::TLS_SERVER_ROOT_CERTS {
        pem += "-----BEGIN CERTIFICATE-----\n";
        for line in certificate.chunks(BYTES_PER_LINE) {
            pem += &BASE64_STANDARD.encode(line);
            pem += "\n";
        }
        pem += "-----END CERTIFICATE-----\n";
    }
    pem
}

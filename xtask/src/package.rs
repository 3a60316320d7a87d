//! What a release consists of: a tarball and an image, both of static programs for this machine's architecture.

use std::{collections::BTreeSet, env::consts::ARCH, fs, path::PathBuf};

use anyhow::{Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::{
    archive::{Archive, gzip, sha256},
    cargo, output, root, run, target,
};

/// The programs that are shipped.
pub const PROGRAMS: [&str; 2] = ["cloud-controller-manager", "cloud-node-manager"];
const PACKAGES: &str = "--package azure-ccm --package azure-ccm-node-manager";
const VERSION: &str = env!("CARGO_PKG_VERSION");

fn triple() -> String {
    format!("{ARCH}-unknown-linux-gnu")
}

fn architecture() -> &'static str {
    match ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

fn static_programs() -> Result<Vec<(&'static str, Vec<u8>)>> {
    ensure!(cfg!(target_os = "linux"), "releases are built on Linux");
    // With an explicit target, the flags do not reach build scripts and macros, which cannot be static.
    let flags = format!(
        "-Ctarget-feature=+crt-static\u{1f}--remap-path-prefix={}=.",
        std::env::home_dir().unwrap_or_else(root).display()
    );
    run(cargo(&format!("build --locked --release {PACKAGES} --target {}", triple()))
        .env("CARGO_ENCODED_RUSTFLAGS", flags))?;
    PROGRAMS.into_iter().map(|name| Ok((name, fs::read(target().join(triple()).join("release").join(name))?))).collect()
}

/// Writes a file of the release, with its checksum beside it.
fn publish(name: &str, bytes: &[u8]) -> Result<PathBuf> {
    let folder = target().join("dist");
    fs::create_dir_all(&folder)?;
    fs::write(folder.join(format!("{name}.sha256")), format!("{}  {name}\n", sha256(bytes)))?;
    fs::write(folder.join(name), bytes)?;
    Ok(folder.join(name))
}

/// Builds the tarball.
pub fn tarball() -> Result<PathBuf> {
    let (name, programs) = (format!("azure-ccm-{VERSION}-linux-{}", architecture()), static_programs()?);
    let mut archive = Archive::default();
    let mut sums = String::new();
    for (program, bytes) in &programs {
        archive.file(&format!("{name}/{program}"), 0o755, bytes)?;
        sums += &format!("{}  {program}\n", sha256(bytes));
    }
    archive.file(&format!("{name}/SHA256SUMS"), 0o644, sums.as_bytes())?;
    archive.file(&format!("{name}/LICENSE"), 0o644, &fs::read(root().join("LICENSE"))?)?;
    archive.file(&format!("{name}/sbom.cdx.json"), 0o644, &serde_json::to_vec_pretty(&sbom()?)?)?;
    publish(&format!("{name}.tar.gz"), &gzip(&archive.finish()?)?)
}

/// What is linked into the programs, in CycloneDX's form.
fn sbom() -> Result<Value> {
    let tree = output(&mut cargo(&format!(
        "tree --locked {PACKAGES} --target {} --edges normal,no-proc-macro --prefix none --format {{p}}|{{l}}",
        triple()
    )))?;
    let crates: BTreeSet<_> = tree
        .lines()
        .filter_map(|line| {
            let (package, licence) = line.trim_end_matches(" (*)").split_once('|')?;
            let mut words = package.split(' ');
            Some((words.next()?, words.next()?.trim_start_matches('v'), licence.replace('/', " OR ")))
        })
        .collect();
    let component = |(name, version, licence)| json!({"type": "library", "name": name, "version": version, "purl": format!("pkg:cargo/{name}@{version}"), "licenses": [{"expression": licence}]});
    let glibc = output(std::process::Command::new("getconf").arg("GNU_LIBC_VERSION"))?;
    let glibc = json!({"type": "library", "name": "glibc", "version": glibc.split_whitespace().last(), "licenses": [{"expression": "LGPL-2.1-or-later"}]});
    Ok(json!({
        "bomFormat": "CycloneDX", "specVersion": "1.5", "version": 1,
        "metadata": {"component": {"type": "application", "name": "azure-ccm", "version": VERSION}},
        "components": crates.into_iter().map(component).chain([glibc]).collect::<Value>(),
    }))
}

/// Builds the image archive.
pub fn image() -> Result<PathBuf> {
    publish(&format!("azure-ccm-{VERSION}-linux-{}.oci.tar", architecture()), &image_of(&static_programs()?)?)
}

/// An OCI image archive of these programs.
pub fn image_of(programs: &[(&str, Vec<u8>)]) -> Result<Vec<u8>> {
    let mut layer = Archive::default();
    ["bin", "etc", "etc/ssl", "etc/ssl/certs", "usr", "usr/local", "usr/local/bin"]
        .into_iter()
        .try_for_each(|folder| layer.folder(folder))?;
    layer.file("etc/ssl/certs/ca-certificates.crt", 0o644, roots().as_bytes())?;
    layer.file("LICENSE", 0o644, &fs::read(root().join("LICENSE"))?)?;
    for (name, bytes) in programs {
        layer.file(&format!("usr/local/bin/{name}"), 0o755, bytes)?;
        // OpenShift's manifests look for them there.
        layer.link(&format!("bin/azure-{name}"), &format!("../usr/local/bin/{name}"))?;
    }
    let layer = layer.finish()?;
    let config = json!({
        "architecture": architecture(), "os": "linux",
        "config": {
            "Entrypoint": ["/usr/local/bin/cloud-controller-manager"], "Env": ["PATH=/usr/local/bin:/bin"],
            "Labels": {"org.opencontainers.image.title": "azure-ccm", "org.opencontainers.image.version": VERSION, "org.opencontainers.image.licenses": "Apache-2.0"},
        },
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", sha256(&layer))]},
    });

    let mut image = Archive::default();
    let mut blob = |kind: &str, bytes: &[u8]| {
        image.file(&format!("blobs/sha256/{}", sha256(bytes)), 0o644, bytes)?;
        anyhow::Ok(
            json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": format!("sha256:{}", sha256(bytes)), "size": bytes.len()}),
        )
    };
    let manifest = json!({
        "schemaVersion": 2, "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": blob("config.v1+json", config.to_string().as_bytes())?, "layers": [blob("layer.v1.tar+gzip", &gzip(&layer)?)?],
    });
    let mut entry = blob("manifest.v1+json", manifest.to_string().as_bytes())?;
    entry["annotations"] = json!({"org.opencontainers.image.ref.name": VERSION});
    entry["platform"] = json!({"architecture": architecture(), "os": "linux"});
    image.file("index.json", 0o644, json!({"schemaVersion": 2, "manifests": [entry]}).to_string().as_bytes())?;
    image.file("oci-layout", 0o644, br#"{"imageLayoutVersion":"1.0.0"}"#)?;
    image.finish()
}

/// Mozilla's roots in PEM. The build machine's own may include private ones.
fn roots() -> String {
    let pem = |der: &[u8]| {
        let lines: Vec<_> = der.chunks(48).map(|line| BASE64_STANDARD.encode(line)).collect();
        format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"))
    };
    webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().map(|certificate| pem(certificate)).collect()
}

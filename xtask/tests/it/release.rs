use std::{collections::BTreeMap, fs, io::Read, path::Path, process::Command};

use flate2::{Compression, read::GzDecoder};
use serde_json::{Value, json};
use xtask::{
    archive::sha256,
    output,
    products::{PRODUCTS, RunsIn},
    programs,
    release::{self, Destination, Executable, LocalRegistry, Origin, VERSION},
};

type Files = BTreeMap<String, Vec<u8>>;

fn untar(tar: impl Read) -> Files {
    let mut files = Files::new();
    for entry in tar::Archive::new(tar).entries().unwrap() {
        let mut entry = entry.unwrap();
        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes).unwrap();
        files.insert(entry.path().unwrap().display().to_string(), bytes);
    }
    files
}

/// The blob that `descriptor` names, after checking its digest and size.
fn blob<'a>(archive: &'a Files, descriptor: &Value) -> &'a [u8] {
    let hex = descriptor["digest"].as_str().unwrap().trim_start_matches("sha256:");
    let blob = &archive[&format!("blobs/sha256/{hex}")];
    assert_eq!(sha256(blob), hex);
    assert_eq!(descriptor["size"], blob.len());
    blob
}

fn json_blob(archive: &Files, descriptor: &Value) -> Value {
    serde_json::from_slice(blob(archive, descriptor)).unwrap()
}

fn root_descriptor(archive: &Files) -> Value {
    serde_json::from_slice::<Value>(&archive["index.json"]).unwrap()["manifests"][0].take()
}

fn image_files(archive: &Files, image: &Value) -> Files {
    untar(GzDecoder::new(blob(archive, &json_blob(archive, image)["layers"][0])))
}

/// An image whose programs have the architecture's name as their contents.
fn sample_image(architecture: &str) -> Vec<u8> {
    let executables: Vec<_> = PRODUCTS
        .iter()
        .filter(|product| product.runs_in == RunsIn::Container)
        .map(|&product| Executable { product, bytes: architecture.into() })
        .collect();
    release::image_archive(&executables, architecture, Compression::fast()).unwrap()
}

fn write_sample(folder: &Path, architecture: &str) {
    let stem = release::file_stem(architecture);
    fs::write(folder.join(format!("{stem}.oci.tar")), sample_image(architecture)).unwrap();
    fs::write(folder.join(format!("{stem}.cdx.json")), json!({"of": architecture}).to_string()).unwrap();
}

fn origin() -> Origin {
    Origin {
        source: "https://source.invalid/azure-ccm".into(),
        commit: "c0ffee".into(),
        builder: "https://source.invalid/runs/1".into(),
    }
}

#[test]
fn the_image_is_reproducible_and_has_the_programs_and_ca_roots_and_no_shell() {
    let bytes = sample_image("amd64");
    assert!(bytes == sample_image("amd64"));

    let archive = untar(&bytes[..]);
    let files = image_files(&archive, &root_descriptor(&archive));
    let programs: Vec<_> = files.keys().filter(|path| path.contains("bin/")).collect();
    assert_eq!(
        programs,
        [
            "bin/azure-cloud-controller-manager",
            "bin/azure-cloud-node-manager",
            "bin/azure-health-probe-proxy",
            "usr/local/bin/cloud-controller-manager",
            "usr/local/bin/cloud-node-manager",
            "usr/local/bin/health-probe-proxy",
        ]
    );
    let roots = String::from_utf8_lossy(&files["etc/ssl/certs/ca-certificates.crt"]);
    assert!(roots.matches("BEGIN CERTIFICATE").count() > 50);
}

#[test]
fn the_sbom_is_reproducible_and_lists_what_is_linked() {
    let bytes = release::sbom(PRODUCTS).unwrap();
    assert!(bytes == release::sbom(PRODUCTS).unwrap());
    assert!(!String::from_utf8_lossy(&bytes).contains(xtask::root().to_str().unwrap()));

    let sbom: Value = serde_json::from_slice(&bytes).unwrap();
    let find = |name: &str| sbom["components"].as_array().unwrap().iter().find(|component| component["name"] == name);
    for linked in ["azure-ccm-arm", "aws-lc-sys", "glibc", "tokio"] {
        assert!(find(linked).unwrap()["licenses"][0]["expression"].is_string(), "{linked} has no licence");
    }
    for not_linked in ["azure-ccm-arm-sim", "cc", "proptest", "serde_derive"] {
        assert!(find(not_linked).is_none(), "{not_linked} is listed");
    }
}

#[test]
fn nothing_is_published_while_an_architecture_is_missing() {
    let folder = tempfile::tempdir().unwrap();
    write_sample(folder.path(), "amd64");
    let destination = Destination { repository: "127.0.0.1:1/azure-ccm".into(), plain_http: true };
    let error = release::publish(folder.path(), &["amd64", "arm64"], &destination, &origin()).unwrap_err();
    assert!(error.to_string().ends_with("`cargo xtask image` makes it on arm64"), "{error:#}");
}

#[test]
#[ignore = "needs docker-registry and skopeo; .ci/run installs them and runs this"]
fn a_registry_gives_back_both_architectures_with_their_attestations_and_the_chart() {
    let folder = tempfile::tempdir().unwrap();
    let architectures = ["amd64", "arm64"];
    for architecture in architectures {
        write_sample(folder.path(), architecture);
    }
    let registry = LocalRegistry::start().unwrap();
    let destination = registry.destination();
    let published = release::publish(folder.path(), &architectures, &destination, &origin()).unwrap();

    let image = format!("{}:{VERSION}", destination.repository);
    let pull = |option: &str| {
        let path = folder.path().join(format!("pulled{option}.tar"));
        let source = format!("docker://{image}");
        let target = format!("oci-archive:{}", path.display());
        let arguments = ["copy", option, "--preserve-digests", "--src-tls-verify=false", &source, &target];
        output(Command::new("skopeo").args(arguments)).unwrap();
        untar(fs::File::open(path).unwrap())
    };
    let whole = pull("--all");
    assert_eq!(root_descriptor(&whole)["digest"], published.digest);
    let index = json_blob(&whole, &root_descriptor(&whole));

    for architecture in architectures {
        let chosen = pull(&format!("--override-arch={architecture}"));
        let image = root_descriptor(&chosen);
        assert_eq!(image_files(&chosen, &image)["usr/local/bin/cloud-controller-manager"], architecture.as_bytes());

        let is_about_image = |entry: &&Value| entry["annotations"]["vnd.docker.reference.digest"] == image["digest"];
        let attestations =
            json_blob(&whole, index["manifests"].as_array().unwrap().iter().find(is_about_image).unwrap());
        let sbom = json_blob(&whole, &attestations["layers"][0]);
        assert_eq!(sbom["predicate"]["of"], architecture);
        let provenance = json_blob(&whole, &attestations["layers"][1]);
        let source = &provenance["predicate"]["buildDefinition"]["resolvedDependencies"][0];
        assert_eq!(source["digest"]["gitCommit"], "c0ffee");
    }

    let arguments = ["template", "test", &published.chart, "--version", VERSION, "--plain-http"];
    let manifests = output(Command::new(programs::helm().unwrap()).args(arguments)).unwrap();
    assert!(manifests.contains(&format!("image: \"{image}\"")), "{manifests}");
}

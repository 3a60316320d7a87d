//! The download and the image, without the network or a release build.
#![allow(clippy::unwrap_used)]

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
};

use serde_json::Value;

use xtask::{
    archive::{Archive, gzip, sha256, sha512},
    package, programs,
};

/// Answers one request on loopback.
fn serve(body: Vec<u8>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/envtest.tar.gz", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        BufReader::new(&stream).lines().map(Result::unwrap).find(String::is_empty);
        write!(stream, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", body.len()).unwrap();
        stream.write_all(&body).unwrap();
    });
    url
}

fn files(tar: impl Read) -> BTreeMap<String, Vec<u8>> {
    let read = |entry: std::io::Result<tar::Entry<'_, _>>| {
        let (mut entry, mut bytes) = (entry.unwrap(), Vec::new());
        entry.read_to_end(&mut bytes).unwrap();
        (entry.path().unwrap().display().to_string(), bytes)
    };
    tar::Archive::new(tar).entries().unwrap().map(read).collect()
}

#[test]
fn a_download_is_unpacked_only_if_its_sum_is_right() {
    let mut archive = Archive::default();
    for name in ["etcd", "kube-apiserver", "kubectl"] {
        archive.file(&format!("controller-tools/envtest/{name}"), 0o755, name.as_bytes()).unwrap();
    }
    let (body, folder) = (gzip(&archive.finish().unwrap()).unwrap(), tempfile::tempdir().unwrap());
    let unpacked = || std::fs::read_dir(folder.path()).unwrap().count();

    let error = programs::download(&serve(body.clone()), &"0".repeat(128), folder.path()).unwrap_err();
    assert!(error.to_string().contains("SHA-512") && unpacked() == 0);

    programs::download(&serve(body.clone()), &sha512(&body), folder.path()).unwrap();
    assert_eq!((unpacked(), std::fs::read(folder.path().join("etcd")).unwrap()), (2, b"etcd".to_vec()));
}

#[test]
fn the_image_is_stable_and_holds_the_programs_and_roots_and_no_shell() {
    let programs = package::PROGRAMS.map(|name| (name, name.as_bytes().to_vec()));
    let bytes = package::image_of(&programs).unwrap();
    assert!(bytes == package::image_of(&programs).unwrap());

    let image = files(&bytes[..]);
    let blob = |descriptor: &Value| {
        let digest = descriptor["digest"].as_str().unwrap().trim_start_matches("sha256:");
        let blob = &image[&format!("blobs/sha256/{digest}")];
        assert_eq!((sha256(blob).as_str(), Some(blob.len() as u64)), (digest, descriptor["size"].as_u64()));
        &blob[..]
    };
    let index: Value = serde_json::from_slice(&image["index.json"]).unwrap();
    let manifest: Value = serde_json::from_slice(blob(&index["manifests"][0])).unwrap();
    let layer = files(flate2::read::GzDecoder::new(blob(&manifest["layers"][0])));
    let programs: Vec<_> = layer.keys().filter(|path| path.contains("bin/")).collect();
    assert_eq!(
        programs,
        [
            "bin/azure-cloud-controller-manager",
            "bin/azure-cloud-node-manager",
            "usr/local/bin/cloud-controller-manager",
            "usr/local/bin/cloud-node-manager"
        ]
    );
    assert!(
        String::from_utf8_lossy(&layer["etc/ssl/certs/ca-certificates.crt"]).matches("BEGIN CERTIFICATE").count() > 50
    );
}

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
};

use flate2::Compression;
use xtask::{
    archive::{Archive, gzip, sha512},
    programs,
};

/// Answers one request on loopback with `body`, and returns the URL.
fn serve_once(body: Vec<u8>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/envtest.tar.gz", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        let _end_of_headers = BufReader::new(&stream).lines().map(Result::unwrap).find(String::is_empty);
        write!(stream, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", body.len()).unwrap();
        stream.write_all(&body).unwrap();
    });
    url
}

#[test]
fn a_download_is_unpacked_only_if_its_checksum_is_right() {
    let mut archive = Archive::default();
    for name in ["etcd", "kube-apiserver", "kubectl"] {
        archive.file(&format!("controller-tools/envtest/{name}"), 0o755, name.as_bytes()).unwrap();
    }
    let body = gzip(&archive.finish().unwrap(), Compression::fast()).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let count_files = || fs::read_dir(folder.path()).unwrap().count();

    let error = programs::download(&serve_once(body.clone()), &"0".repeat(128), folder.path()).unwrap_err();
    assert!(error.to_string().contains("SHA-512"));
    assert_eq!(count_files(), 0);

    programs::download(&serve_once(body.clone()), &sha512(&body), folder.path()).unwrap();
    assert_eq!(count_files(), 2);
    assert_eq!(fs::read(folder.path().join("etcd")).unwrap(), b"etcd");
}

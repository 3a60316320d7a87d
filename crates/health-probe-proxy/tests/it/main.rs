//! The header parser, the server and the program, against a stand-in for kube-proxy on loopback.
#![allow(clippy::unwrap_used)]

use std::{
    future::pending,
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use axum::{
    Router,
    http::{Method, StatusCode, Uri},
};
use azure_ccm_health_probe_proxy::{
    PortSharing, listen,
    proxy_header::{self, InvalidHeader},
    serve,
};
use proptest::{prelude::*, test_runner::RngSeed};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    process::Command,
    sync::oneshot,
};

const V1: &[u8] = b"PROXY TCP4 168.63.129.16 10.0.0.4 50000 10356\r\n";
const PROBE: &[u8] = b"GET /healthz?verbose HTTP/1.1\r\nHost: 10.0.0.4\r\nConnection: close\r\n\r\n";

fn v2(command: u8, payload: &[u8]) -> Vec<u8> {
    let length = u16::try_from(payload.len()).unwrap().to_be_bytes();
    [b"\r\n\r\n\0\r\nQUIT\n", &[command, 0x11][..], &length, payload].concat()
}

/// Answers with the request's method and target, and with 503 on `/unhealthy`.
async fn kube_proxy() -> u16 {
    let answer = async |method: Method, uri: Uri| {
        let status = if uri.path() == "/unhealthy" { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK };
        (status, format!("{method} {uri}"))
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(axum::serve(listener, Router::new().fallback(answer)).into_future());
    port
}

async fn start(target_port: u16, is_draining: impl Fn() -> bool + Send + Sync + 'static) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(serve(listener, target_port, is_draining, pending()));
    port
}

async fn connect(port: u16) -> TcpStream {
    TcpStream::connect(("127.0.0.1", port)).await.unwrap()
}

/// Sends each part on its own, and returns the answer's status and body. Empty if there is no answer.
async fn finish(mut stream: TcpStream, parts: &[&[u8]]) -> String {
    stream.set_nodelay(true).unwrap();
    for part in parts {
        stream.write_all(part).await.unwrap();
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    let mut answer = String::new();
    stream.read_to_string(&mut answer).await.ok();
    let Some((head, body)) = answer.split_once("\r\n\r\n") else { return answer };
    format!("{} {}", head.split(' ').nth(1).unwrap(), body.trim())
}

async fn send(port: u16, parts: &[&[u8]]) -> String {
    finish(connect(port).await, parts).await
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_header_is_found_exactly_when_all_of_it_has_arrived(payload in prop::collection::vec(any::<u8>(), 0..300)) {
        for header in [V1.to_vec(), v2(0x20, &payload), v2(0x21, &payload)] {
            let stream = [&header, PROBE].concat();
            for end in 0..stream.len() {
                prop_assert_eq!(proxy_header::length(&stream[..end]), Ok((end >= header.len()).then_some(header.len())));
            }
        }
    }
}

#[test]
fn a_request_is_not_taken_for_a_header_and_a_bad_header_is_refused() {
    assert_eq!(proxy_header::length(b"PROP"), Ok(Some(0)));
    assert_eq!(proxy_header::length(&[b"PROXY ", &[b'x'; 101][..]].concat()), Err(InvalidHeader::TooLong));
    assert_eq!(proxy_header::length(&v2(0x31, b"")), Err(InvalidHeader::UnknownCommand(0x31)));
}

#[tokio::test]
async fn a_probe_is_passed_on_with_or_without_a_header() {
    let port = start(kube_proxy().await, || false).await;
    for header in [&[][..], V1, &v2(0x20, b""), &v2(0x21, &[7; 2000])] {
        let whole = [header, PROBE].concat();
        assert_eq!(send(port, &[&whole]).await, "200 GET /healthz?verbose");
        assert_eq!(send(port, &[&whole[..3], &whole[3..14], &whole[14..]]).await, "200 GET /healthz?verbose");
    }
    assert_eq!(send(port, &[b"POST /unhealthy HTTP/1.0\r\n\r\n"]).await, "503 POST /unhealthy");
    assert_eq!(send(port, &[&v2(0x31, b"")]).await, "");
}

#[tokio::test]
async fn a_draining_node_fails_the_probe_until_the_drain_ends() {
    let draining = Arc::new(AtomicBool::new(true));
    let seen = Arc::clone(&draining);
    let port = start(kube_proxy().await, move || seen.load(Ordering::Relaxed)).await;
    assert_eq!(send(port, &[V1, PROBE]).await, "503 the node is draining");
    draining.store(false, Ordering::Relaxed);
    assert_eq!(send(port, &[V1, PROBE]).await, "200 GET /healthz?verbose");
}

#[tokio::test]
async fn a_kube_proxy_that_does_not_answer_fails_the_probe() {
    let target = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = start(target.local_addr().unwrap().port(), || false).await;
    tokio::spawn(async move { drop(target.accept().await) });
    assert_eq!(send(port, &[PROBE]).await, "502 kube-proxy does not answer");
}

#[tokio::test]
async fn idle_connections_keep_no_probe_out() {
    let port = start(kube_proxy().await, || false).await;
    let mut idle = Vec::new();
    for _ in 0..200 {
        idle.push(connect(port).await);
    }
    assert_eq!(send(port, &[PROBE]).await, "200 GET /healthz?verbose");
}

#[tokio::test]
async fn a_successor_takes_over_the_port_and_no_probe_is_lost() {
    let target_port = kube_proxy().await;
    let listener = listen(0, PortSharing::WithSuccessor).unwrap();
    let port = listener.local_addr().unwrap().port();
    let (stop, stopped) = oneshot::channel();
    let old = tokio::spawn(serve(listener, target_port, || false, async { stopped.await.unwrap() }));
    let in_flight = connect(port).await;

    assert!(listen(port, PortSharing::Exclusive).is_err());
    tokio::spawn(serve(listen(port, PortSharing::WithSuccessor).unwrap(), target_port, || false, pending()));
    stop.send(()).unwrap();
    assert_eq!(finish(in_flight, &[&PROBE[..1], &PROBE[1..]]).await, "200 GET /healthz?verbose");
    old.await.unwrap();
    assert_eq!(send(port, &[PROBE]).await, "200 GET /healthz?verbose");
}

#[tokio::test]
async fn the_program_takes_upstreams_flags() {
    let program = || Command::new(env!("CARGO_BIN_EXE_health-probe-proxy"));
    let port = listen(0, PortSharing::Exclusive).unwrap().local_addr().unwrap().port();
    let flags = [format!("-health-check-port={port}"), "--target-port".into(), kube_proxy().await.to_string()];
    let mut running = program().args(&flags).stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let mut log = BufReader::new(running.stderr.take().unwrap()).lines();
    assert!(log.next_line().await.unwrap().unwrap().contains("Passing health probes on"));
    assert_eq!(send(port, &[&v2(0x21, &[0; 12]), PROBE]).await, "200 GET /healthz?verbose");

    let second = program().args(&flags).output().await.unwrap();
    assert!(!second.status.success());
    assert!(String::from_utf8(second.stderr).unwrap().contains(&format!("on port {port}")));
}

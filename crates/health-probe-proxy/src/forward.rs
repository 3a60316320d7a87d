//! Passes one request on to kube-proxy.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response, Version, header, uri::PathAndQuery};
use http_body_util::{BodyExt, Full, Limited};
use hyper::{body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, time::timeout};

/// Azure's shortest interval between probes is five seconds, and an answer should come before the next probe does.
const TIMEOUT: Duration = Duration::from_secs(4);
const MAX_BODY: usize = 64 * 1024;

type Error = Box<dyn std::error::Error + Send + Sync>;

/// Sends the request to `port` on loopback, whatever host the request names, and returns the answer.
pub(crate) async fn forward(request: Request<Incoming>, port: u16) -> Result<Response<Full<Bytes>>, Error> {
    timeout(TIMEOUT, exchange(request, port)).await?
}

async fn exchange(request: Request<Incoming>, port: u16) -> Result<Response<Full<Bytes>>, Error> {
    let (mut head, body) = request.into_parts();
    head.uri = head.uri.path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/")).into();
    head.version = Version::HTTP_11;
    remove_hop_by_hop(&mut head.headers);
    head.headers.insert(header::HOST, HeaderValue::from_static("localhost"));
    let request = Request::from_parts(head, read_body(body).await?);

    // kube-proxy listens on one family alone.
    let loopback: [SocketAddr; 2] = [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    let stream = TcpStream::connect(&loopback[..]).await?;
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    let answer = async move {
        let (mut head, body) = sender.send_request(request).await?.into_parts();
        remove_hop_by_hop(&mut head.headers);
        Ok(Response::from_parts(head, read_body(body).await?))
    };
    // The connection does the I/O, and ends once `sender` is dropped. Its errors show in the answer.
    let (answer, _) = tokio::join!(answer, connection);
    answer
}

async fn read_body(body: Incoming) -> Result<Full<Bytes>, Error> {
    Ok(Full::new(Limited::new(body, MAX_BODY).collect().await?.to_bytes()))
}

/// These headers describe one connection, not the message.
fn remove_hop_by_hop(headers: &mut HeaderMap) {
    for name in [header::CONNECTION, header::TRANSFER_ENCODING, header::UPGRADE, header::TE, header::TRAILER] {
        headers.remove(name);
    }
}

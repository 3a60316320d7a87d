//! The simulator on loopback, for real binaries.

use std::{io, sync::Arc};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_rustls::TlsAcceptor;

use crate::{ConnectionLost, Sim, Vm};

/// A listening server. Dropping the server closes its port and its connections.
#[derive(Debug)]
#[non_exhaustive]
pub struct Server {
    /// The server's URL, without a path.
    pub url: String,
    /// The certificate that clients must trust, in PEM; empty for plain HTTP.
    pub ca: String,
    _task: JoinSet<()>,
}

/// What a server speaks.
#[derive(Clone)]
enum Protocol {
    Http,
    Https(TlsAcceptor),
    /// HTTPS inside a proxy's `CONNECT` tunnel.
    Tunnel(TlsAcceptor),
}

impl Sim {
    /// Serves ARM, the login host and managed identity (at `/msi/token`) over HTTPS.
    pub async fn serve(&self) -> io::Result<Server> {
        let (ca, acceptor) = certificates(&["127.0.0.1"]).map_err(io::Error::other)?;
        let sim = self.clone();
        listen(ca, Protocol::Https(acceptor), move |request| sim.clone().answer(request)).await
    }

    /// Serves a proxy for `HTTPS_PROXY`, through which a program reaches the simulator under the names `hosts`, such as a
    /// registry's. Every tunnel ends in the simulator: nothing is forwarded.
    pub async fn serve_proxy(&self, hosts: &[&str]) -> io::Result<Server> {
        let (ca, acceptor) = certificates(hosts).map_err(io::Error::other)?;
        let sim = self.clone();
        listen(ca, Protocol::Tunnel(acceptor), move |request| sim.clone().answer(request)).await
    }

    /// Serves one VM's instance metadata over HTTP.
    pub async fn serve_metadata(&self, vm: &Vm) -> io::Result<Server> {
        let sim = self.clone();
        let vm = vm.clone();
        let answer =
            move |request| std::future::ready(Ok(sim.state.lock().answer_metadata(&vm, &request).into_response()));
        listen(String::new(), Protocol::Http, answer).await
    }
}

fn certificates(hosts: &[&str]) -> Result<(String, TlsAcceptor), tower::BoxError> {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, format!("arm-sim CA for {}", hosts.join(" ")));
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    let key = KeyPair::generate()?;
    let names: Vec<_> = hosts.iter().map(ToString::to_string).collect();
    let certificate = CertificateParams::new(names)?.signed_by(&key, &authority)?;
    let config = rustls::ServerConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate.der().clone()], key.into())?;
    Ok((authority.pem(), TlsAcceptor::from(Arc::new(config))))
}

async fn listen<A, F>(ca: String, protocol: Protocol, answer: A) -> io::Result<Server>
where
    A: Fn(Request<Bytes>) -> F + Clone + Send + Sync + 'static,
    F: Future<Output = Result<Response<Bytes>, ConnectionLost>> + Send,
{
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let scheme = if matches!(protocol, Protocol::Https(_)) { "https" } else { "http" };
    let url = format!("{scheme}://{}", listener.local_addr()?);
    let service = service_fn(move |request: Request<Incoming>| {
        let answer = answer.clone();
        async move {
            let (head, body) = request.into_parts();
            let body = body.collect().await.map_err(|_| ConnectionLost)?.to_bytes();
            answer(Request::from_parts(head, body)).await.map(|response| response.map(Full::new))
        }
    });
    let mut task = JoinSet::new();
    task.spawn(async move {
        let mut connections = JoinSet::new();
        while let Ok((mut stream, _)) = listener.accept().await {
            while connections.try_join_next().is_some() {}
            let protocol = protocol.clone();
            let service = service.clone();
            connections.spawn(async move {
                stream.set_nodelay(true).ok()?;
                let http = http1::Builder::new();
                if matches!(protocol, Protocol::Tunnel(_)) {
                    accept_tunnel(&mut stream).await.ok()?;
                }
                match protocol {
                    Protocol::Https(tls) | Protocol::Tunnel(tls) => {
                        http.serve_connection(TokioIo::new(tls.accept(stream).await.ok()?), service).await.ok()
                    }
                    Protocol::Http => http.serve_connection(TokioIo::new(stream), service).await.ok(),
                }
            });
        }
    });
    Ok(Server { url, ca, _task: task })
}

/// Reads a `CONNECT` request, and agrees to it.
async fn accept_tunnel(stream: &mut TcpStream) -> io::Result<()> {
    let mut request = Vec::new();
    while !request.ends_with(b"\r\n\r\n") {
        request.push(stream.read_u8().await?);
    }
    stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await
}

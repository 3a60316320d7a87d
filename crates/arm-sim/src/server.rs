//! The simulator on loopback, for real binaries.

use std::{io, sync::Arc};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::{net::TcpListener, task::JoinSet};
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

impl Sim {
    /// Serves ARM, the login host and managed identity (at `/msi/token`) over HTTPS.
    pub async fn serve(&self) -> io::Result<Server> {
        let (ca, acceptor) = certificates().map_err(io::Error::other)?;
        let sim = self.clone();
        listen(ca, Some(acceptor), move |request| sim.clone().answer(request)).await
    }

    /// Serves one VM's instance metadata over HTTP.
    pub async fn serve_metadata(&self, vm: &Vm) -> io::Result<Server> {
        let sim = self.clone();
        let vm = vm.clone();
        let answer =
            move |request| std::future::ready(Ok(sim.state.lock().answer_metadata(&vm, &request).into_response()));
        listen(String::new(), None, answer).await
    }
}

fn certificates() -> Result<(String, TlsAcceptor), tower::BoxError> {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "arm-sim CA");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    let key = KeyPair::generate()?;
    let certificate = CertificateParams::new(["127.0.0.1".to_owned()])?.signed_by(&key, &authority)?;
    let config = rustls::ServerConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate.der().clone()], key.into())?;
    Ok((authority.pem(), TlsAcceptor::from(Arc::new(config))))
}

async fn listen<A, F>(ca: String, tls: Option<TlsAcceptor>, answer: A) -> io::Result<Server>
where
    A: Fn(Request<Bytes>) -> F + Clone + Send + Sync + 'static,
    F: Future<Output = Result<Response<Bytes>, ConnectionLost>> + Send,
{
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("{}://{}", if tls.is_some() { "https" } else { "http" }, listener.local_addr()?);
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
        while let Ok((stream, _)) = listener.accept().await {
            while connections.try_join_next().is_some() {}
            let tls = tls.clone();
            let service = service.clone();
            connections.spawn(async move {
                stream.set_nodelay(true).ok()?;
                let http = http1::Builder::new();
                match tls {
                    Some(tls) => {
                        http.serve_connection(TokioIo::new(tls.accept(stream).await.ok()?), service).await.ok()
                    }
                    None => http.serve_connection(TokioIo::new(stream), service).await.ok(),
                }
            });
        }
    });
    Ok(Server { url, ca, _task: task })
}

//! The HTTPS port: health, readiness, `/configz` and `/metrics`.

mod access;
mod tls;

use std::{
    convert::Infallible,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use clap::Args;
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::pki_types::CertificateDer;
use tokio::{
    net::{TcpListener, TcpStream},
    task::{AbortHandle, JoinSet},
    time::timeout,
};

pub use self::tls::TlsError;
use self::{access::Access, tls::Tls};
use crate::{flags::duration, health::Health, metrics};

const MAX_CONNECTIONS: usize = 128;
const MAX_HEAD_SIZE: usize = 32 << 10;
/// For a handshake, and for the head of the next request.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONNECTION_AGE: Duration = Duration::from_mins(5);

/// How the HTTPS port is served. Its number is a flag of each program.
#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "HTTPS port")]
pub struct ServingFlags {
    /// The address to listen on. 0.0.0.0 means every address, of both families
    #[arg(long, default_value = "0.0.0.0", value_name = "IP")]
    bind_address: IpAddr,
    /// The serving certificate, which is read again when it changes. Without one, a self-signed one is made
    #[arg(long, default_value = "", hide_default_value = true, value_name = "FILE")]
    tls_cert_file: String,
    /// Its private key
    #[arg(long, default_value = "", hide_default_value = true, value_name = "FILE")]
    tls_private_key_file: String,
    /// A folder in which PROGRAM.crt and PROGRAM.key are used if they exist
    #[arg(long, default_value = "", hide_default_value = true, value_name = "FOLDER")]
    cert_dir: String,
    /// VersionTLS12 or VersionTLS13. Older versions are never spoken
    #[arg(long, default_value = "", hide_default_value = true, hide_possible_values = true, value_name = "VERSION",
        value_parser = ["", "VersionTLS10", "VersionTLS11", "VersionTLS12", "VersionTLS13"])]
    tls_min_version: String,
    /// The cipher suites for TLS 1.2, by their IANA names
    #[arg(long, value_delimiter = ',', value_name = "SUITES")]
    tls_cipher_suites: Vec<String>,
    /// The CAs of client certificates. Without it, the cluster's own is looked up
    #[arg(long, default_value = "", hide_default_value = true, value_name = "FILE")]
    client_ca_file: String,
    /// Do not look up the cluster's CA of client certificates
    #[arg(long)]
    authentication_skip_lookup: bool,
    /// How long the review of a token is reused
    #[arg(long, default_value = "10s", value_parser = duration, value_name = "DURATION")]
    authentication_token_webhook_cache_ttl: Duration,
    /// Paths that are open to anyone. One may end in *
    #[arg(long, value_delimiter = ',', default_value = "/healthz,/readyz,/livez", value_name = "PATHS")]
    authorization_always_allow_paths: Vec<String>,
    /// How long a permission is reused
    #[arg(long, default_value = "10s", value_parser = duration, value_name = "DURATION")]
    authorization_webhook_cache_authorized_ttl: Duration,
    /// How long a refusal is reused
    #[arg(long, default_value = "10s", value_parser = duration, value_name = "DURATION")]
    authorization_webhook_cache_unauthorized_ttl: Duration,
}

/// What the HTTPS port serves.
pub struct Site {
    /// The program's name.
    pub program: &'static str,
    /// For the health checks.
    pub health: Health,
    /// The body of `/configz`. It must hold no secret.
    pub configz: serde_json::Value,
    /// For reviews of tokens and permissions.
    pub client: kube::Client,
}

/// Why the port cannot be served.
#[derive(Debug, thiserror::Error)]
pub enum ServingError {
    /// The port cannot be opened.
    #[error("--bind-address, --secure-port: cannot listen on {0}: {1}")]
    Bind(SocketAddr, std::io::Error),
    /// The certificate or the TLS settings cannot be used.
    #[error(transparent)]
    Tls(#[from] TlsError),
}

struct Server {
    site: Site,
    access: Access,
}

impl ServingFlags {
    /// Opens the port, unless it is 0, and serves it for the rest of the process's life.
    pub async fn serve(&self, port: u16, site: Site) -> Result<(), ServingError> {
        if port == 0 {
            return Ok(());
        }
        let tls = Tls::new(self.clone(), site.program)?;
        let address = SocketAddr::new(self.bind_address, port);
        let listener = bind(address).await.map_err(|error| ServingError::Bind(address, error))?;
        tracing::info!(%address, "Serving HTTPS");
        let access = Access::new(self.clone(), site.client.clone());
        tokio::spawn(accept(listener, tls, Arc::new(Server { site, access })));
        Ok(())
    }
}

/// As in Go, the unspecified address means every address of both families, if the machine has IPv6.
async fn bind(address: SocketAddr) -> std::io::Result<TcpListener> {
    if cfg!(unix)
        && address.ip().is_unspecified()
        && let Ok(listener) = TcpListener::bind((Ipv6Addr::UNSPECIFIED, address.port())).await
    {
        return Ok(listener);
    }
    TcpListener::bind(address).await
}

async fn accept(listener: TcpListener, mut tls: Tls, server: Arc<Server>) {
    let mut tasks = JoinSet::new();
    let mut open = std::collections::VecDeque::<AbortHandle>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // The process may be out of file descriptors.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        while tasks.try_join_next().is_some() {}
        open.retain(|connection| !connection.is_finished());
        // The oldest connection is closed, so that idle connections cannot shut the liveness probe out.
        if open.len() >= MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        open.push_back(
            tasks.spawn(timeout(MAX_CONNECTION_AGE, serve_connection(stream, tls.acceptor(), Arc::clone(&server)))),
        );
    }
}

async fn serve_connection(stream: TcpStream, acceptor: tokio_rustls::TlsAcceptor, server: Arc<Server>) -> Option<()> {
    let stream = timeout(IDLE_TIMEOUT, acceptor.accept(stream)).await.ok()?.ok()?;
    let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
    let server = &server;
    let chain = &chain;
    let service = service_fn(|request| async move { Ok::<_, Infallible>(server.answer(&request, chain).await) });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(MAX_HEAD_SIZE);
    http.serve_connection(TokioIo::new(stream), service).await.ok()
}

impl Server {
    async fn answer(&self, request: &Request<Incoming>, chain: &[CertificateDer<'static>]) -> Response<Full<Bytes>> {
        let path = request.uri().path();
        if let Err(status) = self.access.check(path, bearer_token(request), chain).await {
            return refusal(status);
        }
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            return refusal(StatusCode::METHOD_NOT_ALLOWED);
        }
        match path {
            "/healthz" | "/livez" | "/readyz" => match self.site.health.stalled().as_slice() {
                [] => response(StatusCode::OK, "text/plain", "ok".into()),
                stalled => response(
                    StatusCode::INTERNAL_SERVER_ERROR,
                    "text/plain",
                    format!("stalled: {}", stalled.join(", ")),
                ),
            },
            "/metrics" | "/metrics/v2" => response(StatusCode::OK, "text/plain; version=0.0.4", metrics::render()),
            "/configz" => response(StatusCode::OK, "application/json", self.site.configz.to_string()),
            _ => refusal(StatusCode::NOT_FOUND),
        }
    }
}

fn bearer_token(request: &Request<Incoming>) -> Option<&str> {
    let (scheme, token) = request.headers().get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

fn response(status: StatusCode, content_type: &'static str, body: String) -> Response<Full<Bytes>> {
    Response::builder().status(status).header(header::CONTENT_TYPE, content_type).body(body.into()).unwrap_or_default()
}

fn refusal(status: StatusCode) -> Response<Full<Bytes>> {
    response(status, "text/plain", status.to_string())
}

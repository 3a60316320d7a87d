//! The listener. Any caller can delete VMs, so off loopback the listener takes only callers with a client certificate.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tonic::transport::{Certificate, Identity, Server, ServerTlsConfig, server::TcpIncoming};

use crate::{Autoscaler, proto::cloud_provider_server::CloudProviderServer};

const RELOAD_PERIOD: Duration = Duration::from_secs(10);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// The files of mutual TLS, all in PEM. They are read again when they change.
#[derive(Clone, Debug)]
pub struct TlsFiles {
    /// The server's certificate.
    pub certificate: PathBuf,
    /// The certificate's private key.
    pub key: PathBuf,
    /// The CAs that sign the certificates of permitted callers.
    pub client_ca: PathBuf,
}

/// Where and how to listen.
#[derive(Clone, Debug)]
pub struct Listener {
    address: SocketAddr,
    tls: Option<TlsFiles>,
}

/// Why there can be no listener.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ListenerError {
    /// The address does not parse.
    #[error("expected IP:PORT, localhost:PORT or :PORT")]
    Address,
    /// The address is off loopback, and there is no TLS.
    #[error("any caller can delete VMs, so an address off loopback needs a certificate, its key and a client CA")]
    Unprotected,
    /// A file cannot be read.
    #[error("cannot read {}: {}", .0.display(), .1)]
    Unreadable(PathBuf, std::io::Error),
    /// A file is not usable PEM.
    #[error("the certificate, its key or the client CA is not usable PEM")]
    Unusable,
    /// The port cannot be bound.
    #[error("cannot listen on {0}: {1}")]
    Bind(SocketAddr, std::io::Error),
}

/// The contents of the [`TlsFiles`].
#[derive(PartialEq, Eq)]
struct Pems {
    certificate: Vec<u8>,
    key: Vec<u8>,
    client_ca: Vec<u8>,
}

impl Listener {
    /// Checks an address and the files, and listens on nothing yet.
    pub fn new(address: &str, tls: Option<TlsFiles>) -> Result<Self, ListenerError> {
        let address = match address.rsplit_once(':').map(|(host, port)| (host, port.parse::<u16>())) {
            Some(("", Ok(port))) => (Ipv4Addr::UNSPECIFIED, port).into(),
            Some(("localhost", Ok(port))) => (Ipv4Addr::LOCALHOST, port).into(),
            _ => address.parse::<SocketAddr>().map_err(|_| ListenerError::Address)?,
        };
        if tls.is_none() && !address.ip().is_loopback() {
            return Err(ListenerError::Unprotected);
        }
        let listener = Self { address, tls };
        server(listener.read_pems()?.as_ref())?;
        Ok(listener)
    }

    fn read_pems(&self) -> Result<Option<Pems>, ListenerError> {
        let Some(files) = &self.tls else { return Ok(None) };
        let read = |path: &PathBuf| std::fs::read(path).map_err(|error| ListenerError::Unreadable(path.clone(), error));
        Ok(Some(Pems {
            certificate: read(&files.certificate)?,
            key: read(&files.key)?,
            client_ca: read(&files.client_ca)?,
        }))
    }

    /// Serves until the future is dropped, which closes every connection too.
    pub async fn serve(&self, autoscaler: &Autoscaler) {
        loop {
            let pause = match self.serve_until_rotation(autoscaler).await {
                Ok(()) => Duration::from_millis(100),
                Err(error) => {
                    tracing::warn!(%error, "Cannot serve the autoscaler");
                    Duration::from_secs(2)
                }
            };
            sleep(pause).await;
        }
    }

    async fn serve_until_rotation(&self, autoscaler: &Autoscaler) -> Result<(), ListenerError> {
        let pems = self.read_pems()?;
        let router = server(pems.as_ref())?.add_service(CloudProviderServer::new(autoscaler.clone()));
        let incoming = TcpIncoming::bind(self.address)
            .map_err(|error| ListenerError::Bind(self.address, error))?
            .with_nodelay(Some(true));
        let stop = CancellationToken::new();
        let _stop_on_drop = stop.clone().drop_guard();
        let serving = tokio::spawn(router.serve_with_incoming_shutdown(incoming, stop.cancelled_owned()));
        tracing::info!(address = %self.address, mutual_tls = pems.is_some(), "Serving the autoscaler");
        // Files that are half written leave the old ones in use.
        let is_rotated = || self.read_pems().is_ok_and(|new| new != pems && server(new.as_ref()).is_ok());
        while !serving.is_finished() && !is_rotated() {
            sleep(RELOAD_PERIOD).await;
        }
        Ok(())
    }
}

fn server(pems: Option<&Pems>) -> Result<Server, ListenerError> {
    let server = Server::builder()
        .timeout(Duration::from_mins(2))
        .max_concurrent_streams(64)
        .http2_keepalive_interval(Some(Duration::from_mins(1)));
    let Some(Pems { certificate, key, client_ca }) = pems else { return Ok(server) };
    let tls = ServerTlsConfig::new()
        .identity(Identity::from_pem(certificate, key))
        .client_ca_root(Certificate::from_pem(client_ca))
        .timeout(HANDSHAKE_TIMEOUT);
    server.tls_config(tls).map_err(|_| ListenerError::Unusable)
}

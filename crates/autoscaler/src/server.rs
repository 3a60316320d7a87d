//! The listener. Any caller can delete VMs, so off loopback it takes only those with a client certificate.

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

/// The files of mutual TLS, all in PEM. They are read again when they change.
#[derive(Clone, Debug)]
pub struct TlsFiles {
    /// The server's certificate.
    pub certificate: PathBuf,
    /// Its key.
    pub key: PathBuf,
    /// The CAs of those who may call.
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
    /// It would be open to all.
    #[error("any caller can delete VMs, so an address off loopback needs a certificate, its key and a client CA")]
    Unprotected,
    /// A file cannot be read.
    #[error("cannot read {}: {}", .0.display(), .1)]
    Unreadable(PathBuf, std::io::Error),
    /// The files are not what they should be.
    #[error("the certificate, its key or the client CA is not usable PEM")]
    Unusable,
    /// The port cannot be had.
    #[error("cannot listen on {0}: {1}")]
    Bind(SocketAddr, std::io::Error),
}

type Pems = Option<[Vec<u8>; 3]>;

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
        server(&listener.read()?)?;
        Ok(listener)
    }

    fn read(&self) -> Result<Pems, ListenerError> {
        let read = |path: &PathBuf| std::fs::read(path).map_err(|error| ListenerError::Unreadable(path.clone(), error));
        self.tls
            .as_ref()
            .map(|files| Ok([read(&files.certificate)?, read(&files.key)?, read(&files.client_ca)?]))
            .transpose()
    }

    /// Serves for as long as it runs. Dropping it closes every connection too.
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
        let pems = self.read()?;
        let router = server(&pems)?.add_service(CloudProviderServer::new(autoscaler.clone()));
        let incoming = TcpIncoming::bind(self.address)
            .map_err(|error| ListenerError::Bind(self.address, error))?
            .with_nodelay(Some(true));
        let stop = CancellationToken::new();
        let _stop_on_drop = stop.clone().drop_guard();
        let serving = tokio::spawn(router.serve_with_incoming_shutdown(incoming, stop.cancelled_owned()));
        tracing::info!(address = %self.address, mutual_tls = pems.is_some(), "Serving the autoscaler");
        // Files that are half written leave the old ones in use.
        while !serving.is_finished() && !self.read().is_ok_and(|now| now != pems && server(&now).is_ok()) {
            sleep(RELOAD_PERIOD).await;
        }
        Ok(())
    }
}

fn server(pems: &Pems) -> Result<Server, ListenerError> {
    let server = Server::builder()
        .timeout(Duration::from_mins(2))
        .max_concurrent_streams(64)
        .http2_keepalive_interval(Some(Duration::from_mins(1)));
    let Some([certificate, key, client_ca]) = pems else { return Ok(server) };
    let tls = ServerTlsConfig::new()
        .identity(Identity::from_pem(certificate, key))
        .client_ca_root(Certificate::from_pem(client_ca))
        .timeout(RELOAD_PERIOD);
    server.tls_config(tls).map_err(|_| ListenerError::Unusable)
}

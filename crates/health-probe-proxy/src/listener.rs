//! The port that probes come to.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;

const BACKLOG: i32 = 128;

/// Whether a second process may listen on the same port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortSharing {
    /// A second listener fails to start.
    Exclusive,
    /// Another process of the same user may listen too (`SO_REUSEPORT`). So an upgrade can start the new process before it
    /// stops the old one, and no probe finds the port closed.
    WithSuccessor,
}

/// The port cannot be opened.
#[derive(Debug, thiserror::Error)]
#[error("cannot listen for health probes on port {port}: {source}")]
pub struct ListenError {
    port: u16,
    source: io::Error,
}

/// Listens on every address of the host, of both families. It must be called within a Tokio runtime.
pub fn listen(port: u16, sharing: PortSharing) -> Result<TcpListener, ListenError> {
    let outcome = match bind(Ipv6Addr::UNSPECIFIED.into(), port, sharing) {
        // The host has IPv6 turned off.
        Err(error) if error.kind() != io::ErrorKind::AddrInUse => bind(Ipv4Addr::UNSPECIFIED.into(), port, sharing),
        outcome => outcome,
    };
    outcome.map_err(|source| ListenError { port, source })
}

fn bind(ip: IpAddr, port: u16, sharing: PortSharing) -> io::Result<TcpListener> {
    let address = SocketAddr::new(ip, port);
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if ip.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(sharing == PortSharing::WithSuccessor)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

//! Answers a load balancer's HTTP health probes by asking kube-proxy.
//!
//! Standing between the two allows what kube-proxy cannot do: accept the PROXY header that Azure puts before probes once a
//! private link service uses that protocol, and fail the probe while the Node is draining. The node manager uses both, and
//! the program `health-probe-proxy` only the first. This crate knows neither Kubernetes' API nor Azure's.

mod forward;
mod listener;
pub mod proxy_header;
mod server;

pub use crate::{
    listener::{ListenError, PortSharing, listen},
    server::serve,
};

/// The port of kube-proxy's `/healthz`, unless it is configured otherwise.
pub const KUBE_PROXY_PORT: u16 = 10256;

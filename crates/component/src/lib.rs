//! What makes a program a Kubernetes component: flags, logs, clients, watches, events, the Lease and the HTTPS port.
//!
//! It knows nothing of Azure. It serves this project's two programs, and is not meant for others to link.

pub mod clients;
pub mod clock;
pub mod events;
pub mod fence;
pub mod flags;
pub mod health;
pub mod labels;
pub mod lease;
pub mod logs;
pub mod metrics;
pub mod node;
pub mod process;
pub mod serving;
pub mod watch;

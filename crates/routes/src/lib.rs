//! Pod networking: which range each Node gets ([`ipam`]), and the routes that lead to it ([`table`]).
//!
//! It knows no Kubernetes client. The caller tells it about Nodes, and tells the Nodes what came of it.

mod cidr;
pub mod ipam;
pub mod table;

pub use cidr::{Cidrs, CidrsError};

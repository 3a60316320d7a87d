//! Pod networking: which range each Node gets ([`ipam`]), and the routes that lead to it ([`table`]).
//!
//! This crate has no Kubernetes client. The caller describes the Nodes, and writes the results back to them.

mod cidr;
pub mod ipam;
pub mod table;

pub use cidr::{Cidrs, CidrsError};

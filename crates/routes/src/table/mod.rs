//! The route table: a pure [`plan`], a [`guard`] that checks each write, and the [`Writer`] that sends it.
//!
//! A route has no tags, and clusters can share a table. So a route that matches no Node may be another cluster's, or that
//! of a Node which has yet to register again, and it is removed only with [`Evidence`].

mod absence;
mod capacity;
mod cluster;
mod evidence;
pub mod guard;
mod name;
mod plan;
mod tags;
mod unused_addresses;
mod writer;

pub use self::{
    cluster::{ClusterState, DeletedNode, NodeRoutes, Nodes},
    evidence::{Evidence, Removal},
    plan::{Obstacle, Plan, Route, plan},
    unused_addresses::{AddressSearch, UnusedAddress},
    writer::{SyncError, Synced, Table, Writer},
};

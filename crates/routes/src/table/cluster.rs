//! What the caller knows of the cluster. The planner and the guard both start from this.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;

use super::UnusedAddress;

/// Nodes by name.
pub type Nodes = BTreeMap<String, NodeRoutes>;

/// The facts that decide which routes are wanted, and which may be removed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClusterState {
    /// Every Node that exists now.
    pub nodes: Nodes,
    /// The Nodes whose deletion was seen, and whose routes may still exist.
    pub deleted_nodes: Vec<DeletedNode>,
    /// Next hops that no VM has any more.
    pub unused_addresses: Vec<UnusedAddress>,
    /// Whether some Node has been told that it is routed, which shows that the table has existed.
    pub has_had_routes: bool,
}

/// What one Node needs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeRoutes {
    /// The Node's pod ranges.
    pub ranges: Vec<IpNet>,
    /// The addresses of the VM's primary NIC. While they are unknown, the Node's routes stay as they are.
    pub addresses: Option<Vec<IpAddr>>,
}

impl NodeRoutes {
    /// A Node with these ranges and, if they are known, these addresses.
    pub fn new(ranges: Vec<IpNet>, addresses: Option<Vec<IpAddr>>) -> Self {
        Self { ranges, addresses }
    }
}

/// A Node as it was when the API server reported its deletion.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeletedNode {
    /// The name that the Node had.
    pub name: String,
    /// The pod ranges that the Node had.
    pub ranges: Vec<IpNet>,
}

//! The guard: checks one proposed write against Azure's documents and what the Services ask for.
//!
//! Each check compares the resource as it is with the resource as it would be, and looks only at what differs. What is
//! wrong already is no reason to refuse a write. Where the documents leave a doubt, the write is allowed, since a false
//! refusal stops a Service.

mod backend_pool;
mod index;
mod input;
mod load_balancer;
mod needs;
mod nsg;
pub(crate) mod ownership;
mod private_link;
mod public_ip;
mod refusal;

use std::cell::OnceCell;

use azure_ccm_arm::{
    ResourceId,
    network::{LoadBalancer, Pool, PrivateLinkService, PublicIp, SecurityGroup},
};

use self::index::Indexes;
pub use self::{
    input::{
        Cluster, Configuration, Evidence, Gateway, Node, PoolType, Port, PrivateLink, Service, ServiceState,
        SourceRules,
    },
    refusal::{Refusal, Violation},
};
use crate::{Documents, sources::AddressSpace};

/// A network write that is about to be sent.
#[derive(Clone, Copy, Debug)]
pub enum Write<'w> {
    /// Makes or replaces the load balancer with this id.
    PutLoadBalancer(&'w ResourceId, &'w LoadBalancer),
    /// Deletes a load balancer with all its parts.
    DeleteLoadBalancer(&'w ResourceId),
    /// Makes or replaces the backend pool with this id.
    PutBackendPool(&'w ResourceId, &'w Pool),
    /// Deletes a backend pool.
    DeleteBackendPool(&'w ResourceId),
    /// Takes VMs, or the models of scale sets, out of a NIC-based pool.
    LeaveBackendPool {
        /// The pool's id.
        pool: &'w ResourceId,
        /// The ids of the VMs and scale sets.
        members: &'w [ResourceId],
    },
    /// Makes or replaces the public IP with this id.
    PutPublicIp(&'w ResourceId, &'w PublicIp),
    /// Deletes a public IP.
    DeletePublicIp(&'w ResourceId),
    /// Replaces the cluster's NSG.
    PutNsg(&'w SecurityGroup),
    /// Makes or replaces the private link service with this id.
    PutPrivateLinkService(&'w ResourceId, &'w PrivateLinkService),
    /// Deletes a private link service, with its connections.
    DeletePrivateLinkService(&'w ResourceId),
}

/// Checks writes against one state of the cluster. It builds each index when a check first needs it, so making one
/// costs nothing, and one guard is cheaper than several for writes that start together.
pub struct Guard<'a> {
    cluster: &'a Cluster,
    documents: &'a Documents<'a>,
    services: &'a [&'a Service],
    nodes: &'a [Node],
    evidence: &'a Evidence,
    indexes: Indexes<'a>,
    space: OnceCell<AddressSpace>,
}

impl<'a> Guard<'a> {
    /// `documents` must be those that the writes were planned from, and `services` must be all that the controller
    /// handles: the parts of a Service that is left out count as orphans.
    pub fn new(
        cluster: &'a Cluster,
        documents: &'a Documents<'a>,
        services: &'a [&'a Service],
        nodes: &'a [Node],
        evidence: &'a Evidence,
    ) -> Self {
        Self { cluster, documents, services, nodes, evidence, indexes: Indexes::default(), space: OnceCell::new() }
    }

    /// Refuses a write that would lose or open something that nobody asked to lose or open.
    pub fn check(&self, write: Write<'_>) -> Result<(), Refusal> {
        match write {
            Write::PutLoadBalancer(id, document) => load_balancer::check_put(self, id, document),
            Write::DeleteLoadBalancer(id) => load_balancer::check_delete(self, id),
            Write::PutBackendPool(id, document) => backend_pool::check_write(self, id, Some(document)),
            Write::DeleteBackendPool(id) => backend_pool::check_write(self, id, None),
            Write::LeaveBackendPool { pool, members } => backend_pool::check_leave(self, pool, members),
            Write::PutPublicIp(id, document) => public_ip::check_put(self, id, document),
            Write::DeletePublicIp(id) => public_ip::check_delete(self, id),
            Write::PutNsg(document) => nsg::check_put(self, document),
            Write::PutPrivateLinkService(id, document) => private_link::check_put(self, id, document),
            Write::DeletePrivateLinkService(id) => private_link::check_delete(self, id),
        }
    }

    fn space(&self) -> &AddressSpace {
        self.space.get_or_init(|| AddressSpace::new(self.documents.subnet_prefixes()))
    }

    fn require_our_load_balancer(&self, id: &ResourceId) -> Result<(), Refusal> {
        if self.cluster.load_balancers.contains(id) {
            return Ok(());
        }
        Err(Violation::NotOurs.because(format!("load balancer {} is not one of the cluster's", id.name())))
    }
}

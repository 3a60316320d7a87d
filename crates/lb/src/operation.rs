//! The writes that a plan is made of.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use azure_ccm_arm::{
    Name, Precondition, ResourceId,
    network::{LoadBalancer, Pool, PrivateLinkService, PublicIp, SecurityGroup, Subnet},
};

use crate::{
    Pending, Uid,
    actual::Query,
    diff::{load_balancer::LoadBalancerBatch, nsg::NsgBatch},
    evidence::ReleasedPublicIp,
    settings::LbId,
};

#[derive(Clone, Debug)]
pub(crate) struct Operation {
    /// The resource that is written, or whose part is. It has one operation at a time, and is read after each.
    pub(crate) resource: Query,
    pub(crate) kind: OperationKind,
    pub(crate) action: Action,
    /// The Services whose own parts the operation changes.
    pub(crate) services: Vec<Requester>,
    /// Other Services that are to be told if it fails.
    pub(crate) waiters: Vec<Uid>,
    pub(crate) urgency: Urgency,
    /// A load balancer that Azure refuses to write while the operation runs.
    pub(crate) blocks: Option<LbId>,
    /// Set if the operation only mends differences that carry no traffic, and is not a batch of Services' changes.
    pub(crate) cosmetic: Option<Fingerprint>,
}

/// A Service that needs an operation.
#[derive(Clone, Debug)]
pub(crate) struct Requester {
    pub(crate) uid: Uid,
    /// What the Service waits for until the operation has ended.
    pub(crate) pending: Pending,
    /// Set if the Service's part of a batch only mends differences that carry no traffic.
    pub(crate) cosmetic: Option<Fingerprint>,
}

/// What a write is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum OperationKind {
    /// Creates a public IP.
    CreatePublicIp,
    /// Changes a public IP.
    UpdatePublicIp,
    /// Removes a managed public IP's ownership tags, in place of deleting the public IP.
    RetainPublicIp,
    /// Deletes a public IP.
    DeletePublicIp,
    /// Creates a load balancer, or changes its frontends, rules and probes.
    WriteLoadBalancer,
    /// Deletes a load balancer.
    DeleteLoadBalancer,
    /// Sets the addresses in a pool of all Nodes.
    WriteClusterPool,
    /// Sets the addresses in a Local Service's own pool.
    WriteLocalPool,
    /// Turns a NIC-based pool into an IP-based one.
    MigratePool,
    /// Has machines and scale set models join or leave NIC-based pools.
    WriteMembers,
    /// Changes the NSG's rules.
    WriteNsg,
    /// Turns off a subnet's policies for private link services.
    WriteSubnet,
    /// Creates or changes a private link service.
    WritePrivateLink,
    /// Deletes a private link service, or its connections.
    DeletePrivateLink,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    /// Traffic is being lost.
    Urgent,
    #[default]
    Normal,
    /// Nobody is waiting.
    Background,
}

#[derive(Clone, Debug)]
pub(crate) enum Action {
    Send(Request),
    /// One write for many Services, of which any can be left out.
    LoadBalancerBatch(LoadBalancerBatch),
    NsgBatch(NsgBatch),
}

/// A write with all choices made.
#[derive(Clone, Debug)]
pub(crate) enum Request {
    PutPublicIp(Arc<PublicIp>),
    DeletePublicIp(ReleasedPublicIp),
    /// `base` is the document that `body` was made from.
    PutLoadBalancer {
        body: Arc<LoadBalancer>,
        base: Option<Arc<LoadBalancer>>,
    },
    DeleteLoadBalancer(Arc<LoadBalancer>),
    /// The precondition is on the load balancer's ETag, which its pools share. `nodes` are those that join or leave.
    PutPool {
        id: ResourceId,
        body: Arc<Pool>,
        precondition: Precondition,
        nodes: Arc<[Arc<str>]>,
    },
    MigratePool {
        load_balancer: ResourceId,
        pool: Name,
    },
    PutNsg(Arc<SecurityGroup>),
    PutSubnet {
        id: ResourceId,
        body: Arc<Subnet>,
    },
    PutPrivateLink(Arc<PrivateLinkService>),
    DeletePrivateLink(Arc<PrivateLinkService>),
}

/// Stands for a set of fields and the values that we want in them. Azure may drop or rewrite a field, and this is how a
/// difference that was written before is recognised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Fingerprint(u64);

impl Fingerprint {
    pub(crate) fn of(wanted: &impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        wanted.hash(&mut hasher);
        Self(hasher.finish())
    }
}

impl OperationKind {
    pub(crate) fn is_deletion(self) -> bool {
        matches!(self, Self::DeletePublicIp | Self::DeleteLoadBalancer | Self::DeletePrivateLink)
    }
}

impl Requester {
    pub(crate) fn new(uid: &Uid, pending: Pending) -> Self {
        Self { uid: uid.clone(), pending, cosmetic: None }
    }
}

impl Operation {
    pub(crate) fn new(resource: Query, kind: OperationKind, action: Action, services: Vec<Requester>) -> Self {
        Self {
            resource,
            kind,
            action,
            services,
            waiters: Vec::new(),
            urgency: Urgency::Normal,
            blocks: None,
            cosmetic: None,
        }
    }

    pub(crate) fn send(resource: Query, kind: OperationKind, request: Request, services: Vec<Requester>) -> Self {
        Self::new(resource, kind, Action::Send(request), services)
    }

    /// Whether any of the Services' parts can be left out.
    pub(crate) fn is_batch(&self) -> bool {
        !matches!(self.action, Action::Send(_))
    }

    pub(crate) fn creates_load_balancer(&self) -> bool {
        matches!(&self.action, Action::LoadBalancerBatch(batch) if !batch.exists())
    }

    /// The Services to tell of a failure.
    pub(crate) fn affected(&self) -> impl Iterator<Item = &Uid> {
        self.services.iter().map(|service| &service.uid).chain(&self.waiters)
    }
}

impl Request {
    /// The resource that the request is sent to.
    pub(crate) fn id(&self) -> &ResourceId {
        match self {
            Self::PutPublicIp(body) => &body.id,
            Self::DeletePublicIp(released) => &released.document().id,
            Self::PutLoadBalancer { body, .. } | Self::DeleteLoadBalancer(body) => &body.id,
            Self::PutPool { id, .. } | Self::PutSubnet { id, .. } | Self::MigratePool { load_balancer: id, .. } => id,
            Self::PutNsg(body) => &body.id,
            Self::PutPrivateLink(body) | Self::DeletePrivateLink(body) => &body.id,
        }
    }
}

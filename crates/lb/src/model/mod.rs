//! What one Service is to have in Azure.
//!
//! A `ServiceSpec` says what the user asked for. A [`ServiceModel`] says what that comes to, given what Azure holds and what
//! other Services have: which load balancer, which public IP, which frontend and which pool. `resolve` makes one, or says why
//! it cannot.

mod additional;
mod allocations;
mod frontend;
mod gateway;
mod placement;
mod pool;
mod private_ip;
mod private_link;
mod public_ip;
mod successor;
mod unread_rules;

use std::{net::IpAddr, sync::Arc};

use azure_ccm_arm::{GroupId, Name, ResourceId, network::Family};
use serde::Serialize;

pub(crate) use self::{
    allocations::{Allocations, Capacity, HeldUp},
    placement::eligible_load_balancers,
    pool::{is_local_pool_of, must_stay, needs_vm_addresses},
    private_ip::subnet,
    private_link::{is_ours as is_our_private_link, unlisted_group as unlisted_private_link_group},
    successor::{is_first_user, predecessors_by_public_ip, was_made_for_namesake},
};
pub use crate::spec::{NsgPort, NsgSource, ProbeSpec, RuleSpec, SecurityRuleSpec, SourceRules};
use crate::{
    Pending, Warning,
    actual::{FrontendIp, Listing, Query},
    history::ServiceRecord,
    inputs::Inputs,
    problem::Problem,
    settings::LbId,
    spec::{FamilySpec, FrontendIpSource, PrivateLinkSpec, PublicIpOptions, ServiceSpec},
};

/// All that one Service is to have in Azure.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ServiceModel {
    /// The id of the Service's load balancer.
    pub load_balancer: ResourceId,
    /// One for each address family, in the order of `spec.ipFamilies`.
    pub frontends: Vec<FrontendModel>,
    /// Who is admitted.
    pub nsg_rules: Arc<SourceRules>,
    /// Addresses that are only published and opened in the NSG.
    pub additional_addresses: Vec<IpAddr>,
    /// The private link service, if the Service asks for one.
    pub private_link: Option<PrivateLinkModel>,
    /// The name prefixes of Services that are gone, and whose rules on these frontends the Service takes over.
    pub predecessors: Vec<Name>,
    #[serde(skip)]
    pub(crate) lb: LbId,
    #[serde(skip)]
    pub(crate) public_ip_options: PublicIpOptions,
    #[serde(skip)]
    pub(crate) warnings: Vec<Warning>,
}

/// One address of a Service, with the rules on it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct FrontendModel {
    /// The frontend's name. One that Services share keeps the name of the first.
    pub name: Name,
    /// The address family.
    pub family: Family,
    /// Where the address comes from.
    pub source: FrontendAddress,
    /// `None` until Azure has chosen the address.
    pub address: Option<IpAddr>,
    /// Whether the Service names this address or public IP.
    pub is_pinned: bool,
    /// Whether the load balancer has this frontend already.
    pub exists: bool,
    /// The frontend of the Gateway Load Balancer that traffic passes first.
    pub gateway: Option<ResourceId>,
    /// The pool that the rules send traffic to.
    pub pool: PoolSpec,
    /// A pool that the rules move to once it has its members.
    pub next_pool: Option<PoolSpec>,
    /// The rules, each with its probe.
    pub rules: Arc<[RuleSpec]>,
}

/// Where a frontend has its address from.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum FrontendAddress {
    /// A public IP.
    Public(PublicIpModel),
    /// A subnet of the cluster's virtual network.
    Private(PrivateIpModel),
}

/// The public IP of a frontend.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct PublicIpModel {
    /// The public IP's id.
    pub id: ResourceId,
    /// The public IP prefix that a new address is drawn from.
    pub ip_prefix: Option<ResourceId>,
    /// The zones of a public IP that is still to be made.
    pub zones: Vec<String>,
    /// A public IP to make with other IP tags. The frontend moves to it once Azure has accepted those.
    pub replacement: Option<ResourceId>,
    /// A Service with `azure-pip-retain` has left the address, and its request stands in a tag.
    #[serde(skip)]
    pub has_request_to_retain: bool,
    #[serde(skip)]
    pub(crate) are_ip_tags_rewritten: bool,
    /// The public IP has the alternate name, and a failure has ended the move back to the usual one.
    #[serde(skip)]
    pub(crate) is_kept_alternate: bool,
    /// See [`crate::evidence::is_users_own`].
    #[serde(skip)]
    pub(crate) is_users_own: bool,
}

/// The private address of a frontend.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct PrivateIpModel {
    /// The subnet's id.
    pub subnet: ResourceId,
    /// The zones of a frontend that is still to be made.
    pub zones: Vec<String>,
}

/// A backend pool.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[non_exhaustive]
pub struct PoolSpec {
    /// The pool's name.
    pub name: Name,
    /// The family of the members.
    pub family: Family,
    /// Which Nodes are members.
    pub members: PoolMembers,
}

/// Which Nodes are in a pool.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum PoolMembers {
    /// Every Node that is behind the load balancer.
    Nodes,
    /// The Nodes that have endpoints of the Service with this `namespace/name`.
    Endpoints(Name),
}

/// The private link service on a Service's IPv4 frontend.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct PrivateLinkModel {
    /// The private link service's id.
    pub id: ResourceId,
    /// The id of the frontend that it is on.
    pub frontend: ResourceId,
    /// Whether this Service's annotations set it up. If not, the Service only shares it.
    pub is_owner: bool,
    pub(crate) spec: PrivateLinkSpec,
}

/// Why a Service has no model. It keeps what it has meanwhile.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Blocked {
    NeedsFinalizer,
    NeedsNamespace,
    Unread(Query),
    Frozen {
        problem: Problem,
        /// What the problem was found in, if a change there can end it.
        recheck: Option<Query>,
    },
}

impl From<Problem> for Blocked {
    fn from(problem: Problem) -> Self {
        Self::Frozen { problem, recheck: None }
    }
}

impl Blocked {
    pub(crate) fn found_in(query: Query, problem: Problem) -> Self {
        Self::Frozen { problem, recheck: Some(query) }
    }

    pub(crate) fn pending(&self) -> Option<Pending> {
        match self {
            Self::NeedsFinalizer => Some(Pending::Finalizer),
            Self::NeedsNamespace => Some(Pending::Namespace),
            Self::Unread(_) => Some(Pending::Read),
            Self::Frozen { .. } => None,
        }
    }
}

impl ServiceModel {
    /// The addresses for the Service's status. `None` until Azure has chosen them all.
    pub fn ingress(&self) -> Option<Vec<IpAddr>> {
        let own = self.frontends.iter().map(|frontend| frontend.address);
        own.chain(self.additional_addresses.iter().copied().map(Some)).collect()
    }

    pub(crate) fn public_ips(&self) -> impl Iterator<Item = (&FrontendModel, &PublicIpModel)> {
        self.frontends.iter().filter_map(|frontend| match &frontend.source {
            FrontendAddress::Public(public_ip) => Some((frontend, public_ip)),
            FrontendAddress::Private(_) => None,
        })
    }

    pub(crate) fn pools(&self) -> impl Iterator<Item = &PoolSpec> {
        self.frontends.iter().flat_map(|frontend| [&frontend.pool].into_iter().chain(&frontend.next_pool))
    }
}

impl FrontendModel {
    /// Whether the frontend has a managed public IP that the Service does not pin.
    pub(crate) fn has_managed_public_ip(&self) -> bool {
        !self.is_pinned && matches!(&self.source, FrontendAddress::Public(public_ip) if !public_ip.is_users_own)
    }

    /// `None` for a private address that Azure has yet to choose.
    pub(crate) fn ip(&self) -> Option<FrontendIp> {
        match &self.source {
            FrontendAddress::Public(public_ip) => Some(FrontendIp::Public(public_ip.id.clone())),
            FrontendAddress::Private(_) => self.address.map(FrontendIp::Private),
        }
    }
}

/// One family's address, before the Service has a load balancer.
struct ResolvedAddress<'a> {
    spec: &'a FamilySpec,
    source: FrontendAddress,
    address: Option<IpAddr>,
    /// The frontend that has the address now.
    existing: Option<(LbId, Name)>,
}

impl ResolvedAddress<'_> {
    fn ip(&self) -> Option<FrontendIp> {
        match &self.source {
            FrontendAddress::Public(public_ip) => Some(FrontendIp::Public(public_ip.id.clone())),
            FrontendAddress::Private(_) => self.address.map(FrontendIp::Private),
        }
    }
}

/// Works out the model of one Service, and notes in `allocations` what that takes. Services that may want the same thing
/// must be resolved with the same `allocations`, the one with the better claim first.
pub(crate) fn resolve(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    spec: &ServiceSpec,
    allocations: &mut Allocations<'_>,
) -> Result<ServiceModel, Blocked> {
    require_unambiguous_kind(inputs, record, spec)?;
    require_nsg(inputs, spec)?;
    let mut warnings = Vec::new();
    let mut addresses = Vec::new();
    for family in &spec.families {
        let address = match &family.ip_source {
            FrontendIpSource::Private(source) => private_ip::resolve(inputs, record, family, source)?,
            FrontendIpSource::Public(source) => {
                public_ip::resolve(inputs, record, spec, family, source, &addresses, &mut warnings)?
            }
        };
        addresses.push(address);
    }
    let predecessors = successor::predecessors(inputs, record, &addresses);
    let lb = placement::choose(inputs, record, spec, &addresses, &predecessors, allocations)?;
    let mut frontends = frontend::assign(inputs, record, lb, addresses, &predecessors, allocations)?;
    for frontend in &mut frontends {
        frontend.gateway = gateway::resolve(inputs, record, &spec.gateway, frontend, allocations)?;
    }
    let mut model = ServiceModel {
        load_balancer: inputs.settings.load_balancer_id(lb).clone(),
        frontends,
        nsg_rules: Arc::clone(&spec.source_rules),
        additional_addresses: spec.additional_addresses.clone(),
        private_link: None,
        predecessors,
        lb,
        public_ip_options: spec.public_ip.clone(),
        warnings,
    };
    additional::check(inputs, record, &model, allocations)?;
    unread_rules::check(inputs, record, &model, allocations)?;
    public_ip::check_dns_label(inputs, record, &model, allocations)?;
    model.private_link = private_link::resolve(inputs, record, spec, &model, allocations)?;
    allocations.grant(inputs, record, &model)?;
    Ok(model)
}

/// Upstream serves `internal: "True"` in public. Moving such a Service would cost it its address.
fn require_unambiguous_kind(inputs: &Inputs<'_>, record: &ServiceRecord, spec: &ServiceSpec) -> Result<(), Problem> {
    let Some(spelling) = &spec.doubtful_internal_spelling else { return Ok(()) };
    let mut public = inputs.azure.load_balancers().iter().filter(|index| !index.lb.internal);
    if public.any(|index| index.has_parts_of(&record.parsed.name_prefix)) {
        return Err(Problem::AmbiguouslyInternal(spelling.clone()));
    }
    Ok(())
}

fn require_nsg(inputs: &Inputs<'_>, spec: &ServiceSpec) -> Result<(), Blocked> {
    if !spec.source_rules.needs_nsg() || inputs.azure.nsg().is_some() {
        return Ok(());
    }
    match inputs.settings.nsg() {
        Some(id) => Err(Blocked::found_in(Query::Nsg, Problem::Missing(id.clone()))),
        None => Err(Problem::Unconfigured("securityGroupName").into()),
    }
}

/// `query` is the list of `group`.
pub(crate) fn require_listed(listing: Option<&Listing>, group: &GroupId, query: Query) -> Result<(), Blocked> {
    match listing {
        None => Err(Blocked::Unread(query)),
        Some(Listing::Listed | Listing::ListedEarly) => Ok(()),
        Some(Listing::MissingGroup) => Err(Blocked::found_in(query, Problem::MissingGroup(group.clone()))),
        Some(Listing::Forbidden(why)) => {
            Err(Blocked::found_in(query, Problem::ForbiddenGroup(group.clone(), why.clone())))
        }
    }
}

/// The zones of a new address: all of the region's.
fn zones(inputs: &Inputs<'_>) -> Result<Vec<String>, Blocked> {
    if inputs.settings.edge_zone.is_some() || !inputs.settings.capabilities.zones {
        return Ok(Vec::new());
    }
    inputs.azure.zones.clone().ok_or(Blocked::Unread(Query::Zones))
}

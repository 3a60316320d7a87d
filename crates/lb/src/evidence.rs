//! The evidence that a removal needs.
//!
//! The fields of these types are private, and each constructor is a check. Without a value of its type, no operation can delete
//! a public IP, take a member out of a pool, or release an NSG entry or rule. What a Service's own ports admit is rewritten
//! without evidence, since that is what the Service asks for.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use azure_ccm_arm::{Name, ResourceId, network::PublicIp};
use azure_ccm_vmset::PoolTarget;

use crate::{
    Node, Orphan, Settings,
    actual::{AddressUse, AzureState, NsgIndex, address_of},
    history::ServiceRecord,
    names,
    node::{Membership, Nodes},
    spec, tags,
};

/// If a public IP is one that we or upstream made for this cluster: the Services that its tag names.
///
/// Tags alone do not show that, since old releases of upstream also tagged users' own addresses.
pub(crate) fn managed_for(settings: &Settings, public_ip: &PublicIp) -> Option<Vec<Name>> {
    if tags::names_cluster(public_ip, &settings.cluster) == Some(false) {
        return None;
    }
    names::prefix_in_public_ip(&public_ip.name, &settings.cluster)?;
    Some(tags::services(public_ip)).filter(|services| !services.is_empty())
}

/// Whether a public IP exists and is not managed. One that was retained is the user's, although it keeps its generated name.
pub(crate) fn is_users_own(settings: &Settings, azure: &AzureState, public_ip: &ResourceId) -> bool {
    azure.public_ips.get(public_ip).is_some_and(|actual| managed_for(settings, actual).is_none())
}

/// Whether a public IP in state `Failed` is ours to write again. A user's own is not, unless it was retained: the write that
/// handed it over may be the one that failed.
pub(crate) fn may_repair(settings: &Settings, public_ip: &PublicIp) -> bool {
    managed_for(settings, public_ip).is_some() || tags::RETAINED_FROM.read(public_ip).is_some()
}

/// Whether a public IP has a name that is generated for some Service of this cluster.
pub(crate) fn has_generated_name(settings: &Settings, public_ip: &ResourceId) -> bool {
    names::prefix_in_public_ip(&public_ip.name(), &settings.cluster).is_some()
}

/// Whether a public IP has the name that is generated for this very Service.
pub(crate) fn is_named_after(settings: &Settings, public_ip: &Name, service_prefix: &Name) -> bool {
    names::prefix_in_public_ip(public_ip, &settings.cluster)
        .is_some_and(|part| service_prefix.starts_with(part.as_str()))
}

/// A public IP that may be deleted.
#[derive(Clone, Debug)]
pub(crate) struct ReleasedPublicIp(Arc<PublicIp>);

impl ReleasedPublicIp {
    /// For a public IP that `record`'s Service does not want now, and that no other Service uses.
    pub(crate) fn check(
        settings: &Settings,
        azure: &AzureState,
        public_ip: &Arc<PublicIp>,
        record: &ServiceRecord,
    ) -> Option<Self> {
        let parsed = &record.parsed;
        if !managed_for(settings, public_ip)?.contains(&parsed.key) {
            return None;
        }
        // The first releases of upstream set no cluster tag. Then only the Service's own UID in the name will do.
        let has_cluster_tag = tags::names_cluster(public_ip, &settings.cluster).is_some();
        if !has_cluster_tag && !is_named_after(settings, &public_ip.name, &parsed.name_prefix) {
            return None;
        }
        let is_attached =
            azure.frontend_with_public_ip(&public_ip.id).is_some() || azure.outside_user(public_ip).is_some();
        (!is_attached && is_given_up(public_ip, record)).then(|| Self(Arc::clone(public_ip)))
    }

    /// For an orphan that `prune` was told to delete, once no frontend has it.
    pub(crate) fn pruned(azure: &AzureState, orphan: &Orphan) -> Option<Self> {
        let public_ip = azure.public_ips.collection().document(&orphan.id)?;
        let is_attached = azure.frontend_with_public_ip(&orphan.id).is_some();
        (!is_attached).then(|| Self(Arc::clone(public_ip)))
    }

    pub(crate) fn document(&self) -> &PublicIp {
        &self.0
    }
}

/// Whether a Service that does not want a public IP has given it up. A public IP that upstream left behind shows none
/// of these signs.
pub(crate) fn is_given_up(public_ip: &PublicIp, record: &ServiceRecord) -> bool {
    let ServiceRecord { parsed, history } = record;
    parsed.is_deleting()
        || parsed.has_published(address_of(public_ip))
        || address_of(public_ip).is_some_and(|address| history.recent.frontend_addresses.contains(&address))
        || history.former_public_ips().any(|id| *id == public_ip.id)
        || parsed.managed_ids().any(|(_, ids)| ids.alternate == public_ip.id)
}

/// The addresses of this cluster's VMs whose Nodes have gone unseen: those that a new list of Nodes lacked, and those that are
/// in the cluster's backend pools without a Node.
pub(crate) fn former_nodes(azure: &AzureState, nodes: &Nodes) -> BTreeSet<IpAddr> {
    let of_members = azure.address_use.iter().filter(|(_, state)| **state == AddressUse::OfMember);
    let of_members = of_members.map(|(address, _)| *address).filter(|address| !nodes.has_address(*address));
    nodes.unlisted().chain(of_members).collect()
}

/// Destinations and ports of NSG entries that are tied to a Service of this cluster.
#[derive(Clone, Debug)]
pub(crate) struct NsgTie {
    destinations: Arc<[IpAddr]>,
    /// `None` is every port.
    ports: Option<Arc<BTreeSet<u16>>>,
}

impl NsgTie {
    /// An address that the Service has or had. It is tied on every port if nothing but this cluster's load balancers can be
    /// behind it, and else on the Service's own `ports`.
    pub(crate) fn to_address(
        azure: &AzureState,
        address: IpAddr,
        may_be_shared: bool,
        ports: &Arc<BTreeSet<u16>>,
    ) -> Self {
        let mut public_ips = azure.public_ips.with_address(address).peekable();
        let is_ours_alone = if may_be_shared {
            false
        } else if public_ips.peek().is_some() {
            public_ips.all(|public_ip| azure.outside_user(public_ip).is_none())
        } else {
            !spec::is_public(address)
        };
        Self { destinations: Arc::new([address]), ports: (!is_ours_alone).then(|| Arc::clone(ports)) }
    }

    /// The addresses among `candidates` that this cluster's Nodes have, or were seen to give up.
    pub(crate) fn to_nodes(nodes: &Nodes, candidates: impl Iterator<Item = IpAddr>) -> Self {
        let of_nodes = candidates.filter(|address| nodes.has_address(*address) || nodes.was_given_up(*address));
        Self { destinations: of_nodes.collect(), ports: None }
    }

    /// The Service's `ports` on those `candidates` that no VM has any more: Nodes that went while no process watched.
    pub(crate) fn to_vacant(azure: &AzureState, candidates: &[IpAddr], ports: &Arc<BTreeSet<u16>>) -> Self {
        let vacant = candidates.iter().filter(|address| azure.address_use.get(address) == Some(&AddressUse::Vacant));
        Self { destinations: vacant.copied().collect(), ports: Some(Arc::clone(ports)) }
    }

    /// `idle_ports`, to which no traffic is sent, on those `candidates` that are [`former_nodes`].
    pub(crate) fn to_former_nodes(
        azure: &AzureState,
        nodes: &Nodes,
        candidates: &BTreeSet<IpAddr>,
        idle_ports: BTreeSet<u16>,
    ) -> Self {
        let destinations = candidates.intersection(&former_nodes(azure, nodes)).copied().collect();
        Self { destinations, ports: Some(Arc::new(idle_ports)) }
    }

    pub(crate) fn destinations(&self) -> &Arc<[IpAddr]> {
        &self.destinations
    }

    pub(crate) fn covers_every_port(&self) -> bool {
        self.ports.is_none()
    }

    pub(crate) fn covers(&self, port: u16) -> bool {
        self.ports.as_ref().is_none_or(|ports| ports.contains(&port))
    }
}

/// An NSG rule that may be deleted whole: upstream named it after a Service, as it did before 2024.
#[derive(Clone, Debug)]
pub(crate) struct StaleNamedRule(Name);

impl StaleNamedRule {
    /// The rules that have `name_prefix`, and are for no single address that `is_current`.
    pub(crate) fn all(nsg: &NsgIndex, name_prefix: &Name, is_current: impl Fn(&IpAddr) -> bool) -> Vec<Self> {
        let named = nsg.rules_named_after(name_prefix);
        let stale = named.filter(|rule| rule.has_wide_destination || !rule.destinations.iter().any(&is_current));
        stale.map(|rule| Self(rule.name.clone())).collect()
    }

    pub(crate) fn name(&self) -> &Name {
        &self.0
    }
}

/// A member of an IP-based pool that may be removed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DepartedMember(IpAddr);

/// What is known of a member of an IP-based pool that no Node of the pool has as its address.
pub(crate) enum MemberVerdict {
    Departed(DepartedMember),
    Stays,
    /// Only the addresses of the VMs can tell.
    Unknown,
}

impl DepartedMember {
    /// `is_placed` says whether it is decided which pools a Node belongs in.
    pub(crate) fn check(
        azure: &AzureState,
        nodes: &Nodes,
        address: IpAddr,
        entry_name: &Name,
        is_placed: impl Fn(&Node) -> bool,
    ) -> MemberVerdict {
        let departed = MemberVerdict::Departed(Self(address));
        let is_out = |node: &Node| match node.membership {
            Membership::Excluded => true,
            Membership::Member => is_placed(node),
            Membership::Untouched => false,
        };
        if nodes.has_address(address) {
            return if nodes.with_address(address).all(is_out) { departed } else { MemberVerdict::Stays };
        }
        if nodes.was_given_up(address) {
            return departed;
        }
        match (nodes.of_pool_entry(entry_name), azure.address_use.get(&address)) {
            (Some(node), _) if node.addresses.is_empty() => MemberVerdict::Stays,
            // The entry's Node has another address by now.
            (Some(_), _) | (None, Some(AddressUse::Vacant)) => departed,
            (None, Some(AddressUse::InUse | AddressUse::OfMember)) => MemberVerdict::Stays,
            (None, Some(AddressUse::SeemsVacant) | None) => MemberVerdict::Unknown,
        }
    }

    pub(crate) fn address(self) -> IpAddr {
        self.0
    }
}

/// A machine or a scale set's model that may leave a NIC-based pool that stays in use.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ExcludedMember(PoolTarget);

impl ExcludedMember {
    /// A machine leaves only while its Node exists and is excluded, since a model adds VMs before their Nodes register. A
    /// model leaves when all its Nodes do. Nothing leaves if no member would stay.
    pub(crate) fn all(nodes: &Nodes) -> BTreeSet<Self> {
        let mut leavers = BTreeSet::new();
        let (excluded, others): (Vec<_>, Vec<_>) =
            nodes.all().partition(|node| node.membership == Membership::Excluded);
        if excluded.is_empty() || nodes.member_count() == 0 {
            return leavers;
        }
        let machines = excluded.iter().filter_map(|node| node.machine.found());
        leavers.extend(machines.map(|machine| Self(PoolTarget::Machine(machine.clone()))));
        if others.iter().all(|node| node.set != crate::Lookup::Pending) {
            let needed: BTreeSet<_> = others.iter().filter_map(|node| node.set.found()).map(|set| &set.id).collect();
            let sets = excluded.iter().filter_map(|node| node.set.found());
            let emptied = sets.filter(|set| set.has_model && !needed.contains(&set.id));
            leavers.extend(emptied.map(|set| Self(PoolTarget::Model(set.id.clone()))));
        }
        leavers
    }

    pub(crate) fn target(&self) -> &PoolTarget {
        &self.0
    }
}

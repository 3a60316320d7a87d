//! Which machine a Node is, and what the Node is told about that machine. Both programs use this crate, which is the only
//! library that knows both Nodes and VMs.

use std::{collections::HashMap, net::IpAddr};

use azure_ccm_arm::{GroupId, Name};
use azure_ccm_component::node::{Address, AddressKind, Identity, NodeView};
use azure_ccm_imds::Instance;
use azure_ccm_vmset::{Address as MachineAddress, InvalidProviderId, Machine, ProviderId, Read, Registry, toolkit};
use futures::future::join_all;

/// Why a Node's machine is not known.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Unidentified {
    /// The Node's provider ID names no machine.
    #[error("the provider ID is malformed: {0}")]
    Malformed(#[from] InvalidProviderId),
    /// The Node has no provider ID, and no VM has its name.
    #[error("the Node has no provider ID, and no VM in resource group {0} has its name")]
    NoSuchName(Name),
    /// Azure gave no answer.
    #[error(transparent)]
    Unknown(#[from] azure_ccm_vmset::Error),
}

/// Whether a Node is no concern of Azure's: it says so by label, or another provider has it.
pub fn is_unmanaged(node: &NodeView) -> bool {
    let is_foreign = |id: &str| id.parse::<ProviderId>() == Err(InvalidProviderId::Foreign);
    node.is_unmanaged() || node.provider_id.as_deref().is_some_and(is_foreign)
}

/// The group in which a Node's VM is sought by name.
pub fn group_of(node: &NodeView, own: &GroupId) -> GroupId {
    let labelled = node.labels.get("kubernetes.azure.com/resource-group").filter(|name| !name.is_empty());
    labelled.map_or_else(|| own.clone(), |name| GroupId::new(own.subscription.clone(), name))
}

/// The machine of each Node: by its provider ID, or else by its name. One that was found by name proves nothing.
pub async fn identify(
    registry: &Registry,
    own: &GroupId,
    nodes: &[&NodeView],
    read: Read,
) -> Vec<Result<ProviderId, Unidentified>> {
    let without_id = nodes.iter().filter(|node| node.provider_id.is_none());
    let by_group = toolkit::grouped(without_id.map(|node| (group_of(node, own), Name::from(&*node.name))));
    let searches: Vec<_> =
        by_group.iter().map(|(group, names)| registry.find_by_node_names(names, group, read)).collect();
    let answers = join_all(searches).await.into_iter().flatten();
    let found: HashMap<_, _> = by_group.values().flatten().map(Name::as_str).zip(answers).collect();

    let identify = |node: &&NodeView| match &node.provider_id {
        Some(id) => Ok(id.parse()?),
        None => {
            let answer = found.get(&*node.name).cloned().unwrap_or(Ok(None));
            answer?.ok_or_else(|| Unidentified::NoSuchName(group_of(node, own).name))
        }
    };
    nodes.iter().map(identify).collect()
}

/// `eastus-1` in a zone, else the bare fault domain.
fn zone(region: &str, zone: Option<&str>, fault_domain: Option<impl ToString>) -> String {
    zone.map(|zone| format!("{region}-{zone}")).or(fault_domain.map(|domain| domain.to_string())).unwrap_or_default()
}

fn ip_addresses(private: IpAddr, public: Option<IpAddr>) -> impl Iterator<Item = Address> {
    let both = [(AddressKind::InternalIP, Some(private)), (AddressKind::ExternalIP, public)];
    both.into_iter().filter_map(|(kind, ip)| Some(Address { kind, address: ip?.to_string().into() }))
}

fn host_name(node: &NodeView) -> Address {
    Address { kind: AddressKind::Hostname, address: (*node.name).into() }
}

/// A Node's identity from what ARM says.
pub fn from_machine(node: &NodeView, id: &ProviderId, machine: &Machine) -> Identity {
    let region = machine.location.as_str().to_lowercase().replace(' ', "");
    Identity {
        provider_id: id.to_string(),
        instance_type: machine.size.to_string(),
        zone: zone(&region, machine.zone.as_deref(), machine.fault_domain),
        region,
        ..from_addresses(node, &machine.addresses)
    }
}

/// That part of a Node's identity which can change: its addresses, from those that ARM shows.
pub fn from_addresses(node: &NodeView, of_machine: &[MachineAddress]) -> Identity {
    let mut addresses: Vec<_> =
        of_machine.iter().flat_map(|address| ip_addresses(address.private, address.public)).collect();
    addresses.insert(addresses.len().min(1), host_name(node));
    Identity { addresses, ..Identity::default() }
}

/// A Node's identity from what its own machine's metadata says.
pub fn from_instance(node: &NodeView, instance: &Instance) -> Result<Identity, InvalidProviderId> {
    // Upstream's node manager puts the subscription in lower case too, and other controllers match the ID exactly.
    let mut segments: Vec<_> = instance.resource_id.split('/').map(str::to_owned).collect();
    if let Some(subscription) = segments.get_mut(2) {
        *subscription = subscription.to_lowercase();
    }
    let id = segments.join("/");
    let id = ProviderId::of(&id.parse().map_err(|_| InvalidProviderId::Malformed)?)?;

    let found = instance.addresses.iter().flat_map(|address| ip_addresses(address.private, address.public));
    // While the metadata service does not give them, the Node keeps the public addresses that it has.
    let kept = node
        .addresses
        .iter()
        .filter(|address| address.kind == AddressKind::ExternalIP && !instance.public_addresses_known);
    let interconnect = instance.tags.iter().find(|(name, _)| name.eq_ignore_ascii_case("Platform_Interconnect_Group"));
    let labels = [
        ("topology.kubernetes.azure.com/sub-fault-domain", instance.sub_fault_domain.as_ref()),
        ("topology.kubernetes.azure.com/interconnect-group", interconnect.map(|(_, value)| value)),
    ];
    let region = instance.location.to_lowercase();
    Ok(Identity {
        provider_id: id.to_string(),
        instance_type: instance.size.clone(),
        zone: zone(&region, instance.zone.as_deref(), instance.fault_domain),
        region,
        labels: labels
            .into_iter()
            .filter_map(|(key, value)| Some((key, value.filter(|value| is_label_value(value))?.clone())))
            .collect(),
        addresses: [host_name(node)].into_iter().chain(found).chain(kept.cloned()).collect(),
    })
}

/// A tag can hold anything, and one that is no label value would make the API server refuse the whole Node.
fn is_label_value(text: &str) -> bool {
    let is_edge = |c: char| c.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(is_edge)
        && text.ends_with(is_edge)
        && text.chars().all(|c| is_edge(c) || "-_.".contains(c))
}

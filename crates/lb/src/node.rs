//! Nodes, as far as backend pools are concerned.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::IpAddr,
    sync::Arc,
};

use azure_ccm_arm::{Name, ResourceId, network::Family};
use azure_ccm_vmset::ProviderId;

use crate::{
    Settings,
    drain::{DrainInput, DrainedPool},
    settings::ConfigurationId,
};

/// What pools need to know of a Node. Readiness has no say in membership: health probes carry it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub(crate) name: Arc<str>,
    pub(crate) uid: Arc<str>,
    pub(crate) membership: Membership,
    /// The configurations whose `nodeSelector` the Node matches.
    pub(crate) selected_by: Vec<ConfigurationId>,
    pub(crate) drain: DrainInput,
    /// The `InternalIP` addresses, in order.
    pub addresses: Vec<IpAddr>,
    /// The Node's VM.
    pub machine: Lookup<ProviderId>,
    /// The set that the VM is in.
    pub set: Lookup<VmSetRef>,
}

/// What a Node's metadata and taints say about its place in the pools.
#[derive(Clone, Copy, Debug, Default)]
pub struct NodeFlags {
    /// The Node has the label `node.kubernetes.io/exclude-from-external-load-balancers`, and not as false.
    pub is_excluded: bool,
    /// The Node has the label `kubernetes.azure.com/managed=false`.
    pub is_unmanaged: bool,
    /// The Node is being deleted, or the autoscaler is about to delete it.
    pub is_departing: bool,
    /// The Node is to get no new connections.
    pub is_draining: bool,
    /// The Node's `Ready` condition is true.
    pub is_ready: bool,
}

/// Something that Azure has to be asked for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lookup<T> {
    /// There is no answer yet.
    Pending,
    /// Azure has no such resource for the Node.
    Nothing,
    /// What Azure has for the Node.
    Found(T),
}

/// A scale set or an availability set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VmSetRef {
    pub(crate) id: ResourceId,
    pub(crate) has_model: bool,
}

/// Whether a Node belongs in the backend pools. [`Node::new`] decides that, for both types of pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Membership {
    Member,
    Excluded,
    /// Neither added nor removed: whoever put the Node in a pool, such as an installer, decides.
    Untouched,
}

impl Node {
    /// A Node with no addresses, whose VM is still to be looked up.
    pub fn new<'a>(
        settings: &Settings,
        name: Arc<str>,
        uid: Arc<str>,
        flags: NodeFlags,
        label: impl Fn(&str) -> Option<&'a str>,
    ) -> Self {
        let configurations = settings.options.multiple.iter().enumerate();
        let selected_by = configurations
            .filter(|(_, entry)| entry.node_selector.as_ref().is_some_and(|selector| selector.matches(&label)))
            .map(|(index, _)| ConfigurationId(index))
            .collect();
        let mut drain = DrainInput::default();
        if settings.drains_by_admin_state() {
            drain.is_draining = flags.is_draining;
            drain.is_ready = flags.is_ready;
        }
        Self {
            name,
            uid,
            membership: membership(settings, flags, &label),
            selected_by,
            drain,
            addresses: Vec::new(),
            machine: Lookup::Pending,
            set: Lookup::Pending,
        }
    }

    /// Gives what the Node has stored of [`NodeDrain::record`](crate::NodeDrain::record).
    pub fn set_drain_record(&mut self, record: &str) {
        self.drain.record = DrainedPool::parse_all(record);
    }

    /// Whether the VMs of Nodes matter.
    pub fn need_machines(settings: &Settings) -> bool {
        settings.has_nic_based_pools() || settings.is_multiple()
    }

    /// Whether the sets of these Nodes matter: to place the Nodes, to see whether a whole set is excluded, or to keep the model
    /// of a Flexible set in its pools. Only the id of a Uniform set's instance names its set.
    pub fn need_sets<'a>(settings: &Settings, mut nodes: impl Iterator<Item = &'a Self>) -> bool {
        let may_be_in_flexible_set =
            |node: &Self| node.is_member() && node.machine.found().is_some_and(|id| id.vm().parent().is_none());
        let has_set_that_matters =
            |node: &Self| node.membership == Membership::Excluded || may_be_in_flexible_set(node);
        settings.is_multiple() || (settings.has_nic_based_pools() && nodes.any(has_set_that_matters))
    }

    pub(crate) fn is_member(&self) -> bool {
        self.membership == Membership::Member
    }

    pub(crate) fn address(&self, family: Family) -> Option<IpAddr> {
        self.addresses.iter().copied().find(|address| Family::of(*address) == family)
    }
}

fn membership<'a>(settings: &Settings, flags: NodeFlags, label: impl Fn(&str) -> Option<&'a str>) -> Membership {
    let is_control_plane = label("node-role.kubernetes.io/control-plane").is_some()
        || label("node-role.kubernetes.io/master").is_some()
        || label("kubernetes.io/role") == Some("master");
    let is_in_other_group = label("kubernetes.azure.com/resource-group")
        .is_some_and(|group| !group.is_empty() && settings.vm_group.name != group);
    if flags.is_unmanaged {
        return Membership::Untouched;
    }
    if flags.is_excluded {
        return Membership::Excluded;
    }
    if is_control_plane && settings.options.exclude_master {
        return Membership::Untouched;
    }
    // Two kinds of Node are spared a write of their NIC: one whose VM is about to go, and one whose NIC is in a resource
    // group where the cluster may have no rights.
    if settings.has_nic_based_pools() && (flags.is_departing || is_in_other_group) {
        return Membership::Untouched;
    }
    // A member that is down keeps its connections. One that is removed may not.
    let is_drained = flags.is_draining && settings.drains_by_admin_state();
    if flags.is_departing && !is_drained { Membership::Excluded } else { Membership::Member }
}

impl VmSetRef {
    /// A set, and whether it makes VMs from a model.
    pub fn new(id: ResourceId, has_model: bool) -> Self {
        Self { id, has_model }
    }
}

impl<T> Lookup<T> {
    /// The answer, if there is one.
    pub fn found(&self) -> Option<&T> {
        match self {
            Self::Found(value) => Some(value),
            _ => None,
        }
    }
}

/// All Nodes, indexed.
#[derive(Debug, Default)]
pub(crate) struct Nodes {
    by_name: BTreeMap<Arc<str>, Arc<Node>>,
    /// Two Nodes can show one address for a while, when a VM is replaced.
    by_address: HashMap<IpAddr, Vec<Arc<str>>>,
    /// Addresses that a Node was seen to give up, by being deleted or by getting another.
    given_up: HashSet<IpAddr>,
    /// Addresses of Nodes that a new list lacked, without their deletion having been seen. Their VMs may still serve traffic.
    unlisted: HashSet<IpAddr>,
    member_count: usize,
}

impl Nodes {
    /// Gives the Node that had the name before.
    pub(crate) fn insert(&mut self, mut node: Arc<Node>) -> Option<Arc<Node>> {
        let before = self.remove(&node.name);
        if let Some(before) = &before {
            // A Node that shows no address just now keeps those that it had.
            if node.addresses.is_empty() && node.uid == before.uid {
                Arc::make_mut(&mut node).addresses.clone_from(&before.addresses);
            }
            if !node.addresses.is_empty() {
                self.given_up.extend(&before.addresses);
            }
        }
        for address in &node.addresses {
            self.given_up.remove(address);
            self.unlisted.remove(address);
            let holders = self.by_address.entry(*address).or_default();
            holders.reserve_exact(1);
            holders.push(Arc::clone(&node.name));
        }
        self.member_count += usize::from(node.is_member());
        self.by_name.insert(Arc::clone(&node.name), node);
        before
    }

    fn remove(&mut self, name: &str) -> Option<Arc<Node>> {
        let node = self.by_name.remove(name)?;
        self.member_count -= usize::from(node.is_member());
        for address in &node.addresses {
            let holders = self.by_address.entry(*address).or_default();
            holders.retain(|holder| *holder != node.name);
            if holders.is_empty() {
                self.by_address.remove(address);
            }
        }
        Some(node)
    }

    /// Removes a Node that was seen to be deleted.
    pub(crate) fn delete(&mut self, name: &str) -> Option<Arc<Node>> {
        let node = self.remove(name)?;
        self.given_up.extend(&node.addresses);
        Some(node)
    }

    /// Removes a Node that is no longer listed, which is no evidence that it has given up its addresses.
    pub(crate) fn forget(&mut self, name: &str) -> Option<Arc<Node>> {
        let node = self.remove(name)?;
        self.unlisted.extend(&node.addresses);
        Some(node)
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Node> {
        self.by_name.get(name).map(Arc::as_ref)
    }

    /// The Node that an entry of an IP-based pool is named after.
    pub(crate) fn of_pool_entry(&self, entry: &Name) -> Option<&Node> {
        self.get(&entry.as_str().to_lowercase())
    }

    /// In the order of their names.
    pub(crate) fn all(&self) -> impl Iterator<Item = &Node> + Clone {
        self.by_name.values().map(Arc::as_ref)
    }

    pub(crate) fn members(&self) -> impl Iterator<Item = &Node> + Clone {
        self.all().filter(|node| node.is_member())
    }

    pub(crate) fn member_count(&self) -> usize {
        self.member_count
    }

    pub(crate) fn with_address(&self, address: IpAddr) -> impl Iterator<Item = &Node> {
        self.by_address.get(&address).into_iter().flatten().filter_map(|name| self.get(name))
    }

    pub(crate) fn has_address(&self, address: IpAddr) -> bool {
        self.by_address.contains_key(&address)
    }

    pub(crate) fn was_given_up(&self, address: IpAddr) -> bool {
        self.given_up.contains(&address) && !self.has_address(address)
    }

    pub(crate) fn given_up(&self) -> impl Iterator<Item = IpAddr> {
        self.given_up.iter().copied().filter(|address| !self.has_address(*address))
    }

    pub(crate) fn unlisted(&self) -> impl Iterator<Item = IpAddr> {
        self.unlisted.iter().copied().filter(|address| !self.has_address(*address))
    }

    /// Forgets those former addresses of Nodes that no pool or NSG rule has any more.
    pub(crate) fn retain_former_addresses(&mut self, is_needed: impl Fn(&IpAddr) -> bool) {
        self.given_up.retain(&is_needed);
        self.unlisted.retain(is_needed);
    }
}

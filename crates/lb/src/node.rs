//! A Node, as far as backend pools are concerned.

use std::{net::IpAddr, sync::Arc};

use azure_ccm_arm::{ResourceId, network::Family};
use azure_ccm_vmset::ProviderId;

use crate::Settings;

/// What pools need to know of a Node. Its readiness is no part of that: health probes carry it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub(crate) name: Arc<str>,
    pub(crate) uid: Arc<str>,
    pub(crate) by_nic: Membership,
    pub(crate) by_ip: bool,
    /// The load balancers whose `nodeSelector` it matches.
    pub(crate) selected_by: Vec<usize>,
    /// Its `InternalIP` addresses, in order.
    pub addresses: Vec<IpAddr>,
    /// Its VM.
    pub machine: Lookup<ProviderId>,
    /// The set that its VM is in.
    pub set: Lookup<VmSetRef>,
}

/// Something that Azure has to be asked for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lookup<T> {
    /// There is no answer yet.
    Pending,
    /// There is none.
    Nothing,
    /// The answer.
    Found(T),
}

/// A scale set or an availability set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VmSetRef {
    pub(crate) id: ResourceId,
    pub(crate) has_model: bool,
}

/// What a Node's NIC is to do about the pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Membership {
    In,
    Out,
    AsItIs,
}

impl Node {
    /// A Node with no addresses, whose VM is still to be looked up. `departing` says that it is being deleted, or that the
    /// autoscaler is about to delete it.
    pub fn new<'a>(
        settings: &Settings,
        name: Arc<str>,
        uid: Arc<str>,
        departing: bool,
        label: impl Fn(&str) -> Option<&'a str>,
    ) -> Self {
        let exclusion = label("node.kubernetes.io/exclude-from-external-load-balancers");
        let is_unmanaged =
            label("kubernetes.azure.com/managed").is_some_and(|value| value.eq_ignore_ascii_case("false"));
        let is_elsewhere = label("kubernetes.azure.com/resource-group")
            .is_some_and(|group| !group.is_empty() && settings.machine_group.name != group);
        let is_control_plane =
            label("node-role.kubernetes.io/control-plane").or(label("node-role.kubernetes.io/master")).is_some()
                || label("kubernetes.io/role") == Some("master");
        let by_nic = if exclusion.is_some() || is_unmanaged || is_elsewhere {
            Membership::Out
        } else if departing || (is_control_plane && settings.options.exclude_master) {
            Membership::AsItIs
        } else {
            Membership::In
        };
        let is_excluded =
            exclusion.is_some_and(|value| !matches!(value, "0" | "f" | "F" | "false" | "False" | "FALSE"));
        let entries = settings.options.multiple.iter().enumerate();
        let selecting =
            entries.filter(|(_, entry)| entry.node_selector.as_ref().is_some_and(|selector| selector.matches(&label)));
        Self {
            name,
            uid,
            by_nic,
            by_ip: !(is_excluded || departing || is_control_plane),
            selected_by: selecting.map(|(index, _)| index).collect(),
            addresses: Vec::new(),
            machine: Lookup::Pending,
            set: Lookup::Pending,
        }
    }

    /// Whether the VMs of Nodes matter.
    pub fn need_machines(settings: &Settings) -> bool {
        settings.pools_by_nic() || settings.is_multiple()
    }

    /// Whether the sets of these Nodes matter: to place them, or to see whether a whole set is excluded.
    pub fn need_sets<'a>(settings: &Settings, mut nodes: impl Iterator<Item = &'a Self>) -> bool {
        settings.is_multiple() || (settings.pools_by_nic() && nodes.any(|node| node.by_nic == Membership::Out))
    }

    pub(crate) fn address(&self, family: Family) -> Option<IpAddr> {
        self.addresses.iter().copied().find(|address| Family::of(*address) == family)
    }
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

//! What a cloud provider tells a Node about its machine. Nothing here does I/O.

use std::{collections::BTreeMap, net::IpAddr};

use super::{Address, AddressKind, NodeView};

/// The stable labels, each with the beta label that mirrors it.
pub(super) const LABELS: [(&str, &str); 3] = [
    ("node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type"),
    ("topology.kubernetes.io/region", "failure-domain.beta.kubernetes.io/region"),
    ("topology.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/zone"),
];

/// The facts about a Node's machine. Empty values set nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    /// The provider ID, for a Node that has none.
    pub provider_id: String,
    /// The instance type.
    pub instance_type: String,
    /// The region.
    pub region: String,
    /// The zone.
    pub zone: String,
    /// Further labels.
    pub labels: Vec<(&'static str, String)>,
    /// The addresses.
    pub addresses: Vec<Address>,
}

/// The kubelet was given an address that its machine does not have.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the kubelet's --node-ip {0:?} is not among the machine's addresses")]
pub struct ProvidedIpError(String);

impl Identity {
    /// The labels for a new Node.
    pub(super) fn all_labels(&self, with_beta: bool) -> BTreeMap<&str, &str> {
        let standard = LABELS.into_iter().zip([&self.instance_type, &self.region, &self.zone]);
        let standard = standard.flat_map(|((stable, beta), value)| {
            [stable].into_iter().chain(with_beta.then_some(beta)).map(move |key| (key, value))
        });
        let all = standard.chain(self.labels.iter().map(|(key, value)| (*key, value)));
        all.filter(|(_, value)| !value.is_empty()).map(|(key, value)| (key, value.as_str())).collect()
    }

    /// The addresses to write, unless the Node has them in some order. Those that its kubelet was given must be among
    /// them, and go first.
    pub fn new_addresses(&self, node: &NodeView) -> Result<Option<Vec<Address>>, ProvidedIpError> {
        let mut wanted = self.addresses.clone();
        for provided in
            node.provided_ips.iter().flat_map(|text| text.rsplit(',')).map(str::trim).filter(|text| !text.is_empty())
        {
            let is_it = |address: &Address| provided.parse().is_ok_and(|ip: IpAddr| address.address.parse() == Ok(ip));
            let found = wanted.iter().position(is_it).ok_or_else(|| ProvidedIpError(provided.into()))?;
            wanted[..=found].rotate_right(1);
        }
        let has_ip = wanted.iter().any(|address| address.kind != AddressKind::Hostname);
        let is_same =
            wanted.len() == node.addresses.len() && wanted.iter().all(|address| node.addresses.contains(address));
        Ok((has_ip && !is_same).then_some(wanted))
    }
}

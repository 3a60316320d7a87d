//! What a cloud provider tells a Node about its VM. Nothing here does I/O.

use std::{collections::BTreeMap, net::IpAddr};

use super::{
    Address, AddressKind, NodeView,
    labels::{INSTANCE_TYPE, REGION, ZONE},
};

/// The facts about a Node's VM. An empty value sets nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    /// The provider ID, which is written only to a Node that has none.
    pub provider_id: String,
    /// The VM's size.
    pub instance_type: String,
    /// The region, in lower case.
    pub region: String,
    /// The availability zone, such as `eastus-1`, or else the fault domain.
    pub zone: String,
    /// Labels besides those for instance type, region and zone.
    pub labels: Vec<(&'static str, String)>,
    /// The host name and the IP addresses.
    pub addresses: Vec<Address>,
}

/// The kubelet was given an address that its VM does not have.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the kubelet's --node-ip {0:?} is not among the machine's addresses")]
pub struct ProvidedIpError(String);

impl Identity {
    /// The labels for a new Node.
    pub(super) fn all_labels(&self, with_beta: bool) -> BTreeMap<&str, &str> {
        let mut labels: BTreeMap<_, _> = self.labels.iter().map(|(key, value)| (*key, value.as_str())).collect();
        for (pair, value) in [(INSTANCE_TYPE, &self.instance_type), (REGION, &self.region), (ZONE, &self.zone)] {
            labels.insert(pair.stable, value);
            if with_beta {
                labels.insert(pair.beta, value);
            }
        }
        labels.retain(|_, value| !value.is_empty());
        labels
    }

    /// Drops each address that has the type of one in the kubelet's `--node-ip` and is not itself in that flag, as
    /// Kubernetes' `cloud-node` controller does. That is how a dual-stack VM becomes a single-stack Node.
    pub fn drop_addresses_not_provided(&mut self, node: &NodeView) -> Result<(), ProvidedIpError> {
        let provided = self.provided_addresses(node)?;
        self.addresses
            .retain(|address| provided.contains(address) || provided.iter().all(|other| other.kind != address.kind));
        Ok(())
    }

    /// The addresses to write, with those of the kubelet's `--node-ip` first. `None` if the Node has them in any order, or
    /// if no IP address is known.
    pub fn new_addresses(&self, node: &NodeView) -> Result<Option<Vec<Address>>, ProvidedIpError> {
        let mut wanted = self.provided_addresses(node)?;
        for address in &self.addresses {
            if !wanted.contains(address) {
                wanted.push(address.clone());
            }
        }
        let has_ip = wanted.iter().any(|address| address.kind != AddressKind::Hostname);
        let is_unchanged =
            wanted.len() == node.addresses.len() && wanted.iter().all(|address| node.addresses.contains(address));
        if !has_ip || is_unchanged {
            return Ok(None);
        }
        Ok(Some(wanted))
    }

    /// The VM's addresses that the kubelet's `--node-ip` names, in that flag's order.
    fn provided_addresses(&self, node: &NodeView) -> Result<Vec<Address>, ProvidedIpError> {
        // Nothing is known of the machine of a Node outside Azure, so there is nothing to check the flag against.
        if self.addresses.is_empty() {
            return Ok(Vec::new());
        }
        let flag = node.provided_ips.as_deref().unwrap_or_default();
        let mut provided = Vec::new();
        for text in flag.split(',').map(str::trim).filter(|text| !text.is_empty()) {
            let unknown = || ProvidedIpError(text.into());
            let ip: IpAddr = text.parse().map_err(|_| unknown())?;
            let address = self.addresses.iter().find(|address| address.ip() == Some(ip)).ok_or_else(unknown)?;
            if !provided.contains(address) {
                provided.push(address.clone());
            }
        }
        Ok(provided)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addresses_with_node_ip(flag: &str) -> Vec<Box<str>> {
        let all = [
            (AddressKind::InternalIP, "10.0.0.4"),
            (AddressKind::Hostname, "worker"),
            (AddressKind::ExternalIP, "203.0.113.4"),
            (AddressKind::InternalIP, "fd00::4"),
        ];
        let addresses = all.map(|(kind, address)| Address { kind, address: address.into() }).into();
        let mut identity = Identity { addresses, ..Identity::default() };
        let node = NodeView { provided_ips: Some(flag.into()), ..NodeView::default() };
        identity.drop_addresses_not_provided(&node).unwrap();
        identity.new_addresses(&node).unwrap().unwrap().into_iter().map(|address| address.address).collect()
    }

    #[test]
    fn a_node_outside_azure_keeps_its_addresses_whatever_its_kubelet_was_given() {
        let node = NodeView { provided_ips: Some("192.0.2.4".into()), ..NodeView::default() };
        assert_eq!(Identity::default().new_addresses(&node), Ok(None));
    }

    #[test]
    fn a_provided_address_displaces_the_others_of_its_type() {
        assert_eq!(addresses_with_node_ip("fd00::4").join(" "), "fd00::4 worker 203.0.113.4");
        assert_eq!(addresses_with_node_ip("fd00::4,10.0.0.4").join(" "), "fd00::4 10.0.0.4 worker 203.0.113.4");
        assert_eq!(addresses_with_node_ip("").join(" "), "10.0.0.4 worker 203.0.113.4 fd00::4");
    }
}

//! Reads an [`Instance`] from the service's documents, and refuses one that has blank fields.

use std::net::IpAddr;

use serde::{Deserialize, Deserializer};

use crate::Error;

/// What a VM is told about itself.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Instance {
    /// The VM's ARM id.
    pub resource_id: String,
    /// The VM's resource name: `<set>_<id>` in a Uniform scale set.
    pub name: Option<String>,
    /// The host name that the VM was created with.
    pub computer_name: Option<String>,
    /// The VM's size, such as `Standard_D4s_v5`.
    pub size: String,
    /// The VM's region.
    pub location: String,
    /// The availability zone. Either this or the fault domain is set.
    pub zone: Option<String>,
    /// The fault domain, which is the zone label of a VM without a zone.
    pub fault_domain: Option<u32>,
    /// The VM's place within the fault domain.
    pub sub_fault_domain: Option<String>,
    /// The VM's tags, by name and value.
    pub tags: Vec<(String, String)>,
    /// The first address of each family on the VM's first NIC, IPv4 first. Never empty.
    pub addresses: Vec<Address>,
    /// False if the service would not say whether the addresses have public ones.
    pub public_addresses_known: bool,
}

/// One IP configuration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Address {
    /// The address in the virtual network.
    pub private: IpAddr,
    /// The VM's own public address that leads to it.
    pub public: Option<IpAddr>,
}

impl Instance {
    pub(crate) fn from_document(InstanceDocument { compute, network }: InstanceDocument) -> Result<Self, Error> {
        let zone = non_blank(compute.zone);
        let mut fault_domain = compute.platform_fault_domain.parse().ok();
        if zone.is_none() && fault_domain.is_none() {
            // An instance of a Uniform set always has one of the two. Other VMs may have neither for good.
            if compute.resource_id.to_ascii_lowercase().contains("/virtualmachinescalesets/") {
                return Err(Error::Partial("zone or fault domain"));
            }
            fault_domain = Some(0);
        }
        Ok(Self {
            resource_id: non_blank(compute.resource_id).ok_or(Error::Partial("resource id"))?,
            name: non_blank(compute.name),
            computer_name: non_blank(compute.os_profile.computer_name),
            size: non_blank(compute.vm_size).ok_or(Error::Partial("VM size"))?,
            location: non_blank(compute.location).ok_or(Error::Partial("location"))?,
            zone,
            fault_domain,
            sub_fault_domain: non_blank(compute.platform_sub_fault_domain),
            tags: compute.tags_list.into_iter().map(|tag| (tag.name, tag.value)).collect(),
            addresses: network.interface.first().ok_or(Error::Partial("network interface"))?.addresses()?,
            public_addresses_known: true,
        })
    }

    pub(crate) fn add_public_addresses(&mut self, document: &LoadBalancerDocument) {
        for address in &mut self.addresses {
            let entries = document.loadbalancer.public_ip_addresses.iter();
            let mut matching = entries.filter(|entry| unbracketed(&entry.private_ip_address) == Some(address.private));
            address.public = matching.find_map(|entry| unbracketed(&entry.frontend_ip_address));
        }
    }
}

impl InstanceDocument {
    pub(crate) fn vm_name(self) -> Result<String, Error> {
        non_blank(self.compute.name).ok_or(Error::Partial("VM name"))
    }
}

fn non_blank(text: String) -> Option<String> {
    (!text.trim().is_empty()).then_some(text)
}

/// The load balancer's document may write an IPv6 address in brackets.
fn unbracketed(text: &str) -> Option<IpAddr> {
    text.trim_start_matches('[').trim_end_matches(']').parse().ok()
}

fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(field: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(field)?.unwrap_or_default())
}

/// Declares parts of a document in which any field may be missing or null.
macro_rules! lenient {
    ($($vis:vis struct $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        $vis struct $name { $(#[serde(deserialize_with = "or_default")] $field: $type),* }
    )*};
}

lenient! {
    pub(crate) struct InstanceDocument { compute: Compute, network: Network }
    struct Compute {
        resource_id: String,
        name: String,
        os_profile: OsProfile,
        vm_size: String,
        location: String,
        zone: String,
        platform_fault_domain: String,
        platform_sub_fault_domain: String,
        tags_list: Vec<Tag>,
    }
    struct OsProfile { computer_name: String }
    struct Tag { name: String, value: String }
    struct Network { interface: Vec<Interface> }
    struct Interface { ipv4: Family, ipv6: Family }
    struct Family { ip_address: Vec<IpConfiguration>, subnet: Vec<serde::de::IgnoredAny> }
    struct IpConfiguration { private_ip_address: String, public_ip_address: String }

    pub(crate) struct LoadBalancerDocument { loadbalancer: LoadBalancer }
    struct LoadBalancer { public_ip_addresses: Vec<PublicAddress> }
    struct PublicAddress { frontend_ip_address: String, private_ip_address: String }
}

impl Interface {
    fn addresses(&self) -> Result<Vec<Address>, Error> {
        let ipv4 = self.ipv4.first()?;
        let ipv6 = self.ipv6.first()?;
        let expects_ipv4 = ipv6.is_none() || !self.ipv4.ip_address.is_empty() || !self.ipv4.subnet.is_empty();
        if ipv4.is_none() && expects_ipv4 {
            return Err(Error::Partial("private IP address"));
        }
        Ok(ipv4.into_iter().chain(ipv6).collect())
    }
}

impl Family {
    fn first(&self) -> Result<Option<Address>, Error> {
        let Some(first) = self.ip_address.first() else { return Ok(None) };
        let public = address(&first.public_ip_address, "public IP address")?;
        Ok(address(&first.private_ip_address, "private IP address")?.map(|private| Address { private, public }))
    }
}

fn address(text: &str, field: &'static str) -> Result<Option<IpAddr>, Error> {
    if text.is_empty() {
        return Ok(None);
    }
    let address = text.parse::<IpAddr>().ok().filter(|address| !address.is_unspecified());
    address.map(Some).ok_or(Error::Partial(field))
}

//! From the service's documents to an instance that is whole.

use std::net::IpAddr;

use serde::{Deserialize, Deserializer};

use crate::Error;

/// What a VM is told about itself.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Instance {
    /// Its ARM id.
    pub resource_id: String,
    /// Its resource name: `<set>_<id>` in a Uniform scale set.
    pub name: Option<String>,
    /// The host name that it was created with.
    pub computer_name: Option<String>,
    /// Its size, such as `Standard_D4s_v5`.
    pub size: String,
    /// Its region.
    pub location: String,
    /// Its availability zone. Either this or the fault domain is set.
    pub zone: Option<String>,
    /// Its fault domain.
    pub fault_domain: Option<u32>,
    /// Its place within the fault domain.
    pub sub_fault_domain: Option<String>,
    /// Its tags, by name and value.
    pub tags: Vec<(String, String)>,
    /// The first address of each family on its first NIC, IPv4 first. Never empty.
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
        let (zone, fault_domain) = (filled(compute.zone), compute.platform_fault_domain.parse().ok());
        if zone.is_none() && fault_domain.is_none() {
            return Err(Error::Partial("zone or fault domain"));
        }
        Ok(Self {
            resource_id: filled(compute.resource_id).ok_or(Error::Partial("resource id"))?,
            name: filled(compute.name),
            computer_name: filled(compute.os_profile.computer_name),
            size: filled(compute.vm_size).ok_or(Error::Partial("VM size"))?,
            location: filled(compute.location).ok_or(Error::Partial("location"))?,
            zone,
            fault_domain,
            sub_fault_domain: filled(compute.platform_sub_fault_domain),
            tags: compute.tags_list.into_iter().map(|tag| (tag.name, tag.value)).collect(),
            addresses: network.interface.first().ok_or(Error::Partial("network interface"))?.addresses()?,
            public_addresses_known: true,
        })
    }

    pub(crate) fn add_public_addresses(&mut self, document: &BalancerDocument) {
        for address in &mut self.addresses {
            let mut listed = document.loadbalancer.public_ip_addresses.iter();
            address.public = listed.find_map(|entry| {
                (unbracketed(&entry.private_ip_address)? == address.private)
                    .then(|| unbracketed(&entry.frontend_ip_address))?
            });
        }
    }
}

fn filled(text: String) -> Option<String> {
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

    pub(crate) struct BalancerDocument { loadbalancer: Balancer }
    struct Balancer { public_ip_addresses: Vec<PublicAddress> }
    struct PublicAddress { frontend_ip_address: String, private_ip_address: String }
}

impl Interface {
    fn addresses(&self) -> Result<Vec<Address>, Error> {
        let (ipv4, ipv6) = (self.ipv4.first()?, self.ipv6.first()?);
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

//! The frontends of a load balancer, and the private addresses that Azure gives out.

use std::{collections::HashSet, net::IpAddr};

use ipnet::IpNet;
use serde_json::Value;

use crate::{
    State,
    answer::{Answer, Outcome, require},
    json::{child, children, children_mut, either, lower_id, text},
    path::parent_id,
};

pub(super) const FRONTENDS: &str = "frontendIPConfigurations";
const MAX_FRONTENDS: usize = 600;

impl State {
    /// Checks the frontends of a load balancer, and gives the private ones their addresses.
    pub(super) fn accept_frontends(&mut self, id: &str, old: &Value, new: &mut Value) -> Outcome<()> {
        require(children(new, FRONTENDS).len() <= MAX_FRONTENDS, "FrontendIPConfigurationCountLimitReached", id)?;
        let is_basic = new["sku"]["name"] == "Basic";
        let mut public_ips = HashSet::new();
        let mut allocated = HashSet::new();
        for frontend in children_mut(new, FRONTENDS) {
            let name = text(&frontend["name"]).to_owned();
            let own_id = format!("{id}/{FRONTENDS}/{name}");
            let properties = &mut frontend["properties"];
            let sources = ["subnet", "publicIPAddress", "publicIPPrefix"].map(|field| &properties[field]);
            let source_count = sources.iter().filter(|source| source.is_object()).count();
            require(source_count == 1, "FrontendIPConfigHasNoSubnetOrPublicIP", &own_id)?;
            sources.iter().try_for_each(|source| self.check_reference(source, id))?;

            if let Some(public_ip) = self.store.get(&lower_id(&properties["publicIPAddress"])) {
                let ip_id = text(&public_ip["id"]);
                let user = lower_id(&public_ip["properties"]["ipConfiguration"]);
                let is_free = user.is_empty() || parent_id(&user) == id.to_lowercase();
                let is_used_once = public_ips.insert(lower_id(public_ip));
                require(is_free && is_used_once, "PublicIPReferencedByMultipleIPConfigs", ip_id)?;
                let is_basic_ip = !text(&public_ip["sku"]["name"]).starts_with("Standard");
                require(is_basic_ip == is_basic, "DifferentSkuLoadBalancersAndPublicIPAddressNotAllowed", ip_id)?;
            } else if properties["subnet"].is_object() {
                let before = child(old, FRONTENDS, &name).map(|before| &before["properties"]["privateIPAddress"]);
                let address = self.private_address(&own_id, properties, before, &allocated)?;
                properties["privateIPAddress"] = address.as_str().into();
                allocated.insert(address);
            }
        }
        Ok(())
    }

    /// The address for the frontend or IP configuration `id`. `before` is the one that it has had so far, and `allocated`
    /// are those that the same write has given to others.
    pub(super) fn private_address(
        &mut self,
        id: &str,
        properties: &Value,
        before: Option<&Value>,
        allocated: &HashSet<String>,
    ) -> Outcome<String> {
        let offset = self.store.next_number() as usize % 200;
        let subnet = self.store.get(&lower_id(&properties["subnet"])).unwrap_or(&Value::Null);
        let wants_ipv6 = properties["privateIPAddressVersion"] == "IPv6";
        let mut ranges = either(subnet, "addressPrefix", "addressPrefixes").filter_map(|range| range.parse().ok());
        let range = ranges.find(|range: &IpNet| range.addr().is_ipv6() == wants_ipv6).unwrap_or_default();
        let is_in_subnet = |address: &str| address.parse::<IpAddr>().is_ok_and(|address| range.contains(&address));
        let in_use = self.private_addresses_in_use(id, &lower_id(subnet));
        let is_free = |address: &str| !in_use.contains(address) && !allocated.contains(address);

        if properties["privateIPAllocationMethod"] == "Static" {
            let wanted = text(&properties["privateIPAddress"]);
            require(is_in_subnet(wanted), "PrivateIPAddressNotInSubnet", id)?;
            require(is_free(wanted), "PrivateIPAddressInUse", id)?;
            return Ok(wanted.into());
        }
        let kept = before.map(text).filter(|before| is_in_subnet(before)).map(str::to_owned);
        // Numbered from the top, clear of the VMs.
        let from_top = || range.hosts().rev().map(|address| address.to_string());
        let mut candidates = kept.into_iter().chain(from_top().skip(offset)).chain(from_top().take(offset));
        candidates.find(|address| is_free(address)).ok_or_else(|| Answer::error(400, "SubnetIsFull", id))
    }

    /// The addresses of all frontends and NICs in the virtual network of a subnet, but for that of `except`.
    fn private_addresses_in_use(&self, except: &str, subnet: &str) -> HashSet<&str> {
        let frontends =
            self.store.of_type("loadBalancers").flat_map(|load_balancer| children(load_balancer, FRONTENDS));
        let nics = self.store.of_type("networkInterfaces").flat_map(|nic| children(nic, "ipConfigurations"));
        let is_neighbor = |user: &&Value| {
            let network = parent_id(text(&user["properties"]["subnet"]["id"]));
            let may_share_network = network.is_empty() || network.eq_ignore_ascii_case(parent_id(subnet));
            may_share_network && !text(&user["id"]).eq_ignore_ascii_case(except)
        };
        frontends.chain(nics).filter(is_neighbor).map(|user| text(&user["properties"]["privateIPAddress"])).collect()
    }
}

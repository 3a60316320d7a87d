//! What Azure refuses in a load balancer, and the private addresses that it gives to frontends.

use std::{collections::HashSet, net::IpAddr};

use ipnet::IpNet;
use serde_json::Value;

use crate::balancer::{FRONTENDS, POOLS, named};
use crate::{
    State,
    json::{items, parts, text},
    store::{items_mut, key, parent_id},
    wire::{Answer, Outcome, require},
};

impl State {
    pub(crate) fn check_removals(&self, old: &Value, new: &Value) -> Outcome<()> {
        let removed = |collection| {
            parts(old, collection).iter().filter(move |part| named(new, collection, text(&part["name"])).is_none())
        };
        for pool in removed(POOLS) {
            require(
                self.holders(&key(pool)).is_empty(),
                "LoadBalancerInUseByVirtualMachineScaleSet",
                text(&pool["id"]),
            )?;
        }
        for frontend in removed(FRONTENDS) {
            let links = self.store.of_type("privateLinkServices");
            let mut used = links.flat_map(|link| items(&link["properties"]["loadBalancerFrontendIpConfigurations"]));
            require(
                !used.any(|used| key(used) == key(frontend)),
                "CannotDeleteLoadBalancerWithPrivateLinkService",
                text(&frontend["id"]),
            )?;
        }
        Ok(())
    }

    pub(crate) fn checked(&mut self, id: &str, old: &Value, mut new: Value) -> Outcome<Value> {
        require(parts(&new, FRONTENDS).len() <= 600, "FrontendIPConfigurationCountLimitReached", id)?;
        let (mut public_ips, mut given) = (HashSet::new(), HashSet::new());
        for frontend in items_mut(&mut new, "/properties/frontendIPConfigurations") {
            let name = text(&frontend["name"]).to_owned();
            let (own_id, properties) = (format!("{id}/{FRONTENDS}/{name}"), &mut frontend["properties"]);
            require(
                properties["subnet"].is_object() != properties["publicIPAddress"].is_object(),
                "FrontendIPConfigHasNoSubnetOrPublicIP",
                &own_id,
            )?;
            self.check_reference(&properties["publicIPAddress"], id)?;
            self.check_reference(&properties["subnet"], id)?;
            if let Some(ip) = self.store.get(&key(&properties["publicIPAddress"])) {
                let user = key(&ip["properties"]["ipConfiguration"]);
                let is_free = user.is_empty() || parent_id(&user) == id.to_lowercase();
                require(
                    is_free && public_ips.insert(key(ip)),
                    "PublicIPReferencedByMultipleIPConfigs",
                    text(&ip["id"]),
                )?;
                require(
                    ip["sku"]["name"] == "Standard",
                    "DifferentSkuLoadBalancersAndPublicIPAddressNotAllowed",
                    text(&ip["id"]),
                )?;
            } else {
                let held = named(old, FRONTENDS, &name).map(|old| &old["properties"]["privateIPAddress"]);
                let address = self.private_address(&own_id, properties, held, &given)?;
                properties["privateIPAddress"] = address.as_str().into();
                given.insert(address);
            }
        }
        check_rules(id, &new)?;
        Ok(new)
    }

    /// `given` are the addresses of the frontends before it in the same write.
    fn private_address(
        &mut self,
        id: &str,
        frontend: &Value,
        held: Option<&Value>,
        given: &HashSet<String>,
    ) -> Outcome<String> {
        let number = self.store.next_number() as usize;
        let subnet = self.store.get(&key(&frontend["subnet"])).map_or(&Value::Null, |subnet| &subnet["properties"]);
        let ranges = items(&subnet["addressPrefixes"]).iter().filter_map(|range| text(range).parse::<IpNet>().ok());
        let wants_v6 = frontend["privateIPAddressVersion"] == "IPv6";
        let range = ranges.into_iter().find(|range| range.addr().is_ipv6() == wants_v6).unwrap_or_default();
        let fits = |address: &str| address.parse::<IpAddr>().is_ok_and(|address| range.contains(&address));
        let frontends = self.store.of_type("loadBalancers").flat_map(|balancer| parts(balancer, FRONTENDS));
        let nics =
            self.store.of_type("networkInterfaces").flat_map(|nic| items(&nic["properties"]["ipConfigurations"]));
        let others = frontends.chain(nics).filter(|user| key(user) != id.to_lowercase());
        let taken: HashSet<_> = others.map(|user| text(&user["properties"]["privateIPAddress"])).collect();
        let is_free = |address: &str| !taken.contains(address) && !given.contains(address);

        if frontend["privateIPAllocationMethod"] == "Static" {
            let wanted = text(&frontend["privateIPAddress"]);
            require(fits(wanted), "PrivateIPAddressNotInSubnet", id)?;
            require(is_free(wanted), "PrivateIPAddressInUse", id)?;
            return Ok(wanted.into());
        }
        // Numbered from the top, clear of the VMs.
        let free = range.hosts().rev().skip(number % 200).map(|address| address.to_string());
        let held = held.map(text).filter(|held| fits(held)).map(str::to_owned);
        held.into_iter()
            .chain(free)
            .find(|address| is_free(address))
            .ok_or_else(|| Answer::error(400, "SubnetIsFull", id))
    }
}

fn check_rules(id: &str, balancer: &Value) -> Outcome<()> {
    let rules = parts(balancer, "loadBalancingRules");
    require(rules.len() <= 1500, "LoadBalancingRuleCountLimitReached", id)?;
    let mut known = HashSet::new();
    for collection in [FRONTENDS, POOLS, "probes", "loadBalancingRules"] {
        for name in parts(balancer, collection).iter().map(|part| text(&part["name"])) {
            let own_id = format!("{id}/{collection}/{name}");
            require(
                (1..=80).contains(&name.len()) && known.insert(own_id.to_lowercase()),
                "InvalidResourceName",
                &own_id,
            )?;
        }
    }
    for probe in parts(balancer, "probes") {
        let is_tcp = probe["properties"]["protocol"] == "Tcp";
        require(
            is_tcp != probe["properties"]["requestPath"].is_string(),
            "ProbeRequestPathInvalid",
            text(&probe["name"]),
        )?;
    }
    let (mut fronts, mut backs) = (HashSet::new(), HashSet::new());
    for rule in rules.iter().chain(parts(balancer, "inboundNatRules")).chain(parts(balancer, "outboundRules")) {
        let (own_id, rule) = (format!("{id}/loadBalancingRules/{}", text(&rule["name"])), &rule["properties"]);
        let references = ["frontendIPConfiguration", "backendAddressPool", "probe"].map(|field| &rule[field]);
        let dangling = references
            .into_iter()
            .chain(items(&rule[FRONTENDS]))
            .any(|link| link.is_object() && !known.contains(&key(link)));
        require(!dangling, "InvalidResourceReference", &own_id)?;
        let code = "LoadBalancingRuleBackendAdressPoolAndBackendAddressPoolsCannotBeSetAtTheSameTimeWithDifferentValue";
        require(items(&rule[POOLS]).iter().all(|pool| key(pool) == key(&rule["backendAddressPool"])), code, &own_id)?;
        let slot =
            |owner: &str, port: &str| (key(&rule[owner]), text(&rule["protocol"]).to_lowercase(), rule[port].as_u64());
        if rule["frontendPort"].is_number() {
            require(
                fronts.insert(slot("frontendIPConfiguration", "frontendPort")),
                "RulesUseSameFrontendPortAndProtocol",
                &own_id,
            )?;
        }
        if rule["enableFloatingIP"] == false && rule["backendAddressPool"].is_object() {
            require(
                backs.insert(slot("backendAddressPool", "backendPort")),
                "RulesUseSameBackendPortProtocolAndPool",
                &own_id,
            )?;
        }
    }
    Ok(())
}

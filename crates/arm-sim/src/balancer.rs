//! Load balancers and their pools.

use std::{collections::HashSet, net::IpAddr};

use ipnet::IpNet;
use serde_json::{Value, json};

use crate::{
    Call, ParentPut, Sim, State,
    fleet::TEMPLATE,
    store::{items, items_mut, key, last_segment, parent_id, text},
    wire::{Answer, Outcome, require},
};

const ADDRESSES: &str = "loadBalancerBackendAddresses";
const FRONTENDS: &str = "frontendIPConfigurations";
const POOLS: &str = "backendAddressPools";

fn parts<'a>(balancer: &'a Value, collection: &str) -> &'a [Value] {
    items(&balancer["properties"][collection])
}

fn named<'a>(balancer: &'a Value, collection: &str, name: &str) -> Option<&'a Value> {
    parts(balancer, collection).iter().find(|part| text(&part["name"]).eq_ignore_ascii_case(name))
}

fn is_in_pool(configuration: &Value, pool: &str) -> bool {
    items(&configuration["properties"]["loadBalancerBackendAddressPools"]).iter().any(|joined| key(joined) == pool)
}

/// The members that a pool's document gives by address. Those shown for NICs are read-only.
fn addresses(pool: &Value) -> Vec<Value> {
    items(&pool["properties"][ADDRESSES])
        .iter()
        .filter(|member| member["properties"]["ipAddress"].is_string())
        .cloned()
        .collect()
}

impl Sim {
    /// The addresses of a pool's members, of either kind, in order.
    pub fn pool_members(&self, pool: &str) -> Vec<IpAddr> {
        let state = self.state.lock();
        let document = state.store.get(parent_id(pool)).and_then(|balancer| named(balancer, POOLS, last_segment(pool)));
        let by_address = document.map(addresses).unwrap_or_default();
        let by_address = by_address.iter().map(|member| &member["properties"]["ipAddress"]);
        let by_nic =
            state.nic_members(&pool.to_lowercase()).into_iter().map(|member| &member["properties"]["privateIPAddress"]);
        let mut members: Vec<_> = by_address.chain(by_nic).filter_map(|address| text(address).parse().ok()).collect();
        members.sort();
        members
    }
}

impl State {
    fn nic_members(&self, pool: &str) -> Vec<&Value> {
        let configurations =
            self.store.of_type("networkInterfaces").flat_map(|nic| items(&nic["properties"]["ipConfigurations"]));
        configurations.filter(|configuration| is_in_pool(configuration, pool)).collect()
    }

    pub(crate) fn show_members(&self, balancer: &mut Value) {
        for pool in items_mut(balancer, "/properties/backendAddressPools") {
            let members: Vec<_> =
                self.nic_members(&key(pool)).iter().map(|member| json!({"id": member["id"]})).collect();
            if !members.is_empty() {
                let shown = |(at, member)| json!({"name": format!("nic-{at}"), "properties": {"networkInterfaceIPConfiguration": member}});
                pool["properties"][ADDRESSES] = members.iter().enumerate().map(shown).collect();
                pool["properties"]["backendIPConfigurations"] = members.into();
            }
        }
    }

    pub(crate) fn read_pool(&self, call: &Call) -> Outcome {
        let balancer = self.store.get(&call.prefix(8)).map(|balancer| self.show(balancer, false)).unwrap_or_default();
        let pool = named(&balancer, POOLS, last_segment(&call.path));
        pool.map(|pool| Answer::json(200, pool)).ok_or_else(|| Answer::error(404, "NotFound", "No such pool."))
    }

    pub(crate) fn write_balancer(&mut self, call: &Call) -> Outcome<()> {
        let id = call.prefix(8);
        let old = self.store.get(&id).cloned().unwrap_or_default();
        let new = match (call.method.as_str(), call.shape.as_str()) {
            ("PUT", "loadbalancers/*") => self.replacement(&old, call.body.clone())?,
            ("DELETE", "loadbalancers/*") => Value::Null,
            ("PUT", "loadbalancers/*/backendaddresspools/*") => self.with_pool(call, old.clone())?,
            ("POST", "loadbalancers/*/migratetoipbased") => self.migrated(call, old.clone()),
            _ => return Err(Answer::error(405, "MethodNotAllowed", "This write is not simulated.")),
        };
        self.check_removals(&old, &new)?;
        let new = if new.is_null() { new } else { self.checked(&id, &old, new)? };

        let users = |balancer: &Value| -> HashSet<(String, String)> {
            let user = |frontend: &Value| {
                (
                    key(&frontend["properties"]["publicIPAddress"]),
                    format!("{id}/{FRONTENDS}/{}", text(&frontend["name"])),
                )
            };
            parts(balancer, FRONTENDS).iter().map(user).collect()
        };
        let (before, after) = (users(&old), users(&new));
        for (ip, _) in before.difference(&after) {
            self.store
                .edit(ip, |ip| drop(ip["properties"].as_object_mut().map(|fields| fields.remove("ipConfiguration"))));
        }
        for (ip, frontend) in after.difference(&before) {
            self.store.edit(ip, |ip| ip["properties"]["ipConfiguration"] = json!({"id": frontend}));
        }
        if new.is_null() {
            self.store.remove(&id)
        } else {
            self.store.put(&id, new, "Updating")
        };
        Ok(())
    }

    fn replacement(&self, old: &Value, mut new: Value) -> Outcome<Value> {
        require(
            new["location"].is_string() && new["sku"]["name"].is_string(),
            "InvalidRequestFormat",
            "a load balancer without location or SKU",
        )?;
        for pool in items_mut(&mut new, "/properties/backendAddressPools") {
            let members = match self.knobs.parent_put {
                ParentPut::Ignores => named(old, POOLS, text(&pool["name"])).map(addresses).unwrap_or_default(),
                ParentPut::Applies => addresses(pool),
                ParentPut::Clears => Vec::new(),
            };
            pool["properties"][ADDRESSES] = members.into();
            pool["properties"].as_object_mut().map(|fields| fields.remove("backendIPConfigurations"));
        }
        Ok(new)
    }

    fn with_pool(&self, call: &Call, mut balancer: Value) -> Outcome<Value> {
        let (name, members) = (last_segment(&call.path), addresses(&call.body));
        require(
            members.is_empty() || self.nic_members(&call.path.to_lowercase()).is_empty(),
            "ModificationOfNICIpConfigBackendPoolNotSupported",
            name,
        )?;
        require(members.len() <= 5000, "LoadBalancerBackendAddressLimitReached", name)?;
        let on_pool = call.body["properties"]["virtualNetwork"].is_object();
        let has_network =
            |member: &Value| ["virtualNetwork", "subnet"].iter().any(|field| member["properties"][field].is_object());
        require(
            members.iter().all(|member| has_network(member) != on_pool),
            "IpBasedLbShouldHaveVnetPropertyEitherOnPoolOrBackendAddressLevel",
            name,
        )?;
        let mut pool = json!({"name": name, "properties": call.body["properties"]});
        pool["properties"][ADDRESSES] = members.into();
        let others = parts(&balancer, POOLS).iter().filter(|other| !text(&other["name"]).eq_ignore_ascii_case(name));
        balancer["properties"][POOLS] = others.cloned().chain([pool]).collect();
        Ok(balancer)
    }

    fn migrated(&mut self, call: &Call, mut balancer: Value) -> Value {
        for pool in items_mut(&mut balancer, "/properties/backendAddressPools") {
            if !items(&call.body["pools"]).contains(&pool["name"]) {
                continue;
            }
            let id = key(pool);
            let member = |found: &&Value| json!({"name": found["properties"]["privateIPAddress"], "properties": {"ipAddress": found["properties"]["privateIPAddress"]}});
            pool["properties"][ADDRESSES] = self.nic_members(&id).iter().map(member).collect();
            for (holder, pointer) in self.holders(&id) {
                self.store.edit(&holder, |holder| {
                    for configuration in items_mut(holder, &pointer) {
                        if let Some(pools) =
                            configuration["properties"]["loadBalancerBackendAddressPools"].as_array_mut()
                        {
                            pools.retain(|joined| key(joined) != id);
                        }
                    }
                });
            }
        }
        balancer
    }

    /// The NICs, instances and scale sets that name a pool, each with the place of its IP configurations.
    fn holders(&self, pool: &str) -> Vec<(String, String)> {
        let places = [
            ("networkInterfaces", "/properties/ipConfigurations".to_owned()),
            ("virtualMachines", format!("/properties/networkProfileConfiguration{TEMPLATE}")),
            ("virtualMachineScaleSets", format!("/properties/virtualMachineProfile/networkProfile{TEMPLATE}")),
        ];
        let mut holders = Vec::new();
        for (collection, pointer) in &places {
            let names_it = |holder: &&Value| {
                holder.pointer(pointer).is_some_and(|all| items(all).iter().any(|one| is_in_pool(one, pool)))
            };
            holders
                .extend(self.store.of_type(collection).filter(names_it).map(|holder| (key(holder), pointer.clone())));
        }
        holders
    }

    fn check_removals(&self, old: &Value, new: &Value) -> Outcome<()> {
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

    fn checked(&mut self, id: &str, old: &Value, mut new: Value) -> Outcome<Value> {
        require(parts(&new, FRONTENDS).len() <= 600, "FrontendIPConfigurationCountLimitReached", id)?;
        let mut public_ips = HashSet::new();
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
                properties["privateIPAddress"] = self.private_address(&own_id, properties, held)?.into();
            }
        }
        check_rules(id, &new)?;
        Ok(new)
    }

    fn private_address(&mut self, id: &str, frontend: &Value, held: Option<&Value>) -> Outcome<String> {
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

        if frontend["privateIPAllocationMethod"] == "Static" {
            let wanted = text(&frontend["privateIPAddress"]);
            require(fits(wanted), "PrivateIPAddressNotInSubnet", id)?;
            require(!taken.contains(wanted), "PrivateIPAddressInUse", id)?;
            return Ok(wanted.into());
        }
        // Numbered from the top, clear of the VMs.
        let free = range.hosts().rev().skip(number % 200).map(|address| address.to_string());
        let held = held.map(text).filter(|held| fits(held)).map(str::to_owned);
        held.into_iter()
            .chain(free)
            .find(|address| !taken.contains(address.as_str()))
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

//! Load balancers and their pools.

use std::{collections::HashSet, net::IpAddr};

use serde_json::{Value, json};

use crate::{
    Call, ParentPut, Sim, State,
    fleet::TEMPLATE,
    json::{items, parts, text},
    store::{items_mut, key, last_segment, parent_id},
    wire::{Answer, Outcome, require},
};

const ADDRESSES: &str = "loadBalancerBackendAddresses";
pub(crate) const FRONTENDS: &str = "frontendIPConfigurations";
pub(crate) const POOLS: &str = "backendAddressPools";

pub(crate) fn named<'a>(balancer: &'a Value, collection: &str, name: &str) -> Option<&'a Value> {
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
    /// The IP configurations of NICs that are in any pool.
    fn joined_configurations(&self) -> impl Iterator<Item = &Value> {
        let configurations = self.store.of_type("networkInterfaces").flat_map(|nic| parts(nic, "ipConfigurations"));
        configurations.filter(|configuration| !parts(configuration, "loadBalancerBackendAddressPools").is_empty())
    }

    fn nic_members(&self, pool: &str) -> Vec<&Value> {
        self.joined_configurations().filter(|configuration| is_in_pool(configuration, pool)).collect()
    }

    pub(crate) fn show_members(&self, balancer: &mut Value) {
        let joined: Vec<_> = self.joined_configurations().collect();
        for pool in items_mut(balancer, "/properties/backendAddressPools") {
            let id = key(pool);
            let members: Vec<_> = joined
                .iter()
                .filter(|member| is_in_pool(member, &id))
                .map(|member| json!({"id": member["id"]}))
                .collect();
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
    pub(crate) fn holders(&self, pool: &str) -> Vec<(String, String)> {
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
}

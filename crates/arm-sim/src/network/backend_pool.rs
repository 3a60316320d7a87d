//! Backend pools. An IP member is stored in its pool. A NIC member is stored in the NIC, and only shown in the pool.

use std::{collections::HashMap, net::IpAddr};

use serde_json::{Value, json};

use super::reference;
use crate::{
    Call, Sim, State,
    answer::{Answer, Outcome, require},
    compute::{ip_configurations, ip_configurations_mut},
    json::{address, children, children_mut, items, lower_id, remove_field, retain, set_default, text},
    path::{last_segment, parent_id},
};

pub(crate) const POOLS: &str = "backendAddressPools";
pub(crate) const BACKEND_ADDRESSES: &str = "loadBalancerBackendAddresses";
/// The field in which an IP configuration names its pools.
pub(crate) const JOINED_POOLS: &str = "loadBalancerBackendAddressPools";
/// The collections whose documents can name a pool.
const POOL_USERS: [&str; 3] = ["networkInterfaces", "virtualMachines", "virtualMachineScaleSets"];
const MAX_MEMBERS: usize = 5000;

/// Whether an entry of `loadBalancerBackendAddresses` only reflects a NIC's membership, and so is read-only.
pub(crate) fn is_nic_member(entry: &Value) -> bool {
    entry["properties"]["networkInterfaceIPConfiguration"].is_object()
}

pub(super) fn ip_members(pool: &Value) -> Vec<Value> {
    children(pool, BACKEND_ADDRESSES).iter().filter(|entry| !is_nic_member(entry)).cloned().collect()
}

pub(super) fn is_ip_based(pool: &Value) -> bool {
    children(pool, BACKEND_ADDRESSES).iter().any(|entry| !is_nic_member(entry))
}

fn is_in_pool(configuration: &Value, pool: &str) -> bool {
    children(configuration, JOINED_POOLS).iter().any(|joined| text(&joined["id"]).eq_ignore_ascii_case(pool))
}

impl Sim {
    /// The addresses of a pool's members, of either kind, in order.
    pub fn pool_members(&self, pool: &str) -> Vec<IpAddr> {
        let state = self.state.lock();
        let entries = state.pool(pool).map(|pool| children(pool, BACKEND_ADDRESSES)).unwrap_or_default();
        let by_ip = entries.iter().map(|entry| &entry["properties"]["ipAddress"]);
        let by_nic = state.nic_members(pool).map(|member| &member["properties"]["privateIPAddress"]);
        let mut members: Vec<_> = by_ip.chain(by_nic).filter_map(address).collect();
        members.sort();
        members
    }
}

impl State {
    fn nic_ip_configurations(&self) -> impl Iterator<Item = &Value> {
        self.store.of_type("networkInterfaces").flat_map(|nic| children(nic, "ipConfigurations"))
    }

    /// The IP configurations of NICs that are in a pool.
    pub(super) fn nic_members(&self, pool: &str) -> impl Iterator<Item = &Value> {
        self.nic_ip_configurations().filter(move |configuration| is_in_pool(configuration, pool))
    }

    /// Adds the two read-only lists of NIC members to each pool of a load balancer, at the size that Azure gives them.
    pub(crate) fn show_nic_members(&self, load_balancer: &mut Value) {
        let mut members_by_pool: HashMap<String, Vec<&Value>> = HashMap::new();
        for configuration in self.nic_ip_configurations() {
            for pool in children(configuration, JOINED_POOLS) {
                members_by_pool.entry(lower_id(pool)).or_default().push(&configuration["id"]);
            }
        }
        for pool in children_mut(load_balancer, POOLS) {
            let Some(members) = members_by_pool.remove(&lower_id(pool)) else { continue };
            let entry = |(index, member): (usize, &&Value)| {
                let name = format!("00000000-0000-0000-0000-{index:012x}");
                json!({
                    "id": format!("{}/{BACKEND_ADDRESSES}/{name}", text(&pool["id"])),
                    "name": name,
                    "etag": pool["etag"],
                    "type": "Microsoft.Network/loadBalancers/backendAddressPools/loadBalancerBackendAddresses",
                    "properties": {"provisioningState": "Succeeded", "networkInterfaceIPConfiguration": {"id": member}},
                })
            };
            let entries = members.iter().enumerate().map(entry).collect();
            pool["properties"][BACKEND_ADDRESSES] = entries;
            pool["properties"]["backendIPConfigurations"] = members.into_iter().cloned().map(reference).collect();
        }
    }

    /// Checks the IP members of a pool that a client sent, and takes the read-only lists out of the pool.
    pub(super) fn accept_sent_members(&self, id: &str, pool: &mut Value) -> Outcome<()> {
        let name = last_segment(id);
        let mut members = ip_members(pool);
        let mixes_kinds = !members.is_empty() && self.nic_members(id).next().is_some();
        require(!mixes_kinds, "ModificationOfNICIpConfigBackendPoolNotSupported", name)?;
        require(members.len() <= MAX_MEMBERS, "LoadBalancerBackendAddressLimitReached", name)?;
        let pool_names_network = pool["properties"]["virtualNetwork"].is_object();
        for member in &mut members {
            let properties = &mut member["properties"];
            // The members of a cross-region load balancer are frontends, which lie in no virtual network.
            let is_frontend = properties["loadBalancerFrontendIPConfiguration"].is_object();
            let names_network = properties["virtualNetwork"].is_object() || properties["subnet"].is_object();
            let code = "IpBasedLbShouldHaveVnetPropertyEitherOnPoolOrBackendAddressLevel";
            require(is_frontend || names_network != pool_names_network, code, name)?;
            if is_frontend {
                // Such a member shows the address of its frontend, which is not looked up here.
                set_default(properties, "ipAddress", "192.0.2.1");
            }
            if !self.knobs.keeps_admin_state {
                remove_field(properties, "adminState");
            }
        }
        pool["properties"][BACKEND_ADDRESSES] = members.into();
        remove_field(&mut pool["properties"], "backendIPConfigurations");
        Ok(())
    }

    /// Turns the NIC members of pools into IP members. The NICs leave the pools, but the models and the instances of
    /// scale sets go on naming them.
    pub(crate) fn migrate_to_ip_based(&mut self, call: &Call) -> Outcome {
        let id = call.top_level_id();
        let mut load_balancer = self.existing(&id)?.clone();
        let mut migrated = Vec::new();
        for pool in children_mut(&mut load_balancer, POOLS) {
            if !items(&call.body["pools"]).iter().any(|name| text(name).eq_ignore_ascii_case(text(&pool["name"]))) {
                continue;
            }
            let pool_id = lower_id(pool);
            let mut members = ip_members(pool);
            for nic_member in self.nic_members(&pool_id).map(|member| &member["properties"]) {
                let ip = &nic_member["privateIPAddress"];
                members.push(json!({"name": ip, "properties": {"ipAddress": ip}}));
                pool["properties"]["virtualNetwork"] = reference(parent_id(text(&nic_member["subnet"]["id"])));
            }
            pool["properties"][BACKEND_ADDRESSES] = members.into();
            self.remove_from_pool(&pool_id, &["networkInterfaces"]);
            migrated.push(pool["name"].clone());
        }
        self.store.put(&id, load_balancer, "Succeeded");
        Ok(Answer::json(200, &json!({"migratedPools": migrated})))
    }

    /// Whether NICs can join this pool, which they cannot once it has IP members.
    pub(crate) fn takes_nics(&self, pool: &Value) -> bool {
        !self.pool(text(&pool["id"])).is_some_and(is_ip_based)
    }

    /// The ids of the NICs, instances and scale sets that name a pool.
    pub(super) fn users_of_pool(&self, pool: &str) -> Vec<String> {
        self.users_in(pool, &POOL_USERS)
    }

    fn users_in(&self, pool: &str, collections: &[&str]) -> Vec<String> {
        let documents = collections.iter().flat_map(|collection| self.store.of_type(collection));
        let users = documents.filter(|document| ip_configurations(document).any(|found| is_in_pool(found, pool)));
        users.map(lower_id).collect()
    }

    /// Has the documents of these collections stop naming a pool, whose id is in lower case.
    pub(super) fn remove_from_pool(&mut self, pool: &str, collections: &[&str]) {
        for user in self.users_in(pool, collections) {
            self.store.edit(&user, |user| {
                for configuration in ip_configurations_mut(user) {
                    if let Some(joined) = configuration["properties"].get_mut(JOINED_POOLS) {
                        retain(joined, |joined| lower_id(joined) != pool);
                    }
                }
            });
        }
    }
}

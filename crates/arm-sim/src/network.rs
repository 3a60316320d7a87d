//! `Microsoft.Network`, apart from load balancers.

use std::{
    collections::HashSet,
    net::{Ipv4Addr, Ipv6Addr},
};

use ipnet::IpNet;
use serde_json::{Value, json};

use crate::{
    Call, State,
    json::{either, items, parts, text},
    store::{key, last_segment, parent_id},
    wire::{Answer, Outcome, require},
};

/// A field of a security rule, which must be written in the singular or in the plural, and not in both.
fn in_one_form<'a>(rule: &'a Value, one: &str, many: &str) -> Outcome<Vec<&'a str>> {
    let is_single = rule["properties"][one].is_string();
    require(is_single == parts(rule, many).is_empty(), "SecurityRuleParameterContainsUnsupportedValue", one)?;
    Ok(either(rule, one, many).collect())
}

fn check_security_rules(rules: &[Value]) -> Outcome<()> {
    require(rules.len() <= 1000, "SecurityRuleCountLimitReached", "this many rules")?;
    let (mut slots, mut names) = (HashSet::new(), HashSet::new());
    for whole in rules {
        let (name, rule) = (text(&whole["name"]), &whole["properties"]);
        require(names.insert(name.to_lowercase()), "DuplicateResourceName", name)?;
        require(slots.insert((rule["priority"].as_u64(), text(&rule["direction"]))), "SecurityRuleConflict", name)?;
        require(
            rule["priority"].as_u64().is_some_and(|priority| (100..=4096).contains(&priority)),
            "SecurityRuleInvalidPriority",
            name,
        )?;
        in_one_form(whole, "destinationPortRange", "destinationPortRanges")?;
        for side in ["source", "destination"] {
            if rule.get(format!("{side}ApplicationSecurityGroups")).is_some() {
                continue;
            }
            let prefixes = in_one_form(whole, &format!("{side}AddressPrefix"), &format!("{side}AddressPrefixes"))?;
            let ranges: Vec<IpNet> = prefixes.iter().filter_map(|prefix| prefix.parse().ok()).collect();
            let nested =
                ranges.iter().enumerate().any(|(at, a)| ranges[..at].iter().any(|b| a.contains(b) || b.contains(a)));
            require(!nested, "OverlappingSubnetsNotPermittedInSecurityRule", name)?;
        }
    }
    Ok(())
}

impl State {
    pub(crate) fn write_network(&mut self, call: &Call) -> Outcome<()> {
        if call.shape.starts_with("loadbalancers/") {
            return self.write_balancer(call);
        }
        let old = self.store.get(&call.path).cloned().unwrap_or_default();
        if call.method == "DELETE" {
            return self.delete_network(call, &old["properties"]);
        }
        require(call.method == "PUT" && call.body.is_object(), "InvalidRequestFormat", &call.path)?;
        let mut new = call.body.clone();
        require(new["location"].is_string() || call.shape.contains("subnets"), "LocationRequired", &call.path)?;
        let properties = &call.body["properties"];
        match call.shape.as_str() {
            "publicipaddresses/*" => self.check_public_ip(&call.path, &old, &mut new)?,
            "networksecuritygroups/*" => check_security_rules(items(&properties["securityRules"]))?,
            "networkinterfaces/*" => {
                self.change_pools(
                    &call.path,
                    items(&old["properties"]["ipConfigurations"]),
                    items(&properties["ipConfigurations"]),
                )?;
            }
            "routetables/*" => {
                let routes = items(&properties["routes"]);
                require(routes.len() <= self.knobs.most_routes, "RouteCountLimitReached", &call.path)?;
                let prefixes: HashSet<_> =
                    routes.iter().map(|route| text(&route["properties"]["addressPrefix"])).collect();
                require(prefixes.len() == routes.len(), "RouteConflict", &call.path)?;
            }
            "privatelinkservices/*" => {
                self.check_private_link(&call.path, properties)?;
                new["properties"]["privateEndpointConnections"] =
                    items(&old["properties"]["privateEndpointConnections"]).into();
            }
            _ => {}
        }
        self.store.put(&call.path, new, "Updating");
        Ok(())
    }

    fn delete_network(&mut self, call: &Call, old: &Value) -> Outcome<()> {
        if call.shape == "privatelinkservices/*/privateendpointconnections/*" {
            self.store.edit(parent_id(&call.path), |link| {
                if let Some(connections) = link["properties"]["privateEndpointConnections"].as_array_mut() {
                    connections.retain(|connection| key(connection) != call.path.to_lowercase());
                }
            });
            return Ok(());
        }
        require(old["ipConfiguration"].is_null(), "PublicIPAddressCannotBeDeleted", &call.path)?;
        let code = "PrivateLinkServiceWithPrivateEndpointConnectionsCannotBeDeleted";
        require(items(&old["privateEndpointConnections"]).is_empty(), code, &call.path)?;
        self.store.remove(&call.path);
        Ok(())
    }

    fn check_public_ip(&self, id: &str, old: &Value, new: &mut Value) -> Outcome<()> {
        require(
            old.is_null() || items(&old["zones"]) == items(&new["zones"]),
            "ResourceAvailabilityZonesCannotBeModified",
            id,
        )?;
        self.check_reference(&new["properties"]["publicIPPrefix"], id)?;
        let label = |ip: &Value| ip["properties"]["dnsSettings"]["domainNameLabel"].as_str().map(str::to_lowercase);
        let has_it = |other: &Value| label(other) == label(new) && key(other) != id.to_lowercase();
        require(label(new).is_none() || !self.store.of_type("publicIPAddresses").any(has_it), "DnsRecordInUse", id)?;
        for field in ["ipAddress", "ipConfiguration"] {
            match old["properties"].get(field) {
                Some(kept) => new["properties"][field] = kept.clone(),
                None => drop(new["properties"].as_object_mut().map(|properties| properties.remove(field))),
            }
        }
        Ok(())
    }

    pub(crate) fn allot_public_address(&mut self, id: &str) {
        let number = self.store.next_number() as u32;
        self.store.edit(id, |ip| {
            let address = match text(&ip["properties"]["publicIPAddressVersion"]) {
                "IPv6" => Ipv6Addr::from_bits(0x2001_0db8 << 96 | u128::from(number)).to_string(),
                _ => Ipv4Addr::from_bits(198 << 24 | 18 << 16 | number).to_string(),
            };
            if ip["properties"]["ipAddress"].is_null() {
                ip["properties"]["ipAddress"] = address.into();
            }
        });
    }

    fn check_private_link(&self, id: &str, link: &Value) -> Outcome<()> {
        for frontend in items(&link["loadBalancerFrontendIpConfigurations"]) {
            let balancer =
                self.store.get(parent_id(&key(frontend))).map_or(&Value::Null, |balancer| &balancer["properties"]);
            require(
                items(&balancer["frontendIPConfigurations"]).iter().any(|found| key(found) == key(frontend)),
                "InvalidResourceReference",
                id,
            )?;
            let by_address = items(&balancer["backendAddressPools"])
                .iter()
                .any(|pool| !items(&pool["properties"]["loadBalancerBackendAddresses"]).is_empty());
            require(!by_address, "PrivateLinkServiceIsNotSupportedForIPBasedLoadBalancer", id)?;
        }
        for configuration in items(&link["ipConfigurations"]) {
            let subnet = self.store.get(&key(&configuration["properties"]["subnet"]));
            let allowed =
                subnet.is_some_and(|subnet| subnet["properties"]["privateLinkServiceNetworkPolicies"] == "Disabled");
            require(allowed, "PrivateLinkServiceCannotBeCreatedInSubnetThatHasNetworkPoliciesEnabled", id)?;
        }
        Ok(())
    }

    /// Refuses a reference to a resource that is missing, failed or still being written.
    pub(crate) fn check_reference(&self, reference: &Value, user: &str) -> Outcome<()> {
        let Some(id) = reference["id"].as_str() else { return Ok(()) };
        let message = |state: &str| format!("Resource {id} used by resource {user} is {state}.");
        match self.store.get(id).map(|target| text(&target["properties"]["provisioningState"])) {
            None => Err(Answer::error(400, "InvalidResourceReference", message("missing"))),
            Some("Failed") => Err(Answer::error(400, "ReferencedResourceNotProvisioned", message("in Failed state"))),
            Some("Updating") => {
                let details =
                    [json!({"code": "ReferencedResourceNotProvisioned", "message": message("being updated")})];
                Err(Answer::json(429, &json!({"error": {"code": "RetryableError", "details": details}})))
            }
            Some(_) => Ok(()),
        }
    }

    /// Checks the pools that the IP configurations of `member` are to be in. Each change gives the load balancer a new
    /// ETag.
    pub(crate) fn change_pools(&mut self, member: &str, before: &[Value], after: &[Value]) -> Outcome<()> {
        let pools = |configurations: &[Value]| -> HashSet<String> {
            configurations
                .iter()
                .flat_map(|found| items(&found["properties"]["loadBalancerBackendAddressPools"]))
                .map(key)
                .collect()
        };
        let (before, after) = (pools(before), pools(after));
        for pool in after.difference(&before) {
            let balancer = self.store.get(parent_id(pool)).map_or(&Value::Null, |balancer| &balancer["properties"]);
            let found = items(&balancer["backendAddressPools"]).iter().find(|found| key(found) == *pool);
            require(found.is_some(), "InvalidResourceReference", &format!("{member}, which names {pool}"))?;
            let by_address =
                found.is_some_and(|pool| !items(&pool["properties"]["loadBalancerBackendAddresses"]).is_empty());
            require(!by_address, "NicInIpBasedBackendPoolNotSupported", last_segment(pool))?;
        }
        before.symmetric_difference(&after).for_each(|pool| self.store.edit(parent_id(pool), |_| {}));
        Ok(())
    }
}

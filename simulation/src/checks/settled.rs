//! What must come to hold once the faults stop.

use std::{collections::BTreeSet, net::IpAddr};

use azure_ccm_arm_sim::json::{address, either, items, linked_name, parts, text};
use serde_json::Value;

use super::{
    require,
    traffic::{Network, published, stem},
    writes::SHUTDOWN,
};
use crate::{
    actors::{EXCLUDED, Machine, OWNERS_ADDRESS, Power, UNINITIALIZED, Wish},
    kubernetes::{Kind, condition, has_taint, name},
    world::{Pools, World},
};

impl World {
    /// The first thing that is not yet as it should be.
    pub(crate) fn is_settled(&self) -> Result<(), String> {
        let network = Network::read(&self.azure);
        for machine in &self.machines {
            self.node_is_settled(&network, machine).map_err(|why| format!("{}: {why}", machine.vm.node_name))?;
        }
        for service in self.kubernetes.all(Kind::Services) {
            self.service_is_settled(&network, service).map_err(|why| format!("{}: {why}", name(service)))?;
        }
        self.nothing_is_left_over(&network)
    }

    fn node_is_settled(&self, network: &Network, machine: &Machine) -> Result<(), String> {
        let Some(node) = self.kubernetes.get(Kind::Nodes, &machine.vm.node_name) else {
            return require!(matches!(machine.power, Power::Stopped | Power::Gone), "it has no Node");
        };
        require!(machine.exists(), "its VM is gone, and the Node is not")?;
        require!(!has_taint(node, UNINITIALIZED), "it is not initialised")?;
        let is_stopped = machine.power == Power::Stopped;
        require!(is_stopped != (condition(node, "Ready") == "True"), "its readiness is still to change")?;
        require!(
            is_stopped == has_taint(node, SHUTDOWN) || has_failed(&self.azure.get(&machine.vm.id)),
            "it is {:?}, with the taints {}",
            machine.power,
            node["spec"]["taints"]
        )?;
        if !machine.has_registered {
            return Ok(());
        }
        let addresses = internal_addresses(node);
        require!(addresses == machine.vm.addresses, "it shows {addresses:?} for {:?}", machine.vm.addresses)?;
        require!(network.routes(node, &addresses), "{} are not routed to it", node["spec"]["podCIDRs"])?;
        require!(condition(node, "NetworkUnavailable") == "False", "it is not told that it is routed")
    }

    fn service_is_settled(&self, network: &Network, service: &Value) -> Result<(), String> {
        let is_guarded = !items(&service["metadata"]["finalizers"]).is_empty();
        let Some(wish) = self.wishes.get(name(service)) else { return require!(!is_guarded, "it is not let go") };
        require!(is_guarded, "it has no finalizer")?;
        if wish.is_invalid {
            return Ok(());
        }
        network.serves(service, wish)?;
        let addresses = published(service);
        let rules = network.balancers.iter().flat_map(|balancer| parts(balancer, "loadBalancingRules"));
        let count = rules.filter(|rule| text(&rule["name"]).starts_with(&stem(service))).count();
        require!(count == addresses.len() * wish.ports.len(), "it has {count} rules")?;
        for (at, (port, node_port)) in addresses.iter().flat_map(|at| wish.ports.iter().map(move |ports| (*at, *ports)))
        {
            let (rule, balancer) = network.rule(at, port).ok_or("it has no rule")?;
            require!(!has_failed(balancer), "its load balancer is in state Failed")?;
            let members = self.pool_is_settled(wish, &rule["properties"]["backendAddressPool"], balancer, at)?;
            members
                .into_iter()
                .filter(|_| wish.is_to_nodes)
                .try_for_each(|member| network.guards(wish, member, node_port))?;
        }
        Ok(())
    }

    /// Gives the members that it must have.
    fn pool_is_settled(
        &self,
        wish: &Wish,
        pool: &Value,
        balancer: &Value,
        like: IpAddr,
    ) -> Result<Vec<IpAddr>, String> {
        let members = self.azure.pool_members(text(&pool["id"]));
        let (is_multiple, is_by_nic) = (self.layout.pools == Pools::Multiple, self.layout.pools == Pools::ByNic);
        let own_set = usize::from(text(&balancer["name"]).starts_with("blue"));
        let (mut wanted, mut known) = (Vec::new(), BTreeSet::new());
        for machine in self.machines.iter().filter(|machine| machine.exists()) {
            let node = self.kubernetes.get(Kind::Nodes, &machine.vm.node_name);
            let held =
                if is_by_nic { machine.vm.addresses.clone() } else { node.map(internal_addresses).unwrap_or_default() };
            let Some(member) = held.into_iter().find(|address| address.is_ipv4() == like.is_ipv4()) else { continue };
            known.insert(member);
            let is_due = match node {
                None => None,
                Some(node) if node["metadata"]["labels"][EXCLUDED].is_string() => Some(false),
                _ if is_multiple && wish.health_port.is_some() => Some(wish.hosts.contains(&machine.vm.node_name)),
                _ if is_multiple => (machine.set == Some(own_set)).then_some(true),
                // Azure does not let an instance that is stopped, or a NIC that has failed, be changed.
                _ if is_by_nic && (machine.power == Power::Stopped || has_failed(&self.azure.get(&machine.vm.nic))) => {
                    None
                }
                _ => Some(true),
            };
            require!(
                is_due.is_none_or(|is_due| is_due == members.contains(&member)),
                "{} is in {}: {}",
                machine.vm.node_name,
                linked_name(pool),
                members.contains(&member)
            )?;
            wanted.extend((is_due == Some(true)).then_some(member));
        }
        require!(
            members.iter().all(|member| known.contains(member)),
            "{} has strangers: {members:?}",
            linked_name(pool)
        )?;
        Ok(wanted)
    }

    fn nothing_is_left_over(&self, network: &Network) -> Result<(), String> {
        let wanted = || {
            self.kubernetes.all(Kind::Services).filter_map(|service| Some((service, self.wishes.get(name(service))?)))
        };
        let is_owned = |name: &str| wanted().any(|(service, _)| name.contains(&stem(service)));
        // A frozen Service keeps whatever it has.
        let is_frozen = wanted().any(|(_, wish)| wish.is_invalid);
        let in_use: BTreeSet<_> = wanted().flat_map(|(service, _)| published(service)).collect();
        let is_used = |at: Option<IpAddr>| is_frozen || at.is_some_and(|at| in_use.contains(&at));
        for balancer in &network.balancers {
            require!(is_frozen || !parts(balancer, "loadBalancingRules").is_empty(), "{} is left", balancer["name"])?;
            for part in ["loadBalancingRules", "probes"].into_iter().flat_map(|collection| parts(balancer, collection))
            {
                require!(
                    text(&part["name"]).starts_with("theirs-") || is_owned(text(&part["name"])),
                    "{} is left",
                    part["id"]
                )?;
            }
            for frontend in parts(balancer, "frontendIPConfigurations") {
                require!(is_used(network.frontend_address(frontend)), "{} is left", frontend["id"])?;
            }
            for pool in parts(balancer, "backendAddressPools") {
                let service = text(&pool["name"]).strip_prefix("shop-").map(|name| name.trim_end_matches("-ipv6"));
                require!(service.is_none_or(|service| self.wishes.contains_key(service)), "{} is left", pool["id"])?;
            }
        }
        for public in network.addresses.iter().filter(|public| public["name"] != OWNERS_ADDRESS) {
            require!(
                is_owned(text(&public["name"])) && is_used(address(&public["properties"]["ipAddress"])),
                "{} is left",
                public["id"]
            )?;
        }
        for link in self.azure.all("privateLinkServices") {
            require!(!self.wishes.is_empty(), "{} is left", link["id"])?;
        }
        // An entry that no Service can be tied to waits for the next write, so only the end shows a leak.
        for rule in parts(&network.security_group, "securityRules").iter().filter(|_| self.wishes.is_empty()) {
            let destinations: Vec<_> = either(rule, "destinationAddressPrefix", "destinationAddressPrefixes").collect();
            require!(text(&rule["name"]).starts_with("theirs-"), "{} is left for {destinations:?}", rule["name"])?;
        }
        for route in
            parts(&network.route_table, "routes").iter().filter(|route| !text(&route["name"]).starts_with("theirs-"))
        {
            let is_for =
                |node: &Value| items(&node["spec"]["podCIDRs"]).contains(&route["properties"]["addressPrefix"]);
            require!(self.kubernetes.all(Kind::Nodes).any(is_for), "the route {} is left", route["name"])?;
        }
        Ok(())
    }
}

fn has_failed(resource: &Value) -> bool {
    resource["properties"]["provisioningState"] == "Failed"
}

fn internal_addresses(node: &Value) -> Vec<IpAddr> {
    let internal = items(&node["status"]["addresses"]).iter().filter(|entry| entry["type"] == "InternalIP");
    internal.filter_map(|entry| address(&entry["address"])).collect()
}

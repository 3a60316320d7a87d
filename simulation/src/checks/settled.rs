//! What must come to hold once the faults stop.

use std::{collections::BTreeSet, net::IpAddr};

use azure_ccm_arm_sim::json::{address, items, linked_name, text};
use serde_json::Value;

use super::{
    network::{Client, Listener, Network, name_prefix, published},
    require,
    writes::SHUTDOWN,
};
use crate::{
    actors::{EXCLUDED, Machine, Power, ServiceSpec, UNINITIALIZED},
    kubernetes::{Kind, condition, has_taint, name},
    layout::PoolType,
    world::{CLUSTER_NAME, LOAD_BALANCER_NAMES, World},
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
        self.autoscaler_is_settled()?;
        self.nothing_is_left_over(&network)
    }

    pub(crate) fn has_a_served_service(&self) -> bool {
        self.specs.values().any(ServiceSpec::is_servable)
    }

    /// Whether a Service's load balancer, pool or public IP has the cluster's name. If none has, a new name harms nothing.
    pub(crate) fn has_a_service_under_its_name(&self) -> bool {
        let prefixes: Vec<_> = self.kubernetes.all(Kind::Services).map(name_prefix).collect();
        let network = Network::read(&self.azure);
        let mut listeners = network.listeners();
        listeners.any(|listener| {
            let public_ip = linked_name(&listener.frontend["properties"]["publicIPAddress"]);
            let pool = linked_name(&listener.rule["properties"]["backendAddressPool"]);
            let names = [text(&listener.load_balancer["name"]), pool, public_ip];
            prefixes.iter().any(|prefix| listener.name().starts_with(prefix))
                && names.iter().any(|name| name.starts_with(CLUSTER_NAME))
        })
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
        self.drain_is_over(network, machine, node)?;
        if !machine.has_registered {
            return Ok(());
        }
        let addresses = internal_addresses(node);
        // A node manager stops with its VM, perhaps before it has replaced the addresses of an earlier VM of that name.
        let may_be_outdated = is_stopped && machine.has_node_manager;
        require!(
            may_be_outdated || addresses == machine.vm.addresses,
            "it shows {addresses:?} for {:?}",
            machine.vm.addresses
        )?;
        require!(network.routes(node, &machine.vm.addresses), "{} are not routed to it", node["spec"]["podCIDRs"])?;
        require!(condition(node, "NetworkUnavailable") == "False", "it is not told that it is routed")
    }

    fn service_is_settled(&self, network: &Network, service: &Value) -> Result<(), String> {
        let has_finalizer = !items(&service["metadata"]["finalizers"]).is_empty();
        let Some(spec) = self.specs.get(name(service)) else {
            return require!(!has_finalizer, "it still has its finalizer");
        };
        require!(has_finalizer, "it has no finalizer")?;
        if !spec.is_servable() {
            return Ok(());
        }
        network.provides(service, spec)?;
        let prefix = name_prefix(service);
        let listeners: Vec<_> = network.listeners().filter(|listener| listener.name().starts_with(&prefix)).collect();
        require!(listeners.len() == published(service).len() * spec.ports.len(), "it has {} rules", listeners.len())?;
        for listener in listeners {
            require!(!has_failed(listener.load_balancer), "its load balancer is in state Failed")?;
            let members = self.pool_is_settled(spec, &listener)?;
            // Azure has no floating IP for internal IPv6, so that traffic arrives at the Nodes too.
            if spec.disables_floating_ip || (spec.denies_others && !listener.has_floating_ip()) {
                for member in members {
                    let port = listener.port("backendPort");
                    network.admits_as_asked(spec, member, port)?;
                    let is_probed = spec.is_udp || network.admits(Client::Probe, member, "Tcp", port);
                    require!(is_probed, "the NSG keeps health probes from {member}")?;
                }
            }
        }
        Ok(())
    }

    /// Gives the members that the pool must have.
    fn pool_is_settled(&self, spec: &ServiceSpec, listener: &Listener<'_>) -> Result<Vec<IpAddr>, String> {
        let pool = listener.pool_id().rsplit('/').next().unwrap_or_default();
        let members = self.azure.pool_members(listener.pool_id());
        let mut required = Vec::new();
        let mut known = BTreeSet::new();
        for machine in self.machines.iter().filter(|machine| machine.exists()) {
            let node = self.kubernetes.get(Kind::Nodes, &machine.vm.node_name);
            known.extend(machine.vm.addresses.iter().copied());
            let addresses = match self.layout.pool_type {
                PoolType::Nic => machine.vm.addresses.clone(),
                PoolType::Ip | PoolType::IpOnSeveralLoadBalancers => node.map(internal_addresses).unwrap_or_default(),
            };
            let of_family = addresses.into_iter().find(|address| address.is_ipv4() == listener.address.is_ipv4());
            let Some(member) = of_family else { continue };
            known.insert(member);
            let Some(belongs) = node.and_then(|node| self.belongs_in_pool(machine, node, spec, listener)) else {
                continue;
            };
            let is_member = members.contains(&member);
            require!(is_member == belongs, "{} is in {pool}: {is_member}", machine.vm.node_name)?;
            if belongs {
                required.push(member);
            }
        }
        require!(members.iter().all(|member| known.contains(member)), "{pool} has members with no VM: {members:?}")?;
        Ok(required)
    }

    /// `None` if either is right.
    fn belongs_in_pool(
        &self,
        machine: &Machine,
        node: &Value,
        spec: &ServiceSpec,
        listener: &Listener<'_>,
    ) -> Option<bool> {
        if node["metadata"]["labels"][EXCLUDED].is_string() {
            // A write could start an instance that is stopped.
            let is_spared = self.layout.pool_type == PoolType::Nic && machine.power == Power::Stopped;
            return (!is_spared).then_some(false);
        }
        match self.layout.pool_type {
            PoolType::Ip => Some(true),
            PoolType::Nic => {
                // Azure does not let an instance that is stopped, or a NIC that has failed, be changed.
                let is_locked = machine.power == Power::Stopped || has_failed(&self.azure.get(&machine.vm.nic));
                (!is_locked).then_some(true)
            }
            PoolType::IpOnSeveralLoadBalancers if spec.health_check_port.is_some() => {
                Some(spec.endpoint_nodes.contains(&machine.vm.node_name))
            }
            PoolType::IpOnSeveralLoadBalancers => {
                let name = text(&listener.load_balancer["name"]);
                let primary_set = LOAD_BALANCER_NAMES.iter().position(|configured| name.starts_with(configured));
                (machine.set == primary_set).then_some(true)
            }
        }
    }
}

fn has_failed(resource: &Value) -> bool {
    resource["properties"]["provisioningState"] == "Failed"
}

fn internal_addresses(node: &Value) -> Vec<IpAddr> {
    let internal = items(&node["status"]["addresses"]).iter().filter(|entry| entry["type"] == "InternalIP");
    internal.filter_map(|entry| address(&entry["address"])).collect()
}

//! Nothing is left in Azure that no Service or Node needs.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use azure_ccm_arm_sim::json::{address, children, either, items, linked_name, text};
use serde_json::Value;
use tokio::time::Instant;

use super::{
    network::{Network, name_prefix, published},
    require,
    writes::STALENESS,
};
use crate::{
    actors::{FOREIGN_PREFIX, FREE_ADDRESS, OTHER_CLUSTER, OWNERS_PUBLIC_IP},
    kubernetes::{Kind, NAMESPACE, name},
    world::World,
};

/// What Services that were never seen to go may leave behind. Only `prune` deletes it.
#[derive(Debug, Default)]
pub(crate) struct Orphans {
    pub(crate) prefixes: BTreeSet<String>,
    /// The pools of their own that they had.
    pools: BTreeSet<String>,
    pub(crate) addresses: BTreeSet<IpAddr>,
    /// The public IPs that were tagged for one of them alone, after whichever Service they are named.
    public_ips: BTreeSet<String>,
    /// Whether one of them had NSG entries for Nodes, or rules that forward to node ports.
    has_node_ports: bool,
    /// Public IPs that no status had when a process started. If their Services want others by then, nothing tells them from
    /// what upstream left, which a takeover must not delete. They go with their Services at the latest.
    unpublished: BTreeSet<String>,
    /// When each public IP was last seen on a last frontend that has no rules and has to stay.
    last_frontends_seen: BTreeMap<String, Instant>,
    /// The public IPs of last frontends that could not go when their Services did.
    on_last_frontends: BTreeSet<String>,
    /// Those of them that a restart has made orphans.
    stranded: BTreeSet<String>,
    /// NSG entries, by destination and node port, whose Service had given up the port, and whose rule's Nodes had all gone, when
    /// a process started. Nothing tells them from the entries of another cluster.
    untied_entries: BTreeSet<(String, String)>,
    /// By name prefix: every address that a Service has had in its status.
    pub(super) once_published: BTreeMap<String, BTreeSet<IpAddr>>,
}

impl Orphans {
    /// Whether the load-balancing rule of this name is an orphan's.
    pub(crate) fn has_rule(&self, name: &str) -> bool {
        self.prefixes.iter().any(|prefix| name.starts_with(prefix))
    }

    /// Whether the last user of the public IP of this name was never seen to go.
    pub(super) fn has_public_ip(&self, name: &str) -> bool {
        self.public_ips.contains(name)
    }

    pub(super) fn add(&mut self, service: &Value, network: &Network) {
        let prefix = name_prefix(service);
        let listeners = network.listeners().filter(|listener| listener.name().starts_with(&prefix));
        let frontends = network.frontends().filter(|frontend| text(&frontend["name"]).starts_with(&prefix));
        // A shared public IP passes to its last user when the Service that it is named after leaves.
        let is_last_user = |public_ip: &&Value| tagged_services(public_ip).eq([name(service)]);
        let passed_on = network.public_ips.iter().filter(is_last_user);
        self.public_ips.extend(passed_on.map(|public_ip| text(&public_ip["name"]).to_owned()));
        // A public IP that it inherited in an earlier restore is named after an orphan.
        let is_its_own = |public_ip: &&Value| {
            let is_inherited = self.explain_name(public_ip) && tagged_services(public_ip).any(|of| of == name(service));
            is_inherited || is_last_user(public_ip) || text(&public_ip["name"]).contains(&prefix)
        };
        let public_ips: Vec<_> = network.public_ips.iter().filter(is_its_own).collect();
        self.addresses.extend(published(service));
        // The entries of an address that it had before may not have been removed yet. Those that a neighbour left on an address
        // that it pins stay while its own rules are being written.
        let nsg = network.nsg.to_string();
        let earlier = self.once_published.remove(&prefix).unwrap_or_default();
        let pinned =
            address(&service["metadata"]["annotations"]["service.beta.kubernetes.io/azure-load-balancer-ipv4"]);
        self.addresses
            .extend(earlier.into_iter().chain(pinned).filter(|address| nsg.contains(&format!("\"{address}\""))));
        self.addresses.extend(listeners.map(|listener| listener.address));
        self.addresses.extend(frontends.filter_map(|frontend| network.frontend_address(frontend)));
        self.addresses.extend(public_ips.iter().filter_map(|public_ip| address(&public_ip["properties"]["ipAddress"])));
        let rules = children(&network.nsg, "securityRules").iter();
        let mut ports = rules.flat_map(|rule| either(rule, "destinationPortRange", "destinationPortRanges"));
        self.has_node_ports |= ports.any(is_node_port);
        // Entries stay for as long as some rule forwards to their port, also those that a successor has made.
        let rules =
            network.load_balancers.iter().flat_map(|load_balancer| children(load_balancer, "loadBalancingRules"));
        let mut own_rules = rules.filter(|rule| text(&rule["name"]).starts_with(&prefix));
        self.has_node_ports |= own_rules.any(|rule| is_node_port(&rule["properties"]["backendPort"].to_string()));
        let own_pool = format!("{NAMESPACE}-{}", name(service));
        let pools =
            network.load_balancers.iter().flat_map(|load_balancer| children(load_balancer, "backendAddressPools"));
        let names = pools.map(|pool| text(&pool["name"]));
        self.pools
            .extend(names.filter(|name| name.to_lowercase().trim_end_matches("-ipv6") == own_pool).map(String::from));
        self.prefixes.insert(prefix);
    }

    /// A pool that a successor's rules use is that Service's from then on.
    pub(super) fn note_adopted_pools(&mut self, network: &Network) {
        let rules =
            network.load_balancers.iter().flat_map(|load_balancer| children(load_balancer, "loadBalancingRules"));
        let (of_orphans, of_services): (Vec<_>, Vec<_>) = rules.partition(|rule| self.explain_name(rule));
        let uses = |rules: &[&Value], pool: &str| {
            rules.iter().any(|rule| linked_name(&rule["properties"]["backendAddressPool"]) == pool)
        };
        let count = |pool: &str| {
            let pools =
                network.load_balancers.iter().flat_map(|load_balancer| children(load_balancer, "backendAddressPools"));
            pools.filter(|other| other["name"] == pool).count()
        };
        self.pools.retain(|pool| count(pool) > 1 || uses(&of_orphans, pool) || !uses(&of_services, pool));
    }

    pub(super) fn note_last_frontends(&mut self, network: &Network) {
        for load_balancer in &network.load_balancers {
            let [frontend] = children(load_balancer, "frontendIPConfigurations") else { continue };
            if self.has_to_stay(load_balancer)
                && children(load_balancer, "loadBalancingRules").is_empty()
                && let Some(public_ip) = network.public_ip_of(frontend)
            {
                self.last_frontends_seen.insert(text(&public_ip["name"]).into(), Instant::now());
            }
        }
    }

    /// A load balancer with another's pool, or an orphan's, has to stay, and Azure refuses to take its last frontend.
    fn has_to_stay(&self, load_balancer: &Value) -> bool {
        let is_orphan = |pool: &Value| self.pools.contains(text(&pool["name"]));
        children(load_balancer, "backendAddressPools").iter().any(|pool| is_foreign(pool) || is_orphan(pool))
    }

    pub(crate) fn explain_name(&self, part: &Value) -> bool {
        self.prefixes.iter().any(|prefix| text(&part["name"]).contains(prefix))
    }

    fn explain_address(&self, address: Option<IpAddr>) -> bool {
        address.is_some_and(|address| self.addresses.contains(&address))
    }
}

fn is_node_port(port: &str) -> bool {
    port.parse::<u16>().is_ok_and(|port| port >= 30_000)
}

/// The names, without the namespace, of the Services in a public IP's tag.
fn tagged_services(public_ip: &Value) -> impl Iterator<Item = &str> {
    text(&public_ip["tags"]["k8s-azure-service"]).split(',').filter_map(|key| key.split('/').nth(1))
}

fn is_local_pool(pool: &Value) -> bool {
    text(&pool["name"]).starts_with(NAMESPACE)
}

fn is_foreign(part: &Value) -> bool {
    text(&part["name"]).starts_with(FOREIGN_PREFIX)
}

impl World {
    pub(super) fn nothing_is_left_over(&self, network: &Network) -> Result<(), String> {
        // A Service that is frozen or refused keeps whatever it has, and may be waiting for more.
        if self.specs.values().all(|spec| spec.is_servable()) {
            for load_balancer in &network.load_balancers {
                self.load_balancer_is_needed(network, load_balancer)?;
            }
            self.public_ips_are_needed(network)?;
        }
        // Links outlast their annotation, so only the end shows a leak.
        if self.specs.is_empty() {
            for link in self.azure.all("privateLinkServices") {
                // A link stays with its frontend, which may have passed to another Service before that was restored.
                let on = linked_name(&link["properties"]["loadBalancerFrontendIpConfigurations"][0]);
                let frontend = network.frontends().find(|frontend| frontend["name"] == on);
                let orphans = &self.checks.orphans;
                let is_on_orphan =
                    orphans.explain_address(frontend.and_then(|frontend| network.frontend_address(frontend)));
                require!(is_on_orphan || orphans.explain_name(&link), "{} is left", link["id"])?;
            }
            self.nsg_is_clear(network)?;
        }
        self.routes_are_needed(network)
    }

    /// Notes what a process that starts now can tie to no Service, and so must leave to `prune`.
    pub(crate) fn record_restart(&mut self) {
        let network = Network::read(&self.azure);
        for public_ip in &network.public_ips {
            let at = address(&public_ip["properties"]["ipAddress"]);
            let mut tagged = tagged_services(public_ip).filter_map(|name| self.kubernetes.get(Kind::Services, name));
            if !tagged.any(|service| at.is_some_and(|at| published(service).contains(&at))) {
                self.checks.orphans.unpublished.insert(text(&public_ip["name"]).into());
            }
        }
        for frontend in network.frontends() {
            let Some(at) = network.frontend_address(frontend) else { continue };
            let is_tied = |service: &Value| {
                let is_additional = self.checks.history.was_additional_of(name(service), at);
                text(&frontend["name"]).starts_with(&name_prefix(service))
                    || (published(service).contains(&at) && !is_additional)
            };
            let has_rules = network.listeners().any(|listener| listener.address == at);
            // A Service that has turned into a ClusterIP Service, and has been let go, is as good as deleted.
            let is_managed = |service: &&Value| {
                self.specs.contains_key(name(service)) || !items(&service["metadata"]["finalizers"]).is_empty()
            };
            if !has_rules && !self.kubernetes.all(Kind::Services).filter(is_managed).any(is_tied) {
                self.checks.orphans.addresses.insert(at);
            }
        }
        // An additional address may be another cluster's too, so only a Service's own ports and sources are its to remove there.
        // An entry whose port or sources it gives up around a restart can then no longer be tied to it.
        let nsg = network.nsg.to_string();
        let mut additional: Vec<_> = self.checks.history.additional_addresses().collect();
        additional
            .retain(|address| network.frontends().all(|frontend| network.frontend_address(frontend) != Some(*address)));
        additional.push(FREE_ADDRESS);
        let orphans = &mut self.checks.orphans;
        orphans.addresses.extend(additional.into_iter().filter(|address| nsg.contains(&format!("\"{address}\""))));
        orphans.stranded.append(&mut orphans.on_last_frontends);
        self.record_untied_entries(&network);
    }

    fn record_untied_entries(&mut self, network: &Network) {
        let of_services = self.kubernetes.all(Kind::Services).flat_map(|service| items(&service["spec"]["ports"]));
        let mut ports: BTreeSet<_> = of_services.map(|port| port["nodePort"].to_string()).collect();
        ports.extend(network.listeners().map(|listener| listener.port("backendPort").to_string()));
        let of_nodes = self.kubernetes.all(Kind::Nodes).flat_map(|node| items(&node["status"]["addresses"]));
        let nodes: BTreeSet<_> = of_nodes.map(|entry| text(&entry["address"])).collect();
        for rule in children(&network.nsg, "securityRules") {
            let destinations = || either(rule, "destinationAddressPrefix", "destinationAddressPrefixes");
            if destinations().any(|destination| nodes.contains(destination)) {
                continue;
            }
            let rule_ports = either(rule, "destinationPortRange", "destinationPortRanges");
            for port in rule_ports.filter(|port| is_node_port(port) && !ports.contains(*port)) {
                let entries = destinations().map(|destination| (destination.to_owned(), port.to_owned()));
                self.checks.orphans.untied_entries.extend(entries);
            }
        }
    }

    /// A Service is let go although its frontend has to stay, and only the running process then knows whose the public IP was.
    pub(super) fn record_release(&mut self) {
        let orphans = &mut self.checks.orphans;
        orphans.note_last_frontends(&Network::read(&self.azure));
        // Another Service's write may replace the frontend while the removal of the finalizer is on its way.
        orphans.last_frontends_seen.retain(|_, seen| seen.elapsed() < STALENESS);
        orphans.on_last_frontends.extend(orphans.last_frontends_seen.keys().cloned());
    }

    fn wanted_services(&self) -> impl Iterator<Item = &Value> {
        self.kubernetes.all(Kind::Services).filter(|service| self.specs.contains_key(name(service)))
    }

    fn is_published(&self, address: Option<IpAddr>) -> bool {
        address.is_some_and(|address| self.wanted_services().any(|service| published(service).contains(&address)))
    }

    fn load_balancer_is_needed(&self, network: &Network, load_balancer: &Value) -> Result<(), String> {
        let orphans = &self.checks.orphans;
        let rules = children(load_balancer, "loadBalancingRules");
        let pools = children(load_balancer, "backendAddressPools");
        let frontends = children(load_balancer, "frontendIPConfigurations");
        for part in rules.iter().chain(children(load_balancer, "probes")) {
            let is_owned = self.wanted_services().any(|service| text(&part["name"]).starts_with(&name_prefix(service)));
            require!(is_owned || is_foreign(part) || orphans.explain_name(part), "{} is left", part["id"])?;
        }
        let is_orphan = |frontend: &Value| {
            orphans.explain_name(frontend) || orphans.explain_address(network.frontend_address(frontend))
        };
        let keeps_last_frontend = frontends.len() == 1 && orphans.has_to_stay(load_balancer);
        for frontend in frontends {
            let is_needed = self.is_published(network.frontend_address(frontend));
            require!(is_needed || keeps_last_frontend || is_orphan(frontend), "{} is left", frontend["id"])?;
        }
        require!(!frontends.is_empty() || pools.iter().any(is_foreign), "{} is left", load_balancer["id"])?;
        for pool in pools.iter().filter(|pool| is_local_pool(pool)) {
            let is_used =
                rules.iter().any(|rule| pool["name"] == linked_name(&rule["properties"]["backendAddressPool"]));
            require!(is_used || !orphans.prefixes.is_empty(), "{} is left", pool["id"])?;
        }
        Ok(())
    }

    fn public_ips_are_needed(&self, network: &Network) -> Result<(), String> {
        for public_ip in &network.public_ips {
            let name = text(&public_ip["name"]);
            let is_foreign = name == OWNERS_PUBLIC_IP || name.starts_with(OTHER_CLUSTER);
            let is_on_frontend = network.frontends().any(|frontend| network.public_ip_of(frontend) == Some(public_ip));
            let retained_from = text(&public_ip["tags"]["k8s-azure-retained-from"]).split('/').nth(1);
            let awaits_its_service = self.checks.orphans.unpublished.contains(name)
                && tagged_services(public_ip).any(|service| self.specs.contains_key(service));
            let history = &self.checks.history;
            let is_for_guest =
                address(&public_ip["properties"]["ipAddress"]).is_some_and(|at| history.may_retain_as_guest(at));
            let is_retained = retained_from.is_some_and(|service| history.may_retain(service) || is_for_guest);
            require!(
                is_foreign
                    || is_on_frontend
                    || is_retained
                    || awaits_its_service
                    || self.checks.orphans.stranded.contains(name)
                    || self.checks.orphans.public_ips.contains(name)
                    || self.checks.orphans.explain_name(public_ip),
                "{name} is left"
            )?;
        }
        Ok(())
    }

    fn nsg_is_clear(&self, network: &Network) -> Result<(), String> {
        let orphans = &self.checks.orphans;
        for rule in children(&network.nsg, "securityRules").iter().filter(|rule| !is_foreign(rule)) {
            let is_for_nodes = either(rule, "destinationPortRange", "destinationPortRanges").all(is_node_port);
            for destination in either(rule, "destinationAddressPrefix", "destinationAddressPrefixes") {
                let address = destination.parse().ok();
                let is_explained = address.is_some_and(|address| self.other_cluster_addresses.contains(&address))
                    || orphans.explain_address(address)
                    || either(rule, "destinationPortRange", "destinationPortRanges")
                        .all(|port| orphans.untied_entries.contains(&(destination.to_owned(), port.to_owned())))
                    || (is_for_nodes && orphans.has_node_ports);
                require!(is_explained, "{} is left for {destination}", rule["name"])?;
            }
        }
        Ok(())
    }

    /// The route of a Node that went unseen stays for as long as a VM has its next hop.
    fn routes_are_needed(&self, network: &Network) -> Result<(), String> {
        for route in children(&network.route_table, "routes").iter().filter(|route| !is_foreign(route)) {
            let properties = &route["properties"];
            let has_range = |node: &Value| items(&node["spec"]["podCIDRs"]).contains(&properties["addressPrefix"]);
            let leads_to_vm = address(&properties["nextHopIpAddress"]).is_some_and(|next_hop| {
                self.machines.iter().any(|machine| machine.exists() && machine.vm.addresses.contains(&next_hop))
            });
            require!(
                leads_to_vm || self.kubernetes.all(Kind::Nodes).any(has_range),
                "route {} is left",
                route["name"]
            )?;
        }
        Ok(())
    }
}

//! Azure's network as a packet would meet it.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use azure_ccm_arm_sim::{
    Sim,
    json::{address, child, children, items, linked_name, text},
    network_id,
};
use serde_json::Value;

use super::{leaks::Orphans, require, security_rule::SecurityRule};
use crate::{
    actors::{ALLOWED_SOURCE, OWNERS_PUBLIC_IP, SHARED_PRIVATE_ADDRESS, ServiceSpec},
    kubernetes::uid,
};

pub(crate) struct Network {
    pub(super) load_balancers: Vec<Value>,
    pub(super) public_ips: Vec<Value>,
    pub(super) nsg: Value,
    pub(super) route_table: Value,
    /// Positions in `public_ips`.
    public_ips_by_name: BTreeMap<String, usize>,
    listeners: BTreeMap<IpAddr, Vec<ListenerPosition>>,
    /// The NSG's rules, in the order in which they are applied.
    security_rules: Vec<SecurityRule>,
}

/// Where a [`Listener`]'s parts are in the documents.
struct ListenerPosition {
    load_balancer: usize,
    frontend: usize,
    rule: usize,
}

/// A load-balancing rule, with what it refers to.
#[derive(Clone, Copy)]
pub(super) struct Listener<'n> {
    pub(super) load_balancer: &'n Value,
    pub(super) frontend: &'n Value,
    pub(super) rule: &'n Value,
    pub(super) address: IpAddr,
}

/// Who connects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Client {
    /// Someone on the Internet whom no Service lists.
    Stranger,
    /// Someone in the range that restricted Services list.
    Office,
    /// A VM in the virtual network, which no Service lists either.
    Neighbour,
    /// Azure's health probe.
    Probe,
}

/// What the names of a Service's parts begin with.
pub(crate) fn name_prefix(service: &Value) -> String {
    format!("a{}", &uid(service).replace('-', "")[..31])
}

pub(crate) fn published(service: &Value) -> Vec<IpAddr> {
    items(&service["status"]["loadBalancer"]["ingress"]).iter().filter_map(|ingress| address(&ingress["ip"])).collect()
}

impl Client {
    fn address(self, destination: IpAddr) -> IpAddr {
        match (self, destination) {
            (Self::Probe, _) => Ipv4Addr::new(168, 63, 129, 16).into(),
            (Self::Office, _) => ALLOWED_SOURCE.into(),
            (Self::Stranger, IpAddr::V4(_)) => Ipv4Addr::new(198, 51, 100, 9).into(),
            (Self::Stranger, IpAddr::V6(_)) => Ipv6Addr::new(0x2001, 0xdb9, 0, 0, 0, 0, 0, 9).into(),
            (Self::Neighbour, IpAddr::V4(_)) => Ipv4Addr::new(10, 0, 250, 9).into(),
            (Self::Neighbour, IpAddr::V6(_)) => Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0xfa, 9).into(),
        }
    }

    fn service_tag(self) -> &'static str {
        match self {
            Self::Neighbour => "VirtualNetwork",
            Self::Probe => "AzureLoadBalancer",
            Self::Stranger | Self::Office => "Internet",
        }
    }
}

impl Listener<'_> {
    pub(super) fn name(&self) -> &str {
        text(&self.rule["name"])
    }

    pub(super) fn protocol(&self) -> &str {
        text(&self.rule["properties"]["protocol"])
    }

    pub(super) fn port(&self, field: &str) -> u16 {
        self.rule["properties"][field].as_u64().unwrap_or_default() as u16
    }

    pub(super) fn has_floating_ip(&self) -> bool {
        self.rule["properties"]["enableFloatingIP"] == true
    }

    pub(super) fn is_internal(&self) -> bool {
        self.frontend["properties"]["publicIPAddress"].is_null()
    }

    pub(super) fn pool_id(&self) -> &str {
        text(&self.rule["properties"]["backendAddressPool"]["id"])
    }

    /// Whether the address is the one that was asked for, on the subnet and the load balancer that were asked for.
    fn is_placed_as(&self, spec: &ServiceSpec) -> bool {
        let linked = |field: &str| linked_name(&self.frontend["properties"][field]);
        let has_asked_address = if spec.is_internal {
            let subnet = if spec.is_on_ingress_subnet { "ingress" } else { "nodes" };
            // A Service that names no subnet keeps a published address on another's frontend, wherever that is.
            let is_on_anothers =
                self.name().get(..32).is_some_and(|prefix| !text(&self.frontend["name"]).starts_with(prefix));
            let is_in_subnet = linked("subnet") == subnet || (is_on_anothers && !spec.is_on_ingress_subnet);
            self.is_internal()
                && is_in_subnet
                && (!spec.is_shared || SHARED_PRIVATE_ADDRESS.parse() == Ok(self.address))
        } else {
            !self.is_internal() && (linked("publicIPAddress") == OWNERS_PUBLIC_IP) == spec.is_shared
        };
        has_asked_address && (!spec.is_on_blue || text(&self.load_balancer["name"]).starts_with("blue"))
    }

    fn probe_port(&self) -> Option<u64> {
        let probe = child(self.load_balancer, "probes", linked_name(&self.rule["properties"]["probe"]))?;
        probe["properties"]["port"].as_u64()
    }
}

impl Network {
    pub(crate) fn read(azure: &Sim) -> Self {
        let public_ips = azure.all("publicIPAddresses");
        let names = public_ips.iter().map(|public_ip| text(&public_ip["name"]).to_owned());
        let nsg = azure.get(&network_id("networkSecurityGroups", "nsg"));
        let mut network = Self {
            load_balancers: azure.all("loadBalancers"),
            public_ips_by_name: names.zip(0..).collect(),
            public_ips,
            security_rules: SecurityRule::all_of(&nsg),
            nsg,
            route_table: azure.get(&network_id("routeTables", "routes")),
            listeners: BTreeMap::new(),
        };
        network.listeners = network.find_listeners();
        network
    }

    fn find_listeners(&self) -> BTreeMap<IpAddr, Vec<ListenerPosition>> {
        let mut listeners = BTreeMap::<_, Vec<_>>::new();
        for (load_balancer, document) in self.load_balancers.iter().enumerate() {
            let frontends = children(document, "frontendIPConfigurations");
            let by_name: BTreeMap<_, _> = frontends.iter().map(|frontend| text(&frontend["name"])).zip(0..).collect();
            for (rule, part) in children(document, "loadBalancingRules").iter().enumerate() {
                let name = linked_name(&part["properties"]["frontendIPConfiguration"]);
                let Some(&frontend) = by_name.get(name) else { continue };
                let Some(address) = self.frontend_address(&frontends[frontend]) else { continue };
                listeners.entry(address).or_default().push(ListenerPosition { load_balancer, frontend, rule });
            }
        }
        listeners
    }

    pub(super) fn public_ip_of(&self, frontend: &Value) -> Option<&Value> {
        let name = linked_name(&frontend["properties"]["publicIPAddress"]);
        self.public_ips_by_name.get(name).map(|position| &self.public_ips[*position])
    }

    pub(crate) fn frontend_address(&self, frontend: &Value) -> Option<IpAddr> {
        match self.public_ip_of(frontend) {
            Some(public_ip) => address(&public_ip["properties"]["ipAddress"]),
            None => address(&frontend["properties"]["privateIPAddress"]),
        }
    }

    pub(super) fn frontends(&self) -> impl Iterator<Item = &Value> {
        self.load_balancers.iter().flat_map(|load_balancer| children(load_balancer, "frontendIPConfigurations"))
    }

    pub(super) fn listeners(&self) -> impl Iterator<Item = Listener<'_>> {
        self.listeners.keys().flat_map(|address| self.listeners_at(*address))
    }

    /// Whether a load-balancing rule uses the frontend of this name.
    pub(crate) fn has_rule_on(&self, frontend: &str) -> bool {
        self.listeners().any(|listener| listener.frontend["name"] == frontend)
    }

    fn listeners_at(&self, address: IpAddr) -> impl Iterator<Item = Listener<'_>> {
        self.listeners.get(&address).into_iter().flatten().map(move |position| {
            let load_balancer = &self.load_balancers[position.load_balancer];
            let frontend = &children(load_balancer, "frontendIPConfigurations")[position.frontend];
            let rule = &children(load_balancer, "loadBalancingRules")[position.rule];
            Listener { load_balancer, frontend, rule, address }
        })
    }

    pub(super) fn listener(&self, address: IpAddr, spec: &ServiceSpec, port: u16) -> Option<Listener<'_>> {
        let mut listeners = self.listeners_at(address);
        listeners.find(|listener| listener.port("frontendPort") == port && listener.protocol() == protocol(spec))
    }

    pub(crate) fn has_rule_of(&self, prefix: &str, address: IpAddr) -> bool {
        self.listeners_at(address).any(|listener| listener.name().starts_with(prefix))
    }

    /// Whether a rule of anyone but the Service with this name prefix listens on an address.
    pub(crate) fn has_rule_of_others(&self, prefix: &str, address: IpAddr) -> bool {
        self.listeners_at(address).any(|listener| !listener.name().starts_with(prefix))
    }

    /// Whether a DNS label is no Service's own, and is on an address that is retained, orphaned, or used by others than the
    /// Service with this name prefix.
    pub(crate) fn has_label_for_others(&self, prefix: &str, label: &str, orphans: &Orphans) -> bool {
        self.public_ips.iter().any(|public_ip| {
            let properties = &public_ip["properties"];
            let is_retained = !public_ip["tags"]["k8s-azure-retained-from"].is_null();
            let is_shared = address(&properties["ipAddress"]).is_some_and(|at| self.has_rule_of_others(prefix, at));
            properties["dnsSettings"]["domainNameLabel"] == label
                && public_ip["tags"]["k8s-azure-dns-label-service"].is_null()
                && (is_retained || is_shared || orphans.has_public_ip(text(&public_ip["name"])))
        })
    }

    /// The NSG's verdict. By default it admits the virtual network and health probes alone.
    pub(super) fn admits(&self, client: Client, destination: IpAddr, protocol: &str, port: u16) -> bool {
        let source = client.address(destination);
        let applies = |rule: &&SecurityRule| {
            rule.takes(protocol, port)
                && rule.destinations.has_address(destination)
                && (rule.sources.has_tag(client.service_tag()) || rule.sources.has_address(source))
        };
        match self.security_rules.iter().find(applies) {
            Some(rule) => rule.is_allow,
            None => matches!(client, Client::Neighbour | Client::Probe),
        }
    }

    /// Whether a Service's published addresses take its ports, from those who may call and nobody else. The pools behind
    /// the rules are left out.
    pub(super) fn serves(&self, service: &Value, spec: &ServiceSpec) -> Result<(), String> {
        let addresses = published(service);
        let family_count = if spec.is_dual_stack { 2 } else { 1 };
        require!(addresses.len() == family_count, "it has the addresses {addresses:?}")?;
        for address in addresses {
            for asked in &spec.ports {
                let port = asked.port;
                let listener = self.listener(address, spec, port);
                let listener = listener.ok_or_else(|| format!("no rule takes {address} port {port}"))?;
                let backend_port = if listener.has_floating_ip() { port } else { asked.node_port };
                let probe_port = spec.health_check_port.or((!spec.is_udp).then_some(asked.node_port));
                let is_right = listener.name().starts_with(&name_prefix(service))
                    && listener.port("backendPort") == backend_port
                    && listener.probe_port() == probe_port.map(u64::from);
                require!(is_right, "the rule {} is not as asked: {}", listener.name(), listener.rule["properties"])?;
                require!(listener.is_placed_as(spec), "{address} is not where it is asked for")?;
                if !spec.disables_floating_ip {
                    self.admits_as_asked(spec, address, port)?;
                }
            }
        }
        Ok(())
    }

    /// As [`Self::serves`], with the settings of the public IP, which carry no traffic.
    pub(super) fn provides(&self, service: &Value, spec: &ServiceSpec) -> Result<(), String> {
        self.serves(service, spec)?;
        let listeners = published(service).into_iter().filter_map(|address| self.listeners_at(address).next());
        for public_ip in listeners.filter_map(|listener| self.public_ip_of(listener.frontend)) {
            let properties = &public_ip["properties"];
            let label = text(&properties["dnsSettings"]["domainNameLabel"]);
            require!(spec.dns_label.as_ref().is_none_or(|asked| asked == label), "its DNS label is {label:?}")?;
            // A retained address is never replaced, and its Service is told so.
            let is_retained = !public_ip["tags"]["k8s-azure-retained-from"].is_null();
            let is_told = items(&service["status"]["conditions"]).iter().any(|one| one["reason"] == "IPTagsKept");
            let has_ip_tags = !items(&properties["ipTags"]).is_empty();
            require!(!spec.has_ip_tags || has_ip_tags || (is_retained && is_told), "it lacks its IP tags")?;
        }
        Ok(())
    }

    pub(super) fn admits_as_asked(&self, spec: &ServiceSpec, destination: IpAddr, port: u16) -> Result<(), String> {
        let mut expected = vec![(Client::Stranger, !spec.is_restricted && !spec.is_internal)];
        if spec.is_restricted && destination.is_ipv4() {
            expected.push((Client::Office, true));
        }
        if spec.denies_others {
            expected.push((Client::Neighbour, false));
        } else if spec.is_internal && !spec.is_restricted {
            expected.push((Client::Neighbour, true));
        }
        for (client, is_asked) in expected {
            let is_admitted = self.admits(client, destination, protocol(spec), port);
            require!(is_admitted == is_asked, "{client:?} is admitted to {destination} port {port}: {is_admitted}")?;
        }
        Ok(())
    }

    fn next_hop(&self, pod_range: &Value) -> Option<IpAddr> {
        let routes = children(&self.route_table, "routes");
        let route = routes.iter().find(|route| route["properties"]["addressPrefix"] == *pod_range)?;
        address(&route["properties"]["nextHopIpAddress"])
    }

    /// Whether every pod range of a Node leads to one of these addresses.
    pub(super) fn routes(&self, node: &Value, addresses: &[IpAddr]) -> bool {
        let ranges = items(&node["spec"]["podCIDRs"]);
        !ranges.is_empty()
            && ranges.iter().all(|range| self.next_hop(range).is_some_and(|hop| addresses.contains(&hop)))
    }
}

fn protocol(spec: &ServiceSpec) -> &'static str {
    if spec.is_udp { "Udp" } else { "Tcp" }
}

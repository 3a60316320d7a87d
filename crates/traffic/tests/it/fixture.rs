//! A small settled cluster, and ways to build Azure's documents.

use std::net::IpAddr;

use azure_ccm_arm::{
    GroupId, Kind, ResourceId,
    network::{
        Family, Frontend, LoadBalancer, Pool, PrivateLinkService, PublicIp, Rule, SecurityGroup, SecurityRule,
        TransportProtocol,
    },
};
use azure_ccm_traffic::{
    Cluster, Documents, Evidence, Guard, Node, PoolType, Port, Refusal, Service, SourceRules, Violation, Write,
};
use serde_json::{Value, json};

pub(crate) const WEB: &str = "20.0.0.1";
pub(crate) const DB: &str = "10.0.1.1";
pub(crate) const OFFICE: &str = "203.0.113.0/24";
pub(crate) const NODES: [&str; 2] = ["10.0.0.4", "10.0.0.5"];
pub(crate) const PUBLIC: &str = "kubernetes";
pub(crate) const INTERNAL: &str = "kubernetes-internal";

/// A row of a table: what happens, the change that it makes, and the rule that is then broken.
pub(crate) type Case<T> = (&'static str, fn(&mut World, &mut T), Option<Violation>);

#[derive(Clone)]
pub(crate) struct World {
    pub(crate) cluster: Cluster,
    pub(crate) load_balancers: Vec<LoadBalancer>,
    pub(crate) public_ips: Vec<PublicIp>,
    pub(crate) nsg: SecurityGroup,
    pub(crate) links: Vec<PrivateLinkService>,
    pub(crate) services: Vec<Service>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) evidence: Evidence,
}

impl World {
    /// Service 1, `web`, is public and open. Service 2, `db`, is internal and denies all but 10.0.0.0/24.
    pub(crate) fn new() -> Self {
        let mut db = service(2, "db", DB, 5432);
        db.internal = true;
        db.sources = Some(SourceRules { deny_all: true, ..ranges(&["10.0.0.0/24"]) });
        let node = |address: &str| Node {
            name: address.into(),
            addresses: vec![ip(address)],
            is_member: true,
            ..Node::default()
        };
        Self {
            cluster: Cluster {
                name: "kubernetes".into(),
                load_balancers: vec![lb_id(PUBLIC), lb_id(INTERNAL)],
                pool_type: PoolType::Ip,
                configurations: Vec::new(),
            },
            load_balancers: vec![
                load_balancer(PUBLIC, public_frontend(1, &managed_name(1)), rule(PUBLIC, 1, 1, 80)),
                load_balancer(INTERNAL, internal_frontend(2, DB), rule(INTERNAL, 2, 2, 5432)),
            ],
            public_ips: vec![public_ip(&managed_name(1), WEB, Some("default/web"))],
            nsg: nsg(vec![
                allow(500, &["Internet"], &[WEB], &["80"]),
                allow(501, &["10.0.0.0/24"], &[DB], &["5432"]),
                deny(4095, &[DB], &["*"]),
            ]),
            links: Vec::new(),
            services: vec![service(1, "web", WEB, 80), db],
            nodes: NODES.map(node).into(),
            evidence: Evidence::default(),
        }
    }

    pub(crate) fn web(&mut self) -> &mut Service {
        &mut self.services[0]
    }

    pub(crate) fn db(&mut self) -> &mut Service {
        &mut self.services[1]
    }

    /// Serves `web` at the Nodes' port 30080.
    pub(crate) fn turn_floating_ip_off(&mut self) {
        self.web().disables_floating_ip = true;
        let rule = &mut self.load_balancers[0].properties.rules[0].properties;
        rule.floating_ip = Some(false);
        rule.backend_port = Some(30080);
        self.nsg.properties.rules[0] = allow(500, &["Internet"], &NODES, &["30080"]);
    }

    pub(crate) fn documents(&self) -> Documents<'_> {
        Documents {
            load_balancers: self.load_balancers.iter().collect(),
            public_ips: self.public_ips.iter().collect(),
            nsg: Some(&self.nsg),
            private_link_services: self.links.iter().collect(),
            subnets: Vec::new(),
        }
    }

    pub(crate) fn check(&self, write: Write<'_>) -> Result<(), Refusal> {
        let services: Vec<_> = self.services.iter().collect();
        Guard::new(&self.cluster, &self.documents(), &services, &self.nodes, &self.evidence).check(write)
    }
}

/// Runs a table. Each row starts from `world`, and from what `written` takes from that.
pub(crate) fn run<T>(
    world: &World,
    written: impl Fn(&World) -> T,
    check: impl Fn(&World, &T) -> Result<(), Refusal>,
    cases: &[Case<T>],
) {
    let mut wrong = Vec::new();
    for (name, change, expected) in cases {
        let mut world = world.clone();
        let mut document = written(&world);
        change(&mut world, &mut document);
        let refusal = check(&world, &document).err();
        if refusal.as_ref().map(|refusal| refusal.violation) != *expected {
            wrong.push(format!("{name}: expected {expected:?}, got {refusal:?}"));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

pub(crate) fn parse<T: serde::de::DeserializeOwned>(value: Value) -> T {
    serde_json::from_str(&value.to_string()).unwrap()
}

pub(crate) fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub(crate) fn id(kind: Kind, name: &str) -> ResourceId {
    GroupId::new("subscription", "group").resource(kind, name)
}

pub(crate) fn lb_id(name: &str) -> ResourceId {
    id(Kind::LoadBalancer, name)
}

/// The name prefix of the Service with this number.
pub(crate) fn prefix(number: u32) -> String {
    format!("a{number:08x}{}", "0".repeat(23))
}

pub(crate) fn managed_name(number: u32) -> String {
    format!("kubernetes-{}", prefix(number))
}

pub(crate) fn tcp(port: u16) -> Port {
    Port { protocol: TransportProtocol::Tcp, port, node_port: Some(30000 + port), has_rule: true }
}

pub(crate) fn service(number: u32, name: &str, address: &str, port: u16) -> Service {
    Service {
        name: format!("default/{name}").into(),
        uid: format!("{number:08x}-0000-0000-0000-000000000000"),
        published: vec![ip(address)],
        families: vec![Family::V4],
        ports: vec![tcp(port)],
        sources: Some(SourceRules::default()),
        ..Service::default()
    }
}

/// A Service that pins an address and has not been served.
pub(crate) fn pinning(number: u32, address: &str, port: u16) -> Service {
    Service { published: Vec::new(), pinned_addresses: vec![ip(address)], ..service(number, "other", address, port) }
}

pub(crate) fn ranges(texts: &[&str]) -> SourceRules {
    SourceRules { ranges: texts.iter().map(|text| text.parse().unwrap()).collect(), ..SourceRules::default() }
}

pub(crate) fn public_ip(name: &str, address: &str, services: Option<&str>) -> PublicIp {
    let tags = services.map(|names| json!({"k8s-azure-service": names, "k8s-azure-cluster-name": "kubernetes"}));
    parse(json!({
        "id": id(Kind::PublicIPAddress, name), "name": name, "tags": tags,
        "properties": {"ipAddress": address, "publicIPAllocationMethod": "Static"},
    }))
}

pub(crate) fn public_frontend(number: u32, public_ip: &str) -> Frontend {
    parse(
        json!({"name": prefix(number), "properties": {"publicIPAddress": {"id": id(Kind::PublicIPAddress, public_ip)}}}),
    )
}

pub(crate) fn internal_frontend(number: u32, address: &str) -> Frontend {
    let subnet = id(Kind::VirtualNetwork, "vnet").child("subnets", "nodes");
    parse(json!({"name": prefix(number), "properties": {"privateIPAddress": address, "subnet": {"id": subnet}}}))
}

/// A rule of Service `number` on the frontend of Service `frontend`.
pub(crate) fn rule(load_balancer: &str, number: u32, frontend: u32, port: u16) -> Rule {
    let parent = lb_id(load_balancer);
    let name = format!("{}-TCP-{port}", prefix(number));
    parse(json!({"id": parent.child("loadBalancingRules", &name), "name": name, "properties": {
        "protocol": "Tcp", "frontendPort": port, "backendPort": port, "enableFloatingIP": true,
        "frontendIPConfiguration": {"id": parent.child("frontendIPConfigurations", prefix(frontend))},
        "backendAddressPool": {"id": parent.child("backendAddressPools", "kubernetes")},
    }}))
}

pub(crate) fn pool(name: &str, members: &[&str]) -> Pool {
    let member = |address: &&str| json!({"name": address, "properties": {"ipAddress": address}});
    let members: Vec<_> = members.iter().map(member).collect();
    parse(json!({"name": name, "properties": {"loadBalancerBackendAddresses": members}}))
}

fn load_balancer(name: &str, frontend: Frontend, rule: Rule) -> LoadBalancer {
    parse(json!({"id": lb_id(name), "name": name, "sku": {"name": "Standard"}, "properties": {
        "frontendIPConfigurations": [frontend], "loadBalancingRules": [rule],
        "backendAddressPools": [pool("kubernetes", &NODES)],
    }}))
}

pub(crate) fn nsg(rules: Vec<SecurityRule>) -> SecurityGroup {
    parse(json!({"id": id(Kind::SecurityGroup, "nsg"), "properties": {"securityRules": rules}}))
}

pub(crate) fn allow(priority: i32, sources: &[&str], destinations: &[&str], ports: &[&str]) -> SecurityRule {
    parse(json!({"name": format!("k8s-azure-lb_allow_IPv4_{priority}"), "properties": {
        "priority": priority, "access": "Allow", "direction": "Inbound", "protocol": "Tcp", "sourcePortRange": "*",
        "sourceAddressPrefixes": sources, "destinationAddressPrefixes": destinations, "destinationPortRanges": ports,
    }}))
}

pub(crate) fn deny(priority: i32, destinations: &[&str], ports: &[&str]) -> SecurityRule {
    parse(json!({"name": format!("k8s-azure-lb_deny-all_IPv4_{priority}"), "properties": {
        "priority": priority, "access": "Deny", "direction": "Inbound", "protocol": "*", "sourcePortRange": "*",
        "sourceAddressPrefix": "*", "destinationAddressPrefixes": destinations, "destinationPortRanges": ports,
    }}))
}

pub(crate) fn named(name: &str, rule: SecurityRule) -> SecurityRule {
    SecurityRule { name: name.into(), ..rule }
}

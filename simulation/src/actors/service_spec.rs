//! What a user asks of one Service, and the manifest that says so.

use std::net::IpAddr;

use fastrand::Rng;
use serde_json::{Map, Value, json};
use tokio::time::Instant;

use super::OWNERS_PUBLIC_IP;
use crate::{
    faults::{one_in, pick},
    layout::{Layout, PoolType},
};

pub(crate) const ALLOWED_SOURCE: [u8; 4] = [203, 0, 113, 99];
pub(crate) const SHARED_PRIVATE_ADDRESS: &str = "10.0.100.1";
const ANNOTATION_PREFIX: &str = "service.beta.kubernetes.io/";
const INTERNAL: &str = "azure-load-balancer-internal";
const DENY_ALL: &str = "azure-deny-all-except-load-balancer-source-ranges";
const ALLOWED_RANGES: &str = "azure-allowed-ip-ranges";
const SOURCE_ANNOTATIONS: [&str; 3] = [ALLOWED_RANGES, "load-balancer-source-ranges", "azure-allowed-service-tags"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Port {
    pub(crate) port: u16,
    pub(crate) node_port: u16,
}

/// An annotation with a value that is valid for none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Typo {
    key: String,
    value: &'static str,
}

/// An address that a Service names, and that is usually another Service's or a Node's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Borrowed {
    Pinned(IpAddr),
    Additional(IpAddr),
}

#[derive(Clone, Debug)]
pub(crate) struct ServiceSpec {
    /// The number in its name, from which its ports follow.
    pub(crate) slot: u16,
    /// They differ between Services, so that those that share an address do not clash.
    pub(crate) ports: Vec<Port>,
    pub(crate) is_udp: bool,
    pub(crate) is_internal: bool,
    /// It pins the owner's public IP, or one private address, as other Services may.
    pub(crate) is_shared: bool,
    pub(crate) is_restricted: bool,
    pub(crate) denies_others: bool,
    pub(crate) disables_floating_ip: bool,
    pub(crate) is_dual_stack: bool,
    /// Set if its traffic policy is `Local`.
    pub(crate) health_check_port: Option<u16>,
    pub(crate) is_on_ingress_subnet: bool,
    /// It asks for the second load balancer.
    pub(crate) is_on_blue: bool,
    pub(crate) has_private_link: bool,
    pub(crate) has_ip_tags: bool,
    pub(crate) dns_label: Option<String>,
    pub(crate) typo: Option<Typo>,
    pub(crate) borrowed: Option<Borrowed>,
    /// The Nodes of its pods.
    pub(crate) endpoint_nodes: Vec<String>,
    /// When it last asked for something else.
    pub(crate) changed_at: Instant,
    pub(crate) is_unchanged: bool,
}

impl Typo {
    /// Any annotation that the product knows, but most often one that decides who gets in or which address is used.
    pub(super) fn random(rng: &mut Rng, port: u16) -> Self {
        let reference = azure_ccm_lb::annotation_reference();
        let key = if rng.bool() {
            reference[rng.usize(..reference.len())].key
        } else {
            pick(
                rng,
                [INTERNAL, DENY_ALL, ALLOWED_RANGES, "azure-pip-ip-tags", "azure-disable-load-balancer-floating-ip"],
            )
        };
        let value = pick(rng, ["yes!", "203.0.113.1/24", "RoutingPreference:Internet", "-1 ?"]);
        Self { key: key.replace("<port>", &port.to_string()), value }
    }

    pub(crate) fn is_in_retention(&self) -> bool {
        self.key == "azure-pip-retain"
    }

    /// Such a typo fails closed, and so may rightly cost the Service traffic.
    pub(crate) fn is_in_sources(&self) -> bool {
        SOURCE_ANNOTATIONS.contains(&self.key.as_str())
    }
}

impl ServiceSpec {
    /// A public Service with one port, which differs for each `slot`.
    pub(super) fn plain(slot: u16) -> Self {
        let port = first_port(slot);
        Self {
            slot,
            ports: vec![Port { port, node_port: 30_000 + port }],
            is_udp: false,
            is_internal: false,
            is_shared: false,
            is_restricted: false,
            denies_others: false,
            disables_floating_ip: false,
            is_dual_stack: false,
            health_check_port: None,
            is_on_ingress_subnet: false,
            is_on_blue: false,
            has_private_link: false,
            has_ip_tags: false,
            dns_label: None,
            typo: None,
            borrowed: None,
            endpoint_nodes: Vec::new(),
            changed_at: Instant::now(),
            is_unchanged: true,
        }
    }

    pub(super) fn random(rng: &mut Rng, slot: u16, layout: &Layout) -> Self {
        let first_port = first_port(slot) + rng.u16(..2);
        let ports = (0..rng.u16(1..=2)).map(|index| first_port + 10 * index);
        let has_several_load_balancers = layout.pool_type == PoolType::IpOnSeveralLoadBalancers;
        let has_private_links = layout.pool_type == PoolType::Nic && !layout.is_azure_stack;
        let is_internal = one_in(rng, 3);
        let is_shared = one_in(rng, 4);
        let is_restricted = one_in(rng, 3);
        let has_own_private_address = is_internal && !is_shared;
        let has_own_public_ip = !is_internal && !is_shared;
        Self {
            ports: ports.map(|port| Port { port, node_port: 30_000 + port }).collect(),
            is_udp: one_in(rng, 5),
            is_internal,
            is_shared,
            is_restricted,
            denies_others: is_restricted && rng.bool(),
            // An NSG has room for 4,000 destinations, and each such Service needs up to three for every Node.
            disables_floating_ip: one_in(rng, 5) && (!layout.is_large || slot == 0),
            is_dual_stack: layout.is_dual_stack && !is_shared && rng.bool(),
            health_check_port: one_in(rng, 3).then_some(health_check_port(slot)),
            is_on_ingress_subnet: has_own_private_address && !layout.is_dual_stack && one_in(rng, 3),
            // A Service may name an address or a load balancer, and not both.
            is_on_blue: has_several_load_balancers && !is_shared && rng.bool(),
            has_private_link: has_own_private_address && has_private_links && one_in(rng, 3),
            has_ip_tags: has_own_public_ip && one_in(rng, 5),
            dns_label: (has_own_public_ip && !layout.is_dual_stack && one_in(rng, 3)).then(|| format!("shop-{slot}")),
            typo: one_in(rng, 12).then(|| Typo::random(rng, first_port)),
            ..Self::plain(slot)
        }
    }

    /// One of the many Services of a large cluster, which has one rule, since a Node can be behind only 300.
    pub(super) fn ordinary(rng: &mut Rng, slot: u16) -> Self {
        Self {
            is_internal: one_in(rng, 10),
            is_restricted: one_in(rng, 4),
            health_check_port: one_in(rng, 20).then_some(health_check_port(slot)),
            ..Self::plain(slot)
        }
    }

    /// Whether the controller is expected to serve it just as it asks.
    pub(crate) fn is_servable(&self) -> bool {
        self.typo.is_none() && self.borrowed.is_none()
    }

    /// Whether it pins this address, which it has seen in another's status.
    pub(crate) fn pins(&self, address: IpAddr) -> bool {
        self.borrowed_pin() == Some(address)
    }

    pub(crate) fn borrowed_pin(&self) -> Option<IpAddr> {
        match self.borrowed? {
            Borrowed::Pinned(address) => Some(address),
            Borrowed::Additional(_) => None,
        }
    }

    pub(crate) fn additional_address(&self) -> Option<IpAddr> {
        match self.borrowed? {
            Borrowed::Additional(address) => Some(address),
            Borrowed::Pinned(_) => None,
        }
    }

    /// Whether a change from `self` to `other` leaves the Service no reason to change its addresses.
    pub(crate) fn asks_for_same_addresses(&self, other: &Self) -> bool {
        let pin = |spec: &Self| spec.borrowed.filter(|borrowed| matches!(borrowed, Borrowed::Pinned(_)));
        self.is_internal == other.is_internal
            && self.is_shared == other.is_shared
            && self.is_dual_stack == other.is_dual_stack
            && self.is_on_ingress_subnet == other.is_on_ingress_subnet
            && self.is_on_blue == other.is_on_blue
            && self.has_ip_tags == other.has_ip_tags
            && pin(self) == pin(other)
    }

    pub(crate) fn admits_the_internet(&self) -> bool {
        let is_in_doubt = self.typo.as_ref().is_some_and(|typo| typo.key == INTERNAL || typo.is_in_sources());
        !self.is_internal && !self.is_restricted && !is_in_doubt
    }

    pub(crate) fn admits_the_virtual_network(&self) -> bool {
        let has_mistyped_range =
            self.typo.as_ref().is_some_and(|typo| typo.key.ends_with("-ranges") && typo.is_in_sources());
        !self.denies_others && !has_mistyped_range
    }

    fn annotations(&self) -> Map<String, Value> {
        let all = [
            (self.is_internal, INTERNAL, "true"),
            (self.is_shared && self.is_internal, "azure-load-balancer-ipv4", SHARED_PRIVATE_ADDRESS),
            (self.is_shared && !self.is_internal, "azure-pip-name", OWNERS_PUBLIC_IP),
            (self.is_restricted, ALLOWED_RANGES, "203.0.113.0/24"),
            (self.denies_others, DENY_ALL, "true"),
            (self.disables_floating_ip, "azure-disable-load-balancer-floating-ip", "true"),
            (self.is_on_ingress_subnet, "azure-load-balancer-internal-subnet", "ingress"),
            (self.has_private_link, "azure-pls-create", "true"),
            (self.is_on_blue, "azure-load-balancer-configurations", "blue"),
            (self.has_ip_tags, "azure-pip-ip-tags", "RoutingPreference=Internet"),
        ];
        let mut annotations = Map::new();
        let mut set = |key: &str, value: &str| annotations.insert(format!("{ANNOTATION_PREFIX}{key}"), value.into());
        for (_, key, value) in all.into_iter().filter(|(is_given, ..)| *is_given) {
            set(key, value);
        }
        if let Some(label) = &self.dns_label {
            set("azure-dns-label-name", label);
        }
        match self.borrowed {
            Some(Borrowed::Pinned(address)) => set("azure-load-balancer-ipv4", &address.to_string()),
            Some(Borrowed::Additional(address)) => set("azure-additional-public-ips", &address.to_string()),
            None => None,
        };
        if let Some(typo) = &self.typo {
            set(&typo.key, typo.value);
        }
        annotations
    }

    pub(super) fn write_to(&self, service: &mut Value) {
        let protocol = if self.is_udp { "UDP" } else { "TCP" };
        let port = |Port { port, node_port }: &Port| json!({"name": format!("p{port}"), "port": port, "nodePort": node_port, "protocol": protocol});
        service["metadata"]["annotations"] = self.annotations().into();
        service["spec"] = json!({
            "type": "LoadBalancer",
            "ports": self.ports.iter().map(port).collect::<Value>(),
            "ipFamilies": if self.is_dual_stack { json!(["IPv4", "IPv6"]) } else { json!(["IPv4"]) },
            "externalTrafficPolicy": if self.health_check_port.is_some() { "Local" } else { "Cluster" },
            "healthCheckNodePort": self.health_check_port,
        });
    }

    /// One line for the log.
    pub(super) fn summary(&self) -> String {
        let annotations = Value::from(self.annotations()).to_string().replace(ANNOTATION_PREFIX, "");
        let ports: Vec<_> = self.ports.iter().map(|port| port.port).collect();
        let flags =
            [(self.is_udp, " UDP"), (self.health_check_port.is_some(), " Local"), (self.is_dual_stack, " dual-stack")];
        let flags: String = flags.into_iter().filter(|(is_set, _)| *is_set).map(|(_, word)| word).collect();
        format!("{ports:?}{flags} {annotations}")
    }
}

fn first_port(slot: u16) -> u16 {
    100 + 20 * slot
}

pub(super) fn health_check_port(slot: u16) -> u16 {
    40_000 + slot
}

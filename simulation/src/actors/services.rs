//! Users make, change and delete Services.

use azure_ccm_arm_sim::json::merge;
use fastrand::Rng;
use serde_json::{Map, Value, json};
use tokio::time::Instant;

use super::OWNERS_ADDRESS;
use crate::{
    kubernetes::{Kind, NAMESPACE},
    world::{Layout, Pools, World},
};

pub(crate) const ALLOWED_SOURCE: [u8; 4] = [203, 0, 113, 99];
pub(crate) const SHARED_PRIVATE_ADDRESS: &str = "10.0.100.1";
const MAX_SERVICES: u16 = 6;

/// What a user asks of one Service.
#[derive(Clone, Debug)]
pub(crate) struct Wish {
    /// Each with its node port. They differ between Services, so that those that share an address do not clash.
    pub(crate) ports: Vec<(u16, u16)>,
    pub(crate) is_udp: bool,
    pub(crate) is_internal: bool,
    pub(crate) is_shared: bool,
    pub(crate) is_restricted: bool,
    pub(crate) is_to_nodes: bool,
    pub(crate) is_dual_stack: bool,
    pub(crate) health_port: Option<u16>,
    /// It has an annotation that does not parse.
    pub(crate) is_invalid: bool,
    pub(crate) is_on_ingress_subnet: bool,
    pub(crate) is_blue: bool,
    denies_others: bool,
    has_link: bool,
    /// The Nodes of its pods.
    pub(crate) hosts: Vec<String>,
    pub(crate) since: Instant,
    pub(crate) is_first: bool,
}

impl Wish {
    fn random(dice: &mut Rng, slot: u16, layout: &Layout) -> Self {
        let mut one_in = |count: u8| dice.u8(..count) == 0;
        let first = 100 * (slot + 1) + u16::from(one_in(2));
        // Among several load balancers, a Service cannot move off an address that it shares.
        let (is_internal, is_shared) = (one_in(3), one_in(4) && layout.pools != Pools::Multiple);
        let (is_restricted, is_to_nodes) = (one_in(3), one_in(5));
        Self {
            ports: [first, first + 10][..1 + usize::from(one_in(2))]
                .iter()
                .map(|port| (*port, 30_000 + port))
                .collect(),
            is_udp: one_in(5),
            is_internal,
            is_shared,
            is_restricted,
            is_to_nodes,
            is_dual_stack: layout.is_dual_stack && !is_shared && one_in(2),
            health_port: one_in(3).then_some(32_000 + slot),
            is_invalid: one_in(12),
            denies_others: is_restricted && !is_to_nodes && one_in(2),
            is_on_ingress_subnet: is_internal && !is_shared && !layout.is_dual_stack && one_in(3),
            has_link: is_internal && !is_shared && layout.pools == Pools::ByNic && one_in(3),
            is_blue: layout.pools == Pools::Multiple && one_in(2),
            hosts: Vec::new(),
            since: Instant::now(),
            is_first: true,
        }
    }

    fn annotations(&self) -> Map<String, Value> {
        let all = [
            (self.is_internal, "azure-load-balancer-internal", "true"),
            (self.is_shared && self.is_internal, "azure-load-balancer-ipv4", SHARED_PRIVATE_ADDRESS),
            (self.is_shared && !self.is_internal, "azure-pip-name", OWNERS_ADDRESS),
            (self.is_restricted, "azure-allowed-ip-ranges", "203.0.113.0/24"),
            (self.denies_others, "azure-deny-all-except-load-balancer-source-ranges", "true"),
            (self.is_to_nodes, "azure-disable-load-balancer-floating-ip", "true"),
            (self.is_on_ingress_subnet, "azure-load-balancer-internal-subnet", "ingress"),
            (self.has_link, "azure-pls-create", "true"),
            (self.is_blue, "azure-load-balancer-configurations", "blue"),
            (self.is_invalid, "azure-load-balancer-tcp-idle-timeout", "soon"),
        ];
        let given = all.into_iter().filter(|(is_given, ..)| *is_given);
        given.map(|(_, key, value)| (format!("service.beta.kubernetes.io/{key}"), value.into())).collect()
    }

    fn write(&self, service: &mut Value) {
        let protocol = if self.is_udp { "UDP" } else { "TCP" };
        let port = |(port, node_port): &(u16, u16)| json!({"name": format!("p{port}"), "port": port, "nodePort": node_port, "protocol": protocol});
        service["metadata"]["annotations"] = self.annotations().into();
        service["spec"] = json!({
            "type": "LoadBalancer",
            "ports": self.ports.iter().map(port).collect::<Value>(),
            "ipFamilies": (&["IPv4", "IPv6"][..1 + usize::from(self.is_dual_stack)]),
            "externalTrafficPolicy": if self.health_port.is_some() { "Local" } else { "Cluster" },
            "healthCheckNodePort": self.health_port,
        });
    }
}

impl World {
    pub(crate) fn change_a_service(&mut self) {
        let slot = self.dice.u16(..MAX_SERVICES);
        let name = format!("web-{slot}");
        let mut wish = Wish::random(&mut self.dice, slot, &self.layout);
        let Some(service) = self.kubernetes.get(Kind::Services, &name) else {
            self.note_change("Service made", &format!("{name} {:?}", wish.annotations()));
            let mut service = json!({"metadata": {"name": name, "namespace": NAMESPACE}});
            wish.write(&mut service);
            self.kubernetes.create(Kind::Services, service);
            self.wishes.insert(name.clone(), wish);
            return self.move_pods(&name);
        };
        if service["metadata"]["deletionTimestamp"].is_string() {
            return;
        }
        match (self.dice.u8(..10), self.wishes.get(&name).cloned()) {
            (0 | 1, _) => return self.delete_service(&name),
            (2, Some(_)) => {
                self.note_change("Service turned ClusterIP", &name);
                self.wishes.remove(&name);
                let patch = json!({"spec": {"type": "ClusterIP", "healthCheckNodePort": null}, "status": null});
                return self.kubernetes.edit(Kind::Services, &name, |service| merge(service, &patch));
            }
            (3 | 4, Some(_)) => return self.move_pods(&name),
            (5, Some(old)) => {
                wish = Wish { health_port: old.health_port.xor(Some(32_000 + slot)), since: wish.since, ..old }
            }
            (6, Some(old)) => wish = Wish { ports: wish.ports, is_invalid: wish.is_invalid, since: wish.since, ..old },
            _ => {}
        }
        wish.is_first = false;
        self.note_change(
            "Service changed",
            &format!("{name} {:?} {:?} {:?} {}", wish.annotations(), wish.ports, wish.health_port, wish.is_dual_stack),
        );
        self.kubernetes.edit(Kind::Services, &name, |service| wish.write(service));
        self.wishes.insert(name.clone(), wish);
        self.move_pods(&name);
    }

    pub(crate) fn delete_service(&mut self, name: &str) {
        self.note_change("Service deleted", name);
        self.wishes.remove(name);
        self.kubernetes.delete(Kind::Services, name);
        self.kubernetes.delete(Kind::Slices, name);
    }

    fn move_pods(&mut self, name: &str) {
        let others = self.machines[1..].iter().filter(|_| self.dice.u8(..3) == 0);
        let hosts: Vec<_> =
            self.machines[..1].iter().chain(others).map(|machine| machine.vm.node_name.clone()).collect();
        let endpoints: Value = hosts.iter().map(|host| json!({"nodeName": host})).collect();
        if self.kubernetes.get(Kind::Slices, name).is_none() {
            let metadata =
                json!({"name": name, "namespace": NAMESPACE, "labels": {"kubernetes.io/service-name": name}});
            self.kubernetes.create(Kind::Slices, json!({"metadata": metadata}));
        }
        self.kubernetes.edit(Kind::Slices, name, |slice| slice["endpoints"] = endpoints);
        self.wishes.entry(name.into()).and_modify(|wish| wish.hosts = hosts);
    }
}

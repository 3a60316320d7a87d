//! VMs come, stop and go, and their kubelets and Kubernetes' own node controller keep the Nodes.

use std::time::Duration;

use azure_ccm_arm_sim::Vm;
use azure_ccm_arm_sim::json::{merge, push, retain};
use azure_ccm_component::clock;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    kubernetes::{Kind, condition},
    weather::up_to,
    world::World,
};

pub(crate) const GRACE: Duration = Duration::from_mins(1);
pub(crate) const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
pub(crate) const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
const MAX_MACHINES: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Power {
    Running,
    Stopped,
    Deleting,
    Gone,
}

pub(crate) struct Machine {
    pub(crate) vm: Vm,
    /// Its index among the world's sets.
    pub(crate) set: Option<usize>,
    pub(crate) power: Power,
    pub(crate) power_since: Instant,
    pub(crate) made: Instant,
    /// Until then, a GET of it answers 404.
    pub(crate) shown_at: Instant,
    /// When anything about it or its Node last changed, readiness aside.
    pub(crate) changed: Instant,
    /// Until then its kubelet is silent, though it runs.
    silent_until: Instant,
    /// Its kubelet has posted the Node's status, so the Node is this VM's and no longer an earlier one's of that name.
    pub(crate) has_registered: bool,
    /// Nothing happens to it, so that every load balancer has a member.
    is_anchor: bool,
}

impl Machine {
    pub(crate) fn exists(&self) -> bool {
        matches!(self.power, Power::Running | Power::Stopped)
    }

    fn set_power(&mut self, power: Power) {
        (self.power, self.power_since, self.changed) = (power, Instant::now(), Instant::now());
    }
}

impl World {
    pub(crate) fn add_first_machines(&mut self) {
        for set in 0..2 {
            self.add_machine(Some(set), true);
        }
        (0..self.dice.u8(..6)).for_each(|_| self.scale_out());
    }

    pub(crate) fn machine(&self, node: &str) -> Option<&Machine> {
        self.machines.iter().find(|machine| machine.vm.node_name == node)
    }

    pub(crate) fn change_a_machine(&mut self) {
        let at = self.dice.usize(..self.machines.len());
        let (Machine { power, is_anchor, set, .. }, name) =
            (&self.machines[at], self.machines[at].vm.node_name.clone());
        match (self.dice.u8(..12), *power) {
            _ if *is_anchor => self.scale_out(),
            (_, Power::Gone) if set.is_none() => self.make_anew(at),
            (_, Power::Gone | Power::Deleting) | (0, _) => self.scale_out(),
            (1..=3, _) => self.delete_machine(at),
            (_, Power::Stopped) => self.switch(at, Power::Running),
            (4 | 5, _) => self.switch(at, Power::Stopped),
            (6 | 7, _) => {
                self.note_change("Node excluded or let back", &name);
                self.machines[at].changed = Instant::now();
                self.kubernetes.edit(Kind::Nodes, &name, |node| {
                    let label = node["metadata"]["labels"][EXCLUDED].is_null().then_some("true");
                    merge(node, &json!({"metadata": {"labels": {EXCLUDED: label}}}));
                });
            }
            _ => self.silence(at),
        }
    }

    /// The Node goes NotReady, and its VM runs on.
    pub(crate) fn silence(&mut self, at: usize) {
        self.note_change("kubelet falls silent", &self.machines[at].vm.node_name.clone());
        self.machines[at].silent_until = Instant::now() + up_to(&mut self.dice, 200_000);
    }

    fn scale_out(&mut self) {
        if self.machines.len() < MAX_MACHINES {
            let set = Some(self.dice.usize(..5)).filter(|set| *set < self.sets.len());
            self.add_machine(set, false);
        }
    }

    fn add_machine(&mut self, set: Option<usize>, is_anchor: bool) {
        let name = format!("alone-{}", self.kubernetes.version() * 100 + self.dice.u64(..100));
        let vm = match set {
            Some(set) => self.azure.grow(&self.sets[set], 1).remove(0),
            None if self.machine(&name).is_some() => return,
            None => self.azure.add_vm(&name, &name),
        };
        self.note_change("VM made", &vm.node_name);
        let mut machine = self.boot(vm, set, is_anchor);
        if self.dice.u8(..4) == 0 {
            machine.shown_at += up_to(&mut self.dice, GRACE.as_millis() as u64 - 1000);
        }
        self.machines.push(machine);
    }

    fn boot(&mut self, vm: Vm, set: Option<usize>, is_anchor: bool) -> Machine {
        let now = Instant::now();
        Machine {
            vm,
            set,
            power: Power::Running,
            power_since: now,
            made: now,
            shown_at: now,
            changed: now,
            silent_until: now + up_to(&mut self.dice, 20_000),
            has_registered: false,
            is_anchor,
        }
    }

    /// Under its old name, with a new NIC and new addresses.
    fn make_anew(&mut self, at: usize) {
        let name = self.machines[at].vm.node_name.clone();
        self.note_change("VM made anew under its name", &name);
        self.machines[at] = self.boot(self.azure.add_vm(&name, &name), None, false);
    }

    fn delete_machine(&mut self, at: usize) {
        self.note_change("VM deleted", &self.machines[at].vm.node_name.clone());
        self.azure.set_provisioning_state(&self.machines[at].vm.id, "Deleting");
        self.machines[at].set_power(Power::Deleting);
    }

    fn switch(&mut self, at: usize, power: Power) {
        let is_started = power == Power::Running;
        self.note_change(if is_started { "VM started" } else { "VM stopped" }, &self.machines[at].vm.node_name.clone());
        self.azure.set_power(&self.machines[at].vm, if is_started { "running" } else { "deallocated" });
        self.machines[at].set_power(power);
    }

    /// Lets a moment pass for every machine.
    pub(crate) fn tend_machines(&mut self) {
        for at in 0..self.machines.len() {
            let machine = &mut self.machines[at];
            if machine.power == Power::Deleting && self.dice.bool() {
                self.azure.delete_vm(&machine.vm);
                self.foreign.retain(|foreign| foreign.resource != machine.vm.nic);
                machine.set_power(Power::Gone);
            }
            let name = machine.vm.node_name.clone();
            if machine.power == Power::Running && machine.silent_until <= Instant::now() {
                self.post_status(at, &name);
            } else if self.dice.u8(..3) == 0 {
                self.set_ready(&name, "Unknown");
            }
        }
        let is_forgotten = |machine: &Machine| {
            machine.power == Power::Gone
                && machine.power_since.elapsed() > GRACE * 2
                && self.kubernetes.get(Kind::Nodes, &machine.vm.node_name).is_none()
        };
        self.machines.retain(|machine| !is_forgotten(machine));
    }

    fn post_status(&mut self, at: usize, name: &str) {
        let machine = &mut self.machines[at];
        let is_first = !std::mem::replace(&mut machine.has_registered, true);
        if self.kubernetes.get(Kind::Nodes, name).is_none() {
            machine.changed = Instant::now();
            let mut node = json!({"metadata": {"name": name}, "spec": {"taints": [{"key": UNINITIALIZED, "effect": "NoSchedule"}]}});
            if self.dice.bool() {
                node["spec"]["providerID"] = machine.vm.provider_id().into();
            }
            self.kubernetes.create(Kind::Nodes, node);
        } else if is_first {
            // The node manager's part, on a VM that has taken an old Node over.
            machine.changed = Instant::now();
            let addresses: Value =
                machine.vm.addresses.iter().map(|ip| json!({"type": "InternalIP", "address": ip})).collect();
            self.kubernetes.edit(Kind::Nodes, name, |node| node["status"]["addresses"] = addresses);
        } else if self.dice.u8(..50) == 0 {
            self.kubernetes.edit(Kind::Nodes, name, |node| node["status"]["heartbeat"] = json!(clock::now()));
        }
        self.set_ready(name, "True");
    }

    fn set_ready(&mut self, name: &str, status: &str) {
        if self.kubernetes.get(Kind::Nodes, name).is_none_or(|node| condition(node, "Ready") == status) {
            return;
        }
        tracing::info!("READY {name} {status}");
        self.kubernetes.edit(Kind::Nodes, name, |node| {
            let conditions = &mut node["status"]["conditions"];
            retain(conditions, |condition| condition["type"] != "Ready");
            push(conditions, json!({"type": "Ready", "status": status, "lastTransitionTime": Time(clock::now())}));
        });
    }

    /// A Node that never got a provider ID is kept on purpose, and an operator removes it.
    pub(crate) fn remove_nameless_nodes(&mut self) {
        for machine in self.machines.iter().filter(|machine| !machine.exists()) {
            let node = self.kubernetes.get(Kind::Nodes, &machine.vm.node_name);
            if node.is_some_and(|node| node["spec"]["providerID"].is_null()) {
                self.kubernetes.delete(Kind::Nodes, &machine.vm.node_name);
            }
        }
    }
}

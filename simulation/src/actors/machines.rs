//! VMs come, stop and go, and their kubelets and Kubernetes' own node controller keep the Nodes.

use std::time::Duration;

use azure_ccm_arm_sim::Vm;
use azure_ccm_arm_sim::json::{merge, push, retain};
use azure_ccm_component::clock;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::evictions::Notice;
use crate::{
    faults::{one_in, random_duration},
    kubernetes::{Kind, condition},
    world::World,
};

pub(crate) const GRACE: Duration = Duration::from_mins(1);
pub(crate) const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
pub(crate) const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
/// How many machines a cluster may have beyond those that it starts with.
const ROOM: usize = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Power {
    Running,
    Stopped,
    Deleting,
    Gone,
}

/// A VM, and the state of its kubelet.
pub(crate) struct Machine {
    pub(crate) vm: Vm,
    /// Its index among the world's sets.
    pub(crate) set: Option<usize>,
    pub(crate) power: Power,
    pub(crate) power_changed_at: Instant,
    pub(crate) made_at: Instant,
    /// Until then, a GET of it answers 404.
    pub(crate) visible_from: Instant,
    /// When anything about it or its Node last changed, readiness aside.
    pub(crate) changed_at: Instant,
    /// Until then its kubelet is silent, though it runs.
    silent_until: Instant,
    /// Its kubelet has posted the Node's status, so the Node is this VM's and no longer an earlier one's of that name.
    pub(crate) has_registered: bool,
    /// Nothing happens to it, so that every load balancer has a member.
    pub(super) is_permanent: bool,
    pub(crate) has_node_manager: bool,
    pub(crate) notice: Option<Notice>,
}

impl Machine {
    pub(crate) fn exists(&self) -> bool {
        matches!(self.power, Power::Running | Power::Stopped)
    }

    fn set_power(&mut self, power: Power) {
        self.power = power;
        self.power_changed_at = Instant::now();
        self.changed_at = Instant::now();
    }
}

impl World {
    pub(crate) fn add_first_machines(&mut self) {
        for set in 0..self.layout.configurations.max(2) {
            self.add_machine(Some(set));
            self.machines[set].is_permanent = true;
        }
        // A route table holds 400 routes, and a Node has one for each family.
        let count = match (self.layout.is_large, self.layout.is_dual_stack) {
            (false, _) => self.rng.usize(..6),
            (true, false) => self.rng.usize(200..350),
            (true, true) => self.rng.usize(100..170),
        };
        self.max_machines = self.machines.len() + count + ROOM;
        (0..count).for_each(|_| self.scale_out());
    }

    pub(crate) fn machine(&self, node: &str) -> Option<&Machine> {
        self.machines.iter().find(|machine| machine.vm.node_name == node)
    }

    pub(crate) fn change_a_machine(&mut self) {
        let index = self.rng.usize(..self.machines.len());
        let Machine { power, is_permanent, set, .. } = self.machines[index];
        let name = self.machines[index].vm.node_name.clone();
        match (self.rng.u8(..12), power) {
            _ if is_permanent => self.scale_out(),
            (_, Power::Gone) if set.is_none() => self.make_anew(index),
            (_, Power::Gone | Power::Deleting) | (0, _) => self.scale_out(),
            (1..=3, _) => self.delete_machine(index),
            (_, Power::Stopped) => self.switch_power(index, Power::Running),
            (4 | 5, _) => self.switch_power(index, Power::Stopped),
            (6 | 7, _) => {
                self.record_change("Node excluded or let back", &name);
                self.machines[index].changed_at = Instant::now();
                self.kubernetes.edit(Kind::Nodes, &name, |node| {
                    let label = node["metadata"]["labels"][EXCLUDED].is_null().then_some("true");
                    merge(node, &json!({"metadata": {"labels": {EXCLUDED: label}}}));
                });
            }
            _ => self.silence_kubelet(index),
        }
    }

    /// The Node goes NotReady, and its VM runs on.
    pub(crate) fn silence_kubelet(&mut self, index: usize) {
        self.record_change("kubelet falls silent", &self.machines[index].vm.node_name.clone());
        self.machines[index].silent_until = Instant::now() + random_duration(&mut self.rng, Duration::from_secs(200));
    }

    pub(super) fn has_room_for_a_machine(&self) -> bool {
        self.machines.len() < self.max_machines
    }

    fn scale_out(&mut self) {
        if self.has_room_for_a_machine() {
            let set = if self.rng.u8(..5) < 2 { None } else { Some(self.rng.usize(..self.sets.len())) };
            self.add_machine(set);
        }
    }

    /// With no `set`, the VM stands alone.
    pub(super) fn add_machine(&mut self, set: Option<usize>) {
        let name = format!("alone-{}", self.kubernetes.version() * 1000 + self.rng.u64(..1000));
        let vm = match set {
            Some(set) => self.azure.grow(&self.sets[set], 1).remove(0),
            None if self.machine(&name).is_some() => return,
            None => self.azure.add_vm(&name, &name),
        };
        self.add_new_vm(vm, set);
    }

    pub(crate) fn add_new_vm(&mut self, vm: Vm, set: Option<usize>) {
        self.record_change("VM made", &vm.node_name);
        let mut machine = self.boot(vm, set);
        let rarity = if self.layout.is_large { 20 } else { 2 };
        machine.has_node_manager = self.layout.has_node_managers && one_in(&mut self.rng, rarity);
        if one_in(&mut self.rng, 4) {
            machine.visible_from += random_duration(&mut self.rng, GRACE - Duration::from_secs(1));
        }
        self.machines.push(machine);
    }

    fn boot(&mut self, vm: Vm, set: Option<usize>) -> Machine {
        let now = Instant::now();
        Machine {
            vm,
            set,
            power: Power::Running,
            power_changed_at: now,
            made_at: now,
            visible_from: now,
            changed_at: now,
            silent_until: now + random_duration(&mut self.rng, Duration::from_secs(20)),
            has_registered: false,
            is_permanent: false,
            has_node_manager: false,
            notice: None,
        }
    }

    /// Under its old name, with a new NIC and new addresses.
    fn make_anew(&mut self, index: usize) {
        let name = self.machines[index].vm.node_name.clone();
        self.record_change("VM made anew under its name", &name);
        let has_node_manager = self.machines[index].has_node_manager;
        self.machines[index] = Machine { has_node_manager, ..self.boot(self.azure.add_vm(&name, &name), None) };
    }

    fn delete_machine(&mut self, index: usize) {
        self.record_change("VM deleted", &self.machines[index].vm.node_name.clone());
        self.azure.set_provisioning_state(&self.machines[index].vm.id, "Deleting");
        self.machines[index].set_power(Power::Deleting);
    }

    /// The VM is gone, with its NIC.
    pub(crate) fn remove_vm(&mut self, index: usize) {
        let machine = &mut self.machines[index];
        self.azure.delete_vm(&machine.vm);
        self.foreign_parts.retain(|part| part.resource != machine.vm.nic);
        machine.set_power(Power::Gone);
    }

    pub(super) fn switch_power(&mut self, index: usize, power: Power) {
        let is_started = power == Power::Running;
        self.record_change(
            if is_started { "VM started" } else { "VM stopped" },
            &self.machines[index].vm.node_name.clone(),
        );
        self.azure.set_power(&self.machines[index].vm, if is_started { "running" } else { "deallocated" });
        self.machines[index].set_power(power);
    }

    /// Finishes deletions of VMs, and lets each kubelet report or be missed.
    pub(crate) fn tick_machines(&mut self) {
        self.end_scheduled_events();
        for index in 0..self.machines.len() {
            if self.machines[index].power == Power::Deleting && self.rng.bool() {
                self.remove_vm(index);
            }
            let machine = &self.machines[index];
            let name = machine.vm.node_name.clone();
            if machine.power == Power::Running && machine.silent_until <= Instant::now() {
                self.post_status(index, &name);
            } else if one_in(&mut self.rng, 3) {
                self.set_ready(&name, "Unknown");
            }
        }
        let is_forgotten = |machine: &Machine| {
            machine.power == Power::Gone
                && machine.power_changed_at.elapsed() > GRACE * 2
                && self.kubernetes.get(Kind::Nodes, &machine.vm.node_name).is_none()
        };
        self.machines.retain(|machine| !is_forgotten(machine));
    }

    fn post_status(&mut self, index: usize, name: &str) {
        let machine = &mut self.machines[index];
        let is_first = !std::mem::replace(&mut machine.has_registered, true);
        if self.kubernetes.get(Kind::Nodes, name).is_none() {
            machine.changed_at = Instant::now();
            let mut node = json!({"metadata": {"name": name}, "spec": {"taints": [{"key": UNINITIALIZED, "effect": "NoSchedule"}]}});
            if self.rng.bool() {
                node["spec"]["providerID"] = machine.vm.provider_id().into();
            }
            self.kubernetes.create(Kind::Nodes, node);
        } else if is_first && machine.has_node_manager {
            machine.changed_at = Instant::now();
        } else if is_first {
            // The node manager's part, on a VM that has taken an old Node over.
            machine.changed_at = Instant::now();
            let addresses: Value =
                machine.vm.addresses.iter().map(|ip| json!({"type": "InternalIP", "address": ip})).collect();
            self.kubernetes.edit(Kind::Nodes, name, |node| node["status"]["addresses"] = addresses);
        } else if one_in(&mut self.rng, 50) {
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
    pub(crate) fn delete_nodes_without_provider_id(&mut self) {
        for machine in self.machines.iter().filter(|machine| !machine.exists()) {
            let node = self.kubernetes.get(Kind::Nodes, &machine.vm.node_name);
            if node.is_some_and(|node| node["spec"]["providerID"].is_null()) {
                self.kubernetes.delete(Kind::Nodes, &machine.vm.node_name);
            }
        }
    }
}

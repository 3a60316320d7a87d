//! Cluster-autoscaler grows and shrinks the two scale sets, through the provider that the leader serves.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use azure_ccm_arm_sim::json::{push, retain};
use azure_ccm_autoscaler::{
    Autoscaler,
    proto::{
        ExternalGrpcNode, NodeGroupDeleteNodesRequest, NodeGroupIncreaseSizeRequest, NodeGroupTargetSizeRequest,
        RefreshRequest, cloud_provider_server::CloudProvider,
    },
};
use futures::FutureExt;
use serde_json::json;
use tokio::{
    sync::watch,
    task::spawn_local,
    time::{Instant, sleep, timeout},
};
use tonic::Request;

use super::Power;
use crate::{
    faults::random_duration,
    kubernetes::Kind,
    world::{SET_NAMES, SharedWorld, World},
};

/// The scale sets come first among the world's sets.
pub(crate) const NODE_GROUPS: usize = 2;
const TO_BE_DELETED: &str = "ToBeDeletedByClusterAutoscaler";
const CALL_DEADLINE: Duration = Duration::from_secs(20);

/// What cluster-autoscaler has asked for.
#[derive(Default)]
pub(crate) struct AutoscalerState {
    /// By the number of the process that serves each.
    pub(crate) providers: BTreeMap<u32, watch::Receiver<Option<Autoscaler>>>,
    /// The largest size that was asked of each group.
    pub(crate) max_sizes: [usize; NODE_GROUPS],
    /// The ids of the VMs that it has asked to have deleted.
    pub(crate) deletions: BTreeSet<String>,
    /// The Nodes that it has tainted, and is not done with.
    pub(crate) leaving: BTreeSet<String>,
}

impl World {
    fn provider(&self) -> Option<Autoscaler> {
        let provider = self.autoscaler.providers.get(&self.checks.leader?)?.borrow().clone()?;
        provider.refresh(Request::new(RefreshRequest {})).now_or_never()?.ok()?;
        Some(provider)
    }

    /// What the provider says of a group, which it answers from memory. `None` while it is not served.
    pub(crate) fn target_size(&self, group: usize) -> Option<usize> {
        let request = Request::new(NodeGroupTargetSizeRequest { id: SET_NAMES[group].into() });
        let answer = self.provider()?.node_group_target_size(request).now_or_never()?.ok()?;
        answer.into_inner().target_size.try_into().ok()
    }

    fn scale_up(&mut self, provider: Autoscaler, group: usize) {
        let Some(target) = self.target_size(group) else { return };
        if !self.has_room_for_a_machine() {
            return;
        }
        let delta = self.rng.u8(1..=2);
        let wanted = target + usize::from(delta);
        self.record_change("autoscaler: grows a set", &format!("{} to {wanted}", SET_NAMES[group]));
        self.autoscaler.max_sizes[group] = wanted.max(self.autoscaler.max_sizes[group]);
        let request = NodeGroupIncreaseSizeRequest { id: SET_NAMES[group].into(), delta: delta.into() };
        spawn_local(async move { provider.node_group_increase_size(Request::new(request)).await.map(drop) });
    }

    /// Taints a Node of the group, and gives its name.
    fn begin_scale_down(&mut self, group: usize) -> Option<String> {
        let mut candidates = Vec::new();
        for machine in self.machines.iter().filter(|machine| machine.set == Some(group) && !machine.is_permanent) {
            let name = &machine.vm.node_name;
            let is_known = self.kubernetes.get(Kind::Nodes, name).is_some() && !self.autoscaler.leaving.contains(name);
            if is_known && machine.power == Power::Running {
                candidates.push(name.clone());
            }
        }
        let name = self.rng.choice(candidates)?;
        self.record_change("autoscaler: removes a Node", &name);
        self.set_leaving(&name, true);
        Some(name)
    }

    fn set_leaving(&mut self, name: &str, is_leaving: bool) {
        if let Some(machine) = self.machines.iter_mut().find(|machine| machine.vm.node_name == name) {
            machine.changed_at = Instant::now();
        }
        if is_leaving {
            self.autoscaler.leaving.insert(name.into());
            let taint = json!({"key": TO_BE_DELETED, "effect": "NoSchedule"});
            self.kubernetes.edit(Kind::Nodes, name, |node| push(&mut node["spec"]["taints"], taint));
        } else {
            self.autoscaler.leaving.remove(name);
            self.kubernetes.edit(Kind::Nodes, name, |node| {
                retain(&mut node["spec"]["taints"], |taint| taint["key"] != TO_BE_DELETED);
            });
        }
    }

    fn deletion_of(&mut self, name: &str, group: usize) -> Option<(Autoscaler, NodeGroupDeleteNodesRequest)> {
        let vm = self.machine(name)?.vm.clone();
        let provider = self.provider()?;
        let node = ExternalGrpcNode { provider_id: vm.provider_id(), ..Default::default() };
        self.autoscaler.deletions.insert(vm.id);
        Some((provider, NodeGroupDeleteNodesRequest { id: SET_NAMES[group].into(), nodes: vec![node] }))
    }
}

/// One decision of cluster-autoscaler's, which goes on in the background.
pub(crate) fn autoscale(shared: &SharedWorld) {
    let mut world = shared.lock();
    let Some(provider) = world.provider() else { return };
    let group = world.rng.usize(..NODE_GROUPS);
    if world.rng.bool() {
        world.scale_up(provider, group);
    } else if let Some(name) = world.begin_scale_down(group) {
        let drain_time = random_duration(&mut world.rng, Duration::from_secs(10));
        spawn_local(scale_down(Arc::clone(shared), name, group, drain_time));
    }
}

async fn scale_down(world: SharedWorld, name: String, group: usize, drain_time: Duration) {
    sleep(drain_time).await;
    let deletion = world.lock().deletion_of(&name, group);
    if let Some((provider, request)) = deletion {
        let answer = timeout(CALL_DEADLINE, provider.node_group_delete_nodes(Request::new(request))).await;
        tracing::info!(node = name, ?answer, "AUTOSCALER");
    }
    world.lock().set_leaving(&name, false);
}

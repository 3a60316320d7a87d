//! What is remembered of one node group. Nothing here does I/O.

use std::{collections::HashMap, ops::RangeInclusive, sync::Arc, time::Duration};

use azure_ccm_vmset::{
    PowerStatus, ProviderId, ProvisioningState,
    scaling::{Group, Vm},
};
use tokio::time::Instant;

use crate::proto::{self, instance_status::InstanceState};

/// The autoscaler's own loop.
pub(crate) const TICK: Duration = Duration::from_secs(10);

pub(crate) struct NodeGroup {
    /// Its kind's place in the registry.
    pub(crate) kind: usize,
    pub(crate) group: Group,
    pub(crate) limits: RangeInclusive<u32>,
    /// The capacity, as it will be when our changes have ended.
    pub(crate) target: u32,
    /// `None` until they have been listed.
    pub(crate) members: Option<HashMap<ProviderId, Member>>,
    /// Changes that Azure has accepted and not finished.
    pub(crate) pending: u32,
    /// Of the machines that those delete.
    pub(crate) departing: u32,
    /// A capacity that was read before this does not have our last change in it.
    pub(crate) changed_at: Instant,
    pub(crate) needs_reading: bool,
    pub(crate) listed_at: Option<Instant>,
    /// A list of its members has failed, so the other groups do not wait for it.
    pub(crate) has_failed: bool,
    /// One change at a time is worked out and sent.
    pub(crate) turn: Arc<tokio::sync::Mutex<()>>,
}

pub(crate) struct Member {
    provisioning: ProvisioningState,
    /// We saw it appear, and have never seen it well.
    is_untried: bool,
    is_stopped: bool,
    pub(crate) is_departing: bool,
}

impl NodeGroup {
    pub(crate) fn new(kind: usize, group: Group, limits: RangeInclusive<u32>, changed_at: Instant) -> Self {
        let target = group.capacity;
        Self {
            kind,
            group,
            limits,
            target,
            members: None,
            pending: 0,
            departing: 0,
            changed_at,
            needs_reading: false,
            has_failed: false,
            listed_at: None,
            turn: Arc::default(),
        }
    }

    /// Takes in the group as it was when a read began, at `read_at`.
    pub(crate) fn update(&mut self, group: Group, read_at: Instant) {
        if self.pending == 0 && read_at >= self.changed_at {
            if self.target != group.capacity {
                self.changed_at = read_at;
            }
            (self.target, self.needs_reading) = (group.capacity, false);
        }
        self.group = group;
    }

    pub(crate) fn take_members(&mut self, vms: &[Arc<Vm>], listed_at: Instant) {
        let before = self.members.take();
        let member = |vm: &Arc<Vm>| {
            let id = ProviderId::of(&vm.id).ok()?;
            let known = before.as_ref().map(|before| before.get(&id));
            let has_run = vm.provisioning == ProvisioningState::Succeeded || vm.power == PowerStatus::Running;
            let member = Member {
                provisioning: vm.provisioning,
                is_untried: !has_run && known.is_some_and(|known| known.is_none_or(|known| known.is_untried)),
                is_stopped: !matches!(vm.power, PowerStatus::Running | PowerStatus::Starting),
                is_departing: self.pending > 0 && known.flatten().is_some_and(|known| known.is_departing),
            };
            Some((id, member))
        };
        (self.members, self.listed_at) = (Some(vms.iter().filter_map(member).collect()), Some(listed_at));
    }

    pub(crate) fn is_changing(&self) -> bool {
        let is_moving = |member: &Member| {
            member.is_departing
                || matches!(member.provisioning, ProvisioningState::Creating | ProvisioningState::Deleting)
        };
        let is_unsettled =
            |members: &HashMap<_, Member>| members.len() != self.target as usize || members.values().any(is_moving);
        self.pending > 0
            || self.members.as_ref().is_some_and(is_unsettled)
            || (self.members.is_some() && self.listed_at.is_none_or(|listed_at| listed_at < self.changed_at))
    }

    /// A change that goes on and on is looked at ever less often.
    pub(crate) fn needs_listing(&self, ttl: Duration) -> bool {
        let interval = if self.is_changing() {
            (self.changed_at.elapsed() / 10).clamp(TICK / 2, ttl.max(TICK))
        } else {
            ttl.max(TICK)
        };
        self.group.set.is_none() || self.listed_at.is_none_or(|listed_at| listed_at.elapsed() >= interval)
    }

    pub(crate) fn has(&self, machine: &ProviderId) -> bool {
        self.members.as_ref().is_some_and(|members| members.contains_key(machine))
            || self.group.set.as_ref().is_some_and(|set| machine.vm().is_within(&set.id))
    }

    pub(crate) fn describe(&self) -> proto::NodeGroup {
        let (id, min, max) = (self.group.name.to_string(), *self.limits.start(), *self.limits.end());
        proto::NodeGroup { debug: format!("{id} ({min}:{max})"), id, min_size: min as i32, max_size: max as i32 }
    }
}

impl Member {
    pub(crate) fn is_going(&self) -> bool {
        self.is_departing || self.provisioning == ProvisioningState::Deleting
    }

    /// The autoscaler deletes an instance that is "creating" with an error. A failed update of a disk or NIC leaves a VM in the
    /// same state as a failed creation, so that is said only of one that is known never to have run.
    pub(crate) fn status(&self, reports_failure: bool) -> proto::InstanceStatus {
        let has_failed = reports_failure
            && self.is_untried
            && self.is_stopped
            && self.provisioning == ProvisioningState::Failed
            && !self.is_departing;
        let state = match self.provisioning {
            _ if self.is_going() => InstanceState::InstanceDeleting,
            ProvisioningState::Creating => InstanceState::InstanceCreating,
            _ if has_failed => InstanceState::InstanceCreating,
            _ => InstanceState::InstanceRunning,
        };
        let error = || proto::InstanceErrorInfo {
            error_code: "provisioning-state-failed".into(),
            error_message: "Azure failed to make the VM".into(),
            instance_error_class: 1,
        };
        proto::InstanceStatus { instance_state: state.into(), error_info: has_failed.then(error) }
    }
}

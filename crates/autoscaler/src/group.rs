//! What is remembered of one node group, and what may be done with it. Nothing here does I/O.

use std::{
    collections::{BTreeSet, HashMap},
    ops::RangeInclusive,
    sync::Arc,
    time::Duration,
};

use azure_ccm_vmset::{
    PowerStatus, ProviderId, ProvisioningState,
    scaling::{Group, Vm},
};
use tokio::time::Instant;

use crate::{
    proto::{self, instance_status::InstanceState},
    refusal::Refusal,
    shrink::WaitingDeletion,
};

/// The period of cluster-autoscaler's own loop.
pub(crate) const SCAN_INTERVAL: Duration = Duration::from_secs(10);
/// The error class of an instance that cluster-autoscaler calls "out of resources".
const OUT_OF_RESOURCES: i32 = 1;

/// The place of a kind of VM in the registry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct KindIndex(pub(crate) usize);

/// A group as it was read, with the kind that reads and writes it.
#[derive(Clone)]
pub(crate) struct GroupRef {
    pub(crate) kind: KindIndex,
    pub(crate) group: Group,
}

/// Why a group's members are listed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ListReason {
    First,
    Changing,
    Expired,
}

/// Whether a promise of growth needs a task to keep it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Promise {
    New,
    JoinsEarlier,
}

/// A write of a group.
pub(crate) struct Resize {
    /// The target once the write is carried out.
    pub(crate) target: u32,
    pub(crate) action: Action,
}

pub(crate) enum Action {
    RaiseCapacityTo(u32),
    Delete(Vec<ProviderId>),
}

impl Resize {
    pub(crate) fn deleted(&self) -> &[ProviderId] {
        match &self.action {
            Action::RaiseCapacityTo(_) => &[],
            Action::Delete(machines) => machines,
        }
    }
}

pub(crate) struct NodeGroup {
    pub(crate) azure: GroupRef,
    pub(crate) limits: RangeInclusive<u32>,
    /// Held while a change is worked out and sent.
    pub(crate) write_lock: Arc<tokio::sync::Mutex<()>>,
    /// While there are any, one task is waiting for `write_lock` on behalf of them all.
    pub(crate) waiting_deletions: Vec<WaitingDeletion>,
    /// The capacity, as it will be when the operations that Azure has accepted have ended.
    target: u32,
    /// The size that cluster-autoscaler has asked for, while a task is trying to get it from Azure.
    promised: Option<u32>,
    /// `None` until the members have been listed.
    members: Option<HashMap<ProviderId, Member>>,
    /// How many of our operations Azure has accepted and not finished.
    operations: u32,
    /// The machines that those operations delete.
    deleting: BTreeSet<ProviderId>,
    /// The last write, if Azure did not answer it and has not shown its effect yet. While an operation runs, the capacity
    /// is not taken for the target, so the effect has to be looked for.
    unanswered: Option<Resize>,
    /// A capacity that was read before this may lack the last change.
    changed_at: Instant,
    is_capacity_stale: bool,
    listed_at: Option<Instant>,
    has_list_failed: bool,
    /// The zones that the next templates will have.
    template_zones: Vec<String>,
}

pub(crate) struct Member {
    provisioning: ProvisioningState,
    /// This process saw the VM appear, and has never seen it run.
    has_never_run: bool,
    is_running: bool,
    is_deleted_by_us: bool,
}

/// What Azure shows.
impl NodeGroup {
    pub(crate) fn new(azure: GroupRef, limits: RangeInclusive<u32>, read_at: Instant) -> Self {
        Self {
            target: azure.group.capacity,
            azure,
            limits,
            write_lock: Arc::default(),
            waiting_deletions: Vec::new(),
            promised: None,
            members: None,
            operations: 0,
            deleting: BTreeSet::new(),
            unanswered: None,
            changed_at: read_at,
            is_capacity_stale: false,
            listed_at: None,
            has_list_failed: false,
            template_zones: Vec::new(),
        }
    }

    /// Takes in the group as it was at `read_at`, when the read began.
    pub(crate) fn update(&mut self, group: Group, read_at: Instant) {
        if self.operations == 0 && read_at >= self.changed_at {
            if self.target != group.capacity {
                self.changed_at = read_at;
            }
            self.target = group.capacity;
            self.is_capacity_stale = false;
            self.unanswered = None;
        } else if read_at >= self.changed_at {
            // Someone else may grow the group while an operation of ours runs.
            let members = self.members.iter().flat_map(HashMap::values);
            let also_going = members.filter(|member| member.is_going() && !member.is_deleted_by_us).count() as u32;
            self.target = self.target.max(group.capacity.saturating_sub(self.deleting.len() as u32 + also_going));
        }
        self.confirm_unanswered(
            |action| matches!(action, Action::RaiseCapacityTo(written) if group.capacity >= *written),
        );
        self.azure.group = group;
    }

    pub(crate) fn update_members(&mut self, vms: &[Arc<Vm>], listed_at: Instant) {
        let is_first_list = self.members.is_none();
        let previous = self.members.take().unwrap_or_default();
        let member = |vm: &Arc<Vm>| {
            let id = ProviderId::of(&vm.id).ok()?;
            let before = previous.get(&id);
            let had_never_run = before.map_or(!is_first_list, |before| before.has_never_run);
            let was_deleted_by_us = self.operations > 0 && before.is_some_and(|before| before.is_deleted_by_us);
            let is_deleted_by_us = was_deleted_by_us || self.deleting.contains(&id);
            Some((id, Member { is_deleted_by_us, ..Member::new(vm, had_never_run) }))
        };
        let members: HashMap<_, _> = vms.iter().filter_map(member).collect();
        let is_leaving = |machine: &ProviderId| members.get(machine).is_none_or(Member::is_going);
        self.confirm_unanswered(|action| matches!(action, Action::Delete(machines) if machines.iter().all(is_leaving)));
        self.members = Some(members);
        self.listed_at = Some(listed_at);
    }

    /// Those of `machines` that the last list lacked, and that we are not deleting.
    pub(crate) fn unlisted<'a>(&self, machines: impl Iterator<Item = &'a ProviderId>) -> BTreeSet<ProviderId> {
        machines.filter(|machine| !self.has_listed(machine) && !self.deleting.contains(machine)).cloned().collect()
    }

    /// Takes in a member that the last list lacked.
    pub(crate) fn add_member(&mut self, machine: ProviderId, vm: &Vm) {
        self.members.get_or_insert_default().insert(machine, Member::new(vm, false));
        // An agent pool's capacity was counted in that list too.
        if !self.is_scale_set() {
            self.target = self.target.max(self.staying_members() as u32);
        }
    }

    fn confirm_unanswered(&mut self, is_carried_out: impl Fn(&Action) -> bool) {
        if let Some(resize) = self.unanswered.take_if(|resize| is_carried_out(&resize.action)) {
            self.target = resize.target;
        }
    }

    pub(crate) fn note_failed_list(&mut self) {
        self.has_list_failed = true;
    }

    /// Whether the provider may start answering. One group that cannot be listed must not keep the others waiting.
    pub(crate) fn is_loaded(&self) -> bool {
        self.members.is_some() || self.has_list_failed
    }

    pub(crate) fn needs_reading(&self) -> bool {
        self.is_capacity_stale && (self.operations == 0 || self.unanswered.is_some())
    }

    /// Why the members are to be listed now, if they are.
    pub(crate) fn list_reason(&self, ttl: Duration) -> Option<ListReason> {
        let ttl = ttl.max(SCAN_INTERVAL);
        let (reason, interval) = if self.is_changing() {
            // A change that goes on and on is looked at ever less often.
            (ListReason::Changing, (self.changed_at.elapsed() / 10).clamp(SCAN_INTERVAL / 2, ttl))
        } else if self.members.is_none() {
            (ListReason::First, Duration::ZERO)
        } else {
            (ListReason::Expired, ttl)
        };
        // An agent pool's members come free with its capacity.
        let is_due = !self.is_scale_set() || self.listed_at.is_none_or(|listed_at| listed_at.elapsed() >= interval);
        is_due.then_some(reason)
    }

    fn is_changing(&self) -> bool {
        if self.operations > 0 {
            return true;
        }
        let Some(members) = &self.members else { return false };
        let is_list_outdated = self.listed_at.is_none_or(|listed_at| listed_at < self.changed_at);
        let is_in_transit = |member: &Member| member.is_going() || member.provisioning == ProvisioningState::Creating;
        is_list_outdated || members.len() != self.target as usize || members.values().any(is_in_transit)
    }
}

/// What cluster-autoscaler is told.
impl NodeGroup {
    pub(crate) fn is_scale_set(&self) -> bool {
        self.azure.group.set.is_some()
    }

    pub(crate) fn target_size(&self) -> u32 {
        self.target.max(self.promised.unwrap_or(0))
    }

    pub(crate) fn members(&self) -> Result<&HashMap<ProviderId, Member>, Refusal> {
        self.members.as_ref().ok_or(Refusal::NotLoaded)
    }

    pub(crate) fn has(&self, machine: &ProviderId) -> bool {
        self.has_listed(machine) || self.azure.group.set.as_ref().is_some_and(|set| machine.vm().is_within(&set.id))
    }

    pub(crate) fn has_listed(&self, machine: &ProviderId) -> bool {
        self.members.as_ref().is_some_and(|members| members.contains_key(machine))
    }

    pub(crate) fn describe(&self) -> proto::NodeGroup {
        let id = self.azure.group.name.to_string();
        let (min, max) = self.limits.clone().into_inner();
        proto::NodeGroup { debug: format!("{id} ({min}:{max})"), id, min_size: min as i32, max_size: max as i32 }
    }

    /// A template has one zone, so successive templates go through all the set's zones, and a pod that is bound to any
    /// of them grows the set within a few loops. The order is random, so that it cannot fall in step with the loop.
    pub(crate) fn next_template_zone(&mut self) -> Option<String> {
        let zones = &self.azure.group.set.as_ref()?.model.zones;
        self.template_zones.retain(|zone| zones.contains(zone));
        if self.template_zones.is_empty() {
            self.template_zones.clone_from(zones);
            fastrand::shuffle(&mut self.template_zones);
        }
        self.template_zones.pop()
    }
}

/// What cluster-autoscaler asks for.
impl NodeGroup {
    pub(crate) fn promise_growth(&mut self, delta: i32) -> Result<Promise, Refusal> {
        if delta <= 0 {
            return Err(Refusal::DeltaNotPositive);
        }
        let size = self.target_size().saturating_add(delta.unsigned_abs());
        if size > *self.limits.end() {
            return Err(self.out_of_limits(size.into()));
        }
        // Two deployments at once would give their VMs the same names.
        if !self.is_scale_set() && (self.operations > 0 || self.promised.is_some()) {
            return Err(Refusal::Busy);
        }
        Ok(if self.promised.replace(size).is_some() { Promise::JoinsEarlier } else { Promise::New })
    }

    /// The promised size, unless Azure has accepted that much.
    pub(crate) fn promised_size(&self) -> Option<u32> {
        self.promised.filter(|promised| *promised > self.target)
    }

    /// Ends the promise if it is kept, and tells whether it was.
    pub(crate) fn settle_promise(&mut self) -> bool {
        self.promised = self.promised_size();
        self.promised.is_none()
    }

    pub(crate) fn break_promise(&mut self) {
        self.promised = None;
    }

    /// How much of a capacity that Azure shows is going to stay. Azure may still count machines that we are deleting.
    pub(crate) fn staying_of(&self, capacity: u32) -> u32 {
        capacity - (self.deleting.len() as u32).min(capacity.saturating_sub(self.target))
    }

    /// Whether a capacity above the target may count either machines that we are deleting, or ones that someone else has added.
    pub(crate) fn is_ambiguous(&self, capacity: u32) -> bool {
        !self.deleting.is_empty() && capacity > self.target
    }

    pub(crate) fn deleting(&self) -> &BTreeSet<ProviderId> {
        &self.deleting
    }

    pub(crate) fn set_target(&mut self, target: u32) {
        self.target = target;
        self.unanswered = None;
    }

    /// Which of `named` are still to be deleted. Refused if fewer than the minimum would stay.
    pub(crate) fn plan_deletion(&self, named: &BTreeSet<ProviderId>) -> Result<Resize, Refusal> {
        let members = self.members()?;
        let is_staying = |machine: &ProviderId| members.get(machine).is_some_and(|member| !member.is_going());
        let machines: Vec<_> = named.iter().filter(|machine| is_staying(machine)).cloned().collect();

        // The target can count machines that are going or that never came. The minimum is for those that stay.
        let size = i64::from(self.target).min(self.staying_members() as i64);
        let size_after = size - machines.len() as i64;
        if !machines.is_empty() && size_after < i64::from(*self.limits.start()) {
            return Err(self.out_of_limits(size_after));
        }
        Ok(Resize { target: self.target.saturating_sub(machines.len() as u32), action: Action::Delete(machines) })
    }

    /// Withdraws growth that has not been sent, and has the capacity read again.
    pub(crate) fn decrease(&mut self, delta: i32) -> Result<(), Refusal> {
        if delta >= 0 {
            return Err(Refusal::DeltaNotNegative);
        }
        let existing = self.staying_members();
        if i64::from(self.target_size()) + i64::from(delta) < existing as i64 {
            return Err(Refusal::WouldDelete(existing));
        }
        self.lower_promise(delta.unsigned_abs());
        self.mark_changed();
        Ok(())
    }

    pub(crate) fn mark_changed(&mut self) {
        self.is_capacity_stale = true;
        self.changed_at = Instant::now();
    }

    pub(crate) fn note_unanswered(&mut self, resize: Resize) {
        self.unanswered = Some(resize);
    }

    pub(crate) fn begin_operation(&mut self, resize: &Resize) {
        let deleted = resize.deleted();
        self.target = resize.target;
        self.unanswered = None;
        self.operations += 1;
        self.deleting.extend(deleted.iter().cloned());
        self.lower_promise(deleted.len() as u32);
        for machine in deleted {
            if let Some(member) = self.members.as_mut().and_then(|members| members.get_mut(machine)) {
                member.is_deleted_by_us = true;
            }
        }
    }

    pub(crate) fn end_operation(&mut self, deleted: &[ProviderId]) {
        self.operations = self.operations.saturating_sub(1);
        self.deleting.retain(|machine| !deleted.contains(machine));
        self.listed_at = None;
        self.mark_changed();
    }

    fn lower_promise(&mut self, by: u32) {
        self.promised = self.promised.map(|promised| promised.saturating_sub(by));
    }

    pub(crate) fn staying_members(&self) -> usize {
        self.members.iter().flat_map(HashMap::values).filter(|member| !member.is_going()).count()
    }

    fn out_of_limits(&self, size: i64) -> Refusal {
        Refusal::OutOfLimits { size, limits: self.limits.clone() }
    }
}

impl Member {
    fn new(vm: &Vm, had_never_run: bool) -> Self {
        let has_run = vm.provisioning == ProvisioningState::Succeeded || vm.power == PowerStatus::Running;
        Self {
            provisioning: vm.provisioning,
            has_never_run: had_never_run && !has_run,
            is_running: matches!(vm.power, PowerStatus::Running | PowerStatus::Starting),
            is_deleted_by_us: false,
        }
    }

    fn is_going(&self) -> bool {
        self.is_deleted_by_us || self.provisioning == ProvisioningState::Deleting
    }

    /// Cluster-autoscaler deletes an instance that is "creating" with an error. A failed update of a disk or NIC leaves a
    /// VM in the same state as a failed creation, so only a VM that is known never to have run is reported so.
    pub(crate) fn status(&self, may_report_failure: bool) -> proto::InstanceStatus {
        let status =
            |state: InstanceState, error_info| proto::InstanceStatus { instance_state: state.into(), error_info };
        let has_failed_to_start =
            self.provisioning == ProvisioningState::Failed && self.has_never_run && !self.is_running;
        if self.is_going() {
            status(InstanceState::InstanceDeleting, None)
        } else if self.provisioning == ProvisioningState::Creating {
            status(InstanceState::InstanceCreating, None)
        } else if has_failed_to_start && may_report_failure {
            let error = proto::InstanceErrorInfo {
                error_code: "provisioning-state-failed".into(),
                error_message: "Azure failed to make the VM".into(),
                instance_error_class: OUT_OF_RESOURCES,
            };
            status(InstanceState::InstanceCreating, Some(error))
        } else {
            status(InstanceState::InstanceRunning, None)
        }
    }
}

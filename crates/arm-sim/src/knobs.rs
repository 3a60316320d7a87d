//! Behaviour that varies from one subscription to the next, or that no recording or document of Azure's settles.

use std::{collections::BTreeMap, time::Duration};

/// What a PUT of a load balancer does with the IP members in its pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParentPut {
    /// The pools keep the members that they had.
    Ignores,
    /// The pools get the members sent.
    Applies,
    /// The pools are emptied.
    Clears,
}

/// What `If-None-Match: *` does on a PUT of a network resource or a disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfNoneMatch {
    /// The PUT gets 412 if the resource exists.
    Honored,
    /// The PUT overwrites a resource that exists.
    Ignored,
    /// The PUT gets 400, whether the resource exists or not.
    Refused,
}

/// What a PATCH of a scale set does with the fields of per-VM public IPs that the schema of PATCH lacks: `ipTags`,
/// `publicIPAddressVersion` and `sku`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScaleSetPatch {
    /// The fields are stored.
    Keeps,
    /// The model loses the fields.
    Drops,
    /// The PATCH gets 400.
    Refuses,
}

/// What happens to a write of a network resource on which an operation is running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collision {
    /// The later write gets 429 `RetryableErrorDueToAnotherOperation`, with `Retry-After`.
    RetryableError,
    /// The later write gets 409 `AnotherOperationInProgress`.
    Conflict,
    /// The later write is accepted, and the earlier operation is canceled. Users report this; no recording shows it.
    Supersedes,
}

/// When the answer to a PUT of a network resource says `Succeeded` already, and carries the final ETag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImmediateSuccess {
    /// As in the recordings: for a load balancer that has no members and no private frontend, and loses no pool.
    AsRecorded,
    /// For every PUT of a load balancer itself.
    LoadBalancers,
    /// For every PUT.
    Always,
    /// For no PUT.
    Never,
}

/// When a GET of a resource shows `Succeeded`, compared with the end of the resource's operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResourceState {
    /// From the moment at which the operation ends.
    InStep,
    /// While the operation is still running.
    Early,
    /// Only some time after the operation has ended.
    Late(Duration),
}

/// Behaviour that varies, or that Azure does not document. See [`Sim::configure`](crate::Sim::configure).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Knobs {
    /// The time that each call takes.
    pub latency: Duration,
    /// The time that each operation takes.
    pub operation_time: Duration,
    /// Calls and operations take as long as those of their kind did in the recordings, whatever `latency` and
    /// `operation_time` say. Most operations then end well before their `Retry-After`.
    pub recorded_speed: bool,
    /// Operations come with the `Retry-After` of the recordings: from 1 s for a public IP to 30 s for a poll of Compute.
    pub retry_after: bool,
    /// How long after the write of an instance has ended its scale set gets a new ETag; never, if `None`.
    pub scale_set_etag_lag: Option<Duration>,
    /// The most items on a page of a list.
    pub page_size: usize,
    /// How long lists leave a new resource out.
    pub list_lag: Duration,
    /// Lists of scale sets are limited by the older fixed windows, and not by token buckets.
    pub older_windows: bool,
    /// New VMs and scale sets get an IPv6 address too.
    pub dual_stack: bool,
    /// New VMs get a zone, unless they are in an availability set.
    pub vm_zones: bool,
    /// The most routes in a table.
    pub max_routes: usize,

    /// What a write of a busy network resource gets.
    pub collision: Collision,
    /// A reference to a resource that is being written gets 400 `ReferencedResourceNotProvisioned`, and not 429.
    pub busy_reference_is_bad_request: bool,
    /// Which PUTs of network resources have ended when they are answered.
    pub immediate_success: ImmediateSuccess,

    /// Unconfirmed: what `If-None-Match: *` does in Network and on disks.
    pub if_none_match: IfNoneMatch,
    /// Unconfirmed: the load balancer's ETag in `If-Match` serves for a pool that does not exist yet. If not: 412.
    pub parent_etag_matches_new_pool: bool,
    /// Unconfirmed: what a PATCH of a scale set does with fields that its schema lacks.
    pub scale_set_patch: ScaleSetPatch,
    /// Unconfirmed: the list of a Flexible set's VMs holds their models when `$expand=instanceView` is given.
    pub expanded_list_has_models: bool,
    /// Unconfirmed: a VM of a Flexible set that has no zone shows a fault domain.
    pub flexible_vm_has_fault_domain: bool,
    /// Unconfirmed: what a PUT of a load balancer does with the IP members in its pools.
    pub parent_put: ParentPut,
    /// Recorded only at older API versions: NICs stay in a pool whose lists of NIC members a PUT leaves out.
    pub keeps_omitted_nic_members: bool,
    /// When a GET of a resource shows that its operation has succeeded.
    pub resource_state: ResourceState,
    /// A pool member's `adminState` of `Up` or `Down` is stored.
    pub keeps_admin_state: bool,
    /// A stored `adminState` overrides the member's health probe.
    pub obeys_admin_state: bool,

    /// Tags that Azure Policy adds to every write that lacks them.
    pub policy_added_tags: BTreeMap<String, String>,
    /// Tags that Azure Policy sets on every write, whatever value was sent.
    pub policy_replaced_tags: BTreeMap<String, String>,
    /// Fields of network resources that the API version lacks, and so drops from writes. Each is a collection and a
    /// property of its items, such as `probes.probeThreshold` or `publicIPAddresses.ipTags`.
    pub dropped_fields: Vec<String>,
    /// The cloud lacks Storage's API versions after 2023-05-01. So does any that is called by the host name of Azure
    /// China or Azure Government.
    pub sovereign_cloud: bool,
    /// The cloud has the API versions, features and sign-in of Azure Stack Hub. [`Knobs::use_azure_stack`] sets this.
    pub azure_stack: bool,

    /// The actions of the caller's role, with `*` for any text. A call then needs its own action, and a write needs the
    /// `join` action of all that its document names. With `None`, the caller may do anything.
    pub role: Option<Vec<String>>,
    /// The actions that the list of permissions says the caller lacks. Nothing enforces these.
    pub denied_actions: Vec<String>,
    /// How long tokens last.
    pub token_lifetime: Duration,
    /// The secrets and assertions that sign an application in; any, if `None`.
    pub accepted_credentials: Option<Vec<String>>,
}

impl Default for Knobs {
    fn default() -> Self {
        Self {
            latency: Duration::from_millis(30),
            operation_time: Duration::from_millis(900),
            recorded_speed: false,
            retry_after: true,
            scale_set_etag_lag: Some(Duration::from_secs(2)),
            page_size: 100,
            list_lag: Duration::ZERO,
            older_windows: false,
            dual_stack: false,
            vm_zones: true,
            max_routes: 400,
            collision: Collision::RetryableError,
            busy_reference_is_bad_request: false,
            immediate_success: ImmediateSuccess::AsRecorded,
            if_none_match: IfNoneMatch::Honored,
            parent_etag_matches_new_pool: true,
            scale_set_patch: ScaleSetPatch::Keeps,
            expanded_list_has_models: true,
            flexible_vm_has_fault_domain: true,
            parent_put: ParentPut::Ignores,
            keeps_omitted_nic_members: true,
            resource_state: ResourceState::InStep,
            keeps_admin_state: true,
            obeys_admin_state: true,
            policy_added_tags: BTreeMap::new(),
            policy_replaced_tags: BTreeMap::new(),
            dropped_fields: Vec::new(),
            sovereign_cloud: false,
            azure_stack: false,
            role: None,
            denied_actions: Vec::new(),
            token_lifetime: Duration::from_hours(1),
            accepted_credentials: None,
        }
    }
}

impl Knobs {
    /// Turns every knob on which the product must be right either way. `pick(n)` gives a random number below `n`.
    ///
    /// Speed, sizes and the role stay as they are. So do the four knobs that only show that a check of
    /// `cargo xtask verify-azure` can fail: `keeps_omitted_nic_members`, `resource_state`, `keeps_admin_state` and
    /// `obeys_admin_state`.
    pub fn randomize(&mut self, mut pick: impl FnMut(usize) -> usize) {
        use ImmediateSuccess::{AsRecorded, LoadBalancers, Never};

        self.collision = [Collision::RetryableError, Collision::Conflict, Collision::Supersedes][pick(3)];
        self.busy_reference_is_bad_request = pick(4) == 0;
        self.immediate_success = [AsRecorded, LoadBalancers, Never][pick(3)];
        self.if_none_match = [IfNoneMatch::Honored, IfNoneMatch::Ignored, IfNoneMatch::Refused][pick(3)];
        self.parent_etag_matches_new_pool = pick(2) == 0;
        self.scale_set_patch = [ScaleSetPatch::Keeps, ScaleSetPatch::Drops, ScaleSetPatch::Refuses][pick(3)];
        self.expanded_list_has_models = pick(2) == 0;
        self.flexible_vm_has_fault_domain = pick(2) == 0;
        self.parent_put = [ParentPut::Ignores, ParentPut::Applies, ParentPut::Clears][pick(5) / 2];
        if pick(3) == 0 {
            self.policy_added_tags.insert("cost-center".into(), "added-by-policy".into());
        }
        if pick(3) == 0 {
            self.policy_replaced_tags.insert("team".into(), "set-by-policy".into());
        }
        if pick(4) == 0 {
            self.dropped_fields.push("probes.probeThreshold".into());
        }
    }
}

//! The resource providers' throttling policies: which one a request falls under, its size, and its name in headers.

use http::Method;

use crate::{Kind, Name};

/// A resource provider's limit on one class of request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Policy {
    VmGet,
    VmList,
    VmPut,
    VmUpdate,
    VmDisks,
    VmDelete,
    SetGet,
    SetList,
    SetPut,
    SetUpdate,
    SetDelete,
    InstanceGet,
    InstanceUpdate,
    InstanceDelete,
    Operation,
    NetworkRead,
    NetworkWrite,
    /// Requests with no documented limit. A 429 closes their bucket all the same.
    Unlisted {
        kind: Option<Kind>,
        writes: bool,
    },
}

/// One of Compute's policies. Where an answer reports more room than is documented, the bucket follows the answer.
pub(super) struct Documented {
    /// The refill per minute of the subscription's bucket.
    pub(super) per_subscription: f64,
    /// The refill per minute of each resource's bucket, if there are any.
    pub(super) per_resource: Option<f64>,
    /// What `x-ms-ratelimit-remaining-resource` calls the policy, before the scope.
    wire_names: &'static [&'static str],
}

impl Policy {
    pub(crate) fn of_network(method: &Method) -> Self {
        if method == Method::GET { Self::NetworkRead } else { Self::NetworkWrite }
    }

    /// The policy of a request to any provider but Network. `action` is a last segment such as `deallocate`.
    pub(crate) fn of(method: &Method, kind: Option<Kind>, is_list: bool, action: Option<&Name>) -> Self {
        let is_action = |name: &str| action.is_some_and(|action| action == name);
        let reads = method == Method::GET;
        let puts = method == Method::PUT;
        let deletes = method == Method::DELETE || is_action("deallocate");
        match kind {
            Some(Kind::AvailabilitySet) if reads && !is_list => Self::VmGet,
            Some(Kind::VirtualMachine) if is_list => Self::VmList,
            Some(Kind::VirtualMachine) if reads => Self::VmGet,
            Some(Kind::VirtualMachine) if puts => Self::VmPut,
            Some(Kind::VirtualMachine) if deletes => Self::VmDelete,
            Some(Kind::VirtualMachine) if is_action("attachDetachDataDisks") => Self::VmDisks,
            Some(Kind::VirtualMachine) => Self::VmUpdate,
            Some(Kind::VirtualMachineScaleSet | Kind::VirtualMachineScaleSetVM) if is_list => Self::SetList,
            Some(Kind::VirtualMachineScaleSet) if is_action("instanceView") => Self::SetList,
            Some(Kind::VirtualMachineScaleSet) if reads => Self::SetGet,
            Some(Kind::VirtualMachineScaleSet) if puts => Self::SetPut,
            Some(Kind::VirtualMachineScaleSet) if deletes || is_action("powerOff") => Self::SetDelete,
            Some(Kind::VirtualMachineScaleSet) => Self::SetUpdate,
            Some(Kind::VirtualMachineScaleSetVM) if reads => Self::InstanceGet,
            Some(Kind::VirtualMachineScaleSetVM) if deletes || is_action("powerOff") => Self::InstanceDelete,
            Some(Kind::VirtualMachineScaleSetVM) => Self::InstanceUpdate,
            _ => Self::Unlisted { kind, writes: !reads },
        }
    }

    /// Azure's documentation counts the PUT of an existing VM or set as an update, and recorded answers name a policy
    /// for PUTs. So those policies follow either name.
    pub(super) fn documented(self) -> Option<Documented> {
        let policy = |per_subscription, per_resource, wire_names| {
            Some(Documented { per_subscription, per_resource, wire_names })
        };
        match self {
            Self::VmGet => policy(8000.0, Some(12.0), &["LowCostGet"][..]),
            Self::VmList => policy(300.0, None, &["HighCostGet"]),
            Self::VmPut => policy(500.0, Some(4.0), &["PutVM", "UpdateVM"]),
            Self::VmUpdate => policy(500.0, Some(4.0), &["UpdateVM"]),
            // No size is documented; that of other updates stands in.
            Self::VmDisks => policy(500.0, Some(4.0), &["AttachDetachVMDisks", "UpdateVM"]),
            Self::VmDelete => policy(500.0, Some(4.0), &["DeleteVM"]),
            Self::SetGet => policy(800.0, Some(12.0), &["GetVMScaleSet"]),
            Self::SetList => policy(360.0, Some(10.0), &["HighCostGetVMScaleSet"]),
            Self::SetPut => policy(125.0, Some(4.0), &["CreateVMScaleSet", "VMScaleSetActions", "UpdateVMScaleSet"]),
            Self::SetUpdate => policy(500.0, Some(4.0), &["VMScaleSetActions", "UpdateVMScaleSet"]),
            Self::SetDelete => policy(175.0, Some(4.0), &["DeleteVMScaleSet"]),
            Self::InstanceGet => policy(2000.0, Some(12.0), &["GetVMScaleSetVM"]),
            Self::InstanceUpdate => policy(500.0, Some(4.0), &["VMScaleSetVMActions", "UpdateVMScaleSetVM"]),
            Self::InstanceDelete => policy(500.0, Some(4.0), &["DeleteVMScaleSetVM"]),
            Self::Operation => policy(5000.0, Some(15.0), &["GetOperation"]),
            Self::NetworkRead | Self::NetworkWrite | Self::Unlisted { .. } => None,
        }
    }

    /// The scope in a wire name of this policy: `SubscriptionMaximum`, `Resource`, `3Min` and so on.
    pub(super) fn scope_in(self, wire_name: &str) -> Option<&str> {
        let name = wire_name.rsplit('/').next()?;
        let scopes = self.documented()?.wire_names.iter().filter_map(|prefix| name.strip_prefix(prefix));
        scopes.min_by_key(|scope| scope.len())
    }
}

//! Azure's documented limits, and the buckets that a request draws on.

use std::time::Duration;

use http::Method;

use super::{Ceiling, meter::Meter};
use crate::{Kind, Name, Priority, ResourceId, route::Route};

/// A resource provider's limit on one class of call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Policy {
    VmGet,
    VmList,
    VmUpdate,
    VmDelete,
    SetGet,
    SetList,
    SetUpdate,
    SetDelete,
    InstanceGet,
    InstanceUpdate,
    InstanceDelete,
    Operation,
    NetworkRead,
    NetworkWrite,
    /// Reads (false) or writes (true) with no documented limit. A 429 closes them all the same.
    Unlisted(Option<Kind>, bool),
}

/// How many minutes' refill one of Compute's buckets holds.
const MINUTES_HELD: f64 = 3.0;

/// Refill per minute.
struct Documented {
    per_subscription: f64,
    per_resource: Option<f64>,
    /// What `x-ms-ratelimit-remaining-resource` calls it, before the scope.
    wire_names: &'static [&'static str],
}

impl Policy {
    pub(crate) fn of(method: &Method, kind: Option<Kind>, network: bool, list: bool, action: Option<Name>) -> Self {
        let reads = method == Method::GET;
        let deletes = method == Method::DELETE || action.as_ref().is_some_and(|action| action == "deallocate");
        match kind {
            _ if network && reads => Self::NetworkRead,
            _ if network => Self::NetworkWrite,
            Some(Kind::VirtualMachine) if list => Self::VmList,
            Some(Kind::VirtualMachine) if reads => Self::VmGet,
            Some(Kind::VirtualMachine) if deletes => Self::VmDelete,
            Some(Kind::VirtualMachine) => Self::VmUpdate,
            Some(Kind::VirtualMachineScaleSet | Kind::VirtualMachineScaleSetVM) if list => Self::SetList,
            Some(Kind::VirtualMachineScaleSet) if reads && action.is_some() => Self::SetList,
            Some(Kind::VirtualMachineScaleSet) if reads => Self::SetGet,
            Some(Kind::VirtualMachineScaleSet) if deletes => Self::SetDelete,
            Some(Kind::VirtualMachineScaleSet) => Self::SetUpdate,
            Some(Kind::VirtualMachineScaleSetVM) if reads => Self::InstanceGet,
            Some(Kind::VirtualMachineScaleSetVM) if deletes => Self::InstanceDelete,
            Some(Kind::VirtualMachineScaleSetVM) => Self::InstanceUpdate,
            _ => Self::Unlisted(kind, !reads),
        }
    }

    fn documented(self) -> Option<Documented> {
        let (per_subscription, per_resource, wire_names): (f64, Option<f64>, &[&str]) = match self {
            Self::VmGet => (8000.0, Some(12.0), &["LowCostGet"]),
            Self::VmList => (300.0, None, &["HighCostGet"]),
            Self::VmUpdate => (500.0, Some(4.0), &["UpdateVM", "PutVM"]),
            Self::VmDelete => (500.0, Some(4.0), &["DeleteVM"]),
            Self::SetGet => (800.0, Some(12.0), &["GetVMScaleSet"]),
            Self::SetList => (360.0, Some(10.0), &["HighCostGetVMScaleSet"]),
            Self::SetUpdate => (500.0, Some(4.0), &["VMScaleSetActions", "UpdateVMScaleSet", "CreateVMScaleSet"]),
            Self::SetDelete => (175.0, Some(4.0), &["DeleteVMScaleSet"]),
            Self::InstanceGet => (2000.0, Some(12.0), &["GetVMScaleSetVM"]),
            Self::InstanceUpdate => (500.0, Some(4.0), &["VMScaleSetVMActions", "UpdateVMScaleSetVM"]),
            Self::InstanceDelete => (500.0, Some(4.0), &["DeleteVMScaleSetVM"]),
            Self::Operation => (5000.0, Some(15.0), &["GetOperation"]),
            Self::NetworkRead | Self::NetworkWrite | Self::Unlisted(..) => return None,
        };
        Some(Documented { per_subscription, per_resource, wire_names })
    }

    /// The scope in a wire name of this policy: `SubscriptionMaximum`, `Resource`, `3Min` and so on.
    pub(super) fn scope_in(self, wire_name: &str) -> Option<&str> {
        let name = wire_name.rsplit('/').next()?;
        self.documented()?.wire_names.iter().filter_map(|stem| name.strip_prefix(stem)).min_by_key(|scope| scope.len())
    }
}

/// One of the front door's buckets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Door {
    Reads,
    Writes,
    Deletes,
}

impl Door {
    pub(super) fn of(method: &Method) -> Self {
        match *method {
            Method::GET => Self::Reads,
            Method::DELETE => Self::Deletes,
            _ => Self::Writes,
        }
    }

    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Reads => "reads",
            Self::Writes => "writes",
            Self::Deletes => "deletes",
        }
    }
}

/// Names a bucket within a subscription.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Limit {
    Door(Door),
    Policy(Policy),
    Resource(Policy, ResourceId),
    /// One of the older fixed windows of a policy, known once an answer has named it.
    Window(Policy, u32),
    /// The third of a limit that lifecycle reads may use.
    Share(Box<Limit>),
    /// The user's own limit: the bits of its rate, and its burst. A changed setting is a new bucket.
    Ceiling {
        kind: Kind,
        writes: bool,
        rate: u64,
        burst: u32,
    },
}

/// The lengths, in minutes, of the older windows.
pub(super) const WINDOWS: [u32; 2] = [3, 30];

impl Limit {
    /// The buckets that a request draws on.
    pub(super) fn all_for(route: &Route, priority: Priority, ceiling: Ceiling) -> Vec<Self> {
        let mut limits = vec![Self::Door(Door::of(&route.method)), Self::Policy(route.policy)];
        if priority == Priority::Lifecycle {
            limits.extend(limits.clone().into_iter().map(|limit| Self::Share(Box::new(limit))));
        }
        if let Some(documented) = route.policy.documented() {
            let resource = route.resource.clone().filter(|_| documented.per_resource.is_some());
            limits.extend(resource.map(|resource| Self::Resource(route.policy, resource)));
            limits.extend(WINDOWS.map(|minutes| Self::Window(route.policy, minutes)));
        }
        let rate = if route.is_write() { ceiling.write } else { ceiling.read };
        if let Some((kind, rate)) = route.kind.zip(rate).filter(|_| route.verb != "poll") {
            let writes = route.is_write();
            limits.push(Self::Ceiling { kind, writes, rate: rate.per_second.to_bits(), burst: rate.burst });
        }
        limits
    }

    /// The bucket as Azure documents it, scaled by `share`.
    pub(super) fn meter(&self, share: f64) -> Meter {
        let tokens = |size: f64, per_second: f64| Meter::tokens(size * share, per_second * share);
        let five_minutes = |calls: f64| {
            let calls = (calls * share) as usize;
            Meter::steps(calls, calls, Duration::from_mins(5))
        };
        match self {
            Self::Door(Door::Reads) => tokens(250.0, 25.0),
            Self::Door(_) => tokens(200.0, 10.0),
            Self::Policy(Policy::NetworkRead) => five_minutes(10_000.0),
            Self::Policy(Policy::NetworkWrite) => five_minutes(1000.0),
            Self::Policy(_) | Self::Resource(..) => {
                self.per_minute().map_or(Meter::Unlimited, |rate| tokens(rate * MINUTES_HELD, rate / 60.0))
            }
            Self::Window(..) => Meter::Unlimited,
            Self::Share(limit) => limit.meter(1.0 / 3.0),
            Self::Ceiling { rate, burst, .. } => tokens((*burst).into(), f64::from_bits(*rate)),
        }
    }

    /// Compute may refill steadily or once a minute. This keeps our own requests within the latter.
    pub(super) fn pace(&self) -> Meter {
        let steps = |rate: f64| Meter::steps((rate * MINUTES_HELD) as usize, rate as usize, Duration::from_mins(1));
        self.per_minute().map_or(Meter::Unlimited, steps)
    }

    fn per_minute(&self) -> Option<f64> {
        match self {
            Self::Policy(policy) => Some(policy.documented()?.per_subscription),
            Self::Resource(policy, _) => policy.documented()?.per_resource,
            _ => None,
        }
    }

    /// Whether others draw on it too, so that a part of it is kept in reserve.
    pub(super) fn is_azures(&self) -> bool {
        !matches!(self, Self::Share(_) | Self::Ceiling { .. })
    }

    /// Its name in logs and metrics.
    pub(super) fn name(&self) -> String {
        match self {
            Self::Door(door) => format!("subscription-{}", door.as_str()),
            Self::Policy(Policy::Unlisted(kind, writes)) => {
                format!("{}{}", kind.map_or("Other", Kind::as_str), if *writes { "Write" } else { "Read" })
            }
            Self::Policy(policy) => format!("{policy:?}"),
            Self::Resource(policy, resource) => format!("{policy:?} of {}", resource.name()),
            Self::Window(policy, minutes) => format!("{policy:?}{minutes}Min"),
            Self::Share(limit) => format!("lifecycle share of {}", limit.name()),
            Self::Ceiling { kind, .. } => format!("configured limit on {}", kind.as_str()),
        }
    }
}

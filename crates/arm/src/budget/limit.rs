//! The buckets that a request draws on, and their sizes.

use std::time::Duration;

use http::Method;

use super::{meter::Meter, policy::Policy};
use crate::{Kind, Priority, ResourceId, route::Route};

/// A token bucket of the user's own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    /// Requests per second.
    pub per_second: f64,
    /// Requests in a burst.
    pub burst: u32,
}

/// The user's own limits on one kind of resource, on top of Azure's.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Ceiling {
    /// The limit on reads.
    pub read: Option<Rate>,
    /// The limit on writes.
    pub write: Option<Rate>,
}

/// How many minutes' refill one of Compute's buckets holds.
const MINUTES_HELD: f64 = 3.0;

/// ARM's own buckets, of which each identity has a set in each subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum SubscriptionLimit {
    Reads,
    Writes,
    Deletes,
}

impl SubscriptionLimit {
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
    /// ARM's own limit, which every request passes before it reaches a provider.
    Subscription(SubscriptionLimit),
    /// A provider's limit on the whole subscription.
    Policy(Policy),
    /// A provider's limit on one resource.
    Resource(Policy, ResourceId),
    /// One of the older fixed windows of a policy, known once an answer has named it.
    Window(Policy, u32),
    /// The third of a limit that lifecycle reads may use.
    LifecycleShare(Box<Limit>),
    /// The user's own limit: the bits of its rate, and its burst. A changed setting is a new bucket.
    Ceiling { kind: Kind, writes: bool, rate: u64, burst: u32 },
}

/// The lengths, in minutes, of the older windows.
pub(super) const WINDOWS: [u32; 2] = [3, 30];

impl Limit {
    /// The buckets that a request draws on.
    pub(super) fn all_for(route: &Route, priority: Priority, ceiling: Ceiling) -> Vec<Self> {
        let mut limits = vec![Self::Subscription(SubscriptionLimit::of(&route.method)), Self::Policy(route.policy)];
        if priority == Priority::Lifecycle {
            limits.extend(limits.clone().into_iter().map(|limit| Self::LifecycleShare(Box::new(limit))));
        }
        if let Some(documented) = route.policy.documented() {
            if documented.per_resource.is_some() {
                limits.extend(route.resource.clone().map(|resource| Self::Resource(route.policy, resource)));
            }
            limits.extend(WINDOWS.map(|minutes| Self::Window(route.policy, minutes)));
        }
        let rate = if route.is_write() { ceiling.write } else { ceiling.read };
        if let (Some(kind), Some(rate)) = (route.kind, rate)
            && route.verb != "poll"
        {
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
            Self::Subscription(SubscriptionLimit::Reads) => tokens(250.0, 25.0),
            Self::Subscription(_) => tokens(200.0, 10.0),
            Self::Policy(Policy::NetworkRead) => five_minutes(10_000.0),
            Self::Policy(Policy::NetworkWrite) => five_minutes(1000.0),
            Self::Policy(_) | Self::Resource(..) => {
                self.per_minute().map_or(Meter::Unlimited, |rate| tokens(rate * MINUTES_HELD, rate / 60.0))
            }
            Self::Window(..) => Meter::Unlimited,
            Self::LifecycleShare(limit) => limit.meter(1.0 / 3.0),
            Self::Ceiling { rate, burst, .. } => tokens((*burst).into(), f64::from_bits(*rate)),
        }
    }

    /// Compute may refill steadily or once a minute. This meter keeps our own requests within the latter.
    pub(super) fn stepwise_meter(&self) -> Meter {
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

    /// Whether other clients draw on the bucket too, so that a part of it is kept in reserve.
    pub(super) fn is_shared(&self) -> bool {
        !matches!(self, Self::LifecycleShare(_) | Self::Ceiling { .. })
    }

    /// The bucket's name in logs and metrics.
    pub(super) fn name(&self) -> String {
        match self {
            Self::Subscription(limit) => format!("subscription-{}", limit.as_str()),
            Self::Policy(Policy::Unlisted { kind, writes }) => {
                format!("{}{}", kind.map_or("Other", Kind::as_str), if *writes { "Write" } else { "Read" })
            }
            Self::Policy(policy) => format!("{policy:?}"),
            Self::Resource(policy, resource) => format!("{policy:?} of {}", resource.name()),
            Self::Window(policy, minutes) => format!("{policy:?}{minutes}Min"),
            Self::LifecycleShare(limit) => format!("lifecycle share of {}", limit.name()),
            Self::Ceiling { kind, .. } => format!("configured limit on {}", kind.as_str()),
        }
    }
}

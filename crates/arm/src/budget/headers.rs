//! What an answer's headers and error say about the buckets.

use http::HeaderMap;

use super::limit::{Limit, SubscriptionLimit, WINDOWS};
use crate::{Fault, reply::header, route::Route};

/// The remainders that an answer reports for buckets that we know. A remainder under an unknown name is ignored: Azure sends
/// `VmssQueuedVMOperations;0` with calls that succeed.
pub(super) fn remainders(route: &Route, headers: &HeaderMap) -> Vec<(Limit, f64)> {
    let count = |text: &str| text.trim().parse::<u32>().ok().map(f64::from);
    let remaining = |name: &str| count(header(headers, &format!("x-ms-ratelimit-remaining-subscription-{name}"))?);
    let arm_limit = SubscriptionLimit::of(&route.method);
    let own = remaining(arm_limit.as_str());
    // The bucket of all principals together matters only once it is emptier than our own.
    let lowest = own.map(|own| remaining(&format!("global-{}", arm_limit.as_str())).map_or(own, |all| all.min(own)));

    let mut found: Vec<_> = lowest.map(|lowest| (Limit::Subscription(arm_limit), lowest)).into_iter().collect();
    for (name, remaining) in policy_entries(headers) {
        let Some((limit, remaining)) = named_limit(route, name).zip(count(remaining)) else { continue };
        match found.iter_mut().find(|(known, _)| *known == limit) {
            Some((_, lowest)) => *lowest = lowest.min(remaining),
            None => found.push((limit, remaining)),
        }
    }
    found
}

/// The bucket that a throttling 429 names, and Azure's name for it.
pub(super) fn exhausted(route: &Route, headers: &HeaderMap, fault: &Fault) -> (Limit, String) {
    let arm_limit = Limit::Subscription(SubscriptionLimit::of(&route.method));
    let is_arms_bucket_empty = remainders(route, headers).contains(&(arm_limit.clone(), 0.0));
    let is_from_arm = fault.code == "SubscriptionRequestsThrottled" || fault.code == "TenantRequestsThrottled";
    let at_zero = policy_entries(headers).filter(|(name, count)| *count == "0" && named_limit(route, name).is_some());
    let name = fault.targets.iter().map(|target| target.as_str()).chain(at_zero.map(|(name, _)| name)).next();
    let limit = match (name, &route.resource) {
        _ if is_from_arm || (name.is_none() && fault.code == "" && is_arms_bucket_empty) => arm_limit,
        (Some(name), Some(resource)) if name.ends_with("Resource") => Limit::Resource(route.policy, resource.clone()),
        _ => Limit::Policy(route.policy),
    };
    (limit, name.unwrap_or(fault.code.as_str()).to_owned())
}

fn policy_entries(headers: &HeaderMap) -> impl Iterator<Item = (&str, &str)> {
    let values = headers.get_all("x-ms-ratelimit-remaining-resource").iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).filter_map(|entry| entry.trim().split_once(';'))
}

fn named_limit(route: &Route, wire_name: &str) -> Option<Limit> {
    match route.policy.scope_in(wire_name)? {
        "SubscriptionMaximum" => Some(Limit::Policy(route.policy)),
        "Resource" => Some(Limit::Resource(route.policy, route.resource.clone()?)),
        scope => {
            let minutes = scope.strip_suffix("Min")?.parse().ok().filter(|minutes| WINDOWS.contains(minutes))?;
            Some(Limit::Window(route.policy, minutes))
        }
    }
}

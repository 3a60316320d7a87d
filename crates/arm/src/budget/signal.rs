//! What an answer says about the buckets.

use http::HeaderMap;

use super::policy::{Door, Limit, WINDOWS};
use crate::{Fault, reply::header, route::Route};

/// The remainders that an answer reports for buckets that we know. One under an unknown name is ignored: Azure sends
/// `VmssQueuedVMOperations;0` with calls that succeed.
pub(super) fn remainders(route: &Route, headers: &HeaderMap) -> Vec<(Limit, f64)> {
    let count = |text: &str| text.trim().parse::<u32>().ok().map(f64::from);
    let remaining = |name: &str| count(header(headers, &format!("x-ms-ratelimit-remaining-subscription-{name}"))?);
    let door = Door::of(&route.method);
    let own = remaining(door.as_str());
    // The bucket of all principals together matters only once it is emptier than our own.
    let least = own.map(|own| remaining(&format!("global-{}", door.as_str())).map_or(own, |all| all.min(own)));

    let mut found: Vec<_> = least.map(|least| (Limit::Door(door), least)).into_iter().collect();
    for (name, remaining) in policy_entries(headers) {
        let Some((limit, remaining)) = named_limit(route, name).zip(count(remaining)) else { continue };
        match found.iter_mut().find(|(known, _)| *known == limit) {
            Some((_, least)) => *least = least.min(remaining),
            None => found.push((limit, remaining)),
        }
    }
    found
}

/// The bucket that a throttling 429 names, and Azure's name for it.
pub(super) fn exhausted(route: &Route, headers: &HeaderMap, fault: &Fault) -> (Limit, String) {
    let door = Limit::Door(Door::of(&route.method));
    let spent = |limit: &Limit| remainders(route, headers).contains(&(limit.clone(), 0.0));
    let is_door = fault.code == "SubscriptionRequestsThrottled" || fault.code == "TenantRequestsThrottled";
    let at_zero = policy_entries(headers).filter(|(name, count)| *count == "0" && named_limit(route, name).is_some());
    let name = fault.targets.iter().map(|target| target.as_str()).chain(at_zero.map(|(name, _)| name)).next();
    let limit = match (name, &route.resource) {
        _ if is_door || (name.is_none() && fault.code == "" && spent(&door)) => door,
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

//! Which Services a new version of a load balancer or of the NSG concerns. Hundreds of Services may share one of those, and most
//! writes change the parts of only a few. Whatever is not plainly one Service's concerns them all.

use std::collections::{BTreeSet, HashMap, HashSet};

use azure_ccm_arm::{
    Child, Name,
    network::{Family, LoadBalancer, Pool},
};

use super::groups::Shared;
use crate::{
    Settings,
    actual::{AzureState, NsgIndex, NsgRule, frontends_of, non_balancing_rules},
    names::prefix_in,
};

/// Whether a load balancer may be deleted depends on all its parts, once it has no more frontends than one Service.
const MAX_FRONTENDS_OF_A_SERVICE: usize = 2;

/// The Services with these name prefixes, and those that share one of these things.
#[derive(Debug, Default)]
pub(super) struct Affected {
    pub(super) name_prefixes: Vec<Name>,
    pub(super) shared: Vec<Shared>,
}

/// `None` means that every Service is affected. A read that finds the same ETag gives `None` too, so that each check
/// for drift plans every Service.
pub(super) fn by_load_balancer(
    settings: &Settings,
    azure: &AzureState,
    before: &LoadBalancer,
    after: &LoadBalancer,
) -> Option<Affected> {
    let old = &before.properties;
    let new = &after.properties;
    let is_comparable = before.etag != after.etag
        && before.sku == after.sku
        && old.provisioning_state == new.provisioning_state
        && old.frontends.len().min(new.frontends.len()) > MAX_FRONTENDS_OF_A_SERVICE
        && non_balancing_rules(old)
            .map(|rule| &rule.properties)
            .eq(non_balancing_rules(new).map(|rule| &rule.properties));
    if !is_comparable {
        return None;
    }
    let mut affected = Affected { shared: vec![Shared::Nodes], ..Affected::default() };
    let mut frontends = HashSet::new();
    for rule in differing(&old.rules, &new.rules, PartialEq::eq) {
        affected.name_prefixes.push(prefix_in(&rule.name)?);
        frontends.extend(frontends_of(rule));
    }
    for probe in differing(&old.probes, &new.probes, PartialEq::eq) {
        affected.name_prefixes.push(prefix_in(&probe.name)?);
    }
    frontends.extend(differing(&old.frontends, &new.frontends, PartialEq::eq).map(|frontend| frontend.name.clone()));
    for frontend in old.frontends.iter().chain(&new.frontends).filter(|frontend| frontends.contains(&frontend.name)) {
        affected.name_prefixes.push(prefix_in(&frontend.name)?);
        affected.shared.extend(azure.frontend_address(frontend).map(Shared::Address));
        let public_ip = frontend.properties.public_ip.as_ref();
        affected.shared.extend(public_ip.map(|public_ip| Shared::PublicIp(public_ip.id.clone())));
    }
    for pool in differing(&old.pools, &new.pools, |a, b| a.addresses == b.addresses) {
        let is_in = |pools: &[Pool]| pools.iter().any(|other| other.name == pool.name);
        let is_local = settings.is_multiple() && settings.cluster_pool_family(&pool.name).is_none();
        if is_local {
            affected.shared.push(Shared::LocalPool(pool.name.clone()));
        } else if !is_in(&old.pools) || !is_in(&new.pools) {
            return None;
        }
    }
    Some(affected)
}

/// Both versions of each part that is added, removed or changed.
fn differing<'a, P>(
    old: &'a [Child<P>],
    new: &'a [Child<P>],
    is_same: impl Fn(&P, &P) -> bool,
) -> impl Iterator<Item = &'a Child<P>> {
    let mut unmatched: HashMap<_, _> = old.iter().map(|part| (&part.name, part)).collect();
    let mut parts = Vec::new();
    for part in new {
        match unmatched.remove(&part.name) {
            Some(before) if is_same(&before.properties, &part.properties) => {}
            before => parts.extend(before.into_iter().chain([part])),
        }
    }
    parts.into_iter().chain(unmatched.into_values())
}

/// As [`by_load_balancer`].
pub(super) fn by_nsg(azure: &AzureState, before: &NsgIndex, after: &NsgIndex) -> Option<Affected> {
    let old = before.document();
    let new = after.document();
    let foreign_rules = [before, after].map(|nsg| &nsg.foreign().properties.rules);
    let has_same_foreign_rules = differing(foreign_rules[0], foreign_rules[1], PartialEq::eq).next().is_none();
    let is_comparable = old.etag != new.etag
        && old.properties.provisioning_state == new.properties.provisioning_state
        && has_same_foreign_rules
        && !before.rules().iter().chain(after.rules()).any(NsgRule::has_older_name);
    if !is_comparable {
        return None;
    }
    let mut affected = Affected { shared: vec![Shared::Nodes], ..Affected::default() };
    for address in before.destinations().chain(after.destinations()).collect::<BTreeSet<_>>() {
        // The name of a rule's spec is a hash of all that the rule says.
        let spec_of = |rule: &NsgRule| rule.spec(Family::of(address)).map(|spec| spec.name.clone());
        if before.rules_for(address).map(spec_of).eq(after.rules_for(address).map(spec_of)) {
            continue;
        }
        // Entries for Nodes can draw any Service into the group that shares the Nodes.
        if azure.frontend_with_address(address).is_none() && azure.public_ips.with_address(address).next().is_none() {
            return None;
        }
        affected.shared.push(Shared::Address(address));
    }
    Some(affected)
}

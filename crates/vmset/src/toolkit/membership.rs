//! Which IP configuration goes in which pool. Nothing here does I/O.

use azure_ccm_arm::{
    Name, ResourceId,
    network::{Family, IpConfiguration},
};

use crate::{Pool, PoolOutcome, Skip};

/// The name of a pool's load balancer, apart from the suffix of an internal one.
fn balancer_stem(pool: &ResourceId) -> Option<Name> {
    let name = pool.parent()?.name().as_str().to_lowercase();
    Some(name.strip_suffix("-internal").unwrap_or(&name).into())
}

/// Makes the IP configurations of a primary NIC join and leave pools. `Written` means that they were changed.
pub fn edit_pools(configurations: &mut [IpConfiguration], join: &[Pool], leave: &[ResourceId]) -> PoolOutcome {
    let mut outcome = PoolOutcome::Unchanged;
    for pools in configurations.iter_mut().map(|configuration| &mut configuration.properties.pools) {
        if pools.extract_if(.., |pool| leave.contains(&pool.id)).count() > 0 {
            outcome = PoolOutcome::Written;
        }
    }
    for pool in join {
        let joined = || configurations.iter().flat_map(|configuration| &configuration.properties.pools);
        if joined().any(|joined| joined.id == pool.id) {
            continue;
        }
        if joined().any(|joined| balancer_stem(&joined.id) != balancer_stem(&pool.id)) {
            if outcome == PoolOutcome::Unchanged {
                outcome = PoolOutcome::Skipped(Skip::OnOtherLoadBalancer);
            }
            continue;
        }
        let all = configurations.iter_mut().map(|configuration| &mut configuration.properties);
        let of_family = all.filter(|configuration| Family::from_version(&configuration.version) == pool.family);
        if let Some(chosen) = of_family.min_by_key(|configuration| configuration.primary != Some(true)) {
            chosen.pools.push(pool.id.clone().into());
            outcome = PoolOutcome::Written;
        }
    }
    outcome
}

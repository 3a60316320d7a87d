//! Which IP configuration goes in which pool.

use std::collections::BTreeSet;

use azure_ccm_arm::{
    ResourceId,
    compute::NetworkTemplate,
    network::{Family, IpConfiguration},
};
use azure_ccm_inventory::Inventory;

use crate::{Freshness, Pool, PoolChange, PoolOutcome, Read, Result, Skip};

/// What was changed in a document to carry out a [`PoolChange`].
#[derive(Clone, Copy, Debug, Default)]
pub struct PoolEdit {
    has_left: bool,
    has_joined: bool,
    is_on_other_load_balancer: bool,
}

impl PoolEdit {
    /// The outcome if the document is not to be written, and `None` if it is.
    ///
    /// `obstacle` is a reason not to write the document just to join. Leaving is written all the same, or the load
    /// balancer could never be deleted.
    pub fn outcome_without_write(self, obstacle: Option<Skip>) -> Option<PoolOutcome> {
        if self.has_left {
            None
        } else if self.has_joined {
            obstacle.map(PoolOutcome::Skipped)
        } else if self.is_on_other_load_balancer {
            Some(PoolOutcome::Skipped(Skip::OnOtherLoadBalancer))
        } else {
            Some(PoolOutcome::Unchanged)
        }
    }
}

/// Edits the NIC templates of a scale set's model or of an instance. The primary NIC joins, and every NIC leaves.
pub async fn edit_template_pools(
    inventory: &Inventory,
    template: &mut NetworkTemplate,
    change: &PoolChange,
    read: Read,
) -> Result<PoolEdit> {
    let mut has_left = false;
    for nic in &mut template.interfaces {
        has_left |= leave(&mut nic.properties.ip_configurations, &change.leave);
    }
    let primary = template.primary_index();
    // A Flexible set may have no model at all.
    let Some(nic) = template.interfaces.get_mut(primary) else { return Ok(PoolEdit::default()) };
    let edit = edit_nic_pools(inventory, &mut nic.properties.ip_configurations, change, read).await?;
    Ok(PoolEdit { has_left, ..edit })
}

/// Edits the IP configurations of one NIC.
pub(crate) async fn edit_nic_pools(
    inventory: &Inventory,
    configurations: &mut [IpConfiguration],
    change: &PoolChange,
    read: Read,
) -> Result<PoolEdit> {
    let mut edit = PoolEdit { has_left: leave(configurations, &change.leave), ..PoolEdit::default() };
    for pool in &change.join {
        let current: BTreeSet<_> = configurations
            .iter()
            .flat_map(|configuration| &configuration.properties.pools)
            .map(|pool| pool.id.clone())
            .collect();
        if current.contains(&pool.id) {
            continue;
        }
        let Some(configuration) = configuration_for(configurations, pool) else { continue };
        // A load balancer can be made anew as the other type, so only a fresh answer may keep a machine out.
        if has_other_load_balancer(inventory, &current, pool, read.with(Freshness::Ttl)).await?
            && has_other_load_balancer(inventory, &current, pool, read).await?
        {
            edit.is_on_other_load_balancer = true;
        } else {
            configuration.properties.pools.push(pool.id.clone().into());
            edit.has_joined = true;
        }
    }
    Ok(edit)
}

/// Takes `pools` out of the configurations, and tells whether any was in them.
fn leave(configurations: &mut [IpConfiguration], pools: &[ResourceId]) -> bool {
    let mut has_left = false;
    for configuration in configurations {
        has_left |= configuration.properties.pools.extract_if(.., |pool| pools.contains(&pool.id)).count() > 0;
    }
    has_left
}

/// The primary IP configuration if it is of the pool's family, and else the first that is.
fn configuration_for<'a>(configurations: &'a mut [IpConfiguration], pool: &Pool) -> Option<&'a mut IpConfiguration> {
    configurations
        .iter_mut()
        .filter(|configuration| Family::from_version(&configuration.properties.version) == pool.family)
        .min_by_key(|configuration| configuration.properties.primary != Some(true))
}

/// Whether one of the `current` pools is on another load balancer of the same type as that of `pool`. Where a type
/// cannot be learnt, Azure is left to judge the write.
async fn has_other_load_balancer(
    inventory: &Inventory,
    current: &BTreeSet<ResourceId>,
    pool: &Pool,
    read: Read,
) -> Result<bool> {
    let Some(own) = pool.id.parent() else { return Ok(false) };
    let others: BTreeSet<_> = current.iter().filter_map(ResourceId::parent).collect();
    if others.is_empty() || others.contains(&own) {
        return Ok(false);
    }
    let Some(own_type) = inventory.load_balancer_type(&own, read).await? else { return Ok(false) };
    for other in &others {
        if inventory.load_balancer_type(other, read).await? == Some(own_type) {
            return Ok(true);
        }
    }
    Ok(false)
}

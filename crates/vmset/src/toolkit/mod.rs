//! What implementations of [`VmSet`](crate::VmSet) have in common.

mod disks;
mod membership;
mod pools;
mod reading;
pub mod scale_sets;

use std::collections::BTreeMap;

use futures::future::join_all;

pub use self::{
    disks::{data_disks_alone, patch_data_disks},
    membership::edit_pools,
    pools::{Sent, conclude, send, set_interface_pools, with_model_first},
    reading::{
        by_computer_name, enough_for, in_lists, machine, models_in_pool, prefetch_groups, scale_set_parent,
        sets_by_prefix, with_id,
    },
};
use crate::{PoolChange, PoolTarget, ProviderId, Result};

/// Gathers items by key.
pub fn grouped<K: Ord, T>(items: impl IntoIterator<Item = (K, T)>) -> BTreeMap<K, Vec<T>> {
    let mut groups = BTreeMap::<K, Vec<T>>::new();
    items.into_iter().for_each(|(key, item)| groups.entry(key).or_default().push(item));
    groups
}

/// Runs `work` on the items of each key, side by side, and gives the results in the order of the items. An item that is
/// an error is its own result.
pub fn in_groups<K: Ord, T, U, F: Future<Output = Vec<Result<U>>>>(
    items: impl IntoIterator<Item = Result<(K, T)>>,
    work: impl Fn(K, Vec<T>) -> F,
) -> impl Future<Output = Vec<Result<U>>> {
    let (mut results, mut keyed) = (Vec::new(), Vec::new());
    for (place, item) in items.into_iter().enumerate() {
        match item {
            Ok((key, item)) => keyed.push((key, (place, item))),
            Err(error) => results.push((place, Err(error))),
        }
    }
    let (places, work): (Vec<Vec<usize>>, Vec<F>) = grouped(keyed)
        .into_iter()
        .map(|(key, group)| {
            let (places, items) = group.into_iter().unzip();
            (places, work(key, items))
        })
        .unzip();
    async move {
        let done = join_all(work).await;
        results.extend(places.into_iter().zip(done).flat_map(|(places, done)| places.into_iter().zip(done)));
        results.sort_by_key(|(place, _)| *place);
        results.into_iter().map(|(_, result)| result).collect()
    }
}

/// The machines among the targets of `changes`.
pub fn machines_in(changes: &[PoolChange]) -> Vec<ProviderId> {
    let machine =
        |change: &PoolChange| if let PoolTarget::Machine(id) = &change.target { Some(id.clone()) } else { None };
    changes.iter().filter_map(machine).collect()
}

//! From a host name to an instance.

use azure_ccm_arm::{GroupId, Name, ResourceId};
use azure_ccm_inventory::{ScaleSet, buffered};
use azure_ccm_vmset::{
    Detail, Freshness, ProviderId, Read, Result,
    toolkit::{self, scale_sets},
};

use crate::{Uniform, is_uniform};

/// For each name that was asked for, its machine.
type Found = Vec<Result<Option<ProviderId>>>;

/// The instance that a set would give this name: the set's prefix is followed by the instance id in base 36.
fn guess_instance(set: &ScaleSet, name: &Name) -> Option<ResourceId> {
    let digits = name.as_str().get(set.computer_name_prefix.as_str().len()..)?;
    Some(set.id.child("virtualMachines", u64::from_str_radix(digits, 36).ok()?))
}

impl Uniform {
    /// A guess counts only once the instance's own host name confirms it.
    pub(crate) async fn find_by_instance_number(&self, names: &[Name], group: &GroupId, read: Read) -> Result<Found> {
        let fitting = scale_sets::by_host_name(&self.inventory, names, group, read).await?;
        let mut guesses = Vec::<Vec<ResourceId>>::new();
        for (name, sets) in names.iter().zip(fitting) {
            let uniform = sets.iter().filter(|set| is_uniform(set));
            guesses.push(uniform.filter_map(|set| guess_instance(set, name)).collect());
        }
        self.prefetch_instances(&guesses.iter().flatten().collect::<Vec<_>>(), Detail::Kind, read).await;

        let confirm = async |name: &Name, guesses: &[ResourceId]| {
            let mut vms = Vec::new();
            for guess in guesses {
                vms.extend(self.inventory.find_vm(guess, read, |_| true).await?);
            }
            toolkit::by_computer_name(&vms, name)
        };
        Ok(buffered(names.iter().zip(&guesses).map(|(name, guesses)| confirm(name, guesses))).await)
    }

    /// For a set whose prefix has changed. This costs a list of every set, so those lists are reused for their whole TTL.
    pub(crate) async fn find_in_every_set(&self, names: &[Name], group: &GroupId, read: Read) -> Result<Found> {
        let fitting = scale_sets::by_host_name(&self.inventory, names, group, read).await?;
        // A name that fits a prefix is that of an instance which Azure does not show yet.
        if fitting.iter().all(|sets| sets.iter().any(|set| is_uniform(set))) {
            return Ok(vec![Ok(None); names.len()]);
        }
        let read = read.with(Freshness::Ttl);
        let listings: Vec<_> = self.sets(group, read).await?.iter().map(|set| self.listing(&set.id)).collect();
        Ok(toolkit::find_in_lists(&self.inventory, &listings, names, read).await)
    }
}

//! From a host name to an instance.

use azure_ccm_arm::{GroupId, Name, ResourceId};
use azure_ccm_inventory::{Listing, ScaleSet, buffered};
use azure_ccm_vmset::{Detail, Freshness, ProviderId, Read, Result, toolkit};

use crate::Uniform;

type Found = Vec<Result<Option<ProviderId>>>;

/// The instance that a set would give this name: the prefix is followed by the instance id in base 36.
fn guess(set: &ScaleSet, name: &Name) -> Option<ResourceId> {
    let digits = name.as_str().get(set.computer_name_prefix.as_str().len()..)?;
    Some(set.id.child("virtualMachines", u64::from_str_radix(digits, 36).ok()?))
}

impl Uniform {
    /// A guess counts only once the instance's own host name bears it out.
    pub(crate) async fn find_by_instance_number(&self, names: &[Name], group: &GroupId, read: Read) -> Result<Found> {
        let sets = toolkit::sets_by_prefix(&self.inventory, false, names, group, read).await?;
        let guesses: Vec<Vec<_>> = names
            .iter()
            .zip(sets)
            .map(|(name, sets)| sets.iter().filter_map(|set| guess(set, name)).collect())
            .collect();
        self.screen(&guesses.iter().flatten().collect::<Vec<_>>(), Detail::Kind, read).await;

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
        let fitting = toolkit::sets_by_prefix(&self.inventory, false, names, group, read).await?;
        // A name that fits a prefix is that of an instance which Azure does not show yet.
        if fitting.iter().all(|sets| !sets.is_empty()) {
            return Ok(vec![Ok(None); names.len()]);
        }
        let read = read.with(Freshness::Ttl);
        let sets = self.inventory.scale_sets(group, read).await?;
        let listings: Vec<_> =
            sets.iter().filter(|set| !set.flexible).map(|set| Listing::UniformSet(set.id.clone())).collect();
        let lists = buffered(listings.iter().map(|listing| self.inventory.list_vms(listing, read))).await;
        Ok(names.iter().map(|name| toolkit::in_lists(&lists, name)).collect())
    }
}

//! Resources of one kind that are read by listing their resource groups.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use azure_ccm_arm::{GroupId, ResourceId};

use super::Presence;

#[derive(Debug)]
pub(crate) struct Collection<T> {
    listings: HashMap<GroupId, Listing>,
    /// A resource with no entry has not been read. Absence from a list proves nothing, so a list makes no entry for it.
    resources: BTreeMap<ResourceId, Presence<T>>,
}

/// The outcome of listing a resource group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Listing {
    Listed,
    /// Listed so soon after this process started that resources which the previous process just created may be missing.
    ListedEarly,
    MissingGroup,
    Forbidden(String),
}

impl<T> Default for Collection<T> {
    fn default() -> Self {
        Self { listings: HashMap::new(), resources: BTreeMap::new() }
    }
}

impl Listing {
    pub(crate) fn is_listed(&self) -> bool {
        matches!(self, Self::Listed | Self::ListedEarly)
    }
}

impl<T> Collection<T> {
    pub(crate) fn listing(&self, group: &GroupId) -> Option<&Listing> {
        self.listings.get(group)
    }

    pub(crate) fn listings(&self) -> impl Iterator<Item = (&GroupId, &Listing)> {
        self.listings.iter()
    }

    pub(crate) fn presence(&self, id: &ResourceId) -> Option<&Presence<T>> {
        self.resources.get(id)
    }

    /// Whether an earlier process may have made the resource so lately that only a GET would show it.
    pub(crate) fn may_be_unlisted(&self, id: &ResourceId) -> bool {
        self.presence(id).is_none()
            && id.group().is_some_and(|group| self.listing(&group) == Some(&Listing::ListedEarly))
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = (&ResourceId, &Presence<T>)> {
        self.resources.iter()
    }

    pub(crate) fn document(&self, id: &ResourceId) -> Option<&Arc<T>> {
        self.presence(id)?.document()
    }

    pub(crate) fn get(&self, id: &ResourceId) -> Option<&T> {
        self.document(id).map(AsRef::as_ref)
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &T> {
        self.resources.values().filter_map(Presence::document).map(AsRef::as_ref)
    }

    /// Gives the entry that was replaced.
    pub(super) fn set(&mut self, id: ResourceId, presence: Option<Presence<T>>) -> Option<Presence<T>> {
        match presence {
            Some(presence) => self.resources.insert(id, presence),
            None => self.resources.remove(&id),
        }
    }

    pub(super) fn set_listing(&mut self, group: GroupId, listing: Option<Listing>) {
        match listing {
            Some(listing) => self.listings.insert(group, listing),
            None => self.listings.remove(&group),
        };
    }
}

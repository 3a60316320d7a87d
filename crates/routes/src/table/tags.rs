//! Decides when the table's tags are worth a write.
//!
//! Azure Policy can add a tag to every write, replace a tag's value, or deny a write for its tags. Insisting would make
//! the writes endless, and would hold up the routes that share them.

use std::collections::{BTreeMap, BTreeSet};

use azure_ccm_arm::{Name, Tagging, Tags};

const MAX_ATTEMPTS: u8 = 2;

/// For each tag that differs from the config, how many writes have tried to correct it.
#[derive(Debug, Default)]
pub(super) struct TagAttempts(BTreeMap<Name, u8>);

/// A change of tags that the config asks for.
pub(super) struct TagChange {
    /// All the tags after the change.
    pub(super) tags: Tags,
    keys: BTreeSet<Name>,
}

impl TagAttempts {
    /// The change that `current` needs, if any. Tags that are right are forgotten, so later drift is repaired afresh.
    pub(super) fn change(&mut self, tagging: &Tagging, current: &Tags) -> Option<TagChange> {
        let mut tags = current.clone();
        tagging.apply(&mut tags);
        let all_keys = tags.keys().chain(current.keys());
        let keys: BTreeSet<_> = all_keys.filter(|key| tags.get(*key) != current.get(*key)).cloned().collect();
        self.0.retain(|key, _| keys.contains(key));
        if keys.is_empty() { None } else { Some(TagChange { tags, keys }) }
    }

    /// Whether no part of the change has been tried. Only such a change goes along with a write of routes.
    pub(super) fn is_untried(&self, change: &TagChange) -> bool {
        change.keys.iter().all(|key| self.of(key) == 0)
    }

    /// Whether some part of the change has attempts left.
    pub(super) fn is_worth_a_write(&self, change: &TagChange) -> bool {
        change.keys.iter().any(|key| self.of(key) < MAX_ATTEMPTS)
    }

    /// Records that Azure accepted or refused a write with this change.
    pub(super) fn record(&mut self, change: &TagChange) {
        for key in &change.keys {
            let attempts = self.0.entry(key.clone()).or_default();
            *attempts = attempts.saturating_add(1);
            if *attempts == MAX_ATTEMPTS {
                tracing::info!(tag = %key, "Azure did not keep a change of the route table's tag, which is tried one last time");
            }
        }
    }

    fn of(&self, key: &Name) -> u8 {
        self.0.get(key).copied().unwrap_or_default()
    }
}

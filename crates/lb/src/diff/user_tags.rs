//! The tags that the cloud config and annotations ask for. Azure Policy can add tags or replace their values, so a difference
//! in tags may never go away.

use azure_ccm_arm::{Name, Tagging, Tags};

use crate::{actual::Query, inputs::Inputs, operation::Fingerprint, tags};

/// The keys in which two sets of tags differ, each with its wanted value.
pub(crate) fn differences<'a>(actual: &'a Tags, wanted: &'a Tags) -> Vec<(&'a Name, Option<&'a Option<String>>)> {
    let changed = wanted.iter().filter(|(key, value)| actual.get(*key) != Some(*value));
    let removed = actual.keys().filter(|key| !wanted.contains_key(*key));
    changed.map(|(key, value)| (key, Some(value))).chain(removed.map(|key| (key, None))).collect()
}

/// Whether the config's tags call for a write of a resource, and if so for which difference.
pub(crate) fn outdated(inputs: &Inputs<'_>, resource: &Query, actual: &Tags, tagging: &Tagging) -> Option<Fingerprint> {
    let mut wanted = actual.clone();
    tags::apply_user_tags(&mut wanted, tagging);
    let differences = differences(actual, &wanted);
    if differences.is_empty() {
        return None;
    }
    Some(Fingerprint::of(&differences)).filter(|fingerprint| !inputs.is_accepted(resource, *fingerprint))
}

//! The tags that a user wants on resources.

use crate::{Name, Tags};

/// Tags to set, and which others to keep.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tagging {
    wanted: Tags,
    kept_prefixes: Vec<String>,
}

impl Tagging {
    /// With any `kept_prefixes`, a tag that is neither wanted nor begins with one of them is removed. With none, no tag is.
    pub fn new(wanted: impl IntoIterator<Item = (String, String)>, kept_prefixes: Vec<String>) -> Self {
        Self { wanted: Tags::new(), kept_prefixes }.and(wanted)
    }

    /// The same, with further tags that override its own.
    #[must_use]
    pub fn and(&self, more: impl IntoIterator<Item = (String, String)>) -> Self {
        let mut both = self.clone();
        both.wanted.extend(more.into_iter().map(|(key, value)| (key.into(), Some(value))));
        both
    }

    /// The same, except that it removes no tag. For resources that belong to someone else.
    #[must_use]
    pub fn without_pruning(&self) -> Self {
        Self { wanted: self.wanted.clone(), kept_prefixes: Vec::new() }
    }

    /// Changes `tags`, and says whether it did. Values compare without case. If no tag is wanted, none is touched.
    pub fn apply(&self, tags: &mut Tags) -> bool {
        let count = tags.len();
        if !self.wanted.is_empty() && !self.kept_prefixes.is_empty() {
            tags.retain(|key, _| {
                self.wanted.contains_key(key) || self.kept_prefixes.iter().any(|prefix| key.starts_with(prefix))
            });
        }
        let mut changed = tags.len() != count;
        let as_name = |value: &Option<String>| Name::from(value.as_deref().unwrap_or_default());
        for (key, value) in &self.wanted {
            if tags.get(key).is_none_or(|held| as_name(held) != as_name(value)) {
                tags.insert(key.clone(), value.clone());
                changed = true;
            }
        }
        changed
    }
}

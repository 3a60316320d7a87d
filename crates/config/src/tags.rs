//! The keys `tags`, `tagsMap` and `systemTags`, and Azure's rules for tags.

use std::collections::BTreeMap;

use crate::{Resources, reader::Reader};

const MAX_TAGS: usize = 50;
/// A managed public IP also has tags for its cluster, its Services and its DNS label.
const OWNERSHIP_TAGS: usize = 3;
const MAX_KEY_LENGTH: usize = 512;
const MAX_VALUE_LENGTH: usize = 256;
const FORBIDDEN_IN_KEY: [char; 7] = ['<', '>', '%', '&', '\\', '?', '/'];

impl Resources {
    /// `tags` overridden by `tagsMap`. No two keys differ only in case.
    pub fn tags(&self) -> BTreeMap<String, String> {
        self.configured_tags().into_iter().map(|tag| (tag.key.to_owned(), tag.value.to_owned())).collect()
    }

    /// The prefixes in `systemTags`, in lower case. With any, tags that are neither configured nor matched are removed.
    ///
    /// This is empty if an item of the tag keys cannot be understood, since the tag that it meant would be removed.
    pub fn system_tags(&self) -> Vec<String> {
        if self.has_malformed_item() || self.has_keyless_entry() || self.has_malformed_prefix() {
            return Vec::new();
        }
        self.prefixes().map(str::to_lowercase).collect()
    }

    fn configured_tags(&self) -> Vec<Tag<'_>> {
        let listed = items(&self.tags_text.0).filter_map(Tag::parse);
        let mapped = self.tags_map.iter().filter_map(|(key, value)| Tag::new("tagsMap", key, value));
        let by_key: BTreeMap<_, _> = listed.chain(mapped).map(|tag| (tag.key.to_lowercase(), tag)).collect();
        by_key.into_values().collect()
    }

    fn prefixes(&self) -> impl Iterator<Item = &str> {
        items(self.system_tags_text.as_deref().unwrap_or_default()).map(str::trim)
    }

    fn has_malformed_item(&self) -> bool {
        items(&self.tags_text.0).any(|item| Tag::parse(item).is_none())
    }

    fn has_keyless_entry(&self) -> bool {
        self.tags_map.keys().any(|key| key.trim().is_empty())
    }

    /// A wildcard, a value or another separator would match no tag.
    fn has_malformed_prefix(&self) -> bool {
        self.prefixes().any(|prefix| prefix.contains(['*', '=', ';', '\n']))
    }
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').filter(|item| !item.trim().is_empty())
}

struct Tag<'a> {
    /// The config key that sets the tag.
    source: &'static str,
    key: &'a str,
    value: &'a str,
}

impl<'a> Tag<'a> {
    fn new(source: &'static str, key: &'a str, value: &'a str) -> Option<Self> {
        let key = key.trim();
        // Azure reserves the value `null` but accepts it with spaces around, so these stay, as they do upstream.
        let value = if is_reserved(value.trim()) { value } else { value.trim() };
        (!key.is_empty()).then_some(Self { source, key, value })
    }

    fn parse(item: &'a str) -> Option<Self> {
        let (key, value) = item.split_once('=')?;
        if value.contains('=') { None } else { Self::new("tags", key, value) }
    }

    /// Why Azure would refuse every write that has this tag.
    fn problem(&self) -> Option<String> {
        let key = self.key;
        // Azure counts UTF-16 code units.
        if key.encode_utf16().count() > MAX_KEY_LENGTH {
            Some(format!("a tag's key has more than {MAX_KEY_LENGTH} characters, which Azure refuses"))
        } else if key.contains(FORBIDDEN_IN_KEY) || key.contains(char::is_control) {
            Some(format!(
                "the key of tag {key:?} has one of < > % & \\ ? / or a control character, which Azure refuses"
            ))
        } else if self.value.encode_utf16().count() > MAX_VALUE_LENGTH {
            Some(format!("the value of tag {key:?} has more than {MAX_VALUE_LENGTH} characters, which Azure refuses"))
        } else if is_reserved(self.value) {
            Some(format!(
                "the value of tag {key:?} is `null`, which Azure refuses unless it has a space before or after"
            ))
        } else {
            None
        }
    }
}

fn is_reserved(value: &str) -> bool {
    value.eq_ignore_ascii_case("null")
}

pub(crate) fn check(resources: &Resources, reader: &mut Reader) {
    let tags = resources.configured_tags();
    for source in ["tags", "tagsMap"] {
        let problems: Vec<_> =
            tags.iter().filter(|tag| tag.source == source).filter_map(Tag::problem).take(10).collect();
        if !problems.is_empty() {
            reader.error(source, problems.join("; "));
        }
    }
    let count_key = if resources.tags_map.is_empty() { "tags" } else { "tagsMap" };
    if tags.len() > MAX_TAGS {
        reader.error(count_key, format!("{} tags are configured, and Azure allows {MAX_TAGS}", tags.len()));
    } else if tags.len() + OWNERSHIP_TAGS > MAX_TAGS {
        let message =
            format!("Azure allows {MAX_TAGS} tags, and a public IP needs up to {OWNERSHIP_TAGS} besides these");
        reader.warn(count_key, message);
    }

    let effect = if resources.prefixes().next().is_some() { "; until then no tag is removed" } else { "" };
    if resources.has_malformed_item() {
        reader.warn(
            "tags",
            format!("items that are not `key=value` are dropped; put values with `=` or `,` in tagsMap{effect}"),
        );
    }
    if resources.has_keyless_entry() {
        reader.warn("tagsMap", format!("an entry without a key is dropped; remove it{effect}"));
    }
    if resources.has_malformed_prefix() {
        reader.warn("systemTags", format!("expected prefixes of tag keys between commas, without * = or ;{effect}"));
    }
}

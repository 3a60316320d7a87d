//! The rules for names and tags, and Azure Policy's edits of tags.

use std::collections::HashSet;

use serde_json::Value;

use crate::{
    Knobs,
    answer::{Outcome, require},
    json::text,
};

const MAX_NAME_CHARS: usize = 80;
const MAX_TAGS: usize = 50;
const MAX_TAG_NAME_CHARS: usize = 512;
const MAX_TAG_VALUE_CHARS: usize = 256;

/// Checks the name of a network resource, or of a child of one. The refusal names `id`.
pub(crate) fn check_network_name(name: &str, id: &str) -> Outcome<()> {
    let is_valid = name.len() <= MAX_NAME_CHARS
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.ends_with(|c: char| c.is_ascii_alphanumeric() || c == '_');
    require(is_valid, "InvalidResourceName", id)
}

pub(crate) fn check_tags(id: &str, document: &Value) -> Outcome<()> {
    let Some(tags) = document["tags"].as_object() else { return Ok(()) };
    require(tags.len() <= MAX_TAGS, "TooManyTags", id)?;
    let mut names = HashSet::new();
    for (name, value) in tags {
        let subject = format!("the tag '{name}' of {id}");
        require((1..=MAX_TAG_NAME_CHARS).contains(&name.chars().count()), "InvalidTagNameLength", &subject)?;
        let has_reserved_char = name.chars().any(|c| c.is_control() || "<>%&\\?/".contains(c));
        require(!has_reserved_char, "InvalidTagNameCharacters", &subject)?;
        require(names.insert(name.to_lowercase()), "DuplicateTagKey", &subject)?;
        require(text(value).chars().count() <= MAX_TAG_VALUE_CHARS, "InvalidTagValueLength", &subject)?;
        require(!text(value).eq_ignore_ascii_case("null"), "InvalidTagValue", &subject)?;
    }
    Ok(())
}

/// Edits the tags of a document that is being written, as the subscription's policies do.
pub(crate) fn apply_tag_policies(knobs: &Knobs, document: &mut Value) {
    let spelling_in = |document: &Value, name: &str| {
        document["tags"].as_object()?.keys().find(|held| held.eq_ignore_ascii_case(name)).cloned()
    };
    for (name, value) in &knobs.policy_added_tags {
        if spelling_in(document, name).is_none() {
            document["tags"][name] = value.as_str().into();
        }
    }
    for (name, value) in &knobs.policy_replaced_tags {
        let name = spelling_in(document, name).unwrap_or_else(|| name.clone());
        document["tags"][name] = value.as_str().into();
    }
}

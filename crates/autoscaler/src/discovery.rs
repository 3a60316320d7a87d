//! Which scale sets and agent pools are node groups, in the syntax of cluster-autoscaler's own flags.

use std::{ops::RangeInclusive, str::FromStr};

use azure_ccm_arm::{Name, Tags};

/// A group by name: `min:max:name`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodesSpec {
    name: Name,
    limits: RangeInclusive<u32>,
}

/// Scale sets by their tags: `label:key=value,key=value`, and perhaps `min=N,max=N` among those.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TagSpec {
    tags: Vec<(String, String)>,
    min: Option<u32>,
    max: Option<u32>,
}

/// Why a spec cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidSpec {
    /// The spec does not have three parts.
    #[error("expected MIN:MAX:NAME")]
    Nodes,
    /// The spec names no tag.
    #[error("expected label:KEY=VALUE,KEY=VALUE with at least one tag, and perhaps min=N,max=N")]
    Tags,
    /// A limit is not a whole number, or the minimum is above the maximum.
    #[error("expected limits that are whole numbers, the minimum no more than the maximum")]
    Limits,
}

/// The specs that together choose the node groups.
#[derive(Clone, Debug, Default)]
pub struct Discovery {
    named: Vec<NodesSpec>,
    tagged: Vec<TagSpec>,
}

fn limits(min: u32, max: u32) -> Result<RangeInclusive<u32>, InvalidSpec> {
    if min <= max { Ok(min..=max) } else { Err(InvalidSpec::Limits) }
}

/// A number of nodes, which must fit the signed 32 bits of the wire format.
fn count(text: &str) -> Result<u32, InvalidSpec> {
    text.trim().parse::<i32>().ok().and_then(|count| count.try_into().ok()).ok_or(InvalidSpec::Limits)
}

impl FromStr for NodesSpec {
    type Err = InvalidSpec;

    fn from_str(text: &str) -> Result<Self, InvalidSpec> {
        let [min, max, name] = text.split(':').collect::<Vec<_>>()[..] else { return Err(InvalidSpec::Nodes) };
        let name = name.trim();
        if name.is_empty() || name.contains('/') {
            return Err(InvalidSpec::Nodes);
        }
        let limits = limits(count(min)?, count(max)?)?;
        Ok(Self { name: name.into(), limits })
    }
}

impl FromStr for TagSpec {
    type Err = InvalidSpec;

    fn from_str(text: &str) -> Result<Self, InvalidSpec> {
        let mut spec = Self::default();
        for pair in text.strip_prefix("label:").ok_or(InvalidSpec::Tags)?.split(',') {
            match pair.split_once('=').map(|(key, value)| (key.trim(), value.trim())).ok_or(InvalidSpec::Tags)? {
                ("", _) | (_, "") => return Err(InvalidSpec::Tags),
                ("min", value) => spec.min = Some(count(value)?),
                ("max", value) => spec.max = Some(count(value)?),
                (key, value) => spec.tags.push((key.into(), value.into())),
            }
        }
        if spec.max.is_some() && spec.min > spec.max {
            return Err(InvalidSpec::Limits);
        }
        if spec.tags.is_empty() { Err(InvalidSpec::Tags) } else { Ok(spec) }
    }
}

impl Discovery {
    /// A name beats tags, and a set must have the tags of every spec.
    pub fn new(named: Vec<NodesSpec>, tagged: Vec<TagSpec>) -> Self {
        Self { named, tagged }
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &Name> {
        self.named.iter().map(|spec| &spec.name)
    }

    /// The limits of a scale set or agent pool, or `None` if it is no node group. An error if a set has the tags of a node
    /// group and no valid limits.
    pub(crate) fn limits(&self, name: &Name, tags: Option<&Tags>) -> Result<Option<RangeInclusive<u32>>, InvalidSpec> {
        if let Some(spec) = self.named.iter().rfind(|spec| spec.name == *name) {
            return Ok(Some(spec.limits.clone()));
        }
        let Some(tags) = tags else { return Ok(None) };
        let has_tag = |(key, value): &(String, String)| exact_tag(tags, key) == Some(value);
        if self.tagged.is_empty() || !self.tagged.iter().flat_map(|spec| &spec.tags).all(has_tag) {
            return Ok(None);
        }
        let limit = |key, from_specs: Option<u32>| match exact_tag(tags, key) {
            Some(text) => count(text),
            None => from_specs.ok_or(InvalidSpec::Limits),
        };
        let min = limit("min", self.tagged.iter().filter_map(|spec| spec.min).max())?;
        let max = limit("max", self.tagged.iter().filter_map(|spec| spec.max).min())?;
        limits(min, max).map(Some)
    }
}

/// Cluster-autoscaler compares the keys of tags with case, though Azure does not.
fn exact_tag<'a>(tags: &'a Tags, key: &str) -> Option<&'a str> {
    let (_, value) = tags.iter().find(|(spelling, _)| spelling.as_str() == key)?;
    value.as_deref()
}

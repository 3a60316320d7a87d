//! Which scale sets and agent pools are node groups, in the syntax of the autoscaler's own flags.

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
    /// It is not three parts.
    #[error("expected MIN:MAX:NAME")]
    Nodes,
    /// It names no tag.
    #[error("expected label:KEY=VALUE,KEY=VALUE with at least one tag, and perhaps min=N,max=N")]
    Tags,
    /// A limit is no count, or they are the wrong way round.
    #[error("expected limits that are whole numbers, the minimum no more than the maximum")]
    Limits,
}

/// All the specs.
#[derive(Clone, Debug, Default)]
pub struct Discovery {
    named: Vec<NodesSpec>,
    tagged: Vec<TagSpec>,
}

/// The wire has signed 32 bits.
fn count(text: &str) -> Result<u32, InvalidSpec> {
    text.trim().parse::<i32>().ok().and_then(|count| count.try_into().ok()).ok_or(InvalidSpec::Limits)
}

impl FromStr for NodesSpec {
    type Err = InvalidSpec;

    fn from_str(text: &str) -> Result<Self, InvalidSpec> {
        let [min, max, name] = text.split(':').collect::<Vec<_>>()[..] else { return Err(InvalidSpec::Nodes) };
        let name =
            Some(name.trim()).filter(|name| !name.is_empty() && !name.contains('/')).ok_or(InvalidSpec::Nodes)?;
        let limits = Some(count(min)?..=count(max)?).filter(|limits| !limits.is_empty()).ok_or(InvalidSpec::Limits)?;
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

    /// `None` if it is no node group. An error if it has the tags of one, and no sound limits.
    pub(crate) fn limits(&self, name: &Name, tags: Option<&Tags>) -> Option<Result<RangeInclusive<u32>, InvalidSpec>> {
        if let Some(spec) = self.named.iter().rfind(|spec| spec.name == *name) {
            return Some(Ok(spec.limits.clone()));
        }
        let tags = tags.filter(|_| !self.tagged.is_empty())?;
        // As the autoscaler does, and Azure does not, this minds case.
        let tag = |key: &str| {
            tags.get_key_value(&key.into())
                .filter(|(held, _)| held.as_str() == key)
                .and_then(|(_, value)| value.as_deref())
        };
        if !self.tagged.iter().flat_map(|spec| &spec.tags).all(|(key, value)| tag(key) == Some(value)) {
            return None;
        }
        let limit =
            |key, from_specs: Option<u32>| tag(key).map_or_else(|| from_specs.ok_or(InvalidSpec::Limits), count);
        let min = limit("min", self.tagged.iter().filter_map(|spec| spec.min).max());
        let max = limit("max", self.tagged.iter().filter_map(|spec| spec.max).min());
        Some(min.and_then(|min| Some(min..=max?).filter(|limits| !limits.is_empty()).ok_or(InvalidSpec::Limits)))
    }
}

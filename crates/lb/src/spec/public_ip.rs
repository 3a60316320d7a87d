//! What a Service asks of its public IP, besides the address.

use std::collections::BTreeSet;

use azure_ccm_arm::Name;

use crate::{
    Warning,
    annotations::{Annotation, Annotations},
    names::truncate,
    problem::Problem,
    tags,
};

const MAX_DNS_LABEL_LENGTH: usize = 63;

/// Pairs of type and tag, such as `RoutingPreference` and `Internet`.
pub(crate) type IpTags = BTreeSet<(Name, Name)>;

/// `None` leaves a property as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct PublicIpOptions {
    /// An empty label removes the one that the public IP has.
    pub(crate) dns_label: Option<Name>,
    pub(crate) tags: Vec<(String, String)>,
    /// An item of the tags annotation was left out, so a tag that seems unwanted may be wanted.
    pub(crate) has_invalid_tag: bool,
    pub(crate) ip_tags: Option<IpTags>,
}

impl PublicIpOptions {
    pub(super) fn read(annotations: Annotations<'_>, warnings: &mut Vec<Warning>) -> Result<Self, Problem> {
        let mut options =
            Self { dns_label: dns_label(annotations)?, ip_tags: ip_tags(annotations)?, ..Self::default() };
        // Upstream serves a Service whose tags are malformed, and a tag carries no traffic, so none freezes a Service.
        for item in items(annotations.raw(Annotation::PublicIpTags).unwrap_or_default()) {
            match tag(item) {
                Some(tag) => options.tags.push(tag),
                None if options.has_invalid_tag => {}
                None => {
                    options.has_invalid_tag = true;
                    warnings.push(Warning::InvalidTag(truncate(item, 100).into()));
                }
            }
        }
        Ok(options)
    }
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').filter(|item| !item.trim().is_empty())
}

fn tag(item: &str) -> Option<(String, String)> {
    let (key, value) = item.split_once('=')?;
    let key = key.trim();
    // ARM reserves the value `null`. Users get round that with a space, which must stay.
    let value = if value.trim().eq_ignore_ascii_case("null") { value } else { value.trim() };
    (tags::is_valid(key, value) && !value.contains('=')).then(|| (key.into(), value.into()))
}

fn dns_label(annotations: Annotations<'_>) -> Result<Option<Name>, Problem> {
    let Some(label) = annotations.trimmed(Annotation::DnsLabel) else { return Ok(None) };
    if label.len() > MAX_DNS_LABEL_LENGTH || !label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
        return Err(annotations.invalid(Annotation::DnsLabel, "a DNS label of letters, digits and -"));
    }
    Ok(Some(label.into()))
}

fn ip_tags(annotations: Annotations<'_>) -> Result<Option<IpTags>, Problem> {
    let Some(list) = annotations.trimmed(Annotation::IpTags) else { return Ok(None) };
    let pair = |item: &str| {
        let (kind, tag) = item.split_once('=')?;
        let parts = [kind.trim(), tag.trim()];
        let is_sound = parts.iter().all(|part| !part.is_empty() && !part.contains('='));
        is_sound.then(|| (Name::from(parts[0]), Name::from(parts[1])))
    };
    match items(list).map(pair).collect::<Option<IpTags>>() {
        Some(pairs) if pairs.is_empty() == list.is_empty() => Ok(Some(pairs)),
        _ => Err(annotations.invalid(Annotation::IpTags, "pairs such as RoutingPreference=Internet, with commas")),
    }
}

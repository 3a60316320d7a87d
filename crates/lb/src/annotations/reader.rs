//! Reads the values of annotations. A value that cannot be understood is an error, and never "off" or "none".

use std::{collections::BTreeMap, ops::RangeInclusive, str::FromStr};

use super::{ALL, ANY_PORT, Annotation, AnnotationKey, PREFIX, REFERENCE, SWITCH};
use crate::{Service, Warning, names::truncate, problem::Problem};

/// How much of a user's text a message quotes.
const MAX_QUOTED: usize = 200;
/// How many letters of a key may be wrong for it to count as a misspelling of another.
const MAX_SLIPS: usize = 2;
/// A search for the nearest known key is costly, and a few Warnings make the point.
const MAX_UNKNOWN: usize = 10;

/// One Service's annotations.
#[derive(Clone, Copy)]
pub(crate) struct Annotations<'a>(&'a BTreeMap<String, String>);

impl<'a> Annotations<'a> {
    pub(crate) fn of(service: &'a Service) -> Self {
        Self(&service.annotations)
    }

    /// The value as it was written.
    pub(crate) fn raw(self, key: impl Into<AnnotationKey>) -> Option<&'a str> {
        if self.0.is_empty() {
            return None;
        }
        self.0.get(&key.into().to_string()).map(String::as_str)
    }

    /// The trimmed value, even if that is empty.
    pub(crate) fn trimmed(self, key: impl Into<AnnotationKey>) -> Option<&'a str> {
        self.raw(key).map(str::trim)
    }

    /// The trimmed value, unless that is empty.
    pub(crate) fn text(self, key: impl Into<AnnotationKey>) -> Option<&'a str> {
        self.trimmed(key).filter(|value| !value.is_empty())
    }

    pub(crate) fn switch(self, key: impl Into<AnnotationKey>) -> Result<bool, Problem> {
        let key = key.into();
        match self.text(key) {
            None => Ok(false),
            Some(value) if value.eq_ignore_ascii_case("true") => Ok(true),
            Some(value) if value.eq_ignore_ascii_case("false") => Ok(false),
            Some(_) => Err(self.invalid(key, "\"true\" or \"false\"")),
        }
    }

    /// Checks every switch, also those that the Service's other settings leave without effect.
    pub(crate) fn check_switches(self, service: &Service) -> Result<(), Problem> {
        for annotation in ALL.iter().filter(|annotation| annotation.reference().value == SWITCH) {
            if annotation.reference().key.contains(ANY_PORT) {
                for port in &service.ports {
                    self.switch(annotation.for_port(port.port))?;
                }
            } else {
                self.switch(*annotation)?;
            }
        }
        Ok(())
    }

    /// The items between commas or white space.
    pub(crate) fn list(self, key: impl Into<AnnotationKey>) -> impl Iterator<Item = &'a str> {
        let value = self.raw(key).unwrap_or_default();
        value.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty())
    }

    /// A list of which every item must parse.
    pub(crate) fn parsed_list<T: FromStr>(
        self,
        key: impl Into<AnnotationKey>,
        expected: &str,
    ) -> Result<Vec<T>, Problem> {
        let key = key.into();
        let items: Option<Vec<T>> = self.list(key).map(|item| item.parse().ok()).collect();
        match items {
            Some(items) if items.is_empty() == self.text(key).is_none() => Ok(items),
            _ => Err(self.invalid(key, expected)),
        }
    }

    pub(crate) fn number(
        self,
        key: impl Into<AnnotationKey>,
        range: RangeInclusive<u16>,
    ) -> Result<Option<u16>, Problem> {
        let key = key.into();
        let Some(text) = self.trimmed(key) else { return Ok(None) };
        match text.parse() {
            Ok(number) if range.contains(&number) => Ok(Some(number)),
            _ => Err(self.invalid(key, format!("a whole number from {} to {}", range.start(), range.end()))),
        }
    }

    /// A value that becomes one segment of a resource id. Anything but a name could steer a request to another resource.
    pub(crate) fn name(self, key: impl Into<AnnotationKey>) -> Result<Option<&'a str>, Problem> {
        let key = key.into();
        match self.text(key) {
            Some(text) if !is_name(text) => Err(self.invalid(key, "a name of letters, digits, _ . and -")),
            text => Ok(text),
        }
    }

    pub(crate) fn invalid(self, key: impl Into<AnnotationKey>, expected: impl Into<String>) -> Problem {
        let key = key.into();
        let value = truncate(self.trimmed(key).unwrap_or_default(), MAX_QUOTED).to_owned();
        Problem::InvalidValue { key: key.to_string(), value, expected: expected.into() }
    }

    /// Fails if one of `keys` is absent, and a key that is not known looks like a misspelling of the absent one.
    pub(crate) fn refuse_near_misses(self, keys: &[Annotation]) -> Result<(), Problem> {
        for full_key in self.0.keys().filter(|key| may_be_meant_for_us(key)) {
            let is_known = |key: &str| REFERENCE.iter().any(|row| row.key == key);
            if full_key.strip_prefix(PREFIX).is_some_and(is_known) {
                continue;
            }
            let written = without_prefix(full_key);
            let absent = keys.iter().filter(|key| self.raw(**key).is_none()).map(|key| key.reference().key);
            let near = absent.filter(|key| key.len().abs_diff(written.len()) <= MAX_SLIPS);
            let nearest = near.map(|key| (strsim::damerau_levenshtein(key, written), key)).min();
            if let Some((0..=MAX_SLIPS, meant)) = nearest {
                let key = truncate(full_key, MAX_QUOTED).to_owned();
                return Err(Problem::MistypedKey { key, meant: format!("{PREFIX}{meant}") });
            }
        }
        Ok(())
    }

    /// A Warning for each unknown key that has our prefix and begins like one of ours, up to [`MAX_UNKNOWN`].
    pub(crate) fn unknown(self) -> impl Iterator<Item = Warning> {
        self.0.keys().filter_map(|key| unknown(key)).take(MAX_UNKNOWN)
    }
}

/// Whether an annotation's key may be one of ours, or a misspelling of one. A [`Service`] needs no other annotations.
pub fn may_be_meant_for_us(full_key: &str) -> bool {
    let Some((prefix, key)) = full_key.rsplit_once('/') else { return true };
    let is_like_ours = ["load-balancer-", "port_"].iter().any(|start| key.starts_with(start));
    prefix.starts_with("service") || key.starts_with("azur") || (is_like_ours && prefix.contains("kubernetes"))
}

fn without_prefix(full_key: &str) -> &str {
    full_key.rsplit_once('/').map_or(full_key, |(_, key)| key)
}

fn is_name(text: &str) -> bool {
    text.len() <= 90 && !text.ends_with('.') && text.chars().all(|c| c.is_alphanumeric() || "_.-()".contains(c))
}

fn unknown(full_key: &str) -> Option<Warning> {
    let Some(key) = full_key.strip_prefix(PREFIX) else { return wrong_prefix(full_key) };
    if !["azure-", "port_", "load-balancer-"].iter().any(|start| key.starts_with(start)) {
        return None;
    }
    let port = key.strip_prefix("port_").and_then(|rest| rest.split_once('_')).map(|(port, _)| port);
    let port = port.filter(|port| port.parse::<u16>().is_ok()).unwrap_or(ANY_PORT);
    let known_keys = REFERENCE.iter().map(|row| row.key.replace(ANY_PORT, port));
    if known_keys.clone().any(|known| known == key) {
        return None;
    }
    let nearest = known_keys.min_by_key(|known| strsim::damerau_levenshtein(known, key))?;
    Some(Warning::UnknownAnnotation { key: full_key.to_owned(), nearest: format!("{PREFIX}{nearest}") })
}

fn wrong_prefix(full_key: &str) -> Option<Warning> {
    let key = without_prefix(full_key);
    let is_ours = may_be_meant_for_us(full_key) && REFERENCE.iter().any(|row| row.key == key);
    is_ours.then(|| Warning::UnknownAnnotation { key: full_key.to_owned(), nearest: format!("{PREFIX}{key}") })
}

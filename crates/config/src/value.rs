//! The types that a key can hold.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use secrecy::SecretString;

use crate::{
    reader::Reader,
    tree::{Content, Node},
};

pub(crate) trait Value: Sized {
    /// The type's name in the reference.
    fn kind() -> String;

    /// This value as a default in the reference.
    fn show(&self) -> String {
        String::new()
    }

    /// `None` selects the default: for a zero, or after reporting a problem.
    fn read(node: &Node, reader: &mut Reader) -> Option<Self>;
}

impl<T: Value> Value for Option<T> {
    fn kind() -> String {
        T::kind()
    }

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        T::read(node, reader).map(Some)
    }
}

fn string<'a>(node: &'a Node, reader: &mut Reader) -> Option<&'a str> {
    match &node.content {
        Content::Null => Some(""),
        Content::Scalar { text, .. } => Some(text),
        Content::List(_) | Content::Map(_) => reader.refuse("expected a string"),
    }
}

impl Value for String {
    fn kind() -> String {
        "string".into()
    }

    fn show(&self) -> String {
        self.clone()
    }

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        string(node, reader).map(str::trim).filter(|text| !text.is_empty()).map(str::to_owned)
    }
}

/// A string that keeps the spaces at its ends, which other strings lose.
#[derive(Clone, Debug, Default)]
pub struct Verbatim(pub String);

impl Value for Verbatim {
    fn kind() -> String {
        "string".into()
    }

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        string(node, reader).map(|text| Self(text.into()))
    }
}

impl Value for PathBuf {
    fn kind() -> String {
        "path".into()
    }

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        String::read(node, reader).map(Self::from)
    }
}

impl Value for SecretString {
    fn kind() -> String {
        "string".into()
    }

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        string(node, reader).map(Self::from)
    }
}

/// Parses an unquoted scalar. Upstream refuses quoted ones, so taking them would make a config that cannot roll back.
fn unquoted<T>(node: &Node, reader: &mut Reader, expected: &str, parse: fn(&str) -> Option<T>) -> Option<T> {
    match (node.text().and_then(parse), &node.content) {
        (Some(value), Content::Scalar { quoted: false, .. }) => Some(value),
        (Some(_), _) => reader.refuse(format!("expected {expected}, without quotes")),
        (None, _) => reader.refuse(format!("expected {expected}")),
    }
}

impl Value for bool {
    fn kind() -> String {
        "boolean".into()
    }

    fn show(&self) -> String {
        self.to_string()
    }

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        unquoted(node, reader, "true or false", |text| match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "y" => Some(true),
            "false" | "no" | "off" | "n" => Some(false),
            _ => None,
        })
    }
}

fn positive(node: &Node, reader: &mut Reader, expected: &str) -> Option<f64> {
    let number = unquoted(node, reader, expected, |text| text.parse().ok().filter(|number: &f64| number.is_finite()))?;
    if number < 0.0 {
        reader.warn_here("is negative; the default applies");
    }
    (number > 0.0).then_some(number)
}

/// As upstream, zero selects the default.
fn whole(node: &Node, reader: &mut Reader, max: u32) -> Option<u32> {
    match positive(node, reader, "a whole number")? {
        number if number.fract() != 0.0 => reader.refuse("expected a whole number"),
        number if number > f64::from(max) => reader.refuse(format!("must be at most {max}")),
        number => Some(number as u32),
    }
}

impl Value for f64 {
    fn kind() -> String {
        "number".into()
    }

    fn show(&self) -> String {
        self.to_string()
    }

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        positive(node, reader, "a number")
    }
}

impl Value for u32 {
    fn kind() -> String {
        "integer".into()
    }

    fn show(&self) -> String {
        self.to_string()
    }

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        whole(node, reader, u32::MAX)
    }
}

impl Value for u16 {
    fn kind() -> String {
        "integer".into()
    }

    fn show(&self) -> String {
        self.to_string()
    }

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        whole(node, reader, u16::MAX.into())?.try_into().ok()
    }
}

impl Value for Duration {
    fn kind() -> String {
        "seconds".into()
    }

    fn show(&self) -> String {
        self.as_secs().to_string()
    }

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        whole(node, reader, u32::MAX).map(|seconds| Self::from_secs(seconds.into()))
    }
}

impl<T: Value + Default> Value for Vec<T> {
    fn kind() -> String {
        "list".into()
    }

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let Content::List(items) = &node.content else { return reader.refuse("expected a list") };
        let read = |(index, item): (usize, &Node)| {
            reader.within(&format!("[{index}]"), item.line, |reader| T::read(item, reader)).unwrap_or_default()
        };
        Some(items.iter().enumerate().map(read).collect())
    }
}

impl Value for BTreeMap<String, String> {
    fn kind() -> String {
        "map".into()
    }

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let mut map = Self::new();
        for entry in reader.entries(node)? {
            if matches!(entry.value.content, Content::List(_) | Content::Map(_)) {
                return reader.refuse(format!("expected a string as the value on line {}", entry.line));
            }
            map.insert(entry.key.to_owned(), entry.value.text().unwrap_or_default().to_owned());
        }
        Some(map)
    }
}

/// Reads one of `words`, in any case. With a `fallback`, any other word is only a warning.
pub(crate) fn read_choice<T: Value + Copy>(
    node: &Node,
    reader: &mut Reader,
    words: &[(&str, T)],
    fallback: Option<T>,
) -> Option<T> {
    let text = String::read(node, reader)?;
    if let Some((_, value)) = words.iter().find(|(word, _)| word.eq_ignore_ascii_case(&text)) {
        return Some(*value);
    }
    let expected = format!("expected one of {}", T::kind());
    let Some(fallback) = fallback else { return reader.refuse(expected) };
    reader.warn_here(format!("{expected}; taken as `{}`", fallback.show()));
    Some(fallback)
}

//! Text that Azure compares without regard to case.

use std::{
    cmp::Ordering,
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use unicase::UniCase;

/// The name of a subscription, group, resource, size or error.
///
/// A name keeps its spelling, and compares, sorts and hashes without case.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(transparent)]
pub struct Name(Arc<str>);

impl Name {
    /// The text as it was spelt.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether the name begins with `prefix`, in any case.
    pub fn starts_with(&self, prefix: &str) -> bool {
        self.0.get(..prefix.len()).is_some_and(|head| compare(head, prefix).is_eq())
    }
}

/// Orders two texts without regard to case.
pub(crate) fn compare(left: &str, right: &str) -> Ordering {
    // This is hot, and resource ids mostly share a long prefix that is spelt alike: skip that eight bytes at a time.
    let words = left.as_bytes().as_chunks::<8>().0.iter().zip(right.as_bytes().as_chunks::<8>().0);
    let shared = left.floor_char_boundary(8 * words.take_while(|(a, b)| a == b).count());
    let left = &left[shared..];
    let right = &right[shared..];
    // `UniCase` would first scan both texts to their ends, which doubles the time for a short name.
    for (a, b) in left.bytes().zip(right.bytes()) {
        if !a.is_ascii() || !b.is_ascii() {
            return UniCase::unicode(left).cmp(&UniCase::unicode(right));
        }
        if !a.eq_ignore_ascii_case(&b) {
            return a.to_ascii_lowercase().cmp(&b.to_ascii_lowercase());
        }
    }
    left.len().cmp(&right.len())
}

impl Hash for Name {
    /// `UniCase` feeds a hasher one byte at a time, which is slow for ids of 200 bytes, so this feeds it blocks.
    fn hash<H: Hasher>(&self, state: &mut H) {
        let folded = (!self.0.is_ascii()).then(|| UniCase::unicode(self.as_str()).to_folded_case());
        let mut buffer = [0; 64];
        for chunk in folded.as_deref().unwrap_or(&self.0).as_bytes().chunks(buffer.len()) {
            let lower = &mut buffer[..chunk.len()];
            lower.copy_from_slice(chunk);
            lower.make_ascii_lowercase();
            state.write(lower);
        }
        // No UTF-8 text has this byte, so ("ab", "c") and ("a", "bc") hash differently.
        state.write_u8(0xff);
    }
}

impl Ord for Name {
    fn cmp(&self, other: &Self) -> Ordering {
        if Arc::ptr_eq(&self.0, &other.0) { Ordering::Equal } else { compare(&self.0, &other.0) }
    }
}

impl PartialOrd for Name {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Name {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Name {}

impl PartialEq<str> for Name {
    fn eq(&self, other: &str) -> bool {
        compare(&self.0, other).is_eq()
    }
}

impl PartialEq<&str> for Name {
    fn eq(&self, other: &&str) -> bool {
        self == *other
    }
}

impl From<&str> for Name {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl From<String> for Name {
    fn from(text: String) -> Self {
        Self(text.into())
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

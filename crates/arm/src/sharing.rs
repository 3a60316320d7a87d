//! The items of a list in a document repeat much: each has its parent's ETag, the same `type`, and often the same subnet or
//! pool. A load balancer has thousands of items, so each shares such text with the item before it.

use crate::{Extensible, Name, Tags, Zones};

/// A part of a model that may hold the same text as the same part of another model.
pub trait Share {
    /// Lets go of the text that `earlier` has too, spelt alike, and refers to that copy. The value does not change.
    fn share_with(&mut self, _earlier: &Self) {}
}

/// Makes a list that has just been read take no more memory than it needs.
pub(crate) fn compact<T: Share>(items: &mut Vec<T>) {
    items.shrink_to_fit();
    for position in 1..items.len() {
        let (before, rest) = items.split_at_mut(position);
        rest[0].share_with(&before[position - 1]);
    }
}

impl Share for Name {
    fn share_with(&mut self, earlier: &Self) {
        if self.as_str() == earlier.as_str() {
            self.clone_from(earlier);
        }
    }
}

impl<T: Share> Share for Option<T> {
    fn share_with(&mut self, earlier: &Self) {
        if let (Some(value), Some(earlier)) = (self, earlier) {
            value.share_with(earlier);
        }
    }
}

impl<T: Share> Share for Vec<T> {
    fn share_with(&mut self, earlier: &Self) {
        for (item, earlier) in self.iter_mut().zip(earlier) {
            item.share_with(earlier);
        }
    }
}

impl<T> Share for Extensible<T> {}
impl Share for String {}
impl Share for Tags {}
impl Share for Zones {}
impl Share for bool {}
impl Share for i32 {}
impl Share for i64 {}

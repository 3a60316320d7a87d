//! Watches that keep a small view of each object, and wake their readers only when a view changes.

mod index;
mod list_watch;
mod snapshot;
mod view;

pub use self::{
    index::{Changes, Entry, Index},
    snapshot::snapshot,
    view::{Meta, ObjectKey, Slim, View},
};

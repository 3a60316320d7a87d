//! Turns Azure's Scheduled Events into a condition and a taint on the Node.
//!
//! [`poll`] reads the events and [`publish`] writes the Node. They run apart, so that an API server which is out of reach
//! delays neither the next poll nor the health probe. [`notice`] decides, with no I/O.

mod notice;
mod poll;
mod publish;

use tokio::sync::watch;

pub(crate) use self::{
    notice::Notice,
    poll::Poller,
    publish::{publish, remove_leftovers},
};

/// What the events mean for this Node at present. `None` until they have been read once.
pub(crate) type Notices = watch::Receiver<Option<Notice>>;

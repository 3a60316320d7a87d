//! The cache, through its public interface, on a paused clock.
#![allow(clippy::unwrap_used)]

mod properties;
mod reads;
mod source;

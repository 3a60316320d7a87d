//! The engine against the simulator, on a paused clock.
#![allow(clippy::unwrap_used, clippy::panic, clippy::type_complexity, unreachable_pub)]

mod addresses;
mod azure;
mod bad_input;
mod handovers;
mod lapses;
mod last_frontend;
mod links;
mod multiple;
mod plans;
mod pools;
mod properties;
mod refusals;
mod scale;
mod security;
mod state;
mod world;

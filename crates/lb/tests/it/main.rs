//! The engine against the simulator, on a paused clock.
#![allow(clippy::unwrap_used, clippy::panic, clippy::type_complexity, unreachable_pub)]

mod addresses;
mod azure;
mod bad_input;
mod evidence;
mod handovers;
mod identity;
mod isolation;
mod lapses;
mod last_frontend;
mod links;
mod multiple;
mod plans;
mod pools;
mod properties;
mod quirks;
mod refusals;
mod scale;
mod security;
mod stalls;
mod state;
mod world;

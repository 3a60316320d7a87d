//! The engine against the simulator, on a paused clock.
#![allow(clippy::unwrap_used, clippy::panic, clippy::type_complexity, unreachable_pub)]

mod addresses;
mod azure;
mod bad_input;
mod draining;
mod evidence;
mod false_404s;
mod foreign_rules;
mod gateways;
mod handovers;
mod identity;
mod isolation;
mod lapses;
mod last_frontend;
mod links;
mod multiple;
mod on_nodes;
mod other_groups;
mod outages;
mod plans;
mod pools;
mod properties;
mod prune;
mod quirks;
mod refusals;
mod restarts;
mod restores;
mod retained;
mod scale;
mod security;
mod services;
mod stalls;
mod state;
mod traces;
mod world;
mod writes_under_way;

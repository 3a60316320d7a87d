//! The route table: a pure [`plan`], and the one [`Writer`] that carries it out.

mod name;
mod plan;
mod room;
mod writer;

pub use self::{
    plan::{NodeRoutes, Nodes, Obstacle, Plan, Route, plan},
    writer::{Synced, Table, Writer},
};

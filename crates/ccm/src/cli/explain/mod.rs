//! `explain`: one Node or one Service, link by link.

mod links;
mod node;
mod service;

pub(super) use self::{node::node, service::service};

//! The real programs against a real kube-apiserver and a simulated Azure.
#![allow(clippy::unwrap_used)]

mod admission;
mod api_server;
mod autoscaler;
mod azure_stack;
mod chart;
mod cli;
mod conditions;
mod doctor;
mod draining;
mod explain;
mod fourth_kind;
mod https;
mod leadership;
mod leftovers;
mod monitoring;
mod node_manager;
mod nodes;
mod plan;
mod reference;
mod relay;
mod rollback;
mod routes;
mod secrecy;
mod services;
mod windows;

//! The real programs against a real kube-apiserver and a simulated Azure.
#![allow(clippy::unwrap_used)]

mod api_server;
mod autoscaler;
mod azure_stack;
mod chart;
mod cli;
mod doctor;
mod draining;
mod fourth_kind;
mod https;
mod leadership;
mod monitoring;
mod node_manager;
mod nodes;
mod plan;
mod reference;
mod relay;
mod routes;
mod secrecy;
mod services;
mod windows;

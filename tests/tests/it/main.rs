//! The real programs against a real kube-apiserver and a simulated Azure.
#![allow(clippy::unwrap_used)]

mod autoscaler;
mod chart;
mod fourth_kind;
mod leadership;
mod node_manager;
mod nodes;
mod reference;
mod relay;
mod secrecy;
mod services;

//! Everyone but the controllers: machines and their kubelets, the users of Services, and Azure's other clients.

mod machines;
mod outsiders;
mod services;

pub(crate) use self::{
    machines::{EXCLUDED, GRACE, Machine, Power, UNINITIALIZED},
    outsiders::{Foreign, OWNERS_ADDRESS},
    services::{ALLOWED_SOURCE, SHARED_PRIVATE_ADDRESS, Wish},
};

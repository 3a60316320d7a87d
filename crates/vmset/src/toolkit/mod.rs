//! What implementations of [`VmSet`](crate::VmSet) have in common. Nothing here knows one kind of VM from another.

mod disks;
mod membership;
mod models;
mod nics;
mod pool_write;
mod reading;
pub mod scale_sets;
mod send_queue;

pub use self::{
    disks::{data_disks_body, patch_data_disks},
    membership::{PoolEdit, edit_template_pools},
    models::ModelWriter,
    nics::{change_interface_pools, set_interface_pools},
    pool_write::{Attempt, Sent, outcomes_in_order, write_pools},
    reading::{
        addresses, by_computer_name, enough_for, find_in_lists, grouped, machine, prefetch_groups, provider_id_of,
    },
    send_queue::SendQueue,
};

//! The VmSet for availability set and standalone VMs.

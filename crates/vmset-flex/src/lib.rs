//! The VmSet for Flexible scale sets.

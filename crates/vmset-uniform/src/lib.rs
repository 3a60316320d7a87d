//! The VmSet for Uniform scale sets.

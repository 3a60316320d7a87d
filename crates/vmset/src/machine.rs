//! Questions about a machine, and their answers.

use azure_ccm_arm::{Name, ResourceId, Tags};

use crate::Address;

/// What a Node is told about its VM.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Machine {
    /// The VM's size, such as `Standard_D4s_v5`.
    pub size: Name,
    /// The VM's region.
    pub location: Name,
    /// The VM's availability zone, such as `1`.
    pub zone: Option<Box<str>>,
    /// The VM's fault domain. A VM without a zone always has one, which is 0 if Azure shows none.
    pub fault_domain: Option<i32>,
    /// The main address of each family, the primary one first. Never empty.
    pub addresses: Vec<Address>,
    /// The backend pools that the primary NIC is in.
    pub pools: Vec<ResourceId>,
}

/// The scale set or availability set that a machine belongs to.
#[derive(Clone, Debug)]
pub struct ParentSet {
    /// The set's resource id.
    pub id: ResourceId,
    /// The set's tags.
    pub tags: Tags,
    /// Whether the set has a model from which VMs are made.
    pub has_model: bool,
}

/// How much is going to be asked about machines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Detail {
    /// Their kind and their parent.
    Kind,
    /// Their existence, power status and provisioning state.
    State,
    /// Their addresses.
    Addresses,
    /// Their [`Machine`].
    Machine,
}

impl Detail {
    /// Whether the machines' NICs are going to be read.
    pub fn needs_nics(self) -> bool {
        matches!(self, Self::Addresses | Self::Machine)
    }
}

/// Which of a machine's addresses are asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressScope {
    /// Public addresses may be left out, which spares reading them and the right to do so.
    Private,
    /// Each private address with its public one, if it has one.
    All,
}

/// How hard to look for a host name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Search {
    /// Only where the name itself points.
    Quick,
    /// Everywhere, since no kind has found the machine where the name points.
    Thorough,
}

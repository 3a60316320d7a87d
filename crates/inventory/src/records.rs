//! Small projections of Azure's documents.

use std::net::IpAddr;

use azure_ccm_arm::{
    Etag, Name, ResourceId, Tags, compute,
    network::{self, Family, IpConfiguration},
};
use tokio::time::Instant;

/// Whether a VM runs, as far as Azure last knew.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PowerStatus {
    /// Being created or started.
    Starting,
    /// Running.
    Running,
    /// Being stopped.
    Stopping,
    /// Stopped. It also shows briefly while a VM is created or started.
    Stopped,
    /// Being deallocated.
    Deallocating,
    /// Deallocated or hibernated.
    Deallocated,
    /// Azure did not say, or said something new.
    Unknown,
}

/// How the last operation on a resource went. `Failed` does not mean gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProvisioningState {
    /// It is being created.
    Creating,
    /// It is being changed.
    Updating,
    /// It went well.
    Succeeded,
    /// It went badly.
    Failed,
    /// It is being deleted.
    Deleting,
    /// Azure did not say, or said something new.
    Unknown,
}

impl PowerStatus {
    /// The status in an instance view.
    pub fn of(view: &compute::InstanceView) -> Self {
        match view.power_state().unwrap_or_default().as_str().to_ascii_lowercase().as_str() {
            "creating" | "starting" => Self::Starting,
            "running" => Self::Running,
            "stopping" => Self::Stopping,
            "stopped" => Self::Stopped,
            "deallocating" => Self::Deallocating,
            "deallocated" | "hibernated" => Self::Deallocated,
            _ => Self::Unknown,
        }
    }
}

impl From<&str> for ProvisioningState {
    fn from(state: &str) -> Self {
        match state.to_ascii_lowercase().as_str() {
            "creating" => Self::Creating,
            "updating" | "migrating" => Self::Updating,
            "succeeded" => Self::Succeeded,
            "failed" => Self::Failed,
            "deleting" => Self::Deleting,
            _ => Self::Unknown,
        }
    }
}

/// The set that a VM's own document names. That of a Uniform instance is in its id.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Parent {
    /// An availability set.
    AvailabilitySet(ResourceId),
    /// A Flexible scale set.
    FlexibleSet(ResourceId),
}

/// A VM of any kind. What Azure left out is empty.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Vm {
    /// Its id, as Azure spells it.
    pub id: ResourceId,
    /// The host name that it was given.
    pub computer_name: Name,
    /// Its size.
    pub size: Name,
    /// Its region.
    pub location: Name,
    /// Its availability zone, such as `1`.
    pub zone: Option<Box<str>>,
    /// Its fault domain, if its instance view was read.
    pub fault_domain: Option<i32>,
    /// Its power status, if its instance view was read.
    pub power: PowerStatus,
    /// How the last operation on it went.
    pub provisioning: ProvisioningState,
    /// Its primary NIC.
    pub nic: Option<ResourceId>,
    /// The set that it names.
    pub parent: Option<Parent>,
    /// The agent pool that its tags name.
    pub pool: Option<Name>,
    /// Its managed data disks.
    pub disks: Box<[AttachedDisk]>,
    /// When a GET answered with this; `None` if it comes from a list.
    pub(crate) got_at: Option<Instant>,
}

/// An entry in a VM's list of data disks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AttachedDisk {
    /// The disk.
    pub id: ResourceId,
    /// Its LUN.
    pub lun: i32,
    /// It is on its way out: neither attached nor free.
    pub is_detaching: bool,
}

impl Vm {
    pub(crate) fn new(document: compute::VirtualMachine, got_at: Option<Instant>) -> Self {
        let pool = document.tag("aks-managed-poolName").or_else(|| document.tag("poolName")).map(Name::from);
        let attached = |disk: &compute::DataDisk| {
            Some(AttachedDisk {
                id: disk.managed.id.clone(),
                lun: disk.lun?,
                is_detaching: disk.to_be_detached == Some(true),
            })
        };
        let properties = document.properties;
        let in_flexible = properties.scale_set.map(|set| Parent::FlexibleSet(set.id));
        let size = Some(properties.hardware_profile.vm_size).filter(|size| *size != "");
        let vm = Self {
            id: document.id,
            computer_name: properties.os_profile.computer_name,
            size: size.unwrap_or(document.sku.name),
            location: document.location,
            zone: document.zones.into_iter().next().map(String::into_boxed_str),
            fault_domain: None,
            power: PowerStatus::Unknown,
            provisioning: properties.provisioning_state.as_str().into(),
            nic: properties.network_profile.primary().cloned(),
            parent: in_flexible.or(properties.availability_set.map(|set| Parent::AvailabilitySet(set.id))),
            pool,
            disks: properties.storage_profile.data_disks.iter().filter_map(attached).collect(),
            got_at,
        };
        match &properties.instance_view {
            Some(view) => vm.with_view(view),
            None => vm,
        }
    }

    pub(crate) fn with_view(mut self, view: &compute::InstanceView) -> Self {
        self.power = PowerStatus::of(view);
        self.fault_domain = view.platform_fault_domain.or(self.fault_domain);
        if self.provisioning == ProvisioningState::Unknown {
            self.provisioning = view.provisioning_state().unwrap_or_default().as_str().into();
        }
        // A VM made from a specialised disk has no OS profile.
        if self.computer_name == "" {
            self.computer_name = view.computer_name.clone();
        }
        self
    }

    /// Whether it tells the VM's state as well as a GET would. Only a GET may say `Deleting`.
    pub fn tells_state(&self) -> bool {
        self.got_at.is_some()
            || (self.power != PowerStatus::Unknown && self.provisioning != ProvisioningState::Deleting)
    }

    /// Whether it tells the VM's place as well as a GET would.
    pub fn tells_place(&self) -> bool {
        self.got_at.is_some() || self.zone.is_some() || self.fault_domain.is_some()
    }
}

/// A scale set of either mode.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ScaleSet {
    /// Its id.
    pub id: ResourceId,
    /// Whether its mode is Flexible.
    pub flexible: bool,
    /// How its VMs' host names begin.
    pub computer_name_prefix: Name,
    /// Its tags.
    pub tags: Tags,
    /// The backend pools in its model.
    pub pools: Vec<ResourceId>,
    /// How many VMs it is meant to have.
    pub capacity: Option<u32>,
    /// What its VMs are like.
    pub model: Model,
    /// The version of its document.
    pub etag: Option<Etag>,
}

/// What the VMs of a scale set are like.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Model {
    /// Their size.
    pub size: Name,
    /// Their region.
    pub location: Name,
    /// The zones that they may be in.
    pub zones: Vec<String>,
    /// Whether they run Windows.
    pub is_windows: bool,
    /// Their OS disk.
    pub os_disk: compute::OsDisk,
}

impl From<compute::ScaleSet> for ScaleSet {
    fn from(document: compute::ScaleSet) -> Self {
        let profile = document.properties.profile;
        let configurations =
            profile.network_profile.interfaces.iter().flat_map(|nic| &nic.properties.ip_configurations);
        Self {
            id: document.id,
            flexible: document.properties.orchestration_mode == "Flexible",
            pools: pools(configurations),
            computer_name_prefix: profile.os_profile.computer_name_prefix,
            tags: document.tags,
            etag: document.etag,
            capacity: document.sku.capacity.and_then(|capacity| capacity.try_into().ok()),
            model: Model {
                size: document.sku.name,
                location: document.location,
                zones: document.zones,
                is_windows: profile.os_profile.windows.is_some() || profile.storage_profile.os_disk.os == "Windows",
                os_disk: profile.storage_profile.os_disk,
            },
        }
    }
}

fn pools<'a>(configurations: impl IntoIterator<Item = &'a IpConfiguration>) -> Vec<ResourceId> {
    configurations.into_iter().flat_map(|one| &one.properties.pools).map(|pool| pool.id.clone()).collect()
}

/// A NIC.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Nic {
    /// Its main address of each family, the primary one first.
    pub addresses: Vec<NicAddress>,
    /// The backend pools that it is in.
    pub pools: Vec<ResourceId>,
}

/// One address of a NIC.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NicAddress {
    /// The address in the virtual network.
    pub private: IpAddr,
    /// The public IP that belongs to it.
    pub public_ip: Option<ResourceId>,
}

impl From<&network::Interface> for Nic {
    fn from(document: &network::Interface) -> Self {
        let mut configurations: Vec<_> =
            document.properties.ip_configurations.iter().map(|one| &one.properties).collect();
        configurations.sort_by_key(|configuration| configuration.primary != Some(true));
        let mut addresses = Vec::<NicAddress>::with_capacity(1);
        for configuration in configurations {
            let Some(private) = configuration.private_ip.as_ref().and_then(|text| text.parse().ok()) else { continue };
            if addresses.iter().all(|known| Family::of(known.private) != Family::of(private)) {
                addresses
                    .push(NicAddress { private, public_ip: configuration.public_ip.as_ref().map(|ip| ip.id.clone()) });
            }
        }
        Self { addresses, pools: pools(&document.properties.ip_configurations) }
    }
}

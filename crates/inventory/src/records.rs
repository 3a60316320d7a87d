//! Small projections of Azure's documents.

use std::net::IpAddr;

use azure_ccm_arm::{
    Etag, Name, ResourceId, Tags,
    compute::{self, OrchestrationMode, OsType},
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
    /// Stopped. Azure also shows this briefly while a VM is created or started.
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
    /// The resource is being created.
    Creating,
    /// The resource is being changed.
    Updating,
    /// The last operation succeeded.
    Succeeded,
    /// The last operation failed.
    Failed,
    /// The resource is being deleted.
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

/// A VM of any kind. What Azure left out is empty.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Vm {
    /// Its id, as Azure spells it.
    pub id: ResourceId,
    /// The host name that it was given.
    pub computer_name: Name,
    /// The size, such as `Standard_D4s_v5`.
    pub size: Name,
    /// The region, such as `eastus`.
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
    /// The availability set that its document names.
    pub availability_set: Option<ResourceId>,
    /// The scale set that its document names. An instance that is a child of its set names none.
    pub scale_set: Option<ResourceId>,
    /// The agent pool that its tags name.
    pub agent_pool: Option<Name>,
    /// Its managed data disks.
    pub disks: Box<[AttachedDisk]>,
    /// When the GET was answered that gave this record. `None` if the record comes from a list.
    pub(crate) get_answered: Option<Instant>,
}

/// An entry in a VM's list of data disks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AttachedDisk {
    /// The id of the managed disk.
    pub id: ResourceId,
    /// The logical unit number at which the VM sees the disk.
    pub lun: i32,
    /// The disk is being detached, so it is neither usable nor free.
    pub is_detaching: bool,
}

impl AttachedDisk {
    fn new(disk: &compute::DataDisk) -> Option<Self> {
        Some(Self { id: disk.managed.id.clone(), lun: disk.lun?, is_detaching: disk.to_be_detached == Some(true) })
    }
}

/// An instance of a Uniform set marks its primary NIC only in its configuration, where the NIC has the same name.
fn primary_nic(vm: &compute::VirtualMachineProperties) -> Option<ResourceId> {
    let template = &vm.network_profile_configuration;
    let name = template.interfaces.get(template.primary_index()).map(|nic| &nic.name);
    let mut nics = vm.network_profile.interfaces.iter().map(|nic| &nic.id);
    nics.find(|nic| Some(&nic.name()) == name).or(vm.network_profile.primary()).cloned()
}

impl Vm {
    /// Whether the VM is in an availability set, and is tagged as a member of this agent pool.
    pub fn is_in_agent_pool(&self, pool: &Name) -> bool {
        self.agent_pool.as_ref() == Some(pool) && self.availability_set.is_some()
    }

    pub(crate) fn new(document: compute::VirtualMachine, get_answered: Option<Instant>) -> Self {
        let agent_pool = document.tag("aks-managed-poolName").or_else(|| document.tag("poolName")).map(Name::from);
        let properties = document.properties;
        let nic = primary_nic(&properties);
        let mut size = properties.hardware_profile.vm_size;
        if size == "" {
            size = document.sku.name;
        }
        let mut vm = Self {
            id: document.id,
            computer_name: properties.os_profile.computer_name,
            size,
            location: document.location,
            zone: document.zones.first().map(|zone| zone.as_str().into()),
            fault_domain: None,
            power: PowerStatus::Unknown,
            provisioning: properties.provisioning_state.as_str().into(),
            nic,
            availability_set: properties.availability_set.map(|set| set.id),
            scale_set: properties.scale_set.map(|set| set.id),
            agent_pool,
            disks: properties.storage_profile.data_disks.iter().filter_map(AttachedDisk::new).collect(),
            get_answered,
        };
        if let Some(view) = &properties.instance_view {
            vm.add_instance_view(view);
        }
        vm
    }

    /// This VM's model, with the state that a list has just given.
    pub(crate) fn with_listed_state(&self, view: &compute::InstanceView) -> Self {
        let mut vm = Self { get_answered: None, provisioning: ProvisioningState::Unknown, ..self.clone() };
        vm.add_instance_view(view);
        vm
    }

    fn add_instance_view(&mut self, view: &compute::InstanceView) {
        self.power = PowerStatus::of(view);
        self.fault_domain = view.platform_fault_domain.or(self.fault_domain);
        if self.provisioning == ProvisioningState::Unknown {
            self.provisioning = view.provisioning_state().unwrap_or_default().as_str().into();
        }
        // A VM made from a specialised disk has no OS profile.
        if self.computer_name == "" {
            self.computer_name = view.computer_name.clone();
        }
    }

    pub(crate) fn is_from_get(&self) -> bool {
        self.get_answered.is_some()
    }

    /// Whether this record gives the power and provisioning state as well as a GET would. Only a GET may say `Deleting`.
    pub fn tells_state(&self) -> bool {
        self.is_from_get() || (self.power != PowerStatus::Unknown && self.provisioning != ProvisioningState::Deleting)
    }

    /// Whether this record gives the zone or fault domain as well as a GET would.
    pub fn tells_place(&self) -> bool {
        self.is_from_get() || self.zone.is_some() || self.fault_domain.is_some()
    }
}

/// A scale set of either mode.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ScaleSet {
    /// The id of the scale set.
    pub id: ResourceId,
    /// Its orchestration mode. Old API versions give none, and have only Uniform sets.
    pub mode: OrchestrationMode,
    /// How its VMs' host names begin.
    pub computer_name_prefix: Name,
    /// The tags of the scale set itself, and not of its VMs.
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
            mode: document.properties.orchestration_mode.known().unwrap_or(OrchestrationMode::Uniform),
            pools: pools_of(configurations),
            computer_name_prefix: profile.os_profile.computer_name_prefix,
            tags: document.tags,
            etag: document.etag,
            capacity: document.sku.capacity.and_then(|capacity| capacity.try_into().ok()),
            model: Model {
                size: document.sku.name,
                location: document.location,
                zones: document.zones.into(),
                is_windows: profile.os_profile.windows.is_some()
                    || profile.storage_profile.os_disk.os == OsType::Windows,
                os_disk: profile.storage_profile.os_disk,
            },
        }
    }
}

fn pools_of<'a>(configurations: impl IntoIterator<Item = &'a IpConfiguration>) -> Vec<ResourceId> {
    configurations.into_iter().flat_map(|one| &one.properties.pools).map(|pool| pool.id.clone()).collect()
}

/// The addresses and pools of a NIC.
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
        Self { addresses, pools: pools_of(&document.properties.ip_configurations) }
    }
}

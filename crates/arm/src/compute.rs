//! Models of `Microsoft.Compute`.

use crate::{Child, Extensible, Name, ProvisioningState, Resource, ResourceId, SubResource, Tags};

/// A VM, or an instance of a Uniform scale set.
pub type VirtualMachine = Resource<VirtualMachineProperties>;
/// A scale set of either mode.
pub type ScaleSet = Resource<ScaleSetProperties>;

enums! {
    /// Whether a scale set's VMs are its child resources (`Uniform`) or ordinary VMs (`Flexible`).
    OrchestrationMode {
        Uniform = "Uniform",
        Flexible = "Flexible",
    }

    /// The operating system on a disk.
    OsType {
        Linux = "Linux",
        Windows = "Windows",
    }

    /// What the host caches of a disk.
    CachingType {
        None = "None",
        ReadOnly = "ReadOnly",
        ReadWrite = "ReadWrite",
    }

    /// Where a disk's contents come from.
    DiskCreateOption {
        Attach = "Attach",
        Copy = "Copy",
        Empty = "Empty",
        FromImage = "FromImage",
    }

    /// How a data disk is detached, if not in the ordinary way.
    DetachOption {
        ForceDetach = "ForceDetach",
    }

    /// What becomes of a disk or a NIC when its VM is deleted.
    DeleteOption {
        Delete = "Delete",
        Detach = "Detach",
    }

    /// The SKU of a managed disk.
    StorageAccountType {
        StandardLrs = "Standard_LRS",
        StandardSsdLrs = "StandardSSD_LRS",
        StandardSsdZrs = "StandardSSD_ZRS",
        PremiumLrs = "Premium_LRS",
        PremiumZrs = "Premium_ZRS",
        PremiumV2Lrs = "PremiumV2_LRS",
        UltraSsdLrs = "UltraSSD_LRS",
    }
}

models! {
    /// The properties of a [`VirtualMachine`].
    VirtualMachineProperties {
        "provisioningState" => provisioning_state: Extensible<ProvisioningState>,
        "hardwareProfile" => hardware_profile: HardwareProfile,
        "osProfile" => os_profile: OsProfile,
        "networkProfile" => network_profile: NetworkProfile,
        /// Only instances of Uniform sets have this field.
        "networkProfileConfiguration" => network_profile_configuration: NetworkTemplate,
        "availabilitySet" => availability_set: Option<SubResource>,
        /// Only VMs of Flexible sets have this field.
        "virtualMachineScaleSet" => scale_set: Option<SubResource>,
        "instanceView" => instance_view: Option<InstanceView>,
        "storageProfile" => storage_profile: StorageProfile,
    }

    /// A VM's size.
    HardwareProfile {
        "vmSize" => vm_size: Name,
    }

    /// A VM's host name, or a scale set's pattern for them.
    OsProfile {
        "computerName" => computer_name: Name,
        "computerNamePrefix" => computer_name_prefix: Name,
        "windowsConfiguration" => windows: Option<WindowsConfiguration>,
    }

    /// Present only for Windows.
    WindowsConfiguration {
        "timeZone" => time_zone: Name,
    }

    /// A VM's NICs.
    NetworkProfile {
        "networkInterfaces" => interfaces: Vec<Child<InterfaceReference>>,
    }

    /// How a VM uses one NIC.
    InterfaceReference {
        "primary" => primary: Option<bool>,
        "deleteOption" => delete_option: Extensible<DeleteOption>,
    }

    /// The NICs that Azure makes for a scale set's VMs.
    NetworkTemplate {
        "networkInterfaceConfigurations" => interfaces: Vec<Child<InterfaceTemplate>>,
    }

    /// One NIC of a [`NetworkTemplate`].
    InterfaceTemplate {
        "primary" => primary: Option<bool>,
        "ipConfigurations" => ip_configurations: Vec<crate::network::IpConfiguration>,
    }

    /// The running state of a VM.
    InstanceView {
        "computerName" => computer_name: Name,
        "platformFaultDomain" => platform_fault_domain: Option<i32>,
        "statuses" => statuses: Vec<Status>,
    }

    /// One entry of an [`InstanceView`], such as `PowerState/running`.
    Status {
        "code" => code: Name,
    }

    /// The properties of a [`ScaleSet`].
    ScaleSetProperties {
        "provisioningState" => provisioning_state: Extensible<ProvisioningState>,
        "orchestrationMode" => orchestration_mode: Extensible<OrchestrationMode>,
        "virtualMachineProfile" => profile: ScaleSetProfile,
    }

    /// The model of a scale set's VMs.
    ScaleSetProfile {
        "osProfile" => os_profile: OsProfile,
        "networkProfile" => network_profile: NetworkTemplate,
        "storageProfile" => storage_profile: StorageProfile,
    }

    /// A VM's image and disks.
    StorageProfile {
        "imageReference" => image_reference: ImageReference,
        "osDisk" => os_disk: OsDisk,
        "dataDisks" => data_disks: Vec<DataDisk>,
    }

    /// The disk that a VM starts from.
    OsDisk {
        "osType" => os: Extensible<OsType>,
        "diskSizeGB" => size_gib: Option<i64>,
        "diffDiskSettings" => ephemeral: Option<EphemeralSettings>,
        "deleteOption" => delete_option: Extensible<DeleteOption>,
        "managedDisk" => managed: ManagedDisk,
    }

    /// Present only for a disk that lives on the host.
    EphemeralSettings {
        "option" => option: Name,
    }

    /// An entry in a VM's list of data disks.
    DataDisk {
        "name" => name: Name,
        "lun" => lun: Option<i32>,
        "caching" => caching: Extensible<CachingType>,
        "createOption" => create_option: Extensible<DiskCreateOption>,
        "managedDisk" => managed: ManagedDisk,
        "writeAcceleratorEnabled" => write_accelerator: Option<bool>,
        "toBeDetached" => to_be_detached: Option<bool>,
        "detachOption" => detach_option: Extensible<DetachOption>,
    }

    /// A VM's reference to a managed disk.
    ManagedDisk {
        "id" => id: ResourceId,
        "storageAccountType" => tier: Extensible<StorageAccountType>,
        "diskEncryptionSet" => encryption_set: Option<SubResource>,
    }

    /// A VM's image.
    ImageReference {
        "id" => id: ResourceId,
    }

    /// An availability set.
    AvailabilitySet {
        "id" => id: ResourceId,
        "tags" => tags: Tags,
    }
}

impl InstanceView {
    /// The state after `PowerState/`. Azure now and then leaves it out.
    pub fn power_state(&self) -> Option<Name> {
        self.status("PowerState/")
    }

    /// The state after `ProvisioningState/`.
    pub fn provisioning_state(&self) -> Option<Name> {
        self.status("ProvisioningState/")
    }

    fn status(&self, prefix: &str) -> Option<Name> {
        let status = self.statuses.iter().find(|status| status.code.starts_with(prefix))?;
        status.code.as_str().split('/').nth(1).map(Name::from)
    }
}

impl NetworkProfile {
    /// The NIC that is marked primary, else the first.
    pub fn primary(&self) -> Option<&ResourceId> {
        let marked = self.interfaces.iter().find(|nic| nic.properties.primary == Some(true));
        marked.or(self.interfaces.first()).map(|nic| &nic.id)
    }
}

impl NetworkTemplate {
    /// The index of the NIC that is marked primary, else 0.
    pub fn primary_index(&self) -> usize {
        self.interfaces.iter().position(|nic| nic.properties.primary == Some(true)).unwrap_or(0)
    }
}

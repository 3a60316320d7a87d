//! Managed disks.

use serde_json::json;

use crate::{
    Call, Client, Error, Etag, Extensible, Fault, Kind, Name, Precondition, ProvisioningState, ResourceId, Result, Sku,
    Tags, compute::DiskCreateOption,
};

enums! {
    /// Whether a disk is in use.
    DiskState {
        Unattached = "Unattached",
        Attached = "Attached",
        Reserved = "Reserved",
    }
}

models! {
    /// A managed disk.
    Disk {
        "id" => id: ResourceId,
        "name" => name: Name,
        "etag" => etag: Option<Etag>,
        "location" => location: Name,
        "zones" => zones: Vec<String>,
        "sku" => sku: Sku,
        "tags" => tags: Tags,
        /// The VM that the disk is attached to.
        "managedBy" => managed_by: Option<ResourceId>,
        /// Every such VM, if the disk is shared.
        "managedByExtended" => managed_by_all: Vec<ResourceId>,
        "properties" => properties: DiskProperties,
    }

    /// The properties of a [`Disk`].
    DiskProperties {
        "provisioningState" => provisioning_state: Extensible<ProvisioningState>,
        "diskState" => state: Extensible<DiskState>,
        "diskSizeGB" => size_gib: Option<i64>,
        "maxShares" => max_shares: Option<i32>,
        "creationData" => creation: Creation,
        "encryption" => encryption: Encryption,
    }

    /// What a disk is made from.
    Creation {
        "createOption" => option: Extensible<DiskCreateOption>,
        "sourceResourceId" => source: ResourceId,
    }

    /// How a disk is encrypted.
    Encryption {
        "diskEncryptionSetId" => set: ResourceId,
    }
}

impl Disk {
    /// An empty disk that does not exist yet. `sku` is such as `Premium_LRS`.
    pub fn empty(location: &str, sku: &str, size_gib: i64) -> Self {
        let creation = Creation { option: DiskCreateOption::Empty.into(), ..Default::default() };
        let properties = DiskProperties { size_gib: Some(size_gib), creation, ..Default::default() };
        Self { location: location.into(), sku: Sku::named(sku), properties, ..Default::default() }
    }

    /// The VMs that the disk is attached to.
    pub fn holders(&self) -> impl Iterator<Item = &ResourceId> {
        self.managed_by.iter().chain(&self.managed_by_all).filter(|id| !id.as_str().is_empty())
    }
}

/// The calls on managed disks. Each ends when its operation does. `diskRateLimit` applies.
#[derive(Clone, Copy, Debug)]
pub struct Disks<'a>(&'a Client);

impl Client {
    /// The calls on managed disks.
    pub fn disks(&self) -> Disks<'_> {
        Disks(self)
    }
}

impl Disks<'_> {
    /// A disk, if there is one.
    pub async fn get(self, id: &ResourceId, call: &Call) -> Result<Option<Disk>> {
        self.0.find(id, call).await
    }

    /// Makes a disk. One that exists is left as it is, and the error is [`Error::Changed`].
    pub async fn create(self, id: &ResourceId, disk: &Disk, call: &Call) -> Result<()> {
        // Upstream never sends `If-None-Match` for a disk, and Azure may ignore or refuse it.
        if self.get(id, call).await?.is_some() {
            return Err(already_exists(id));
        }
        self.0.put(id, disk, Precondition::None, call).await?.finish().await
    }

    /// Makes a disk larger. Azure refuses to make one smaller.
    pub async fn resize(self, id: &ResourceId, size_gib: i64, call: &Call) -> Result<()> {
        let patch = json!({"properties": {"diskSizeGB": size_gib}});
        self.0.patch(id, &patch, Precondition::None, call).await?.finish().await
    }

    /// Deletes a disk, if there is one. Azure refuses while the disk is attached.
    pub async fn delete(self, id: &ResourceId, call: &Call) -> Result<()> {
        self.0.remove(id, Kind::Disk, false, call).await?.finish().await
    }
}

/// The error that a create-only write of an existing resource would get.
pub(crate) fn already_exists(id: &ResourceId) -> Error {
    let message = format!("{id} exists already");
    Error::Changed(Fault { status: 412, code: "PreconditionFailed".into(), message, ..Fault::default() }.into())
}

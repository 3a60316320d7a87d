//! Managed disks.

use serde_json::json;

use crate::{
    Call, Client, Error, Etag, Extensible, Name, Precondition, ProvisioningState, ResourceId, Result, Sku, Tags,
};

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
        /// The VM that it is attached to.
        "managedBy" => managed_by: Option<ResourceId>,
        /// Every such VM, if it is shared.
        "managedByExtended" => managed_by_all: Vec<ResourceId>,
        "properties" => properties: DiskProperties,
    }

    /// The properties of a [`Disk`].
    DiskProperties {
        "provisioningState" => provisioning_state: Extensible<ProvisioningState>,
        "diskState" => state: Name,
        "diskSizeGB" => size_gib: Option<i64>,
        "maxShares" => most_shares: Option<i32>,
        "creationData" => creation: Creation,
        "encryption" => encryption: Encryption,
    }

    /// What a disk is made from.
    Creation {
        "createOption" => option: Name,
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
        let creation = Creation { option: "Empty".into(), ..Default::default() };
        let properties = DiskProperties { size_gib: Some(size_gib), creation, ..Default::default() };
        Self { location: location.into(), sku: Sku::named(sku), properties, ..Default::default() }
    }

    /// The VMs that it is attached to.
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
        self.0.put(id, disk, Precondition::Absent, call).await?.finish().await
    }

    /// Makes a disk larger. Azure refuses to make one smaller.
    pub async fn resize(self, id: &ResourceId, size_gib: i64, call: &Call) -> Result<()> {
        self.0
            .patch(id, &json!({"properties": {"diskSizeGB": size_gib}}), Precondition::None, call)
            .await?
            .finish()
            .await
    }

    /// Deletes a disk, if there is one. Azure refuses while it is attached.
    pub async fn delete(self, id: &ResourceId, call: &Call) -> Result<(), Error> {
        self.0.remove(id, crate::Kind::Disk, false, call).await?.finish().await
    }
}

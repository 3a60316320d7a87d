//! Shares of Azure Files.

use serde_json::json;

use crate::{Call, Client, Error, Extensible, Kind, Precondition, Resource, ResourceId, Result, disks::already_exists};

/// A file share.
pub type Share = Resource<ShareProperties>;

enums! {
    /// How a share is mounted.
    ShareProtocol {
        Smb = "SMB",
        Nfs = "NFS",
    }

    /// How a share's storage and transactions are priced.
    ShareAccessTier {
        TransactionOptimized = "TransactionOptimized",
        Hot = "Hot",
        Cool = "Cool",
        Premium = "Premium",
    }
}

models! {
    /// The properties of a [`Share`].
    ShareProperties {
        "shareQuota" => quota_gib: Option<i64>,
        "enabledProtocols" => protocol: Extensible<ShareProtocol>,
        "accessTier" => tier: Extensible<ShareAccessTier>,
    }
}

/// The calls on the shares of one storage account. `storageAccountRateLimit` applies.
#[derive(Clone, Debug)]
pub struct Shares<'a> {
    client: &'a Client,
    service: ResourceId,
}

impl Client {
    /// The calls on the shares of the storage account with this id.
    pub fn shares(&self, account: &ResourceId) -> Shares<'_> {
        Shares { client: self, service: account.child("fileServices", "default") }
    }
}

impl Shares<'_> {
    fn id(&self, name: &str) -> Result<ResourceId> {
        let has_valid_characters = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        if !has_valid_characters || !(3..=63).contains(&name.len()) {
            let message =
                format!("{name:?} is not the name of a share: 3 to 63 lower-case letters, digits and hyphens");
            return Err(Error::Invalid(message.into()));
        }
        Ok(self.service.child("shares", name))
    }

    /// A share, if there is one.
    pub async fn get(&self, name: &str, call: &Call) -> Result<Option<Share>> {
        match self.client.find(self.id(name)?, call).await {
            Err(error) if error.fault().is_some_and(|fault| fault.has_code("ShareNotFound")) => Ok(None),
            found => found,
        }
    }

    /// Makes a share. One that exists is left as it is, and the error is [`Error::Changed`].
    pub async fn create(&self, name: &str, properties: ShareProperties, call: &Call) -> Result<()> {
        let id = self.id(name)?;
        // Upstream never sends `If-None-Match` for a share, and Azure may ignore or refuse it.
        if self.get(name, call).await?.is_some() {
            return Err(already_exists(&id));
        }
        let share = Share { properties, ..Default::default() };
        self.client.put(id, &share, Precondition::None, call).await?.finish().await
    }

    /// Raises a share's quota. A quota that is as large already stays.
    pub async fn resize(&self, name: &str, quota_gib: i64, call: &Call) -> Result<()> {
        let id = self.id(name)?;
        let share: Share = self.client.get(&id, call).await?;
        if share.properties.quota_gib >= Some(quota_gib) {
            return Ok(());
        }
        let patch = json!({"properties": {"shareQuota": quota_gib}});
        self.client.patch(id, &patch, share.unchanged(), call).await?.finish().await
    }

    /// Deletes a share, if there is one. Azure refuses while the share has snapshots.
    pub async fn delete(&self, name: &str, call: &Call) -> Result<()> {
        self.client.remove(&self.id(name)?, Kind::FileShare, false, call).await?.finish().await
    }
}

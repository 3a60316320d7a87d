//! Shares of Azure Files.

use serde_json::json;

use crate::{Call, Client, Error, Kind, Name, Precondition, Resource, ResourceId, Result};

/// A file share.
pub type Share = Resource<ShareProperties>;

models! {
    /// The properties of a [`Share`].
    ShareProperties {
        "shareQuota" => quota_gib: Option<i64>,
        /// `SMB` or `NFS`.
        "enabledProtocols" => protocol: Name,
        "accessTier" => tier: Name,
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
        let is_valid =
            (3..=63).contains(&name.len()) && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        let invalid = || {
            Error::Invalid(
                format!("{name:?} is not the name of a share: 3 to 63 lower-case letters, digits and hyphens").into(),
            )
        };
        is_valid.then(|| self.service.child("shares", name)).ok_or_else(invalid)
    }

    /// A share, if there is one.
    pub async fn get(&self, name: &str, call: &Call) -> Result<Option<Share>> {
        match self.client.find(self.id(name)?, call).await {
            Err(error) if error.fault().is_some_and(|fault| fault.has_code("ShareNotFound")) => Ok(None),
            found => found,
        }
    }

    /// Makes a share.
    pub async fn create(&self, name: &str, properties: ShareProperties, call: &Call) -> Result<()> {
        self.client
            .put(self.id(name)?, &Share { properties, ..Default::default() }, Precondition::Absent, call)
            .await?
            .finish()
            .await
    }

    /// Raises a share's quota. A quota that is as large already stays.
    pub async fn resize(&self, name: &str, quota_gib: i64, call: &Call) -> Result<()> {
        let id = self.id(name)?;
        let share: Share = self.client.get(&id, call).await?;
        if share.properties.quota_gib >= Some(quota_gib) {
            return Ok(());
        }
        self.client
            .patch(id, &json!({"properties": {"shareQuota": quota_gib}}), share.unchanged(), call)
            .await?
            .finish()
            .await
    }

    /// Deletes a share, if there is one. Azure refuses while it has snapshots.
    pub async fn delete(&self, name: &str, call: &Call) -> Result<()> {
        self.client.remove(&self.id(name)?, Kind::FileShare, false, call).await?.finish().await
    }
}

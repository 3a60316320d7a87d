//! What each size of VM has. A size does not change, so one that has been read is kept.

use std::{collections::HashMap, sync::Arc, time::Duration};

use azure_ccm_arm::{Name, ResourceId, Target};
use serde::Deserialize;

use crate::{Freshness, Inventory, Policy, Read, Result};

/// What a VM of one size has.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Size {
    /// The processors that it may use.
    pub cpus: u32,
    /// The memory of a VM of this size, in MiB.
    pub memory_mib: u64,
    /// Its GPUs, or FPGAs.
    pub accelerators: u32,
    /// Whether its processors are Arm's.
    pub is_arm: bool,
    /// How many data disks it takes.
    pub max_data_disks: Option<usize>,
}

/// The sizes of a region.
#[derive(Debug, Default)]
pub struct Sizes(HashMap<Name, Size>);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Sku {
    resource_type: Name,
    name: Name,
    capabilities: Option<Vec<Capability>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Capability {
    name: Name,
    value: String,
}

impl Sizes {
    pub(crate) fn policy() -> Policy {
        Policy::ttl(Duration::from_hours(24))
    }

    /// One size. A promotional size that Azure does not list has what its base size has.
    pub fn get(&self, size: &Name) -> Option<&Size> {
        self.0.get(size).or_else(|| self.0.get(&size.as_str().to_lowercase().strip_suffix("_promo")?.into()))
    }
}

fn size_of(sku: Sku) -> Option<(Name, Size)> {
    if sku.resource_type != "virtualMachines" {
        return None;
    }
    let capabilities = sku.capabilities?;
    let text = |name: &str| {
        capabilities.iter().find(|capability| capability.name == name).map(|capability| capability.value.as_str())
    };
    let size = Size {
        cpus: text("vCPUsAvailable").or(text("vCPUs"))?.parse().ok()?,
        memory_mib: (text("MemoryGB")?.parse::<f64>().ok()? * 1024.0) as u64,
        accelerators: text("GPUs").and_then(|count| count.parse().ok()).unwrap_or(0),
        is_arm: text("CpuArchitectureType").is_some_and(|kind| kind.eq_ignore_ascii_case("Arm64")),
        max_data_disks: text("MaxDataDiskCount").and_then(|count| count.parse().ok()),
    };
    Some((sku.name, size))
}

impl Inventory {
    /// The sizes of a region, if they have been read.
    pub fn known_sizes(&self, location: &Name) -> Option<Arc<Sizes>> {
        self.sizes.peek(location, Freshness::Any)?.value
    }

    /// The sizes of a region. The list has several megabytes, so ask for a fresh one only if a size is missing.
    pub async fn sizes(&self, location: &Name, read: Read) -> Result<Arc<Sizes>> {
        let cached = self.sizes.get(location, read.freshness, || self.fetch_sizes(location, read)).await?;
        Ok(cached.value.unwrap_or_default())
    }

    async fn fetch_sizes(&self, location: &Name, read: Read) -> Result<Option<Sizes>> {
        let skus = ResourceId::provider(&self.options.own_group.subscription, "Microsoft.Compute").join("skus");
        let version = self.client.profile().versions().resource_skus;
        let target =
            Target::from(skus).query("api-version", version).query("$filter", format!("location eq '{location}'"));
        let listed = self.client.list(target, &read.call(), size_of).await?;
        // A list can leave out what exists.
        let mut sizes = self.known_sizes(location).map(|known| known.0.clone()).unwrap_or_default();
        sizes.extend(listed);
        Ok(Some(Sizes(sizes)))
    }
}

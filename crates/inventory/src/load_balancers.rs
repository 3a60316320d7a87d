//! Whether a load balancer is public or internal. Azure allows a NIC to be in the pools of one of each type.

use azure_ccm_arm::{Error as AzureError, ResourceId, network::Frontend};
use serde::Deserialize;

use crate::{Inventory, Read, Result};

/// Where a load balancer's frontends are. One load balancer cannot have both types of frontend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoadBalancerType {
    /// On public IPs.
    Public,
    /// In a subnet.
    Internal,
}

/// The frontends alone of a load balancer, whose whole document can have megabytes.
#[derive(Default, Deserialize)]
#[serde(default)]
struct LoadBalancer {
    properties: Properties,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Properties {
    #[serde(rename = "frontendIPConfigurations")]
    frontends: Option<Vec<Frontend>>,
}

fn type_of(frontend: &Frontend) -> Option<LoadBalancerType> {
    let properties = &frontend.properties;
    if properties.public_ip.is_some() || properties.public_ip_prefix.is_some() {
        Some(LoadBalancerType::Public)
    } else {
        properties.subnet.is_some().then_some(LoadBalancerType::Internal)
    }
}

impl Inventory {
    /// The type of a load balancer. `None` if Azure does not show it, the identity may not read it, or it has no frontend.
    pub async fn load_balancer_type(&self, id: &ResourceId, read: Read) -> Result<Option<LoadBalancerType>> {
        let fetch = || async {
            match self.client.get::<LoadBalancer>(id, &read.call()).await {
                Ok(document) => Ok(Some(document.properties.frontends.iter().flatten().find_map(type_of))),
                Err(AzureError::Forbidden(_)) => Ok(Some(None)),
                Err(AzureError::NotFound { .. }) => Ok(None),
                Err(error) => Err(error.into()),
            }
        };
        let cached = self.load_balancer_types.get(id, read.freshness, fetch).await?;
        Ok(cached.value.and_then(|found| *found))
    }
}

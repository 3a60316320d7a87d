//! The queries about VMs and scale sets, which may be in several resource groups.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
};

use azure_ccm_arm::{Call, Error, GroupId, Kind, ResourceId};
use azure_ccm_vmset::{self as vmset, Condition, Detail, PoolTarget, PowerStatus, ProviderId, Read, VmAddress};
use serde::Deserialize;

use super::{Azure, ReadOptions};
use crate::actual::{MemberVms, PoolMembers, service_pools};

/// How many of a load balancer's VMs are asked whether they run.
const MAX_EXAMINED: usize = 20;

/// A subnet, as far as it shows what has addresses in it.
#[derive(Default, Deserialize)]
#[serde(default)]
struct SubnetUsers {
    properties: IpConfigurations,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct IpConfigurations {
    ip_configurations: Option<Vec<Reference>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reference {
    id: ResourceId,
}

fn azure_error(error: vmset::Error) -> Error {
    match error {
        vmset::Error::Azure(error) => error,
        other => Error::Unavailable(other.to_string().into()),
    }
}

/// Load balancers and gateways have IP configurations too.
fn is_of_nic(ip_configuration: &ResourceId) -> bool {
    match PoolTarget::owning(ip_configuration) {
        Some(PoolTarget::Interface(owner)) => owner.kind() == Some(Kind::Interface),
        owner => owner.is_some(),
    }
}

/// Takes what is gone, or may not be read, for empty.
fn or_nothing<T: Default>(answer: Result<T, Error>) -> Result<T, Error> {
    match answer {
        Err(Error::Forbidden(_) | Error::NotFound { .. }) => Ok(T::default()),
        answer => answer,
    }
}

impl Azure {
    pub(super) async fn pool_references(
        &self,
        pool: &ResourceId,
        options: &ReadOptions,
        read: Read,
    ) -> Result<Vec<PoolTarget>, Error> {
        let in_group =
            async |group| self.references_in(group, pool, options.lists_instances, read).await.map_err(azure_error);
        let mut references = Vec::new();
        for group in &options.vm_groups {
            references.extend(in_group(group).await?);
        }
        for group in options.other_groups.difference(&options.vm_groups) {
            references.extend(or_nothing(in_group(group).await)?);
        }
        Ok(references)
    }

    async fn references_in(
        &self,
        group: &GroupId,
        pool: &ResourceId,
        lists_instances: bool,
        read: Read,
    ) -> vmset::Result<Vec<PoolTarget>> {
        let models = self.registry.models_in_pool(pool, group, read).await?;
        // A NIC-based pool lists its instances. One that has been migrated does not, and its models are the sign of that.
        let may_hide_instances = !self.settings.has_nic_based_pools() && !models.is_empty();
        let mut references = Vec::new();
        if may_hide_instances || lists_instances {
            references = self.registry.machines_in_pool(pool, group, read).await?;
        }
        references.extend(models.into_iter().map(PoolTarget::Model));
        Ok(references)
    }

    /// The private addresses of VMs, each with its NIC. After a restore of etcd, no Node may be left to show the resource group of
    /// a VM that runs, so the groups of all NICs in the cluster's subnet are searched too.
    pub(super) async fn addresses_in_use(
        &self,
        options: ReadOptions,
        read: Read,
        call: &Call,
    ) -> Result<HashMap<IpAddr, ResourceId>, Error> {
        let mut other_groups = options.other_groups;
        if let Some((network, subnet)) = self.settings.virtual_network.as_ref().zip(self.settings.subnet.as_ref()) {
            let subnet: SubnetUsers = or_nothing(self.client.get(network.child("subnets", subnet), call).await)?;
            let users = subnet.properties.ip_configurations.into_iter().flatten();
            let of_nics = users.filter(|user| is_of_nic(&user.id));
            other_groups.extend(of_nics.filter_map(|user| user.id.group()));
        }
        let all = self.vm_addresses(&options.vm_groups, &other_groups, read).await?;
        Ok(all.into_iter().map(|found| (found.address, found.nic)).collect())
    }

    /// For a load balancer that answers 404: fails if a subnet names one of its frontends.
    pub(super) async fn require_not_in_subnet(
        &self,
        load_balancer: &ResourceId,
        subnet: &ResourceId,
        call: &Call,
    ) -> Result<(), Error> {
        let users: SubnetUsers = or_nothing(self.client.get(subnet, call).await)?;
        if users.properties.ip_configurations.iter().flatten().any(|user| user.id.is_within(load_balancer)) {
            let why = format!("it shows {} in subnet {}, and answers 404 for it", load_balancer.name(), subnet.name());
            return Err(Error::Unavailable(why.into()));
        }
        Ok(())
    }

    async fn vm_addresses(
        &self,
        groups: &BTreeSet<GroupId>,
        other_groups: &BTreeSet<GroupId>,
        read: Read,
    ) -> Result<Vec<VmAddress>, Error> {
        let mut all = Vec::new();
        for group in groups {
            all.extend(self.registry.vm_addresses(group, read).await.map_err(azure_error)?);
        }
        for group in other_groups.difference(groups) {
            all.extend(or_nothing(self.registry.vm_addresses(group, read).await.map_err(azure_error))?);
        }
        Ok(all)
    }

    pub(super) async fn member_vms(&self, options: ReadOptions, read: Read) -> Result<MemberVms, Error> {
        let pools = options.load_balancer.iter().flat_map(|document| service_pools(&self.settings, document));
        let members = PoolMembers::of(&pools.collect::<Vec<_>>());
        let mut groups = options.vm_groups;
        groups.extend(members.nics.iter().filter_map(ResourceId::group));

        let mut vms = MemberVms::default();
        for found in self.vm_addresses(&groups, &BTreeSet::new(), read).await? {
            if members.has(found.address, Some(&found.nic)) {
                vms.addresses.insert(found.address);
                vms.ids.insert(found.vm);
            }
        }
        // The id of an instance's NIC names the instance, which counts even if its scale set may not be listed.
        vms.ids.extend(members.nics.iter().filter_map(ResourceId::parent));
        let ids: BTreeSet<_> = vms.ids.iter().filter_map(|id| ProviderId::of(id).ok()).collect();
        let sample: Vec<_> = ids.into_iter().take(MAX_EXAMINED).collect();
        self.registry.prefetch(&sample, Detail::State, read).await;
        // A VM counts as running unless it is known not to be.
        vms.is_any_running = vms.ids.len() > sample.len();
        for id in &sample {
            if vms.is_any_running {
                break;
            }
            vms.is_any_running = match self.registry.examine(id, read).await {
                Ok(Condition::Present { power, .. }) => {
                    !matches!(power, PowerStatus::Stopped | PowerStatus::Deallocated)
                }
                Ok(Condition::Gone(_)) => false,
                Err(_) => true,
            };
        }
        Ok(vms)
    }
}

//! Agent pools, as aks-engine made them: VMs in an availability set with a tag that names the pool. A pool grows by
//! deploying the cluster's template again.

use std::sync::Arc;

use async_trait::async_trait;
use azure_ccm_arm::{Call, Client, Error as AzureError, GroupId, Kind, Name, ResourceId, compute::VirtualMachine};
use azure_ccm_inventory::{Listing, Vm, buffered};
use azure_ccm_vmset::{
    Error, Freshness, ProviderId, Read, Result,
    scaling::{Group, Pending, Scaling},
};
use futures::future::join_all;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{Standard, template::prepare_for_scaling, vm_deletion::VmDeletion};

/// How the names begin of the deployments that scaling makes.
const DEPLOYMENT_PREFIX: &str = "cluster-autoscaler-";

/// The deployment that made a cluster's agent pools.
#[derive(Clone, Debug)]
pub struct Deployment {
    name: String,
    parameters: SecretString,
    max_records: usize,
}

impl Deployment {
    /// `parameters` is a JSON object. Of the deployments that scaling makes, the records of the newest `max_records` stay.
    pub fn new(name: &str, parameters: SecretString, max_records: usize) -> Self {
        Self { name: name.into(), parameters, max_records }
    }

    /// The parameters with which the template makes `count` VMs of `pool`, numbered from `offset`.
    fn parameters_for(&self, pool: &Name, offset: u32, count: u32) -> Result<Value> {
        let mut parameters: serde_json::Map<String, Value> = serde_json::from_str(self.parameters.expose_secret())
            .map_err(|_| Error::Unconfigured("deploymentParameters is not an object"))?;
        parameters.insert(format!("{pool}Offset"), json!({"value": offset}));
        // The template's count is where the numbers end, not how many VMs are made.
        parameters.insert(format!("{pool}Count"), json!({"value": offset.saturating_add(count)}));
        Ok(parameters.into())
    }

    /// Deletes the oldest records of the deployments that scaling has made.
    async fn prune_records(&self, client: &Client, resource_group: &GroupId, call: &Call) -> Result<()> {
        let deployments = client.deployments(resource_group);
        let mut records = deployments.list(call).await?;
        records.retain(|record| record.name.starts_with(DEPLOYMENT_PREFIX) && record.name != self.name.as_str());
        records.sort_by(|a, b| b.properties.timestamp.cmp(&a.properties.timestamp));
        for old in records.iter().skip(self.max_records) {
            deployments.delete(old.name.as_str(), call).await?;
        }
        Ok(())
    }
}

/// The number that the template gave a VM: `k8s-pool-12345678-7` on Linux; on Windows `1234k8s017`, or `12345k8s9017` in
/// older clusters, where the two digits before the number are the pool's.
fn vm_number(vm: &Name) -> Option<u32> {
    if let Some((_, number)) = vm.as_str().rsplit_once('-') {
        return number.parse().ok();
    }
    let (cluster, digits) = vm.as_str().split_once("k8s")?;
    let pool_digits = if cluster.len() == 5 { 3 } else { 2 };
    digits.get(pool_digits..)?.parse().ok()
}

/// The highest number that is in use, with what precedes it in its VM's name. A VM without a number is an error: a guess could
/// deploy over that VM.
fn highest_vm_number(vms: &[Arc<Vm>]) -> Result<Option<(u32, String)>> {
    let mut highest = None;
    for vm in vms {
        let name = vm.id.name();
        let number = vm_number(&name)
            .ok_or_else(|| Error::Incomplete { id: vm.id.clone(), what: "number at the end of its name" })?;
        let stem = name.as_str().strip_suffix(&number.to_string()).unwrap_or_default();
        highest = highest.max(Some((number, stem.to_owned())));
    }
    Ok(highest)
}

impl Standard {
    async fn pool_vms(&self, resource_group: &GroupId, pool: &Name, read: Read) -> Result<Vec<Arc<Vm>>> {
        let vms = self.inventory.list_vms(&Listing::Group(resource_group.clone()), read).await?;
        Ok(vms.iter().filter(|vm| vm.is_in_agent_pool(pool)).cloned().collect())
    }

    /// The first of `count` numbers in a row that are free. A list may lack the newest VMs, so each name is asked for.
    async fn first_free_number(&self, group: &Group, count: u32, call: &Call) -> Result<u32> {
        let vms = self.members(group, false, Read::new(Freshness::Any, call.priority())).await?;
        let Some((mut highest, stem)) = highest_vm_number(&vms)? else { return Ok(0) };
        let if_taken = async |number: u32| {
            let id = group.resource_group.resource(Kind::VirtualMachine, format!("{stem}{number}"));
            let vm = self.inventory.client().find::<VirtualMachine>(&id, call).await?;
            Ok::<_, Error>(vm.map(|_| number))
        };
        loop {
            let first = highest.saturating_add(1);
            let answers = buffered((first..first.saturating_add(count)).map(if_taken).collect::<Vec<_>>()).await;
            match answers.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten().max() {
                Some(taken) => highest = taken,
                None => return Ok(first),
            }
        }
    }

    async fn find_pool(&self, resource_group: &GroupId, pool: &Name, read: Read) -> Result<Option<Group>> {
        let count = self.pool_vms(resource_group, pool, read).await?.len();
        Ok((count > 0).then(|| Group::new(resource_group.clone(), pool.clone(), count as u32, None)))
    }
}

#[async_trait]
impl Scaling for Standard {
    async fn groups(&self, resource_group: &GroupId, names: &[Name], read: Read) -> Result<Vec<Group>> {
        let mut groups = Vec::new();
        for name in names {
            groups.extend(self.find_pool(resource_group, name, read).await?);
        }
        Ok(groups)
    }

    async fn current(&self, group: &Group, call: &Call) -> Result<Option<Group>> {
        let read = Read::new(Freshness::Since(Instant::now()), call.priority());
        self.find_pool(&group.resource_group, &group.name, read).await
    }

    /// The members come from the same list that gave the group its capacity.
    async fn members(&self, group: &Group, _: bool, read: Read) -> Result<Vec<Arc<Vm>>> {
        self.pool_vms(&group.resource_group, &group.name, read.with(Freshness::Any)).await
    }

    async fn grow(&self, group: &Group, count: u32, call: &Call) -> Result<Pending> {
        let deployment = self.deployment.clone().ok_or(Error::Unconfigured(
            "an agent pool grows only if the config has deployment and deploymentParameters",
        ))?;
        let offset = self.first_free_number(group, count, call).await?;
        let parameters = deployment.parameters_for(&group.name, offset, count)?;

        let client = self.inventory.client().clone();
        let resource_group = group.resource_group.clone();
        let deployments = client.deployments(&resource_group);
        let mut template = deployments.template(&deployment.name, call).await?;
        prepare_for_scaling(&mut template);
        let name = format!("{DEPLOYMENT_PREFIX}{}", fastrand::u32(..));
        let operation = deployments.deploy(&name, &template, &parameters, call).await?;

        let call = call.clone();
        Ok(Box::pin(async move {
            let outcome = operation.finish().await;
            if let Err(error) = deployment.prune_records(&client, &resource_group, &call).await {
                tracing::warn!(%error, "Cannot delete the records of old deployments, of which Azure keeps 800");
            }
            Ok(outcome?)
        }))
    }

    async fn remove(&self, _: &Group, machines: &[ProviderId], force: bool, call: &Call) -> Result<Pending> {
        let client = self.inventory.client().clone();
        let vms: Vec<_> = machines.iter().map(|machine| machine.vm().clone()).collect();
        let starts = join_all(vms.iter().map(|vm| VmDeletion::start(&client, vm, force, call))).await;
        if starts.iter().all(Result::is_err)
            && let Some(Err(error)) = starts.first()
        {
            return Err(error.clone().into());
        }
        let call = call.clone();
        Ok(Box::pin(async move {
            let finish = async |(vm, start): (ResourceId, Result<VmDeletion, AzureError>)| {
                let deletion = match start {
                    Ok(deletion) => deletion,
                    Err(_) => VmDeletion::start_again(&client, &vm, force, &call).await?,
                };
                Ok(deletion.finish(&client, &call).await?)
            };
            join_all(vms.into_iter().zip(starts).map(finish)).await.into_iter().collect()
        }))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_vms_number_is_read_from_each_form_of_name() {
        let names = ["k8s-pool-12345678-17", "1234k8s0117", "12345k8s90117", "jumpbox", "k8s-pool-x"];
        assert_eq!(names.map(|name| super::vm_number(&name.into())), [Some(17), Some(17), Some(17), None, None]);
    }
}

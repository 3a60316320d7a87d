//! Agent pools, as aks-engine made them: VMs in an availability set with a tag that names the pool. A pool grows by
//! deploying the cluster's template again.

use std::sync::Arc;

use async_trait::async_trait;
use azure_ccm_arm::{Call, Client, GroupId, Name, Operation, compute::VirtualMachine};
use azure_ccm_inventory::{Listing, Parent, Vm};
use azure_ccm_vmset::{
    Error, Freshness, ProviderId, Read, Result,
    scaling::{Group, Pending, Scaling},
};
use futures::future::join_all;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

use crate::Standard;

const PREFIX: &str = "cluster-autoscaler-";

/// The deployment that made a cluster's agent pools.
#[derive(Clone, Debug)]
pub struct Deployment {
    name: String,
    parameters: SecretString,
    kept: usize,
}

impl Deployment {
    /// `parameters` is a JSON object. Of the deployments that scaling makes, the records of the newest `kept` stay.
    pub fn new(name: &str, parameters: SecretString, kept: usize) -> Self {
        Self { name: name.into(), parameters, kept }
    }
}

/// The number that the template gave a VM: `k8s-pool-12345678-7` on Linux; on Windows `1234k8s017`, or `12345k8s9017` of old,
/// where the two digits before it are the pool's.
fn index(vm: &Name) -> Option<u32> {
    match vm.as_str().rsplit_once('-') {
        Some((_, last)) => last.parse().ok(),
        None => {
            let (cluster, digits) = vm.as_str().split_once("k8s")?;
            digits.get(if cluster.len() == 5 { 3 } else { 2 }..)?.parse().ok()
        }
    }
}

impl Standard {
    async fn pool(&self, place: &GroupId, name: &Name, read: Read) -> Result<Vec<Arc<Vm>>> {
        let is_member =
            |vm: &&Arc<Vm>| vm.pool.as_ref() == Some(name) && matches!(vm.parent, Some(Parent::AvailabilitySet(_)));
        Ok(self
            .inventory
            .list_vms(&Listing::Group(place.clone()), read)
            .await?
            .iter()
            .filter(is_member)
            .cloned()
            .collect())
    }

    async fn as_group(&self, place: &GroupId, name: &Name, read: Read) -> Result<Option<Group>> {
        let count = self.pool(place, name, read).await?.len();
        Ok((count > 0).then(|| Group::new(place.clone(), name.clone(), count as u32, None)))
    }
}

#[async_trait]
impl Scaling for Standard {
    async fn groups(&self, place: &GroupId, sought: &[Name], read: Read) -> Result<Vec<Group>> {
        let mut groups = Vec::new();
        for name in sought {
            groups.extend(self.as_group(place, name, read).await?);
        }
        Ok(groups)
    }

    async fn current(&self, group: &Group, call: &Call) -> Result<Option<Group>> {
        self.as_group(
            &group.place,
            &group.name,
            Read::new(Freshness::Since(tokio::time::Instant::now()), call.priority()),
        )
        .await
    }

    /// The list that gave the group its capacity.
    async fn members(&self, group: &Group, _: bool, read: Read) -> Result<Vec<Arc<Vm>>> {
        self.pool(&group.place, &group.name, read.with(Freshness::Any)).await
    }

    async fn grow(&self, group: &Group, count: u32, call: &Call) -> Result<Pending> {
        let deployment = self.deployment.as_ref().ok_or(Error::Unconfigured(
            "an agent pool grows only if the config has deployment and deploymentParameters",
        ))?;
        let mut offset = 0;
        for vm in self.pool(&group.place, &group.name, Read::new(Freshness::Any, call.priority())).await? {
            // A guess could deploy over a VM that exists.
            offset = offset.max(
                index(&vm.id.name())
                    .ok_or(Error::Incomplete { id: vm.id.clone(), what: "number at the end of its name" })?
                    .saturating_add(1),
            );
        }
        let parameters = serde_json::from_str::<serde_json::Map<_, _>>(deployment.parameters.expose_secret());
        let mut parameters =
            Value::from(parameters.map_err(|_| Error::Unconfigured("deploymentParameters is not an object"))?);
        // The template makes the VMs from the offset up to the count.
        parameters[format!("{}Offset", group.name)] = json!({"value": offset});
        parameters[format!("{}Count", group.name)] = json!({"value": offset.saturating_add(count)});
        let (client, place, kept, call) =
            (self.inventory.client().clone(), group.place.clone(), deployment.kept, call.clone());
        let template = client.deployments(&place).template(&deployment.name, &call).await?;
        let name = format!("{PREFIX}{}", fastrand::u32(..));
        let (operation, original) =
            (client.deployments(&place).deploy(&name, &template, &parameters, &call).await?, deployment.name.clone());
        Ok(Box::pin(async move {
            let outcome = operation.finish().await;
            if let Err(error) = prune(&client, &place, &original, kept, &call).await {
                tracing::warn!(%error, "Cannot delete the records of old deployments, of which Azure keeps 800");
            }
            Ok(outcome?)
        }))
    }

    async fn remove(&self, _: &Group, machines: &[ProviderId], force: bool, call: &Call) -> Result<Pending> {
        let client = self.inventory.client();
        let begin = async |machine: &ProviderId| {
            let Some(vm) = client.find::<VirtualMachine>(machine.vm(), call).await? else { return Ok(None) };
            Ok::<_, Error>(Some((client.delete_vm(machine.vm(), force, call).await?, vm)))
        };
        let begun = join_all(machines.iter().map(begin)).await;
        if let Some(Err(error)) = begun.first().filter(|_| begun.iter().all(Result::is_err)) {
            return Err(error.clone());
        }
        let (client, call) = (
            client.clone(),
            call.clone().max_queue_wait(std::time::Duration::MAX).timeout(std::time::Duration::from_mins(10)),
        );
        Ok(Box::pin(async move {
            join_all(begun.into_iter().map(|begun| clear_away(&client, begun, &call))).await.into_iter().collect()
        }))
    }
}

/// A VM's NIC and OS disk outlive it. Its data disks are volumes, and stay.
async fn clear_away(client: &Client, begun: Result<Option<(Operation, VirtualMachine)>>, call: &Call) -> Result<()> {
    let Some((operation, vm)) = begun? else { return Ok(()) };
    operation.finish().await?;
    let disk = &vm.properties.storage_profile.os_disk;
    let mut outcome = Ok(());
    if let Some(nic) = vm.properties.network_profile.primary() {
        outcome = async { client.delete_interface(nic, call).await?.finish().await }.await;
    }
    if disk.ephemeral.is_none() && !disk.managed.id.as_str().is_empty() {
        outcome = outcome.and(client.disks().delete(&disk.managed.id, call).await);
    }
    Ok(outcome?)
}

async fn prune(client: &Client, place: &GroupId, original: &str, kept: usize, call: &Call) -> Result<()> {
    let mut ours = client.deployments(place).list(call).await?;
    ours.retain(|deployment| deployment.name.starts_with(PREFIX) && deployment.name != original);
    ours.sort_by(|a, b| b.properties.timestamp.cmp(&a.properties.timestamp));
    for old in ours.iter().skip(kept) {
        client.deployments(place).delete(old.name.as_str(), call).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_vms_number_is_read_from_each_form_of_name() {
        let names = ["k8s-pool-12345678-17", "1234k8s0117", "12345k8s90117", "jumpbox", "k8s-pool-x"];
        assert_eq!(names.map(|name| super::index(&name.into())), [Some(17), Some(17), Some(17), None, None]);
    }
}

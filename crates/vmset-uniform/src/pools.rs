//! Writing the pools of instances.
//!
//! Only the network profile is sent. `manualupgrade` is never called: it would apply every pending change of the model.

use std::collections::HashMap;

use azure_ccm_arm::{
    Call, ResourceId, Target,
    compute::{VirtualMachine, VirtualMachineProperties},
};
use azure_ccm_vmset::{
    Error, Freshness, PoolChange, PoolOutcome, PowerStatus, Read, Result, Skip, Write,
    toolkit::{self, Sent},
};
use futures::{StreamExt, stream};

use crate::Uniform;

/// What is to be done with an instance: an outcome, or a document to write.
type Plan = std::result::Result<PoolOutcome, Box<VirtualMachine>>;

fn plan(instance: VirtualMachine, change: &PoolChange) -> Plan {
    let properties = instance.properties;
    let mut template = properties.network_profile_configuration;
    let primary = template.primary_index();
    let configurations =
        template.interfaces.get_mut(primary).map_or(&mut [][..], |nic| &mut nic.properties.ip_configurations);
    let power = properties.instance_view.as_ref().map_or(PowerStatus::Unknown, PowerStatus::of);
    match toolkit::edit_pools(configurations, &change.join, &change.leave) {
        PoolOutcome::Written if properties.provisioning_state == azure_ccm_arm::ProvisioningState::Deleting => {
            Ok(PoolOutcome::Skipped(Skip::Deleting))
        }
        // A stopped instance must leave all the same, or its load balancer could never be deleted.
        PoolOutcome::Written
            if change.leave.is_empty() && !matches!(power, PowerStatus::Running | PowerStatus::Starting) =>
        {
            Ok(PoolOutcome::Skipped(Skip::NotRunning))
        }
        PoolOutcome::Written => Err(Box::new(VirtualMachine {
            etag: instance.etag,
            location: instance.location,
            properties: VirtualMachineProperties { network_profile_configuration: template, ..Default::default() },
            ..Default::default()
        })),
        outcome => Ok(outcome),
    }
}

fn with_view(id: impl Into<Target>) -> Target {
    id.into().query("$expand", "instanceView")
}

impl Uniform {
    pub(crate) async fn set_instance_pools(
        &self,
        set: &ResourceId,
        changes: Vec<PoolChange>,
        read: Read,
        write: &Write,
    ) -> Vec<Result<PoolOutcome>> {
        let listed = if changes.len() < 3 { HashMap::new() } else { self.plan_from_list(set, &changes, write).await };
        let coordinated = self.batch_size > 1 && changes.len() > 1 && {
            let set = self.inventory.scale_set(set, read.with(Freshness::Ttl)).await;
            set.is_ok_and(|set| set.tags.contains_key(&"aks-managed-coordination".into()))
        };
        let sends: Vec<_> =
            changes.iter().map(|change| self.send_instance(change, listed.get(change.target.id()), write)).collect();
        let sent = stream::iter(sends).buffered(if coordinated { self.batch_size } else { 1 }).collect().await;
        toolkit::conclude(&self.inventory, sent).await
    }

    /// Empty if the list fails: GETs stand in.
    async fn plan_from_list(
        &self,
        set: &ResourceId,
        changes: &[PoolChange],
        write: &Write,
    ) -> HashMap<ResourceId, Plan> {
        let changes: HashMap<_, _> = changes.iter().map(|change| (change.target.id(), change)).collect();
        let keep = |instance: VirtualMachine| {
            let (id, change) = changes.get_key_value(&instance.id)?;
            Some(((*id).clone(), plan(instance, change)))
        };
        let call = write.call.clone().max_queue_wait(std::time::Duration::from_secs(5));
        self.inventory
            .client()
            .list(with_view(set.join("virtualMachines")), &call, keep)
            .await
            .unwrap_or_default()
            .into_iter()
            .collect()
    }

    async fn send_instance(&self, change: &PoolChange, listed: Option<&Plan>, write: &Write) -> Result<Sent> {
        let (client, id) = (self.inventory.client(), change.target.id());
        let attempt = |call: Call, again: bool| async move {
            let planned = match listed.filter(|_| !again) {
                Some(planned) => planned.clone(),
                None => {
                    plan(client.find(with_view(id), &call).await?.ok_or_else(|| Error::NotShown(id.clone()))?, change)
                }
            };
            match planned {
                Ok(outcome) => Ok(Sent::Not(outcome)),
                Err(body) => {
                    Ok(Sent::Accepted(id.clone(), Box::new(client.put(id, &body, body.unchanged(), &call).await?)))
                }
            }
        };
        Box::pin(toolkit::send(write, attempt)).await
    }
}

//! Scaling a group down.

use std::collections::BTreeSet;

use azure_ccm_arm::Name;
use azure_ccm_vmset::ProviderId;
use tokio::time::Instant;

use crate::{Autoscaler, change::change_call, group::ListReason, refusal::Refusal};

impl Autoscaler {
    /// Deletes the VMs of these provider IDs. The deletion goes on if the caller gives up, so that memory never falls
    /// behind Azure.
    pub(crate) async fn delete(&self, name: Name, provider_ids: Vec<String>) -> Result<(), Refusal> {
        let autoscaler = self.clone();
        let deletion = tokio::spawn(async move { autoscaler.send_deletion(&name, provider_ids).await });
        deletion.await.unwrap_or(Err(Refusal::Stopping))
    }

    async fn send_deletion(&self, name: &Name, provider_ids: Vec<String>) -> Result<(), Refusal> {
        let (_lock, last_read) = self.lock_group(name).await?;
        let parse = |id: String| id.parse().map_err(|_| Refusal::ForeignNode(id));
        let named: BTreeSet<ProviderId> = provider_ids.into_iter().map(parse).collect::<Result<_, _>>()?;
        if named.is_empty() {
            return Ok(());
        }
        // A machine that was a member and is no longer listed has gone already, and is not another group's.
        let not_yet_known: Vec<_> =
            self.with_group(name, |group| Ok(named.iter().filter(|machine| !group.has(machine)).collect()))?;

        // Membership and size are judged by what Azure says now, not by what is in memory.
        let call = change_call(format!("the autoscaler removes {} from {name}", named.len()));
        let current = self.read_group(&last_read, &call).await?;
        self.list_members(current.clone(), ListReason::Changing, Instant::now()).await?;
        let deletion =
            self.with_group(name, |group| match not_yet_known.iter().find(|machine| !group.has(machine)) {
                Some(foreign) => Err(Refusal::ForeignNode(foreign.to_string())),
                None => group.plan_deletion(&named),
            })?;
        if deletion.deleted().is_empty() {
            return Ok(());
        }
        let force = self.0.settings.force_delete;
        let sent = self.scaling(current.kind)?.remove(&current.group, deletion.deleted(), force, &call).await;
        self.follow(name, deletion, sent)
    }

    /// Azure has no target apart from the capacity, and a lower capacity deletes whichever VMs Azure likes. So nothing is
    /// written: the group is read again, since VMs that never came are no longer counted there.
    pub(crate) fn decrease(&self, name: &Name, delta: i32) -> Result<(), Refusal> {
        self.with_group(name, |group| group.decrease(delta))?;
        self.0.wake.notify_one();
        Ok(())
    }
}

//! Scaling a group down.
//!
//! Cluster-autoscaler sends one request for each Node, all at once. A group takes one write at a time, so the requests that
//! wait for it share the next write.

use std::collections::BTreeSet;

use azure_ccm_arm::{Name, Priority};
use azure_ccm_inventory::buffered;
use azure_ccm_vmset::{Freshness, ProviderId, Read};
use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};

use crate::{
    Autoscaler,
    change::{MAX_QUEUE_WAIT, change_call},
    group::{GroupRef, ListReason, NodeGroup},
    refusal::Refusal,
};

/// As many as a scale set can have instances.
const MAX_WAITING: usize = 1000;

/// One request of cluster-autoscaler's that has not been taken up yet.
pub(crate) struct WaitingDeletion {
    machines: BTreeSet<ProviderId>,
    /// Those that were not members when the request came. A member that Azure no longer shows has gone already, and is not
    /// another group's.
    not_yet_known: Vec<ProviderId>,
    reply: oneshot::Sender<Result<(), Refusal>>,
}

impl WaitingDeletion {
    /// `accepted` are the machines of the requests before this one.
    fn check(&self, group: &NodeGroup, accepted: &BTreeSet<ProviderId>) -> Result<(), Refusal> {
        if let Some(foreign) = self.not_yet_known.iter().find(|machine| !group.has(machine)) {
            return Err(Refusal::ForeignNode(foreign.to_string()));
        }
        group.plan_deletion(&(accepted | &self.machines)).map(drop)
    }

    fn answer(self, outcome: Result<(), Refusal>) {
        // The caller may have stopped waiting.
        self.reply.send(outcome).ok();
    }
}

impl Autoscaler {
    /// Deletes the VMs of these provider IDs. The deletion goes on if the caller gives up, so that memory never falls
    /// behind Azure.
    pub(crate) async fn delete(&self, name: Name, provider_ids: Vec<String>) -> Result<(), Refusal> {
        let parse = |id: String| id.parse().map_err(|_| Refusal::ForeignNode(id));
        let machines: BTreeSet<ProviderId> = provider_ids.into_iter().map(parse).collect::<Result<_, _>>()?;
        let (reply, outcome) = oneshot::channel();
        let is_first = self.with_group(&name, |group| {
            if group.waiting_deletions.len() == MAX_WAITING {
                return Err(Refusal::Busy);
            }
            let not_yet_known = machines.iter().filter(|machine| !group.has(machine)).cloned().collect();
            group.waiting_deletions.push(WaitingDeletion { machines, not_yet_known, reply });
            Ok(group.waiting_deletions.len() == 1)
        })?;
        if is_first {
            tokio::spawn(self.clone().serve_deletions(name));
        }
        outcome.await.unwrap_or(Err(Refusal::Stopping))
    }

    /// Answers every request that is waiting when the group's turn comes.
    async fn serve_deletions(self, name: Name) {
        let turn = self.lock_group(&name).await;
        let taken = self.with_group(&name, |group| Ok(std::mem::take(&mut group.waiting_deletions)));
        let mut requests = taken.unwrap_or_default();
        let outcome = match turn {
            Ok((_lock, last_read)) => self.send_deletion(&name, &last_read, &mut requests).await,
            Err(refusal) => Err(refusal),
        };
        for request in requests {
            request.answer(outcome.clone());
        }
    }

    /// Answers the requests that are refused for a reason of their own, and gives the outcome of those that it leaves.
    async fn send_deletion(
        &self,
        name: &Name,
        last_read: &GroupRef,
        requests: &mut Vec<WaitingDeletion>,
    ) -> Result<(), Refusal> {
        let count: usize = requests.iter().map(|request| request.machines.len()).sum();
        if count == 0 {
            return Ok(());
        }
        // Membership and size are judged by what Azure says now, not by what is in memory.
        let call = change_call(format!("the autoscaler removes {count} from {name}"));
        let current = self.read_group(last_read, &call).await?;
        self.list_members(current.clone(), ListReason::Changing, Instant::now()).await?;
        self.read_unlisted(&current, requests).await?;
        let deletion = self.with_group(name, |group| {
            let mut accepted = BTreeSet::new();
            for request in std::mem::take(requests) {
                match request.check(group, &accepted) {
                    Ok(()) => {
                        accepted.extend(request.machines.iter().cloned());
                        requests.push(request);
                    }
                    Err(refusal) => request.answer(Err(refusal)),
                }
            }
            group.plan_deletion(&accepted)
        })?;
        if deletion.deleted().is_empty() {
            return Ok(());
        }
        let force = self.0.settings.force_delete;
        let sent = self.scaling(current.kind)?.remove(&current.group, deletion.deleted(), force, &call).await;
        self.follow(name, deletion, sent)
    }

    /// A list can leave out what exists, so each VM that is to be deleted and is not in the list is asked for by name.
    /// A request for a VM that cannot be read is answered with that error.
    async fn read_unlisted(&self, current: &GroupRef, requests: &mut Vec<WaitingDeletion>) -> Result<(), Refusal> {
        let group = &current.group;
        let named = requests.iter().flat_map(|request| &request.machines);
        let nearby = named.filter(|machine| machine.vm().group().as_ref() == Some(&group.resource_group));
        let unlisted = self.with_group(&group.name, |known| Ok(known.unlisted(nearby)))?;
        let inventory = self.0.registry.inventory();
        let read = Read::new(Freshness::Since(Instant::now()), Priority::Normal);
        // A slow read must end in time for the other requests, including those that are still waiting for the group's lock.
        let deadline = Instant::now() + MAX_QUEUE_WAIT / 2;
        let find = |machine| timeout_at(deadline, inventory.find_vm(machine, read, |_| true));
        let answers = buffered(unlisted.iter().map(ProviderId::vm).map(find)).await;
        for (machine, answer) in unlisted.into_iter().zip(answers) {
            let refusal = match answer {
                Ok(Ok(None)) => continue,
                Ok(Ok(Some(vm))) if group.has_vm(&vm) => {
                    self.edit_group(&group.name, |known| known.add_member(machine, &vm));
                    continue;
                }
                Ok(Ok(Some(_))) => Refusal::ForeignNode(machine.to_string()),
                Ok(Err(error)) => error.into(),
                Err(_) => Refusal::SlowRead(machine.to_string()),
            };
            for request in requests.extract_if(.., |request| request.machines.contains(&machine)) {
                request.answer(Err(refusal.clone()));
            }
        }
        Ok(())
    }

    /// Azure has no target apart from the capacity, and a lower capacity deletes whichever VMs Azure likes. So nothing is
    /// written: the group is read again, since VMs that never came are no longer counted there.
    pub(crate) fn decrease(&self, name: &Name, delta: i32) -> Result<(), Refusal> {
        self.with_group(name, |group| group.decrease(delta))?;
        self.0.wake.notify_one();
        Ok(())
    }
}

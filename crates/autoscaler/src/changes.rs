//! Growing and shrinking groups.

use std::{collections::BTreeSet, time::Duration};

use azure_ccm_arm::{Call, Error as AzureError, Name, Priority};
use azure_ccm_vmset::{
    self as vmset, ProviderId,
    scaling::{Group, Pending},
};
use tokio::time::Instant;

use crate::{Autoscaler, group::NodeGroup};

/// The autoscaler waits 5 s by default. A write that the budget holds for longer would come after it has given up.
const MAX_QUEUE_WAIT: Duration = Duration::from_secs(3);
const ATTEMPTS: u32 = 3;

/// Why a request changes nothing.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("the node groups have not been read from Azure yet")]
    NotLoaded,
    #[error("there is no node group {0}")]
    NoSuchGroup(Name),
    #[error("the delta must be {0} than 0")]
    WrongSign(&'static str),
    #[error("that would take the group to {0} nodes, outside its limits of {1} to {2}")]
    OutOfLimits(i64, u32, u32),
    #[error("{0:?} is not a node of this group")]
    Foreign(String),
    #[error("that would take the target below the {0} VMs that exist; delete nodes instead")]
    WouldDelete(usize),
    #[error("an agent pool takes one change at a time, and its last has not ended")]
    Occupied,
    #[error(transparent)]
    Azure(#[from] vmset::Error),
}

impl Autoscaler {
    pub(crate) fn with_group<T>(
        &self,
        name: &Name,
        read: impl FnOnce(&mut NodeGroup) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        read(
            self.0
                .groups
                .lock()
                .as_mut()
                .ok_or(Refusal::NotLoaded)?
                .get_mut(name)
                .ok_or_else(|| Refusal::NoSuchGroup(name.clone()))?,
        )
    }

    /// Waits for the group's turn, and gives its kind and the group as it was last read.
    async fn take_turn(&self, name: &Name) -> Result<(tokio::sync::OwnedMutexGuard<()>, usize, Group), Refusal> {
        let turn = self.with_group(name, |known| Ok(known.turn.clone()))?;
        let turn = tokio::time::timeout(MAX_QUEUE_WAIT, turn.lock_owned()).await.map_err(|_| Refusal::Occupied)?;
        self.with_group(name, |known| Ok((turn, known.kind, known.group.clone())))
    }

    /// The delta counts from the size that the autoscaler was last told. If someone else has grown the group that far, nothing is sent.
    pub(crate) async fn increase(&self, name: &Name, delta: i32) -> Result<(), Refusal> {
        let delta = u32::try_from(delta).ok().filter(|delta| *delta > 0).ok_or(Refusal::WrongSign("more"))?;
        let (_turn, kind, group) = self.take_turn(name).await?;
        let wanted = self.with_group(name, |known| match known.target.saturating_add(delta) {
            wanted if wanted > *known.limits.end() => Err(out_of_limits(known, wanted.into())),
            _ if known.group.set.is_none() && known.pending > 0 => Err(Refusal::Occupied),
            wanted => Ok(wanted),
        })?;
        let call = Call::new(Priority::Normal)
            .max_queue_wait(MAX_QUEUE_WAIT)
            .because(format!("the autoscaler adds {delta} to {name}"));
        let mut attempt = 1;
        loop {
            let current = self.read_group(kind, &group, &call).await?;
            // Azure may still count machines that we are deleting.
            let staying = self.with_group(name, |known| {
                Ok(current.capacity - known.departing.min(current.capacity.saturating_sub(known.target)))
            })?;
            if staying >= wanted {
                self.edit(name, |known| known.target = staying);
                return Ok(());
            }
            match self.kind(kind)?.grow(&current, wanted - staying, &call).await {
                Err(vmset::Error::Azure(AzureError::Changed(_))) if attempt < ATTEMPTS => attempt += 1,
                sent => return self.follow(name, sent, wanted, Vec::new()),
            }
        }
    }

    pub(crate) async fn delete(&self, name: &Name, nodes: Vec<String>) -> Result<(), Refusal> {
        let (_turn, kind, group) = self.take_turn(name).await?;
        let named: BTreeSet<ProviderId> =
            nodes.into_iter().map(|id| id.parse().map_err(|_| Refusal::Foreign(id))).collect::<Result<_, _>>()?;
        if named.is_empty() {
            return Ok(());
        }
        // Membership and size are judged by what Azure says now, not by what is in memory.
        let call = Call::new(Priority::Normal)
            .max_queue_wait(MAX_QUEUE_WAIT)
            .because(format!("the autoscaler removes {} from {name}", named.len()));
        let were_members: Vec<_> =
            self.with_group(name, |known| Ok(named.iter().map(|machine| known.has(machine)).collect()))?;
        let current = self.read_group(kind, &group, &call).await?;
        self.list_members(kind, current.clone(), true, false, Instant::now()).await?;
        let (machines, left) = self.with_group(name, |known| {
            let members = known.members.as_ref().ok_or(Refusal::NotLoaded)?;
            if let Some((foreign, _)) = named
                .iter()
                .zip(were_members)
                .find(|(machine, was_member)| !was_member && !members.contains_key(machine))
            {
                return Err(Refusal::Foreign(foreign.to_string()));
            }
            let machines: Vec<_> = named
                .iter()
                .filter(|machine| members.get(machine).is_some_and(|member| !member.is_going()))
                .cloned()
                .collect();
            // A capacity can count machines that are going, or that never came. The minimum is for those that stay.
            let staying = members.values().filter(|member| !member.is_going()).count() as i64;
            let left = i64::from(known.target) - machines.len() as i64;
            let least = left.min(if known.pending > 0 { left } else { staying - machines.len() as i64 });
            if !machines.is_empty() && least < i64::from(*known.limits.start()) {
                return Err(out_of_limits(known, least));
            }
            Ok((machines, left.max(0) as u32))
        })?;
        if machines.is_empty() {
            return Ok(());
        }
        let sent = self.kind(kind)?.remove(&current, &machines, self.0.settings.force_delete, &call).await;
        self.follow(name, sent, left, machines)
    }

    /// Azure has no target apart from the capacity, and a lower capacity deletes whichever VMs it likes. So nothing is written:
    /// the group is read again, since what never came is no longer counted there.
    pub(crate) fn decrease(&self, name: &Name, delta: i32) -> Result<(), Refusal> {
        self.with_group(name, |known| {
            let (wanted, existing) = (
                i64::from(known.target) + i64::from(delta),
                known.members.iter().flatten().filter(|(_, member)| !member.is_going()).count(),
            );
            match delta {
                0.. => Err(Refusal::WrongSign("less")),
                _ if wanted < existing as i64 => Err(Refusal::WouldDelete(existing)),
                _ => {
                    (known.needs_reading, known.changed_at) = (true, Instant::now());
                    Ok(())
                }
            }
        })?;
        self.0.wake.notify_one();
        Ok(())
    }

    /// Notes a change that Azure has accepted, and waits for its end in the background.
    fn follow(
        &self,
        name: &Name,
        sent: vmset::Result<Pending>,
        target: u32,
        departing: Vec<ProviderId>,
    ) -> Result<(), Refusal> {
        // Even a write that seems to have failed may have been carried out.
        self.edit(name, |known| (known.needs_reading, known.changed_at) = (true, Instant::now()));
        let pending = sent.inspect_err(|_| self.0.wake.notify_one())?;
        self.edit(name, |known| {
            (known.target, known.pending, known.departing) =
                (target, known.pending + 1, known.departing + departing.len() as u32);
            known
                .members
                .iter_mut()
                .flatten()
                .filter(|(id, _)| departing.contains(id))
                .for_each(|(_, member)| member.is_departing = true);
        });
        self.0.nodes.expect_deletion(&departing);
        let (autoscaler, name) = (self.clone(), name.clone());
        tokio::spawn(async move {
            if let Err(error) = pending.await {
                tracing::warn!(group = %name, %error, "A change of the node group did not end well");
            }
            autoscaler.edit(&name, |known| {
                (known.pending, known.departing) =
                    (known.pending.saturating_sub(1), known.departing.saturating_sub(departing.len() as u32));
                (known.needs_reading, known.changed_at, known.listed_at) = (true, Instant::now(), None);
            });
            autoscaler.0.nodes.expect_deletion(&departing);
            autoscaler.0.wake.notify_one();
        });
        Ok(())
    }
}

fn out_of_limits(known: &NodeGroup, size: i64) -> Refusal {
    Refusal::OutOfLimits(size, *known.limits.start(), *known.limits.end())
}

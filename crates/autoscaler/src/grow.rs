//! Scaling a group up.
//!
//! A set's capacity is written only on condition of its ETag, which every write of one of its instances changes. So a
//! scale-up may have to be tried for minutes, while cluster-autoscaler waits 5 s and then shuns the group for up to half
//! an hour. A scale-up that Azure has not refused by then is therefore promised, and seen through in the background.

use std::time::Duration;

use azure_ccm_arm::{Error as AzureError, Name, Priority};
use azure_ccm_backoff::Backoff;
use azure_ccm_inventory::buffered;
use azure_ccm_vmset::{
    Error, Freshness, Read,
    scaling::{Group, MemberWritePause},
};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Autoscaler,
    change::change_call,
    group::{Action, GroupRef, ListReason, Promise, Resize},
    refusal::Refusal,
};

/// Under cluster-autoscaler's default deadline, which releases before 1.29 cannot change.
const MAX_ANSWER_TIME: Duration = Duration::from_secs(4);
/// Azure allows a set four writes a minute, refused ones included.
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(20));
/// Under the 15 minutes for which cluster-autoscaler waits for a new Node.
const MAX_RETRY_TIME: Duration = Duration::from_mins(10);
/// How long pool changes of the set's instances are held up. Those already sent go on changing the ETag for some seconds.
const MAX_MEMBER_PAUSE: Duration = Duration::from_secs(45);

impl Autoscaler {
    /// The delta counts from the size that cluster-autoscaler was last told. If someone else has grown the group that far,
    /// nothing is sent.
    pub(crate) async fn increase(&self, name: Name, delta: i32) -> Result<(), Refusal> {
        if self.with_group(&name, |group| group.promise_growth(delta))? == Promise::JoinsEarlier {
            return Ok(());
        }
        let growth = tokio::spawn(self.clone().keep_promise(name));
        match timeout(MAX_ANSWER_TIME, growth).await {
            Ok(outcome) => outcome.unwrap_or(Err(Refusal::Stopping)),
            Err(_still_trying) => Ok(()),
        }
    }

    /// Writes the group until it has the promised size. If that fails, the target falls back to Azure's capacity, and
    /// cluster-autoscaler asks again.
    async fn keep_promise(self, name: Name) -> Result<(), Refusal> {
        let began = Instant::now();
        let mut retries = 0;
        let mut member_pause = None;
        loop {
            let refusal = match self.grow_once(&name).await {
                Ok(()) if self.with_group(&name, |group| Ok(group.settle_promise()))? => return Ok(()),
                // More has been promised meanwhile.
                Ok(()) => continue,
                Err(refusal) => refusal,
            };
            let is_scale_set = self.with_group(&name, |group| Ok(group.is_scale_set()))?;
            // A deployment is not conditional, so a second one could add the same VMs again.
            let min_wait = if is_scale_set { retry_wait(&refusal, retries) } else { None };
            let min_wait = min_wait.filter(|wait| began.elapsed() + *wait < MAX_RETRY_TIME);
            let Some(min_wait) = min_wait else {
                tracing::warn!(group = %name, error = %refusal, "Cannot grow the node group");
                self.edit_group(&name, |group| group.break_promise());
                return Err(refusal);
            };
            let wait = min_wait.max(RETRY_BACKOFF.delay(retries));
            if retries == 0 {
                member_pause = self.pause_member_writes(&name).await;
            }
            if began.elapsed() + wait > MAX_MEMBER_PAUSE {
                drop(member_pause.take());
            }
            sleep(wait).await;
            retries += 1;
        }
    }

    async fn grow_once(&self, name: &Name) -> Result<(), Refusal> {
        let (_lock, last_read) = self.lock_group(name).await?;
        let Some(wanted) = self.with_group(name, |group| Ok(group.promised_size()))? else { return Ok(()) };
        let call = change_call(format!("the autoscaler grows {name} to {wanted}"));
        let current = self.read_group(&last_read, &call).await?;
        let staying = self.staying_size(&current).await?;
        if staying >= wanted {
            self.edit_group(name, |group| group.set_target(staying));
            return Ok(());
        }
        let count = wanted - staying;
        let sent = self.scaling(current.kind)?.grow(&current.group, count, &call).await;
        let action = Action::RaiseCapacityTo(current.group.capacity.saturating_add(count));
        self.follow(name, Resize { target: wanted, action }, sent)
    }

    /// How much of the capacity that has just been read is going to stay.
    async fn staying_size(&self, current: &GroupRef) -> Result<u32, Refusal> {
        let Group { name, capacity, .. } = &current.group;
        let (staying, is_ambiguous) =
            self.with_group(name, |group| Ok((group.staying_of(*capacity), group.is_ambiguous(*capacity))))?;
        if !is_ambiguous {
            return Ok(staying);
        }
        let is_listed = self.list_members(current.clone(), ListReason::Changing, Instant::now()).await.is_ok();
        let (listed, deleting) =
            self.with_group(name, |group| Ok((group.staying_members(), group.deleting().clone())))?;
        if is_listed && listed as u32 >= *capacity {
            return Ok(*capacity);
        }
        // The list may be too old to show a VM that someone else has added, but a VM that is gone counts for no capacity.
        // A VM that cannot be read counts as gone if the last list lacks it.
        let read = Read::new(Freshness::Since(Instant::now()), Priority::Normal);
        let inventory = self.0.registry.inventory();
        let answers = buffered(deleting.iter().map(|machine| inventory.find_vm(machine.vm(), read, |_| true))).await;
        let not_gone = self.with_group(name, |group| {
            let answers = deleting.iter().zip(&answers);
            let not_gone = answers.filter(|(machine, answer)| match answer {
                Ok(vm) => vm.is_some(),
                Err(_) => group.has_listed(machine),
            });
            Ok(not_gone.count())
        })?;
        let shown_to_stay = if is_listed { listed as u32 } else { 0 };
        Ok(staying.max(shown_to_stay).max(capacity.saturating_sub(not_gone as u32)))
    }

    async fn pause_member_writes(&self, name: &Name) -> Option<MemberWritePause> {
        let azure = self.with_group(name, |group| Ok(group.azure.clone())).ok()?;
        let pause = self.scaling(azure.kind).ok()?.pause_member_writes(&azure.group);
        timeout(MAX_MEMBER_PAUSE, pause).await.ok()?
    }
}

/// The least wait before a scale-up is tried again. `None` if it is not to be.
fn retry_wait(refusal: &Refusal, retries: u32) -> Option<Duration> {
    let error = match refusal {
        Refusal::Busy => return Some(Duration::ZERO),
        Refusal::Azure(Error::Azure(error)) => error,
        _ => return None,
    };
    let is_retried = match error {
        AzureError::Changed(_) | AzureError::Busy { .. } => true,
        // On the first try cluster-autoscaler can still be told, and may choose another group.
        AzureError::Throttled { .. } | AzureError::Unavailable(_) | AzureError::UnknownOutcome(_) => retries > 0,
        _ => false,
    };
    is_retried.then(|| error.min_wait())
}

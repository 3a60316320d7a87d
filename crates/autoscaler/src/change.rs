//! What growing and shrinking share: one write of a group at a time, and following the write to its end.

use std::time::Duration;

use azure_ccm_arm::{Call, Error as AzureError, Name, Priority};
use azure_ccm_vmset::{self as vmset, scaling::Pending};
use tokio::sync::OwnedMutexGuard;

use crate::{
    Autoscaler,
    group::{GroupRef, NodeGroup, Resize},
    refusal::Refusal,
};

/// Cluster-autoscaler waits 5 s by default. A write that waited longer than this would come after it has given up.
pub(crate) const MAX_QUEUE_WAIT: Duration = Duration::from_secs(3);

/// The call for the reads and the write of one change.
pub(crate) fn change_call(cause: String) -> Call {
    Call::new(Priority::Normal).max_queue_wait(MAX_QUEUE_WAIT).because(cause)
}

impl Autoscaler {
    /// Waits until no other change of the group is being worked out or sent.
    pub(crate) async fn lock_group(&self, name: &Name) -> Result<(OwnedMutexGuard<()>, GroupRef), Refusal> {
        let lock = self.with_group(name, |group| Ok(group.write_lock.clone()))?;
        let guard = tokio::time::timeout(MAX_QUEUE_WAIT, lock.lock_owned()).await.map_err(|_| Refusal::Busy)?;
        self.with_group(name, |group| Ok((guard, group.azure.clone())))
    }

    /// Notes the answer to a write, and waits for its end in the background.
    pub(crate) fn follow(&self, name: &Name, resize: Resize, sent: vmset::Result<Pending>) -> Result<(), Refusal> {
        // Even a write that seems to have failed may have been carried out.
        self.edit_group(name, NodeGroup::mark_changed);
        let pending = match sent {
            Ok(pending) => pending,
            Err(error) => {
                if matches!(error, vmset::Error::Azure(AzureError::UnknownOutcome(_))) {
                    self.edit_group(name, |group| group.note_unanswered(resize));
                }
                self.0.wake.notify_one();
                return Err(error.into());
            }
        };
        self.edit_group(name, |group| group.begin_operation(&resize));
        let deleted = resize.deleted().to_vec();
        self.0.nodes.expect_deletion(&deleted);

        let autoscaler = self.clone();
        let name = name.clone();
        tokio::spawn(async move {
            if let Err(error) = pending.await {
                tracing::warn!(group = %name, %error, "A change of the node group failed");
            }
            autoscaler.edit_group(&name, |group| group.end_operation(&deleted));
            autoscaler.0.nodes.expect_deletion(&deleted);
            autoscaler.0.wake.notify_one();
        });
        Ok(())
    }
}

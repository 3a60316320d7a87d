//! Proof that a VM is gone.

use std::{fmt, sync::Arc, time::Duration};

use azure_ccm_arm::{Fault, Missing, ResourceId};
use tokio::time::{Instant, sleep_until};

use crate::{
    Error, Freshness, Inventory, ProvisioningState, Read, Result, Vm,
    not_found::{self, ConfirmedPair, MIN_GAP, MIN_UNWITNESSED_SPAN, NotFound},
    witness::WitnessSearch,
};

/// How long after Azure's answer a proof may be acted on.
const VALIDITY: Duration = Duration::from_secs(10);
/// An older answer would leave its proof too little time to be used.
const MAX_ANSWER_AGE: Duration = Duration::from_secs(5);
/// The time between GETs while 404s without a witness add up to [`MIN_UNWITNESSED_SPAN`].
const UNWITNESSED_INTERVAL: Duration = Duration::from_secs(12);
/// Enough for [`MIN_UNWITNESSED_SPAN`], with some to spare.
const MAX_GETS: usize = 15;

/// Whether a VM exists. No error converts to `Absent`.
#[derive(Clone, Debug)]
pub enum Existence {
    /// Azure shows the VM.
    Present,
    /// The VM is gone.
    Absent(Proof),
}

/// Fresh, definite evidence that one VM is gone. Its `Display` states the evidence.
#[derive(Clone, Debug)]
pub struct Proof {
    vm: ResourceId,
    evidence: Evidence,
    answered: Instant,
}

#[derive(Clone, Debug)]
enum Evidence {
    Deleting,
    Witnessed { fault: Arc<Fault>, apart: Duration, witness: ResourceId },
    Unwitnessed { fault: Arc<Fault>, span: Duration },
}

impl Proof {
    /// The VM that is gone.
    pub fn vm(&self) -> &ResourceId {
        &self.vm
    }

    /// The correlation id of Azure's last 404.
    pub fn correlation_id(&self) -> Option<&str> {
        match &self.evidence {
            Evidence::Deleting => None,
            Evidence::Witnessed { fault, .. } | Evidence::Unwitnessed { fault, .. } => fault.correlation_id.as_deref(),
        }
    }

    /// The moment after which the proof must not be acted on.
    pub fn expires(&self) -> Instant {
        self.answered + VALIDITY
    }

    /// The proof that a run of 404s amounts to, if any. `search` is how the latest search for a witness ended.
    fn from_run(vm: &ResourceId, run: &[NotFound], search: Option<WitnessSearch>, now: Instant) -> Option<Self> {
        let pair = ConfirmedPair::of(run)?;
        let answered = pair.last.answered;
        if now >= answered + MAX_ANSWER_AGE {
            return None;
        }
        let fault = Arc::clone(&pair.last.fault);
        let span = not_found::span(run);
        let evidence = if let Some(witness) = pair.witness() {
            Evidence::Witnessed { fault, apart: answered - pair.first.answered, witness: witness.vm.clone() }
        } else if search == Some(WitnessSearch::NoCandidate) && span >= MIN_UNWITNESSED_SPAN {
            Evidence::Unwitnessed { fault, span }
        } else {
            return None;
        };
        Some(Self { vm: vm.clone(), evidence, answered })
    }
}

impl fmt::Display for Proof {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let vm = &self.vm;
        match &self.evidence {
            Evidence::Deleting => write!(f, "Azure shows {vm} in state Deleting"),
            Evidence::Witnessed { fault, apart, witness } => write!(
                f,
                "Azure answered 404 {} for {vm} twice in a row, {} s apart, and showed {witness} in between",
                fault.code,
                apart.as_secs()
            ),
            Evidence::Unwitnessed { fault, span } => write!(
                f,
                "Azure answered 404 {} for {vm} throughout {} s, and there is no other VM to compare with",
                fault.code,
                span.as_secs()
            ),
        }
    }
}

impl Inventory {
    /// Whether a VM exists. With [`Freshness::Since`], nothing that was asked earlier counts towards a proof.
    ///
    /// After a 404 this waits five seconds, reads another VM as a witness that Azure is answering rightly, and asks
    /// again. If there is no other VM, this goes on asking for two minutes.
    pub async fn existence(&self, id: &ResourceId, read: Read) -> Result<Existence> {
        let since = match read.freshness {
            Freshness::Since(since) => Some(since),
            Freshness::Any | Freshness::Ttl => None,
        };
        let mut next_read = read;
        let mut search = None;
        for _ in 0..MAX_GETS {
            if let Some(vm) = self.find_vm(id, next_read, Vm::tells_state).await? {
                if let Some(existence) = existence_of(id, &vm) {
                    return Ok(existence);
                }
            } else {
                let run = self.not_found.run(id, since);
                if let Some(proof) = Proof::from_run(id, &run, search, Instant::now()) {
                    self.check_own_group(&run, read).await?;
                    return Ok(Existence::Absent(proof));
                }
                if let Some(last) = run.last() {
                    let pause = if search == Some(WitnessSearch::NoCandidate) { UNWITNESSED_INTERVAL } else { MIN_GAP };
                    sleep_until(last.answered + pause).await;
                    search = Some(Box::pin(self.find_witness(id, last.answered, read)).await?);
                }
            }
            next_read = read.with(Freshness::Since(Instant::now()));
        }
        Err(Error::NotShown(id.clone()))
    }

    /// A 404 for a whole resource group counts only while the cluster's own group answers. If that group is missing too,
    /// what has gone is the identity's access.
    async fn check_own_group(&self, run: &[NotFound], read: Read) -> Result<()> {
        if let Some(answer) = run.iter().find(|answer| answer.missing == Missing::Group) {
            self.scale_sets(&self.options.own_group, read.with(Freshness::Since(answer.asked))).await?;
        }
        Ok(())
    }
}

/// What a VM's record shows. `None` if the record says `Deleting` and is too old to act on.
fn existence_of(id: &ResourceId, vm: &Vm) -> Option<Existence> {
    match vm.get_answered {
        Some(answered) if vm.provisioning == ProvisioningState::Deleting => {
            let proof = Proof { vm: id.clone(), evidence: Evidence::Deleting, answered };
            (answered.elapsed() < MAX_ANSWER_AGE).then_some(Existence::Absent(proof))
        }
        _ => Some(Existence::Present),
    }
}

//! Proof that a VM is gone.

use std::{collections::HashMap, fmt, sync::Arc, time::Duration};

use azure_ccm_arm::{Fault, Missing, ResourceId};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::{Error, Freshness, Inventory, ProvisioningState, Read, Result, Vm};

/// ARM answers 404 from an index that can lag, so one such answer is not enough.
const MIN_GAP: Duration = Duration::from_secs(5);
/// In a longer time a VM can be made anew under its name, and the later answer would stand alone. It then takes a third.
const CLOSE_GAP: Duration = Duration::from_secs(15);
/// Answers further apart than this are two lapses, and do not confirm each other.
const MAX_GAP: Duration = Duration::from_mins(2);
const VALIDITY: Duration = Duration::from_secs(10);
/// An answer older than this would leave its proof too little time to be used.
const OLDEST_ANSWER: Duration = Duration::from_secs(5);

/// Whether a VM exists. No error converts to `Absent`.
#[derive(Clone, Debug)]
pub enum Existence {
    /// Azure shows it.
    Present,
    /// It is gone.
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
    NotFound { fault: Arc<Fault>, apart: Duration },
}

impl Proof {
    /// The VM that it is about.
    pub fn vm(&self) -> &ResourceId {
        &self.vm
    }

    /// The correlation id of Azure's last 404.
    pub fn correlation_id(&self) -> Option<&str> {
        if let Evidence::NotFound { fault, .. } = &self.evidence { fault.correlation_id.as_deref() } else { None }
    }

    /// The moment after which it must not be acted on.
    pub fn expires(&self) -> Instant {
        self.answered + VALIDITY
    }
}

impl fmt::Display for Proof {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.evidence {
            Evidence::Deleting => write!(f, "Azure shows {} in state Deleting", self.vm),
            Evidence::NotFound { fault, apart } => {
                let code = &fault.code;
                write!(f, "Azure answered 404 {code} for {} twice in a row, {} s apart", self.vm, apart.as_secs())
            }
        }
    }
}

/// One 404.
#[derive(Clone, Debug)]
pub(crate) struct Miss {
    pub(crate) asked: Instant,
    pub(crate) answered: Instant,
    pub(crate) missing: Missing,
    pub(crate) fault: Arc<Fault>,
}

/// For each VM, the 404s since any other news of it.
#[derive(Default)]
pub(crate) struct Misses(Mutex<HashMap<ResourceId, Vec<Miss>>>);

impl Misses {
    pub(crate) fn add(&self, vm: &ResourceId, miss: Miss) {
        let is_recent = |earlier: &Miss| earlier.answered + MAX_GAP > miss.asked;
        let mut streaks = self.0.lock();
        if streaks.len() == streaks.capacity() {
            streaks.retain(|_, streak| streak.last().is_some_and(is_recent));
        }
        let streak = streaks.entry(vm.clone()).or_default();
        streak.retain(is_recent);
        streak.push(miss);
    }

    pub(crate) fn clear(&self, vm: &ResourceId) {
        self.0.lock().remove(vm);
    }

    pub(crate) fn of(&self, vm: &ResourceId) -> Vec<Miss> {
        self.0.lock().get(vm).cloned().unwrap_or_default()
    }
}

enum Verdict<'a> {
    Confirmed { first: &'a Miss, second: &'a Miss },
    AskAt(Instant),
}

/// What a streak of 404s shows, counting none that was asked for before `since`.
fn judge(streak: &[Miss], since: Option<Instant>, now: Instant) -> Verdict<'_> {
    let counted = || streak.iter().filter(|miss| since.is_none_or(|since| miss.asked >= since));
    let before = |later: &Miss| counted().rfind(|miss| miss.answered + MIN_GAP <= later.asked);
    let ask_after = |miss: &Miss| Verdict::AskAt(now.max(miss.answered + MIN_GAP));
    let Some((oldest, second)) = counted().next().zip(counted().next_back()) else { return Verdict::AskAt(now) };
    let Some(first) = before(second) else { return ask_after(oldest) };
    // Under a low limit no two answers are ever close.
    let is_borne_out = second.answered <= first.answered + CLOSE_GAP || before(first).is_some();
    if is_borne_out && now < second.answered + OLDEST_ANSWER {
        Verdict::Confirmed { first, second }
    } else {
        ask_after(second)
    }
}

impl Inventory {
    /// Whether a VM exists. If Azure answers 404, this waits some seconds and asks again. With [`Freshness::Since`],
    /// nothing that was asked earlier counts towards a proof.
    pub async fn existence(&self, id: &ResourceId, read: Read) -> Result<Existence> {
        let since = if let Freshness::Since(since) = read.freshness { Some(since) } else { None };
        let mut asking = read;
        for _ in 0..4 {
            let found: Option<Arc<Vm>> = self.find_vm(id, asking, Vm::tells_state).await?;
            let now = Instant::now();
            let absent = |evidence, answered| Ok(Existence::Absent(Proof { vm: id.clone(), evidence, answered }));
            let ask_at = match found.map(|vm| vm.got_at.filter(|_| vm.provisioning == ProvisioningState::Deleting)) {
                Some(None) => return Ok(Existence::Present),
                Some(Some(answered)) if now < answered + OLDEST_ANSWER => return absent(Evidence::Deleting, answered),
                Some(Some(_)) => now,
                None => match judge(&self.misses.of(id), since, now) {
                    Verdict::AskAt(time) => time,
                    Verdict::Confirmed { first, second } => {
                        if first.missing == Missing::Group || second.missing == Missing::Group {
                            // If our own group is missing too, it is our access that has gone.
                            let witness = read.with(Freshness::Since(first.asked));
                            self.scale_sets(&self.options.own_group, witness).await?;
                        }
                        let evidence = Evidence::NotFound {
                            fault: Arc::clone(&second.fault),
                            apart: second.answered - first.answered,
                        };
                        return absent(evidence, second.answered);
                    }
                },
            };
            sleep_until(ask_at).await;
            asking = read.with(Freshness::Since(ask_at));
        }
        Err(Error::NotShown(id.clone()))
    }
}

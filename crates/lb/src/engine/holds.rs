//! Backoff: which steps, and whose parts of them, have to wait after a setback.

use std::{collections::HashMap, sync::Arc, time::Duration};

use azure_ccm_arm::{Error, ResourceId};
use azure_ccm_vmset::PoolTarget;
use tokio::time::Instant;

use crate::Uid;

const AFTER_REFUSAL: (Duration, Duration) = (Duration::from_secs(2), Duration::from_mins(5));
const AFTER_FAULT: (Duration, Duration) = (Duration::from_millis(250), Duration::from_mins(1));
/// Faults in a row that users are not troubled with.
const QUIET_FAULTS: u32 = 3;
/// Writes in a row that may succeed and still leave something to write. One change of a Service takes up to three.
const REPEATS: u32 = 5;
/// A setback is remembered for this long after its step is no longer wanted, since a step can drop out of one plan.
const MEMORY: Duration = Duration::from_mins(1);

/// What makes two steps the same step.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Key(pub(super) Verb, pub(super) ResourceId);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Verb {
    Read,
    Put,
    PutPool,
    Batch,
    Delete,
    Members,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Party {
    /// The step as a whole.
    All,
    Service(Uid),
    Member(PoolTarget),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Setback {
    /// It may well work next time as it is.
    Fault,
    /// Azure refused it, in a batch with others.
    Refusal,
    /// Azure refused it by itself, or named it.
    OwnRefusal,
    /// It succeeded. If it is wanted again and again, Azure does not keep what we write.
    Repeat,
}

pub(super) struct Hold {
    pub(super) setback: Setback,
    pub(super) until: Instant,
    /// What users are told.
    pub(super) reason: Option<Arc<str>>,
    pub(super) count: u32,
    causes: Vec<Uid>,
    wanted_at: Instant,
    is_wanted: bool,
}

#[derive(Default)]
pub(super) struct Holds(HashMap<Key, HashMap<Party, Hold>>);

/// Whether sending the same again would get the same answer.
pub(super) fn is_refusal(error: &Error) -> bool {
    matches!(
        error,
        Error::Refused(_) | Error::Failed(_) | Error::Forbidden(_) | Error::NotFound { .. } | Error::Invalid(_)
    )
}

fn doubling((first, most): (Duration, Duration), count: u32) -> Duration {
    first.saturating_mul(2_u32.saturating_pow(count.saturating_sub(1))).min(most)
}

impl Hold {
    pub(super) fn is_on(&self) -> bool {
        self.until > Instant::now()
    }

    pub(super) fn is_brief(&self) -> bool {
        self.setback == Setback::Fault
            && self.count <= 2 * QUIET_FAULTS
            && self.until < Instant::now() + Duration::from_secs(10)
    }
}

impl Holds {
    /// Looks a hold up, and notes that its step is still wanted.
    pub(super) fn want(&mut self, key: &Key, party: &Party) -> Option<&Hold> {
        let hold = self.0.get_mut(key)?.get_mut(party)?;
        (hold.is_wanted, hold.wanted_at) = (true, Instant::now());
        Some(hold)
    }

    /// Forgets the holds of steps that the last plan did not want. Gives the time at which the next ends.
    pub(super) fn sweep(&mut self) -> Option<Instant> {
        let mut next = None;
        self.0.retain(|_, holds| {
            holds.retain(|_, hold| {
                let is_wanted = std::mem::take(&mut hold.is_wanted);
                if is_wanted && hold.until > hold.wanted_at {
                    next = Some(next.map_or(hold.until, |next: Instant| next.min(hold.until)));
                }
                is_wanted || (hold.setback != Setback::Repeat && hold.wanted_at.elapsed() < MEMORY)
            });
            !holds.is_empty()
        });
        next
    }

    fn record(&mut self, key: &Key, party: Party, setback: Setback, causes: &[Uid]) -> &mut Hold {
        let now = Instant::now();
        let new = || Hold {
            setback,
            until: now,
            reason: None,
            count: 0,
            causes: Vec::new(),
            wanted_at: now,
            is_wanted: false,
        };
        let hold = self.0.entry(key.clone()).or_default().entry(party).or_insert_with(new);
        if (hold.setback == Setback::Repeat) != (setback == Setback::Repeat) {
            *hold = new();
        }
        (hold.setback, hold.count, hold.causes, hold.wanted_at) = (setback, hold.count + 1, causes.to_vec(), now);
        hold
    }

    pub(super) fn refused(&mut self, key: &Key, party: Party, setback: Setback, reason: Arc<str>, causes: &[Uid]) {
        let hold = self.record(key, party, setback, causes);
        (hold.until, hold.reason) = (Instant::now() + doubling(AFTER_REFUSAL, hold.count), Some(reason));
    }

    pub(super) fn failed(&mut self, key: &Key, party: Party, error: &Error, reason: Arc<str>, causes: &[Uid]) {
        if is_refusal(error) {
            return self.refused(key, party, Setback::OwnRefusal, reason, causes);
        }
        let hold = self.record(key, party, Setback::Fault, causes);
        let wait = match error {
            Error::Changed(_) if hold.count == 1 => Duration::ZERO,
            // The budget knows when there is room again.
            Error::Throttled { .. } => error.min_wait().max(AFTER_FAULT.0),
            _ => error.min_wait().max(doubling(AFTER_FAULT, hold.count)),
        };
        let is_told = hold.count > QUIET_FAULTS || matches!(error, Error::SignIn(_)) || wait > Duration::from_secs(30);
        (hold.until, hold.reason) = (Instant::now() + wait, is_told.then_some(reason));
    }

    pub(super) fn succeeded(&mut self, key: &Key, party: Party, causes: &[Uid]) {
        let hold = self.record(key, party, Setback::Repeat, causes);
        if hold.count >= REPEATS {
            hold.until = Instant::now() + doubling(AFTER_REFUSAL, hold.count + 1 - REPEATS);
            hold.reason = Some(
                format!(
                    "{} keeps differing from what was written to it; look for another program that writes it",
                    key.1
                )
                .into(),
            );
        }
    }

    pub(super) fn clear(&mut self, key: &Key, party: &Party) -> bool {
        self.0.get_mut(key).and_then(|holds| holds.remove(party)).is_some()
    }

    /// A step is tried again at once when its inputs change. Faults have nothing to do with inputs.
    fn release(&mut self, is_concerned: impl Fn(&Key, &Party, &Hold) -> bool) {
        for (key, holds) in &mut self.0 {
            holds.retain(|party, hold| hold.setback == Setback::Fault || !is_concerned(key, party, hold));
        }
    }

    pub(super) fn release_service(&mut self, uid: &Uid) {
        self.release(|key, party, hold| match party {
            Party::Service(held) => held == uid,
            Party::All => key.0 == Verb::Batch || hold.causes.contains(uid),
            Party::Member(_) => false,
        });
    }

    pub(super) fn release_pools(&mut self) {
        self.release(|key, _, hold| {
            key.0 == Verb::PutPool || (key.0 == Verb::Batch && hold.setback == Setback::Repeat)
        });
    }

    pub(super) fn release_member(&mut self, target: &PoolTarget) -> bool {
        self.clear(&super::schedule::members_key(), &Party::Member(target.clone()))
    }
}

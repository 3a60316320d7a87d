//! Witnesses: VMs that should exist, whose GET shows that Azure is not answering 404 for everything.
//!
//! Any successful GET of a VM is a witness for free. Only when there has been none does the inventory ask for one, and
//! all VMs that are missing at that time share the request.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use azure_ccm_arm::{Kind, Name, ResourceId, compute::OrchestrationMode};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Error, Freshness, Inventory, ListRequest, Listing, Read, Result};

/// How many candidates are tried from each source. Several may have been deleted together with the VM in question.
const MAX_CANDIDATES: usize = 3;
/// How long a search that found no witness is not repeated.
const SEARCH_PAUSE: Duration = Duration::from_secs(4);

/// A successful GET of a VM.
#[derive(Clone, Debug)]
pub(crate) struct Witness {
    pub(crate) vm: ResourceId,
    pub(crate) asked: Instant,
}

/// How a search ended that gave no reason to distrust Azure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WitnessSearch {
    Answered,
    /// No VM is known that must exist.
    NoCandidate,
}

/// VMs that the same API serves, and about which Azure can be wrong all at once.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Scope {
    subscription: Option<Name>,
    kind: Option<Kind>,
}

impl Scope {
    fn of(vm: &ResourceId) -> Self {
        Self { subscription: vm.subscription(), kind: vm.kind() }
    }
}

/// When the last search without a witness ended, and how. Holding the lock makes the holder the only searcher.
type LastSearch = tokio::sync::Mutex<Option<(Instant, Result<WitnessSearch>)>>;

#[derive(Default)]
struct ScopeState {
    latest: Option<Witness>,
    /// VMs that Azure has shown lately, newest first.
    seen: VecDeque<ResourceId>,
    last_search: Arc<LastSearch>,
}

type LiveVms = Arc<dyn Fn() -> Vec<ResourceId> + Send + Sync>;

#[derive(Default)]
pub(crate) struct Witnesses {
    scopes: Mutex<BTreeMap<Scope, ScopeState>>,
    live_vms: Mutex<Option<LiveVms>>,
}

impl Witnesses {
    fn with_scope_of<T>(&self, vm: &ResourceId, use_state: impl FnOnce(&mut ScopeState) -> T) -> T {
        use_state(self.scopes.lock().entry(Scope::of(vm)).or_default())
    }

    pub(crate) fn latest_for(&self, vm: &ResourceId) -> Option<Witness> {
        self.with_scope_of(vm, |state| state.latest.clone())
    }

    pub(crate) fn note_answer(&self, vm: &ResourceId, asked: Instant) {
        self.note_listed(vm);
        self.accept_for(vm, Witness { vm: vm.clone(), asked });
    }

    pub(crate) fn note_listed(&self, vm: &ResourceId) {
        self.with_scope_of(vm, |state| {
            state.seen.retain(|seen| seen != vm);
            state.seen.truncate(MAX_CANDIDATES - 1);
            state.seen.push_front(vm.clone());
        });
    }

    fn accept_for(&self, vm: &ResourceId, witness: Witness) {
        self.with_scope_of(vm, |state| {
            if state.latest.as_ref().is_none_or(|latest| latest.asked <= witness.asked) {
                state.latest = Some(witness);
            }
        });
    }

    fn all_seen(&self) -> Vec<ResourceId> {
        self.scopes.lock().values().flat_map(|state| state.seen.iter().cloned()).collect()
    }

    fn live_vms(&self) -> Vec<ResourceId> {
        let source = self.live_vms.lock().clone();
        source.map(|source| source()).unwrap_or_default()
    }
}

impl Inventory {
    /// Tells the inventory how to learn which VMs are alive by evidence from outside Azure, such as those of Ready Nodes.
    /// While Azure shows none of them, a 404 for another VM of their kind and subscription proves nothing.
    pub fn set_live_vms(&self, live_vms: impl Fn() -> Vec<ResourceId> + Send + Sync + 'static) {
        *self.witnesses.live_vms.lock() = Some(Arc::new(live_vms));
    }

    /// Makes sure that a witness for `missing` has been asked for later than `after`. An error means that Azure's 404s
    /// cannot be trusted at present.
    pub(crate) async fn find_witness(&self, missing: &ResourceId, after: Instant, read: Read) -> Result<WitnessSearch> {
        let last_search = self.witnesses.with_scope_of(missing, |state| Arc::clone(&state.last_search));
        let mut last_search = last_search.lock().await;
        if self.witnesses.latest_for(missing).is_some_and(|witness| witness.asked > after) {
            return Ok(WitnessSearch::Answered);
        }
        if let Some((ended, outcome)) = &*last_search
            && ended.elapsed() < SEARCH_PAUSE
        {
            return outcome.clone();
        }
        let outcome = self.search(missing, read.with(Freshness::Since(Instant::now()))).await;
        if !matches!(outcome, Ok(WitnessSearch::Answered)) {
            *last_search = Some((Instant::now(), outcome.clone()));
        }
        outcome
    }

    /// Tries the cheapest candidates first, and VMs of another kind or subscription only if this one seems to have none.
    async fn search(&self, missing: &ResourceId, read: Read) -> Result<WitnessSearch> {
        let scope = Scope::of(missing);
        let is_alike = |vm: &ResourceId| Scope::of(vm) == scope;
        let seen = self.witnesses.all_seen().into_iter().filter(|vm| self.not_found.latest(vm).is_none());
        let (seen_alike, seen_others): (Vec<_>, Vec<_>) = seen.partition(is_alike);
        let seen_outcome = self.any_answers(missing, seen_alike, read).await;
        if matches!(seen_outcome, Ok(true)) {
            return Ok(WitnessSearch::Answered);
        }

        let (live_alike, live_others): (Vec<_>, Vec<_>) = self.witnesses.live_vms().into_iter().partition(is_alike);
        if !live_alike.is_empty() {
            return self.require_answer(missing, live_alike, read).await;
        }

        // A VM that could not be read may well exist, so other kinds must not speak for this one.
        seen_outcome?;

        let listed = self.list_alike(missing, read).await;
        if self.any_answers(missing, listed.vms, read).await? {
            return Ok(WitnessSearch::Answered);
        }
        if listed.should_have_vms {
            return Ok(WitnessSearch::NoCandidate);
        }

        if self.any_answers(missing, seen_others, read).await? {
            Ok(WitnessSearch::Answered)
        } else if live_others.is_empty() {
            Ok(WitnessSearch::NoCandidate)
        } else {
            self.require_answer(missing, live_others, read).await
        }
    }

    async fn require_answer(&self, missing: &ResourceId, live: Vec<ResourceId>, read: Read) -> Result<WitnessSearch> {
        if self.any_answers(missing, live, read).await? { Ok(WitnessSearch::Answered) } else { Err(Error::NoWitness) }
    }

    /// Reads a few of `candidates`, until one answers and so becomes the witness for `missing`. An error is given only
    /// if none answered.
    async fn any_answers(&self, missing: &ResourceId, mut candidates: Vec<ResourceId>, read: Read) -> Result<bool> {
        // Neighbours tend to be deleted together, and some VMs may be out of the identity's reach, so the picks are random.
        // Those that have answered 404 come last.
        fastrand::shuffle(&mut candidates);
        candidates.sort_by_cached_key(|vm| self.not_found.latest(vm));

        let mut outcome = Ok(false);
        for candidate in candidates.into_iter().take(MAX_CANDIDATES) {
            let asked = Instant::now();
            // Only a GET can speak for GETs, so a record from a list is never enough.
            if let Err(error) = self.find_vm(&candidate, read.with(Freshness::Since(asked)), |_| false).await {
                outcome = Err(error);
            }
            if let Some(witness) = self.witnesses.latest_for(&candidate).filter(|witness| witness.asked >= asked) {
                self.witnesses.accept_for(missing, witness);
                return Ok(true);
            }
        }
        outcome
    }

    /// Looks in the resource group of `missing` for other VMs of its resource type. A list that fails adds nothing.
    async fn list_alike(&self, missing: &ResourceId, read: Read) -> Listed {
        let mut listed = Listed::default();
        let Some(group) = missing.group() else { return listed };
        let mut listings = Vec::new();
        if missing.kind() == Some(Kind::VirtualMachineScaleSetVM) {
            for set in self.scale_sets(&group, read).await.unwrap_or_default().iter() {
                if set.mode == OrchestrationMode::Uniform && set.capacity.is_some_and(|capacity| capacity > 0) {
                    listed.should_have_vms = true;
                    listings.push(ListRequest::new(set.id.join("virtualMachines")).into());
                }
            }
        } else {
            listings.push(Listing::Group(group));
        }
        for listing in listings.iter().take(MAX_CANDIDATES) {
            let vms = self.list_vms(listing, read).await.unwrap_or_default();
            listed.vms.extend(vms.iter().map(|vm| vm.id.clone()).filter(|vm| vm != missing));
            if !listed.vms.is_empty() {
                listed.should_have_vms = true;
                break;
            }
        }
        listed
    }
}

/// What lists say about the VMs that are like a missing one.
#[derive(Default)]
struct Listed {
    vms: Vec<ResourceId>,
    /// Whether a list shows such a VM, or a scale set's capacity says that there is one.
    should_have_vms: bool,
}

//! Writes that are recorded in place of being sent.
//!
//! A network resource then reads as if its write had been carried out, so that a controller goes on to the steps that
//! depend on it. VMs and scale sets always read as they are, since Nodes are judged by them.

mod effects;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;

use self::effects::Placeholders;
use crate::{Call, Cause, Error, Fault, Kind, Missing, ResourceId, Result, client::parse, diff, route::Route};

/// How long an endless dry run remembers a write: long enough for the steps that follow the write, and shorter than
/// the interval at which controllers look for drift.
const WRITE_TTL: Duration = Duration::from_mins(2);

/// The combined effect of all writes of one resource.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Change {
    /// The resource as it is, if it exists.
    pub before: Option<Value>,
    /// The resource as it would be, unless it would be deleted.
    pub after: Option<Value>,
    /// The causes that the writes gave.
    pub causes: BTreeSet<Arc<Cause>>,
    written: Instant,
}

/// A record of the writes that a client did not send. Clones share it.
#[derive(Clone, Default)]
pub struct DryRun {
    state: Arc<Mutex<State>>,
    /// Set for an endless dry run, which runs beside another writer and so has to forget its writes.
    on_write: Option<fn()>,
}

#[derive(Default)]
struct State {
    changes: BTreeMap<ResourceId, Change>,
    unread: BTreeMap<ResourceId, Error>,
    placeholders: Placeholders,
}

impl DryRun {
    /// A dry run that can go on for days: it forgets each write after two minutes, and calls `on_write` for each.
    pub fn endless(on_write: fn()) -> Self {
        Self { state: Arc::default(), on_write: Some(on_write) }
    }

    /// Every resource that would be written.
    pub fn changes(&self) -> BTreeMap<ResourceId, Change> {
        self.state.lock().changes.clone()
    }

    /// The resources whose last read failed, with the error.
    pub fn unread(&self) -> BTreeMap<ResourceId, Error> {
        self.state.lock().unread.clone()
    }

    /// Whether `address` is a placeholder for one that Azure would choose.
    pub fn is_stand_in(address: IpAddr) -> bool {
        Placeholders::contains(address)
    }

    /// The answer to a read of `id`, if a recorded write decides it.
    pub(crate) fn answer(&self, id: &ResourceId) -> Option<Result<Value>> {
        let kind = id.kind()?;
        let document = if effects::is_machine(kind) {
            return None;
        } else if kind == Kind::BackendAddressPool {
            self.recorded(&id.parent()?)?.and_then(|load_balancer| effects::child(&load_balancer, id).cloned())
        } else {
            self.recorded(id)?
        };
        Some(document.ok_or_else(|| {
            let fault = Fault { status: 404, code: "ResourceNotFound".into(), ..Fault::default() };
            Error::NotFound { missing: Missing::Resource, fault: Arc::new(fault) }
        }))
    }

    /// The members of a collection that recorded writes decide. `None` is one that would be deleted.
    pub(crate) fn answers_within(&self, collection: &ResourceId) -> BTreeMap<ResourceId, Option<Value>> {
        if collection.kind().is_none_or(effects::is_machine) {
            return BTreeMap::new();
        }
        let state = self.current_state();
        let members = state.changes.iter().filter(|(id, _)| collection.join(id.name()) == **id);
        members.map(|(id, change)| (id.clone(), change.after.clone())).collect()
    }

    /// Keeps track of [`DryRun::unread`], and passes `outcome` on.
    pub(crate) fn note_read<T>(&self, path: ResourceId, outcome: Result<T>) -> Result<T> {
        // Nobody asks an endless dry run, and a list of a whole subscription is only a way to save requests.
        if self.on_write.is_some() || path.group().is_none() {
            return outcome;
        }
        let unread = &mut self.state.lock().unread;
        match &outcome {
            Err(error) if !matches!(error.missing(), Some(Missing::Resource | Missing::Group)) => {
                unread.insert(path, error.clone())
            }
            _ => unread.remove(&path),
        };
        outcome
    }

    /// Records and logs a write. `read` fetches a resource from Azure.
    pub(crate) async fn write(
        &self,
        route: &Route,
        body: &[u8],
        call: &Call,
        read: impl AsyncFnOnce(ResourceId) -> Result<Value>,
    ) -> Result<()> {
        let id = effects::written_resource(route);
        let before = match self.recorded(&id) {
            Some(recorded) => recorded,
            None => match self.note_read(id.clone(), read(id.clone()).await) {
                Err(error) if error.missing() == Some(Missing::Resource) => None,
                outcome => Some(outcome?),
            },
        };
        let body = if body.is_empty() { Value::Null } else { parse(body)? };
        let mut after = effects::apply(route, before.as_ref(), body);

        let mut state = self.state.lock();
        if let Some(document) = &mut after {
            effects::add_azures_fields(&id, document, &mut state.placeholders);
        }
        let fields = after
            .as_ref()
            .map(|after| diff::summary(&before.as_ref().unwrap_or(&Value::Null).to_string(), &after.to_string()));
        let written = Instant::now();
        let change =
            state.changes.entry(id).or_insert(Change { before, after: None, causes: BTreeSet::new(), written });
        change.after = after;
        change.written = written;
        change.causes.extend(call.cause.clone());
        drop(state);

        let cause = call.cause.as_deref().map(ToString::to_string);
        let path = route.path.as_str();
        tracing::info!(target: "audit", method = %route.method, path, cause, fields, "Would write to Azure");
        if let Some(on_write) = self.on_write {
            on_write();
        }
        Ok(())
    }

    /// `None` if no write of `id` is recorded, and `Some(None)` if its deletion is.
    fn recorded(&self, id: &ResourceId) -> Option<Option<Value>> {
        self.current_state().changes.get(id).map(|change| change.after.clone())
    }

    fn current_state(&self) -> parking_lot::MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if self.on_write.is_some() {
            state.changes.retain(|_, change| change.written.elapsed() < WRITE_TTL);
        }
        state
    }
}

impl std::fmt::Debug for DryRun {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("DryRun").finish_non_exhaustive()
    }
}

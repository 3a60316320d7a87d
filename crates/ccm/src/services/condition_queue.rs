//! Writes the conditions that no patch of a finalizer or an address carries. One goes at a time, and slowly, so that those
//! patches keep the client's rate limit to themselves.

use std::{collections::HashMap, future::pending, time::Duration};

use azure_ccm_backoff::Backoff;
use azure_ccm_component::{
    clients::{describe, status_of},
    clock,
    watch::{Changes, Entry, Index, ObjectKey},
};
use azure_ccm_lb::{ReconcileResult, Uid};
use k8s_openapi::api::core::v1 as core;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};

use super::{conditions::Conditions, views::ServiceView};

const GAP: Duration = Duration::from_millis(200);
/// The wait before a patch is repeated: after a failure, and after a success that the watch does not show.
const RETRIES: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_mins(5));

pub(super) struct ConditionQueue {
    client: Client,
    services: Index<ServiceView>,
    changes: Changes,
    wanted: HashMap<Uid, Wanted>,
    /// The Services whose conditions are not the wanted ones.
    outdated: HashMap<Uid, Outdated>,
    sending: JoinSet<()>,
    not_before: Instant,
}

struct Wanted {
    key: ObjectKey,
    conditions: Conditions,
}

struct Outdated {
    since: Instant,
    delay: Duration,
    attempts: u32,
    retry_at: Instant,
}

impl Outdated {
    fn due(&self) -> Instant {
        self.retry_at.max(self.since + self.delay)
    }
}

impl ConditionQueue {
    pub(super) async fn new(client: Client, services: Index<ServiceView>) -> Self {
        Self {
            client,
            changes: services.subscribe().await,
            services,
            wanted: HashMap::new(),
            outdated: HashMap::new(),
            sending: JoinSet::new(),
            not_before: Instant::now(),
        }
    }

    pub(super) fn update(&mut self, result: &ReconcileResult) {
        for status in &result.changed {
            let uid = &status.service.uid;
            if let Some(conditions) = Conditions::wanted(status) {
                self.wanted.insert(uid.clone(), Wanted { key: status.service.key().into(), conditions });
                self.compare(uid);
            }
        }
        for uid in &result.removed {
            self.wanted.remove(uid);
            self.outdated.remove(uid);
        }
    }

    /// The entries of `status.conditions` for a patch of this Service.
    pub(super) fn patch_entries(&self, view: &ServiceView) -> Vec<Value> {
        match self.wanted.get(&view.uid) {
            Some(wanted) => wanted.conditions.patch_entries(&view.conditions, clock::now()),
            None => Vec::new(),
        }
    }

    /// Follows the watch, and sends what is due if `may_send`. It never ends, and loses nothing if it is cancelled.
    pub(super) async fn run(&mut self, may_send: bool) {
        loop {
            let next = if may_send && self.sending.is_empty() { self.next_due() } else { None };
            tokio::select! {
                keys = self.changes.next() => {
                    let views: Vec<_> = keys.iter().filter_map(|key| self.services.get(key)).collect();
                    views.iter().for_each(|view| self.compare(&view.uid));
                }
                Some(_) = self.sending.join_next() => self.not_before = Instant::now() + GAP,
                () = when_due(next) => self.send_next(),
            }
        }
    }

    /// The Service as the watch shows it, while its status is ours to write.
    fn current(&self, uid: &Uid) -> Option<Entry<ServiceView>> {
        let entry = self.services.entry(&self.wanted.get(uid)?.key)?;
        let is_ours = entry.view.uid == *uid && entry.view.service.is_some() && !entry.view.has_class;
        is_ours.then_some(entry)
    }

    fn compare(&mut self, uid: &Uid) {
        let delay = self.current(uid).and_then(|entry| self.wanted.get(uid)?.conditions.delay(&entry.view.conditions));
        let Some(delay) = delay else {
            self.outdated.remove(uid);
            return;
        };
        let now = Instant::now();
        let outdated = self.outdated.entry(uid.clone());
        let outdated = outdated.or_insert(Outdated { since: now, delay, attempts: 0, retry_at: now });
        // Another kind of difference has its whole delay, in which an address patch may yet carry it.
        if outdated.delay != delay {
            outdated.since = now;
            outdated.delay = delay;
        }
    }

    fn next_due(&self) -> Option<Instant> {
        Some(self.outdated.values().map(Outdated::due).min()?.max(self.not_before))
    }

    /// Failures go first: after a takeover, every Service is waiting for its first conditions.
    fn send_next(&mut self) {
        let now = Instant::now();
        let is_well = |uid: &Uid| self.wanted.get(uid).is_none_or(|wanted| wanted.conditions.degraded().is_none());
        let due = self.outdated.iter().filter(|(_, outdated)| outdated.due() <= now);
        let Some((uid, _)) = due.min_by_key(|(uid, outdated)| (is_well(uid), outdated.due(), *uid)) else { return };
        let uid = uid.clone();
        self.compare(&uid);
        let entry = self.current(&uid);
        let Some(outdated) = self.outdated.get_mut(&uid) else { return };
        outdated.attempts += 1;
        outdated.retry_at = now + RETRIES.delay(outdated.attempts);
        let Some(entry) = entry else { return };
        let Some(service) = entry.view.service.clone() else { return };

        // With the version, the patch cannot undo the conditions of a later one, nor follow the removal of the finalizer.
        let body = json!({
            "metadata": {"uid": uid, "resourceVersion": entry.version},
            "status": {"conditions": self.patch_entries(&entry.view)},
        });
        let api = Api::<core::Service>::namespaced(self.client.clone(), &service.namespace);
        self.sending.spawn(async move {
            if let Err(error) = api.patch_status(&service.name, &PatchParams::default(), &Patch::Strategic(body)).await
                && !matches!(status_of(&error), Some(404 | 409))
            {
                tracing::warn!(service = service.key(), error = describe(&error), "Cannot update the conditions");
            }
        });
    }
}

async fn when_due(due: Option<Instant>) {
    match due {
        Some(due) => sleep_until(due).await,
        None => pending().await,
    }
}

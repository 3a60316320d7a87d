//! The task that writes a recorder's events to the API server.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{
    Api, Client,
    api::{ObjectMeta, Patch, PatchParams, PostParams},
};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};

use super::queue::{Content, ObjectQueue, Series, Severity};
use crate::clients::{describe, status_of};

/// Beyond this many objects, those with nothing to write are forgotten; a repeat then makes a new Event.
const MAX_IDLE_OBJECTS: usize = 2048;
/// Beyond this many objects that wait, events of further objects are only logged.
const MAX_OBJECTS: usize = 8192;
/// The API server deletes an Event after an hour.
const SERIES_TTL: Duration = Duration::from_mins(50);
const SWEEP_PERIOD: Duration = Duration::from_mins(5);

/// The object that an event is about.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectRef {
    /// The object's kind, which is of the core group.
    pub kind: &'static str,
    /// The object's namespace, if its kind has one.
    pub namespace: Option<String>,
    /// The object's name.
    pub name: String,
    /// The object's UID, by which `kubectl describe` finds its events.
    pub uid: String,
}

pub(super) struct Occurrence {
    pub(super) object: Arc<ObjectRef>,
    pub(super) content: Content,
    pub(super) time: Timestamp,
}

pub(super) struct Writer {
    client: Client,
    source: &'static str,
    queues: HashMap<Arc<ObjectRef>, ObjectQueue>,
    /// Each object that has something to write, by [`ObjectQueue::due_at`].
    schedule: BTreeSet<(Instant, Arc<ObjectRef>)>,
    swept: Instant,
}

impl Writer {
    pub(super) fn new(client: Client, source: &'static str) -> Self {
        Self { client, source, queues: HashMap::new(), schedule: BTreeSet::new(), swept: Instant::now() }
    }

    /// Ends once the channel is closed and nothing waits.
    pub(super) async fn run(mut self, mut occurrences: mpsc::Receiver<Occurrence>) {
        loop {
            let due = self.schedule.first().map(|(due, _)| *due);
            tokio::select! {
                biased;
                Some(occurrence) = occurrences.recv() => self.enqueue(occurrence),
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => self.write_next().await,
                else => return,
            }
        }
    }

    fn enqueue(&mut self, Occurrence { object, content, time }: Occurrence) {
        let now = Instant::now();
        self.forget_idle_objects(now);
        if self.queues.len() >= MAX_OBJECTS && !self.queues.contains_key(&object) {
            return tracing::debug!("Too many objects have events waiting, and one event is only logged");
        }
        let queue = self.queues.entry(Arc::clone(&object)).or_insert_with(|| ObjectQueue::new(now));
        if let Some(due) = queue.due_at() {
            self.schedule.remove(&(due, Arc::clone(&object)));
        }
        queue.push(content, time);
        self.schedule.extend(queue.due_at().map(|due| (due, object)));
    }

    fn forget_idle_objects(&mut self, now: Instant) {
        let is_crowded = self.queues.len() - self.schedule.len() >= MAX_IDLE_OBJECTS;
        if is_crowded || now >= self.swept + SWEEP_PERIOD {
            let ttl = if is_crowded { Duration::ZERO } else { SERIES_TTL };
            self.queues.retain(|_, queue| !queue.is_idle_for(ttl, now));
            self.swept = now;
        }
    }

    async fn write_next(&mut self) {
        let Some((_, object)) = self.schedule.pop_first() else { return };
        let Some(queue) = self.queues.get_mut(&object) else { return };
        let Some(series) = queue.next() else { return };
        let reason = series.content.reason;
        match write(&self.client, self.source, &object, series).await {
            Ok(()) => queue.written(Instant::now()),
            Err(error) => {
                let is_transient = matches!(status_of(&error), None | Some(401 | 408 | 429 | 500..));
                if queue.failed(is_transient, Instant::now()) {
                    tracing::debug!(error = describe(&error), reason, "Cannot record an event yet");
                } else {
                    tracing::warn!(error = describe(&error), reason, "Cannot record an event");
                }
            }
        }
        self.schedule.extend(queue.due_at().map(|due| (due, object)));
    }
}

/// Creates the series' Event, or brings it up to date.
async fn write(client: &Client, source: &str, object: &ObjectRef, series: &Series) -> kube::Result<()> {
    let events = Api::<Event>::namespaced(client.clone(), object.namespace.as_deref().unwrap_or("default"));
    let prefix: String = object.name.chars().take(200).collect();
    let name = format!("{}.{:x}", prefix.trim_end_matches(['.', '-']), series.id);
    let update = async || {
        let patch = Patch::Merge(serde_json::json!({"count": series.count, "lastTimestamp": Time(series.last)}));
        events.patch(&name, &PatchParams::default(), &patch).await.map(drop)
    };
    if series.exists {
        match update().await {
            Err(error) if status_of(&error) == Some(404) => {}
            outcome => return outcome,
        }
    }
    match events.create(&PostParams::default(), &new_event(&name, source, object, series)).await {
        // An earlier attempt succeeded, and its answer was lost.
        Err(error) if status_of(&error) == Some(409) => update().await,
        outcome => outcome.map(drop),
    }
}

fn new_event(name: &str, source: &str, object: &ObjectRef, series: &Series) -> Event {
    let severity = match series.content.severity {
        Severity::Normal => "Normal",
        Severity::Warning => "Warning",
    };
    Event {
        metadata: ObjectMeta { name: Some(name.into()), ..Default::default() },
        involved_object: ObjectReference {
            api_version: Some("v1".into()),
            kind: Some(object.kind.into()),
            namespace: object.namespace.clone(),
            name: Some(object.name.clone()),
            uid: Some(object.uid.clone()),
            ..Default::default()
        },
        type_: Some(severity.into()),
        reason: Some(series.content.reason.into()),
        message: Some(series.content.message.to_string()),
        source: Some(EventSource { component: Some(source.into()), host: None }),
        reporting_component: Some(source.into()),
        first_timestamp: Some(Time(series.first)),
        last_timestamp: Some(Time(series.last)),
        count: Some(series.count),
        ..Default::default()
    }
}

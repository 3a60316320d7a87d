//! Events in the core group, which is the one that upstream's role grants.

use std::{collections::HashMap, time::Duration};

use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{
    Api, Client,
    api::{ObjectMeta, Patch, PatchParams, PostParams},
};
use tokio::{sync::mpsc, time::Instant};

use crate::{
    clients::{describe, status_of},
    clock,
};

const QUEUE: usize = 4096;
/// A repeat sooner than this is only counted.
const MIN_INTERVAL: Duration = Duration::from_secs(30);
/// The API server forgets events after an hour.
const MEMORY: Duration = Duration::from_mins(50);

/// The object that an event is about.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ObjectRef {
    /// Its kind, of the core group.
    pub kind: &'static str,
    /// Its namespace, if it has one.
    pub namespace: Option<String>,
    /// Its name.
    pub name: String,
    /// Its UID.
    pub uid: String,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Note {
    subject: ObjectRef,
    severity: &'static str,
    reason: &'static str,
    message: String,
}

struct Series {
    name: String,
    count: i32,
    written: Instant,
}

/// Records events without ever holding up its caller. Each is logged too.
#[derive(Clone, Debug)]
pub struct Recorder(mpsc::Sender<Note>);

impl Recorder {
    /// A recorder whose events name `source`. Its task ends once every clone is dropped.
    pub fn new(client: Client, source: &'static str) -> Self {
        let (sender, notes) = mpsc::channel(QUEUE);
        tokio::spawn(write_all(client, source, notes));
        Self(sender)
    }

    /// Something has gone as it should.
    pub fn normal(&self, subject: ObjectRef, reason: &'static str, message: impl ToString) {
        self.record(subject, "Normal", reason, &message.to_string());
    }

    /// Something needs attention.
    pub fn warning(&self, subject: ObjectRef, reason: &'static str, message: impl ToString) {
        self.record(subject, "Warning", reason, &message.to_string());
    }

    fn record(&self, subject: ObjectRef, severity: &'static str, reason: &'static str, message: &str) {
        let message: String = message.chars().take(1000).map(|c| if c.is_control() { ' ' } else { c }).collect();
        let ObjectRef { kind, namespace, name, .. } = &subject;
        if severity == "Warning" {
            tracing::warn!(kind, namespace, name, reason, "{message}");
        } else {
            tracing::info!(kind, namespace, name, reason, "{message}");
        }
        if self.0.try_send(Note { subject, severity, reason, message }).is_err() {
            tracing::debug!("The queue of events is full, and one is only logged");
        }
    }
}

async fn write_all(client: Client, source: &'static str, mut notes: mpsc::Receiver<Note>) {
    let mut recent = HashMap::<Note, Series>::new();
    let mut swept = Instant::now();
    while let Some(note) = notes.recv().await {
        if swept.elapsed() > MEMORY / 10 {
            recent.retain(|_, series| series.written.elapsed() < MEMORY);
            swept = Instant::now();
        }
        if recent.len() >= QUEUE {
            recent.retain(|_, series| series.written.elapsed() < MIN_INTERVAL && fastrand::bool());
        }
        let mut series = recent.remove(&note).filter(|series| series.written.elapsed() < MEMORY);
        series.iter_mut().for_each(|series| series.count += 1);
        let outcome = match series {
            Some(series) if series.written.elapsed() < MIN_INTERVAL => Ok(series),
            series => write(&client, source, &note, series).await,
        };
        match outcome {
            Ok(series) => drop(recent.insert(note, series)),
            Err(error) => tracing::warn!(error = describe(&error), reason = note.reason, "Cannot record an event"),
        }
    }
}

async fn write(client: &Client, source: &str, note: &Note, series: Option<Series>) -> kube::Result<Series> {
    let ObjectRef { kind, namespace, name, uid } = note.subject.clone();
    let events = Api::<Event>::namespaced(client.clone(), namespace.as_deref().unwrap_or("default"));
    let now = Time(clock::now());
    if let Some(series) = series {
        let patch = Patch::Merge(serde_json::json!({"count": series.count, "lastTimestamp": now}));
        match events.patch(&series.name, &PatchParams::default(), &patch).await {
            Err(error) if status_of(&error) == Some(404) => {}
            outcome => return outcome.map(|_| Series { written: Instant::now(), ..series }),
        }
    }
    let stem: String = name.chars().take(200).collect();
    let event_name = format!("{}.{:x}", stem.trim_end_matches(['.', '-']), now.0.as_nanosecond());
    let about = ObjectReference {
        api_version: Some("v1".into()),
        kind: Some(kind.into()),
        namespace,
        name: Some(name),
        uid: Some(uid),
        ..Default::default()
    };
    let event = Event {
        metadata: ObjectMeta { name: Some(event_name.clone()), ..Default::default() },
        involved_object: about,
        type_: Some(note.severity.into()),
        reason: Some(note.reason.into()),
        message: Some(note.message.clone()),
        source: Some(EventSource { component: Some(source.into()), host: None }),
        reporting_component: Some(source.into()),
        first_timestamp: Some(now.clone()),
        last_timestamp: Some(now),
        count: Some(1),
        ..Default::default()
    };
    events.create(&PostParams::default(), &event).await?;
    Ok(Series { name: event_name, count: 1, written: Instant::now() })
}

//! Events in the core group, which is the one that upstream's role grants.

mod queue;
mod writer;

use std::sync::Arc;

use kube::Client;
use tokio::sync::mpsc;

pub use self::writer::ObjectRef;
use self::{
    queue::{Content, Severity},
    writer::{Occurrence, Writer},
};
use crate::clock;

/// Events that can be recorded while one write is under way.
const CHANNEL_SIZE: usize = 8192;
const MAX_MESSAGE_LENGTH: usize = 1000;

/// Records events without ever holding up its caller. Each is logged too.
#[derive(Clone, Debug)]
pub struct Recorder(mpsc::Sender<Occurrence>);

impl Recorder {
    /// A recorder whose events name `source`. Its task ends once every clone is dropped and every event is written.
    pub fn new(client: Client, source: &'static str) -> Self {
        let (sender, occurrences) = mpsc::channel(CHANNEL_SIZE);
        tokio::spawn(Writer::new(client, source).run(occurrences));
        Self(sender)
    }

    /// Records that something has gone as it should.
    pub fn normal(&self, object: ObjectRef, reason: &'static str, message: impl ToString) {
        self.record(object, Severity::Normal, reason, &message.to_string());
    }

    /// Records that something needs attention.
    pub fn warning(&self, object: ObjectRef, reason: &'static str, message: impl ToString) {
        self.record(object, Severity::Warning, reason, &message.to_string());
    }

    fn record(&self, object: ObjectRef, severity: Severity, reason: &'static str, message: &str) {
        // A message can quote a user's text, which must not forge a log line.
        let printable = |character: char| if character.is_control() { ' ' } else { character };
        let message: String = message.chars().take(MAX_MESSAGE_LENGTH).map(printable).collect();
        let ObjectRef { kind, namespace, name, .. } = &object;
        match severity {
            Severity::Normal => tracing::info!(kind, namespace, name, reason, "{message}"),
            Severity::Warning => tracing::warn!(kind, namespace, name, reason, "{message}"),
        }
        let content = Content { severity, reason, message: message.into() };
        if self.0.try_send(Occurrence { object: Arc::new(object), content, time: clock::now() }).is_err() {
            tracing::debug!("The queue of events is full, and one is only logged");
        }
    }
}

//! Scheduled Events: Azure's notice of maintenance, evictions and deletions.

use std::{fmt, time::SystemTime};

use serde::Deserialize;

use crate::Error;

/// Something that Azure is about to do to some VMs. Each VM is told of the events of its whole placement group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScheduledEvent {
    /// The id by which the event is acknowledged.
    pub id: String,
    /// What will happen.
    pub kind: EventKind,
    /// The resource names of the affected VMs, which need not be their host names.
    pub vms: Vec<String>,
    /// Whether the event has begun.
    pub has_started: bool,
    /// The earliest time at which the event begins unless it is acknowledged. `None` if it may begin at any moment.
    pub not_before: Option<SystemTime>,
    /// Whether a user asked for the event, rather than the platform.
    pub is_user_initiated: bool,
}

/// The `EventType` of an event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// The VM pauses for some seconds, and keeps its memory and connections.
    Freeze,
    /// The VM restarts.
    Reboot,
    /// The VM moves to another host.
    Redeploy,
    /// A Spot VM is evicted.
    Preempt,
    /// The VM is deleted from its scale set.
    Terminate,
    /// A type that Azure has added since, by its name.
    Other(String),
}

impl ScheduledEvent {
    /// Reads the answer of `/metadata/scheduledevents`.
    ///
    /// An answer is understood whole or not at all. Leaving out an unreadable event would look as if that event had ended.
    pub fn parse_all(answer: &[u8]) -> Result<Vec<Self>, Error> {
        let document: Document = serde_json::from_slice(answer).map_err(Error::Malformed)?;
        document.events.into_iter().map(Self::try_from).collect()
    }

    /// Whether the event is for the VM of this resource name.
    pub fn affects(&self, vm_name: &str) -> bool {
        self.vms.iter().any(|name| name.eq_ignore_ascii_case(vm_name))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Document {
    events: Vec<Event>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Event {
    event_id: String,
    event_type: String,
    resources: Vec<String>,
    event_status: Option<String>,
    not_before: Option<String>,
    event_source: Option<String>,
}

impl TryFrom<Event> for ScheduledEvent {
    type Error = Error;

    fn try_from(event: Event) -> Result<Self, Error> {
        let kind = EventKind::from(event.event_type);
        let has_started = event.event_status.is_some_and(|status| status.eq_ignore_ascii_case("Started"));
        let not_before = match event.not_before.as_deref().unwrap_or_default() {
            "" => None,
            text => match httpdate::parse_http_date(text) {
                Ok(time) => Some(time),
                // These are acted on at once, so their time does not matter.
                Err(_) if has_started || kind == EventKind::Preempt => None,
                Err(_) => return Err(Error::Partial("NotBefore")),
            },
        };
        Ok(Self {
            id: event.event_id,
            kind,
            vms: event.resources,
            has_started,
            not_before,
            is_user_initiated: event.event_source.is_some_and(|source| source.eq_ignore_ascii_case("User")),
        })
    }
}

impl From<String> for EventKind {
    fn from(name: String) -> Self {
        let known = [Self::Freeze, Self::Reboot, Self::Redeploy, Self::Preempt, Self::Terminate];
        known.into_iter().find(|kind| kind.to_string().eq_ignore_ascii_case(&name)).unwrap_or(Self::Other(name))
    }
}

impl fmt::Display for EventKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Freeze => "Freeze",
            Self::Reboot => "Reboot",
            Self::Redeploy => "Redeploy",
            Self::Preempt => "Preempt",
            Self::Terminate => "Terminate",
            Self::Other(name) => name,
        })
    }
}

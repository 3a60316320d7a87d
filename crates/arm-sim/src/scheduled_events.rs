//! Scheduled Events, as Azure's documentation describes them. No recording shows this service.
//!
//! Every VM is told of every event, as if all were in one placement group. An event changes no VM: the test does that.

use std::time::{Duration, SystemTime};

use http::Method;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    Call, Sim, State, Vm,
    answer::Answer,
    json::{items, text},
};

/// Who asked for an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventSource {
    /// Azure, for maintenance or an eviction.
    Platform,
    /// A user, who is waiting for a restart, a redeploy or a deletion.
    User,
}

#[derive(Default)]
pub(crate) struct ScheduledEvents {
    events: Vec<Event>,
    incarnation: u64,
}

struct Event {
    id: String,
    event_type: String,
    source: EventSource,
    vm_names: Vec<Value>,
    not_before: SystemTime,
    starts_at: Instant,
    has_started: bool,
    is_acknowledged: bool,
}

impl Sim {
    /// Announces an event such as `Preempt` or `Reboot`, and returns its id. It starts after `notice`, or when a VM
    /// acknowledges it.
    pub fn schedule_event(&self, event_type: &str, source: EventSource, vms: &[&Vm], notice: Duration) -> String {
        let mut state = self.state.lock();
        let vm_names = vms.iter().filter_map(|vm| Some(state.store.get(&vm.id)?["name"].clone())).collect();
        let scheduled = &mut state.scheduled_events;
        scheduled.incarnation += 1;
        let id = format!("00000000-0000-0000-0000-{:012}", scheduled.incarnation);
        scheduled.events.push(Event {
            id: id.clone(),
            event_type: event_type.into(),
            source,
            vm_names,
            not_before: SystemTime::now() + notice,
            starts_at: Instant::now() + notice,
            has_started: false,
            is_acknowledged: false,
        });
        id
    }

    /// Removes an event, as Azure does when one is over or cancelled.
    pub fn end_event(&self, id: &str) {
        let scheduled = &mut self.state.lock().scheduled_events;
        scheduled.events.retain(|event| event.id != id);
        scheduled.incarnation += 1;
    }

    /// Whether some VM has acknowledged an event.
    pub fn is_event_acknowledged(&self, id: &str) -> bool {
        self.state.lock().scheduled_events.events.iter().any(|event| event.id == id && event.is_acknowledged)
    }

    /// The document that a VM would be served now.
    pub fn scheduled_events(&self) -> Value {
        self.state.lock().scheduled_events.document()
    }
}

impl State {
    pub(crate) fn answer_scheduled_events(&mut self, call: &Call) -> Answer {
        let scheduled = &mut self.scheduled_events;
        if call.method == Method::GET {
            return Answer::json(200, &scheduled.document());
        }
        let ids: Vec<_> = items(&call.body["StartRequests"]).iter().map(|request| text(&request["EventId"])).collect();
        if ids.is_empty() || !ids.iter().all(|id| scheduled.events.iter().any(|event| event.id == *id)) {
            return Answer::json(400, &json!({"error": "Bad request."}));
        }
        for event in scheduled.events.iter_mut().filter(|event| ids.contains(&event.id.as_str())) {
            event.is_acknowledged = true;
        }
        Answer::empty(200)
    }
}

impl ScheduledEvents {
    fn document(&mut self) -> Value {
        for event in &mut self.events {
            if !event.has_started && (event.is_acknowledged || event.starts_at <= Instant::now()) {
                event.has_started = true;
                self.incarnation += 1;
            }
        }
        let events: Value = self.events.iter().map(Event::to_json).collect();
        json!({"DocumentIncarnation": self.incarnation, "Events": events})
    }
}

impl Event {
    fn to_json(&self) -> Value {
        json!({
            "EventId": self.id,
            "EventType": self.event_type,
            "ResourceType": "VirtualMachine",
            "Resources": self.vm_names,
            "EventStatus": if self.has_started { "Started" } else { "Scheduled" },
            "NotBefore": if self.has_started { String::new() } else { httpdate::fmt_http_date(self.not_before) },
            "Description": "",
            "EventSource": format!("{:?}", self.source),
            "DurationInSeconds": -1,
        })
    }
}

//! What a VM's Scheduled Events mean for its Node. Nothing here does I/O or reads a clock.

use std::time::{Duration, SystemTime};

use azure_ccm_component::node::DRAINING_TAINT;
use azure_ccm_imds::{EventKind, ScheduledEvent};
use k8s_openapi::api::core::v1::Taint;

/// The values of the taint that mark it as set for an event. With any other value it is an operator's, and stays.
const OWN_TAINT_VALUES: [&str; 4] = ["Preempt", "Terminate", "Reboot", "Redeploy"];
const TAINT_EFFECT: &str = "NoSchedule";
const MAX_DESCRIPTION_CHARS: usize = 1000;

/// The user's choices.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Policy {
    /// How long the Node should drain before its VM stops.
    pub(crate) drain_time: Duration,
    /// Whether events that someone is waiting for are started early.
    pub(crate) acknowledges: bool,
}

impl Policy {
    /// Whether this event is acknowledged once the Node has drained.
    ///
    /// Acknowledging starts an event on every VM that it names. And the platform's own maintenance may be days away or be
    /// cancelled, so nothing is gained by starting that early.
    pub(super) fn will_acknowledge(self, event: &ScheduledEvent) -> bool {
        let is_awaited = match event.kind {
            EventKind::Terminate => true,
            EventKind::Reboot | EventKind::Redeploy => event.is_user_initiated,
            EventKind::Preempt | EventKind::Freeze | EventKind::Other(_) => false,
        };
        self.acknowledges && is_awaited && !event.has_started && event.vms.len() == 1
    }

    fn drains_for(self, event: &ScheduledEvent, now: SystemTime) -> bool {
        match event.kind {
            EventKind::Preempt => true,
            EventKind::Terminate | EventKind::Reboot | EventKind::Redeploy => {
                let is_near = event.not_before.is_none_or(|time| time <= now + self.drain_time);
                event.has_started || is_near || self.will_acknowledge(event)
            }
            // A freeze keeps connections, and is shown as started for minutes although it lasts seconds.
            EventKind::Freeze | EventKind::Other(_) => false,
        }
    }
}

/// What the Node should show. The default is that of a VM with no events.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Notice {
    /// The message of the `VMEventScheduled` condition, if that is to be true.
    pub(super) description: Option<String>,
    /// The kind of event that the Node is draining for.
    pub(super) drains_for: Option<EventKind>,
}

impl Notice {
    /// `events` are those that name this VM.
    pub(super) fn new(events: &[ScheduledEvent], policy: Policy, now: SystemTime) -> Self {
        if events.is_empty() {
            return Self::default();
        }
        let descriptions: Vec<_> = events.iter().map(describe).collect();
        Self {
            description: Some(descriptions.join("; ").chars().take(MAX_DESCRIPTION_CHARS).collect()),
            drains_for: events.iter().find(|event| policy.drains_for(event, now)).map(|event| event.kind.clone()),
        }
    }

    /// The taints that a Node with `taints` should have.
    pub(crate) fn apply_to(&self, taints: &[Taint]) -> Vec<Taint> {
        let mut taints = taints.to_vec();
        match &self.drains_for {
            None => taints.retain(|taint| !is_own_taint(taint)),
            // The API server allows one taint for each key and effect.
            Some(_) if taints.iter().any(|taint| taint.key == DRAINING_TAINT && taint.effect == TAINT_EFFECT) => {}
            Some(kind) => taints.push(Taint {
                key: DRAINING_TAINT.into(),
                value: Some(kind.to_string()),
                effect: TAINT_EFFECT.into(),
                time_added: None,
            }),
        }
        taints
    }
}

pub(super) fn is_own_taint(taint: &Taint) -> bool {
    taint.key == DRAINING_TAINT && taint.value.as_deref().is_some_and(|value| OWN_TAINT_VALUES.contains(&value))
}

fn describe(event: &ScheduledEvent) -> String {
    let ScheduledEvent { kind, id, .. } = event;
    match event.not_before {
        _ if event.has_started => format!("{kind} Started, EventId {id}"),
        Some(time) => format!("{kind} Scheduled: {}, EventId {id}", httpdate::fmt_http_date(time)),
        None => format!("{kind} Scheduled, EventId {id}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: SystemTime = SystemTime::UNIX_EPOCH;
    const POLICY: Policy = Policy { drain_time: Duration::from_mins(1), acknowledges: false };

    fn event(kind: &str, seconds_ahead: u64) -> ScheduledEvent {
        ScheduledEvent {
            id: "id".into(),
            kind: kind.to_owned().into(),
            vms: vec!["vm".into()],
            has_started: false,
            not_before: Some(NOW + Duration::from_secs(seconds_ahead)),
            is_user_initiated: false,
        }
    }

    fn drains(event: ScheduledEvent, policy: Policy) -> bool {
        let notice = Notice::new(&[event], policy, NOW);
        assert!(notice.description.is_some());
        notice.drains_for.is_some()
    }

    #[test]
    fn an_eviction_drains_at_once_a_freeze_never_and_the_rest_shortly_before() {
        assert!(drains(event("Preempt", 900), POLICY));
        for kind in ["Reboot", "Redeploy", "Terminate"] {
            assert!(!drains(event(kind, 61), POLICY), "{kind}");
            assert!(drains(event(kind, 60), POLICY), "{kind}");
            assert!(drains(ScheduledEvent { has_started: true, ..event(kind, 900) }, POLICY), "{kind}");
        }
        for kind in ["Freeze", "SomethingNew"] {
            assert!(!drains(ScheduledEvent { has_started: true, ..event(kind, 0) }, POLICY), "{kind}");
        }
    }

    #[test]
    fn only_an_awaited_event_of_this_vm_alone_is_acknowledged() {
        let policy = Policy { acknowledges: true, ..POLICY };
        let restart = ScheduledEvent { is_user_initiated: true, ..event("Reboot", 900) };
        assert!(policy.will_acknowledge(&restart));
        assert!(drains(restart.clone(), policy));
        assert!(policy.will_acknowledge(&event("Terminate", 300)));

        assert!(!POLICY.will_acknowledge(&restart));
        assert!(!policy.will_acknowledge(&ScheduledEvent { vms: vec!["vm".into(), "other".into()], ..restart }));
        assert!(!policy.will_acknowledge(&event("Redeploy", 86_400)));
        assert!(!policy.will_acknowledge(&event("Preempt", 30)));
    }

    #[test]
    fn our_taint_comes_and_goes_and_an_operators_stays() {
        for kind in ["Preempt", "Reboot", "Redeploy", "Terminate"] {
            let notice = Notice::new(&[event(kind, 0)], POLICY, NOW);
            let tainted = notice.apply_to(&[]);
            assert_eq!(tainted.len(), 1);
            assert_eq!(notice.apply_to(&tainted), tainted);
            assert_eq!(Notice::default().apply_to(&tainted), []);

            let by_hand = [Taint { value: Some("spot-eviction".into()), ..tainted[0].clone() }];
            assert_eq!(notice.apply_to(&by_hand), by_hand);
            assert_eq!(Notice::default().apply_to(&by_hand), by_hand);
        }
    }
}

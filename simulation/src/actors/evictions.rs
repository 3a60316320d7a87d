//! Azure announces evictions of Spot VMs and freezes, and now and then takes an eviction back.

use std::time::Duration;

use azure_ccm_arm_sim::EventSource;
use tokio::time::Instant;

use super::{Machine, Power};
use crate::{faults::pick, world::World};

pub(crate) const EVICTION_NOTICE: Duration = Duration::from_secs(30);

/// A scheduled event of one VM.
#[derive(Clone, Debug)]
pub(crate) struct Notice {
    id: String,
    ends_at: Instant,
    outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outcome {
    Deallocated,
    Deleted,
    Cancelled,
    Frozen,
}

impl Machine {
    fn can_be_evicted(&self) -> bool {
        self.has_node_manager && self.power == Power::Running && self.notice.is_none() && !self.is_permanent
    }
}

impl World {
    pub(crate) fn schedule_an_event(&mut self) {
        let outcome =
            pick(&mut self.rng, [Outcome::Deallocated, Outcome::Deleted, Outcome::Cancelled, Outcome::Frozen]);
        self.announce(outcome);
    }

    /// Gives the name of the Node, if any can be evicted.
    pub(crate) fn announce_an_eviction(&mut self) -> Option<String> {
        self.announce(Outcome::Deleted)
    }

    fn announce(&mut self, outcome: Outcome) -> Option<String> {
        let candidates: Vec<_> =
            (0..self.machines.len()).filter(|index| self.machines[*index].can_be_evicted()).collect();
        let machine = &mut self.machines[self.rng.choice(candidates)?];
        let event_type = if outcome == Outcome::Frozen { "Freeze" } else { "Preempt" };
        let id = self.azure.schedule_event(event_type, EventSource::Platform, &[&machine.vm], EVICTION_NOTICE);
        machine.notice = Some(Notice { id, ends_at: Instant::now() + EVICTION_NOTICE, outcome });
        let name = machine.vm.node_name.clone();
        self.record_change(&format!("{event_type} announced"), &name);
        Some(name)
    }

    /// Carries out the events whose notice has run out.
    pub(super) fn end_scheduled_events(&mut self) {
        for index in 0..self.machines.len() {
            let machine = &mut self.machines[index];
            let is_running = machine.power == Power::Running;
            let Some(notice) = machine.notice.take_if(|notice| !is_running || notice.ends_at <= Instant::now()) else {
                continue;
            };
            self.azure.end_event(&notice.id);
            match notice.outcome {
                Outcome::Deallocated if is_running => self.switch_power(index, Power::Stopped),
                Outcome::Deleted if is_running => {
                    let vm = machine.vm.clone();
                    self.record_change("VM evicted", &vm.node_name);
                    self.azure.evict_vm(&vm.id);
                    self.remove_vm(index);
                }
                _ => {}
            }
        }
    }
}

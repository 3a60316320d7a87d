//! The changes and faults that a seed draws, one after another.

use std::time::Duration;

use tokio::{
    task::yield_now,
    time::{Instant, advance, sleep},
};

use super::{MAX_REQUEST_TIME, Scenario, Step};
use crate::{
    actors::autoscale,
    faults::{FaultRates, one_in, pick, random_duration},
    world::World,
};

const MAX_RELOAD_TIME: Duration = Duration::from_secs(20);
const MAX_PAUSE: Duration = Duration::from_secs(30);
const MAX_TASK_HOPS: usize = 10;
const LEASE_DURATION: Duration = Duration::from_secs(15);

/// What can happen during the fault phase.
#[derive(Clone, Copy)]
enum Event {
    FaultRatesChange,
    MachineChanges,
    ServiceChanges,
    ForeignPartIsAdded,
    OurPartIsBroken,
    QuotaIsSpent,
    LeaderIsDisturbed,
    WatchesBreak,
    AllVmsAreLost,
    OtherClusterChanges,
    ServicesAreRestored,
    NoticeIsGiven,
    AutoscalerActs,
    ProcessesArePaused,
}

const EVENT_WEIGHTS: [(Event, usize); 14] = [
    (Event::FaultRatesChange, 3),
    (Event::MachineChanges, 18),
    (Event::ServiceChanges, 24),
    (Event::ForeignPartIsAdded, 6),
    (Event::OurPartIsBroken, 3),
    (Event::QuotaIsSpent, 3),
    (Event::LeaderIsDisturbed, 3),
    (Event::WatchesBreak, 3),
    (Event::AllVmsAreLost, 3),
    (Event::OtherClusterChanges, 3),
    (Event::ServicesAreRestored, 1),
    (Event::NoticeIsGiven, 8),
    (Event::AutoscalerActs, 8),
    (Event::ProcessesArePaused, 1),
];

impl Scenario {
    /// Each seed leaves some kinds of event out, which lets the others build up states that those would undo.
    fn choose_events(&self) -> Vec<Event> {
        let World { rng, layout, .. } = &mut *self.world.lock();
        let mut events = [Event::FaultRatesChange, Event::MachineChanges, Event::ServiceChanges].repeat(3);
        for (event, weight) in EVENT_WEIGHTS {
            let is_possible = match event {
                Event::LeaderIsDisturbed | Event::ServicesAreRestored | Event::ProcessesArePaused => !self.is_long_run,
                Event::NoticeIsGiven => layout.has_node_managers,
                Event::AutoscalerActs => layout.has_autoscaler,
                _ => true,
            };
            if is_possible {
                events.extend(std::iter::repeat_n(event, weight * pick(rng, [0, 1, 2, 2])));
            }
        }
        events
    }

    pub(super) async fn inject_faults(&mut self, length: Duration) -> Step {
        let events = self.choose_events();
        let max_pause = Duration::from_secs(if self.is_long_run { 40 } else { 12 });
        let ends = Instant::now() + length;
        self.world.lock().change_fault_rates();
        while Instant::now() < ends {
            let event = events[self.world.lock().rng.usize(..events.len())];
            self.cause(event).await;
            let pause = {
                let mut world = self.world.lock();
                if self.is_long_run {
                    world.delete_nodes_without_provider_id();
                }
                let is_burst = one_in(&mut world.rng, 3);
                random_duration(&mut world.rng, if is_burst { Duration::from_millis(500) } else { max_pause })
            };
            self.tick(pause).await?;
        }
        tracing::info!("PHASE no more faults");
        self.world.lock().fault_rates = FaultRates::default();
        Ok(())
    }

    /// A few changes by users, machines and cluster-autoscaler. Someone may try a restart of the leader as a cure.
    pub(super) async fn cause_everyday_changes(&mut self) -> Step {
        let mut events = vec![Event::ServiceChanges; 8];
        events.extend([Event::MachineChanges; 4]);
        events.push(Event::LeaderIsDisturbed);
        if self.world.lock().layout.has_autoscaler {
            events.extend([Event::AutoscalerActs; 2]);
        }
        let count = self.world.lock().rng.usize(3..=12);
        for _ in 0..count {
            let event = events[self.world.lock().rng.usize(..events.len())];
            self.cause(event).await;
            let pause = random_duration(&mut self.world.lock().rng, Duration::from_secs(30));
            self.tick(pause).await?;
        }
        Ok(())
    }

    async fn cause(&mut self, event: Event) {
        match event {
            Event::FaultRatesChange => self.world.lock().change_fault_rates(),
            Event::MachineChanges => self.world.lock().change_a_machine(),
            Event::ServiceChanges => self.world.lock().change_a_service(),
            Event::ForeignPartIsAdded => self.world.lock().add_foreign_part(),
            Event::OurPartIsBroken => self.world.lock().break_one_of_our_parts(),
            Event::QuotaIsSpent => self.world.lock().spend_the_quota(),
            Event::LeaderIsDisturbed => self.disturb_the_leader(),
            Event::WatchesBreak => self.break_the_watches(),
            Event::AllVmsAreLost => self.world.lock().lose_all_vms(),
            Event::OtherClusterChanges => self.world.lock().change_the_other_cluster(),
            Event::NoticeIsGiven => self.world.lock().schedule_an_event(),
            Event::AutoscalerActs => autoscale(&self.world),
            Event::ProcessesArePaused => self.pause_processes().await,
            Event::ServicesAreRestored => {
                self.stop_replicas().await;
                self.world.lock().restore_services();
            }
        }
    }

    /// No task runs for a while, as when a VM is frozen, and the world goes on. The processes then find every timer due,
    /// and get the answers that were on their way.
    async fn pause_processes(&mut self) {
        // A request that has been sent arrives during the pause at the latest, and not after it.
        let deadline = Instant::now() + MAX_REQUEST_TIME;
        loop {
            // A write that has been allowed reaches its connection by way of another task, in the same instant.
            for _ in 0..MAX_TASK_HOPS {
                yield_now().await;
            }
            if self.world.lock().requests_on_their_way == 0 {
                break;
            }
            if Instant::now() > deadline {
                return;
            }
            sleep(Duration::from_millis(1)).await;
        }
        let time = {
            let mut world = self.world.lock();
            world.record_fault("leader: is paused");
            world.change_a_machine();
            world.change_a_service();
            let time = random_duration(&mut world.rng, MAX_PAUSE);
            if time > LEASE_DURATION && world.rng.bool() {
                world.take_the_lease();
            }
            time
        };
        self.node_managers.follow_machines(&self.world);
        advance(time).await;
    }

    fn disturb_the_leader(&mut self) {
        let Some(leader) = self.replicas.iter_mut().find(|replica| replica.is_leading()) else { return };
        let mut world = self.world.lock();
        match world.rng.u8(..5) {
            0 | 1 => {
                world.record_fault("leader: crashes");
                leader.crash();
            }
            2 => {
                world.record_fault("leader: is terminated");
                leader.terminate();
            }
            3 => {
                world.record_fault("leader: is cut off from Kubernetes");
                leader.cut_off(random_duration(&mut world.rng, Duration::from_secs(40)));
            }
            _ => {
                world.record_fault("leader: gets a new config");
                world.record_restart();
                world.checks.reloading_until = Some(Instant::now() + MAX_RELOAD_TIME);
                world.write_config();
            }
        }
    }

    fn break_the_watches(&mut self) {
        let mut world = self.world.lock();
        if world.rng.bool() {
            world.record_fault("Kubernetes: watches expire");
            world.kubernetes.compact_history();
        } else {
            world.record_fault("Kubernetes: watches break");
        }
        world.kubernetes.break_watches();
    }
}

//! The phases of one seed, from the first fault to the deletion of the last Service.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    task::yield_now,
    time::{Instant, advance, sleep},
};

use crate::{
    HEAP,
    actors::{EVICTION_NOTICE, autoscale},
    determinism::elapsed,
    faults::{FaultRates, one_in, pick, random_duration},
    kubernetes::{Kind, name},
    process::{NodeManagers, Replica},
    world::{CLUSTER_NAME, Outcome, SharedWorld, World},
};

const FAULT_PHASE: Duration = Duration::from_mins(5);
const TICK: Duration = Duration::from_secs(5);
/// The longest backoff and the period of drift checks are five minutes each, and one repair can lead to another.
const MAX_RECOVERY: Duration = Duration::from_mins(20);
/// Long enough to hold a check for drift.
const IDLE_PHASE: Duration = Duration::from_secs(320);
/// Two checks for drift, and questions about the Nodes that are NotReady.
const MAX_IDLE_READS: u32 = 200;
/// After this, no request of a process that has crashed is still on its way.
const MAX_REQUEST_TIME: Duration = Duration::from_secs(15);
const MAX_RELOAD_TIME: Duration = Duration::from_secs(20);
const MAX_PAUSE: Duration = Duration::from_secs(30);
const MAX_TASK_HOPS: usize = 10;
const LEASE_DURATION: Duration = Duration::from_secs(15);
const MAX_TAINT_DELAY: Duration = Duration::from_secs(3);
/// How long controllers run against load balancers that are not theirs.
const WRONG_CLUSTER_PHASE: Duration = Duration::from_secs(90);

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

/// A check has failed. The outcome says which.
struct Violated;

type Step = Result<(), Violated>;

struct Scenario {
    world: SharedWorld,
    replicas: Vec<Replica>,
    node_managers: NodeManagers,
    /// One process lives through the whole run, so that its memory can be measured.
    is_long_run: bool,
}

/// With `days`, the fault phase lasts that long.
pub(crate) async fn run(seed: u64, days: Option<u16>) -> Outcome {
    let mut world = World::new(seed);
    world.add_first_machines();
    world.add_first_services();
    world.add_owners_public_ip();
    let world = Arc::new(Mutex::new(world));
    let is_long_run = days.is_some();
    let replica_count = if is_long_run { 1 } else { 2 };
    let replicas = (0..replica_count).map(|_| Replica::new(&world, !is_long_run)).collect();
    let mut scenario = Scenario { world, replicas, node_managers: NodeManagers::default(), is_long_run };

    let length = days.map_or(FAULT_PHASE, |days| Duration::from_hours(24) * days.into());
    let (Ok(()) | Err(Violated)) = scenario.run_phases(length).await;
    let outcome = std::mem::take(&mut scenario.world.lock().outcome);
    Outcome { seconds: elapsed() as u64, ..outcome }
}

impl Scenario {
    async fn run_phases(&mut self, fault_phase: Duration) -> Step {
        self.inject_faults(fault_phase).await?;
        self.settle("it converges once the faults stop").await?;
        self.idle().await?;
        self.evict_a_vm().await?;
        if !self.is_long_run && self.world.lock().has_a_served_service() {
            let choice = self.world.lock().rng.u8(..4);
            let is_name_in_use = self.world.lock().has_a_service_under_its_name();
            match choice {
                0 if is_name_in_use => self.run_under_another_name().await?,
                1 => self.run_a_cluster_of_the_same_name().await?,
                _ => {}
            }
        }
        self.delete_every_service();
        self.settle("nothing is left once every Service is deleted").await?;
        if self.is_long_run {
            self.measure_heap().await?;
        }
        Ok(())
    }

    fn verdict(&self) -> Step {
        let mut world = self.world.lock();
        world.check_guard();
        if world.checks.reloading_until.is_some() {
            world.record_restart();
            world.checks.reloading_until.take_if(|until| *until < Instant::now());
        }
        if world.outcome.violation.is_none() { Ok(()) } else { Err(Violated) }
    }

    async fn tick(&mut self, time: Duration) -> Step {
        self.replicas.iter_mut().for_each(Replica::keep_running);
        self.world.lock().tick_machines();
        self.node_managers.follow_machines(&self.world);
        sleep(time).await;
        self.verdict()
    }

    async fn wait(&mut self, time: Duration) -> Step {
        let ends = Instant::now() + time;
        while Instant::now() < ends {
            self.tick(TICK).await?;
        }
        Ok(())
    }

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

    async fn inject_faults(&mut self, length: Duration) -> Step {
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

    async fn stop_replicas(&mut self) {
        self.replicas.iter_mut().for_each(Replica::crash);
        sleep(MAX_REQUEST_TIME).await;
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

    async fn settle(&mut self, check: &str) -> Step {
        let deadline = Instant::now() + MAX_RECOVERY;
        loop {
            self.tick(TICK * 2).await?;
            let mut world = self.world.lock();
            world.delete_nodes_without_provider_id();
            world.give_back_borrowed_addresses();
            world.prune_if_advised();
            world.let_tied_services_stay();
            world.give_up_refused_links();
            let verdict = world.is_settled();
            if verdict.is_ok() || Instant::now() > deadline {
                world.check(check, verdict);
                break;
            }
        }
        self.verdict()
    }

    /// Nothing changes but the readiness of two Nodes, and nothing may be written.
    async fn idle(&mut self) -> Step {
        let throttled_until = self.world.lock().checks.throttled_until;
        self.wait(throttled_until.map_or(Duration::ZERO, |until| until - Instant::now())).await?;
        // A user who gives back an address or prunes an orphan while the cluster settles has it start over.
        loop {
            let user_edits = self.world.lock().user_edits;
            // Writes that no check waits for, such as those of tags, may still be under way.
            self.wait(IDLE_PHASE).await?;
            // A tag that Azure Policy overrules is written twice, at two checks for drift, before it is given up.
            let has_overruled_tag = !self.world.lock().azure.knobs().policy_replaced_tags.is_empty();
            if has_overruled_tag {
                self.wait(IDLE_PHASE).await?;
            }
            self.settle("it stays converged").await?;
            if self.world.lock().user_edits == user_edits {
                break;
            }
        }
        tracing::info!("PHASE idle");
        {
            let mut world = self.world.lock();
            world.checks.idle_reads = Some(0);
            // Beside a member that is down, the readiness of the others rightly decides whether it may stay so.
            let silent_count = if world.has_a_member_down() { 0 } else { 2 };
            for _ in 0..silent_count {
                let count = world.machines.len();
                let index = world.rng.usize(..count);
                world.silence_kubelet(index);
            }
        }
        self.wait(IDLE_PHASE).await?;
        let reads = self.world.lock().checks.idle_reads.take().unwrap_or_default();
        let verdict = if reads <= MAX_IDLE_READS { Ok(()) } else { Err(format!("{reads} reads")) };
        self.world.lock().check("a settled cluster reads little", verdict);
        self.verdict()
    }

    /// With no fault in the way, a Node is drained within the notice of its eviction.
    async fn evict_a_vm(&mut self) -> Step {
        let Some(node) = self.world.lock().announce_an_eviction() else { return Ok(()) };
        self.tick(MAX_TAINT_DELAY).await?;
        self.world.lock().check_is_tainted(&node);
        self.tick(EVICTION_NOTICE - MAX_TAINT_DELAY).await?;
        self.world.lock().check_is_down(&node);
        self.settle("it converges after an eviction").await
    }

    /// An operator changes `--cluster-name` by mistake, and users go on changing Services.
    async fn run_under_another_name(&mut self) -> Step {
        self.stop_replicas().await;
        {
            let mut world = self.world.lock();
            world.record_fault("operator: changes the cluster's name");
            world.cluster_name = "renamed";
            world.write_config();
            world.checks.is_wrong_cluster = true;
            world.add_a_plain_service();
        }
        self.wait(WRONG_CLUSTER_PHASE).await?;
        self.delete_every_service();
        self.wait(WRONG_CLUSTER_PHASE).await?;
        self.stop_replicas().await;
        let mut world = self.world.lock();
        world.cluster_name = CLUSTER_NAME;
        world.write_config();
        world.checks.is_wrong_cluster = false;
        Ok(())
    }

    /// Another cluster starts in the same resource group, under the same name, while ours is down.
    async fn run_a_cluster_of_the_same_name(&mut self) -> Step {
        self.stop_replicas().await;
        let ours = self.world.lock().switch_to_namesake_cluster();
        self.wait(WRONG_CLUSTER_PHASE).await?;
        self.stop_replicas().await;
        self.world.lock().switch_back(ours);
        Ok(())
    }

    fn delete_every_service(&self) {
        let mut world = self.world.lock();
        let names: Vec<_> = world.kubernetes.all(Kind::Services).map(|service| name(service).to_owned()).collect();
        for service in names {
            world.delete_service(&service);
        }
    }

    /// The heap that the controllers hold is what their end frees.
    async fn measure_heap(&mut self) -> Step {
        let in_use = || HEAP.stats().bytes_allocated - HEAP.stats().bytes_deallocated;
        self.wait(Duration::from_hours(1)).await?;
        let before = in_use();
        self.replicas.drain(..).for_each(|mut replica| replica.crash());
        sleep(Duration::from_hours(1)).await;
        self.world.lock().outcome.held_bytes = Some(before.saturating_sub(in_use()));
        Ok(())
    }
}

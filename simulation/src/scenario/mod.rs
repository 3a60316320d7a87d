//! The phases of one seed, from the first fault to the deletion of the last Service.

mod events;

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{
    HEAP,
    actors::EVICTION_NOTICE,
    checks::RETRY_WINDOW,
    determinism::elapsed,
    faults::one_in,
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
const MAX_TAINT_DELAY: Duration = Duration::from_secs(3);
/// Waits that double from 2 seconds are 5 minutes long after this.
const BACKOFF_GROWTH: Duration = Duration::from_mins(9);
/// How long controllers run against load balancers that are not theirs.
const WRONG_CLUSTER_PHASE: Duration = Duration::from_secs(90);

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
        if !self.is_long_run && one_in(&mut self.world.lock().rng, 3) {
            self.live_through_an_outage().await?;
        }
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

    async fn stop_replicas(&mut self) {
        self.replicas.iter_mut().for_each(Replica::crash);
        sleep(MAX_REQUEST_TIME).await;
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
            world.give_up_refused_labels();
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

    /// One fault lasts, while users and machines go on changing. The retries must become rare, and nothing may be lost.
    async fn live_through_an_outage(&mut self) -> Step {
        self.world.lock().begin_an_outage();
        self.cause_everyday_changes().await?;
        self.wait(BACKOFF_GROWTH).await?;
        self.world.lock().start_counting_requests();
        self.wait(RETRY_WINDOW).await?;
        self.world.lock().check_retries_are_rare();
        self.world.lock().end_the_outage();
        self.settle("it converges after an outage").await?;
        self.world.lock().checks.history.delayed_since = None;
        Ok(())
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

//! One seed, from beginning to end.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{
    HEAP,
    determinism::elapsed,
    kubernetes::{Kind, name},
    replica::Replica,
    weather::{Weather, up_to},
    world::{Outcome, Shared, World},
};

const STORM: Duration = Duration::from_mins(5);
const MOMENT: Duration = Duration::from_secs(5);
/// The longest backoff and the period of drift checks are five minutes each, and one repair can lead to another.
const MAX_RECOVERY: Duration = Duration::from_mins(20);
/// Long enough to hold a check for drift.
const REST: Duration = Duration::from_secs(320);
/// Two checks for drift, and questions about the Nodes that are NotReady.
const MAX_READS_AT_REST: u32 = 200;

struct Story {
    world: Shared,
    replicas: Vec<Replica>,
}

/// With `days`, one process lives through that long a storm.
pub(crate) async fn tell(seed: u64, days: Option<u16>) -> Outcome {
    let mut world = World::new(seed);
    world.add_first_machines();
    world.add_owners_address();
    let world = Arc::new(Mutex::new(world));
    let replicas = (0..if days.is_some() { 1 } else { 2 }).map(|_| Replica::new(&world, days.is_none())).collect();
    let mut story = Story { world, replicas };

    story.run(days).await;
    Outcome { seconds: elapsed() as u64, ..std::mem::take(&mut story.world.lock().outcome) }
}

/// Each part gives `None` as soon as a promise is broken.
impl Story {
    async fn run(&mut self, days: Option<u16>) -> Option<()> {
        self.storm(days.map_or(STORM, |days| Duration::from_hours(24) * days.into()), days.is_none()).await?;
        self.settle("it converges once the faults stop").await?;
        self.rest().await?;
        let services: Vec<_> =
            self.world.lock().kubernetes.all(Kind::Services).map(|service| name(service).to_owned()).collect();
        services.iter().for_each(|service| self.world.lock().delete_service(service));
        self.settle("nothing is left once every Service is deleted").await?;
        if days.is_some() {
            self.weigh().await?;
        }
        Some(())
    }

    fn has_held(&self) -> Option<()> {
        self.world.lock().outcome.violation.is_none().then_some(())
    }

    async fn pass(&mut self, time: Duration) -> Option<()> {
        self.replicas.iter_mut().for_each(Replica::keep_running);
        self.world.lock().tend_machines();
        sleep(time).await;
        self.has_held()
    }

    async fn storm(&mut self, length: Duration, has_restarts: bool) -> Option<()> {
        // Each seed leaves some kinds of event out, which lets the others build up states that they would undo.
        let weights = [1, 6, 6, 2, 1, 1, 1, 1].map(|weight| weight * self.world.lock().dice.usize(..4).min(2));
        let mut kinds: Vec<_> =
            weights.iter().enumerate().flat_map(|(kind, weight)| std::iter::repeat_n(kind, *weight)).collect();
        kinds.extend([0, 1, 2]);
        self.world.lock().change_weather();
        let (ends, longest_pause) = (Instant::now() + length, if has_restarts { 12_000 } else { 40_000 });
        while Instant::now() < ends {
            let (kind, pause) = {
                let dice = &mut self.world.lock().dice;
                let longest = if dice.u8(..3) == 0 { 500 } else { longest_pause };
                (kinds[dice.usize(..kinds.len())], up_to(dice, longest))
            };
            match kind {
                0 => self.world.lock().change_weather(),
                1 => self.world.lock().change_a_machine(),
                2 => self.world.lock().change_a_service(),
                3 => self.world.lock().add_something_foreign(),
                4 => self.world.lock().break_something(),
                5 => self.world.lock().spend_the_quota(),
                6 if has_restarts => self.upset_the_leader(),
                _ => self.break_the_watches(),
            }
            if !has_restarts {
                self.world.lock().remove_nameless_nodes();
            }
            self.pass(pause).await?;
        }
        tracing::info!("CALM");
        self.world.lock().weather = Weather::default();
        Some(())
    }

    fn upset_the_leader(&mut self) {
        let Some(leader) = self.replicas.iter_mut().find(|replica| replica.is_leading()) else { return };
        let mut world = self.world.lock();
        match world.dice.u8(..5) {
            0 | 1 => {
                world.note_fault("leader: crashes");
                leader.crash();
            }
            2 => {
                world.note_fault("leader: is terminated");
                leader.terminate();
            }
            3 => {
                world.note_fault("leader: is cut off from Kubernetes");
                leader.cut_off(up_to(&mut world.dice, 40_000));
            }
            _ => {
                world.note_fault("leader: gets a new config");
                world.write_config();
            }
        }
    }

    fn break_the_watches(&mut self) {
        let mut world = self.world.lock();
        let compacts = world.dice.bool();
        world.note_fault(if compacts { "Kubernetes: watches expire" } else { "Kubernetes: watches break" });
        world.kubernetes.break_watches(compacts);
    }

    async fn settle(&mut self, promise: &str) -> Option<()> {
        let gives_up = Instant::now() + MAX_RECOVERY;
        loop {
            self.pass(MOMENT * 2).await?;
            let mut world = self.world.lock();
            world.remove_nameless_nodes();
            let verdict = world.is_settled();
            if verdict.is_ok() || Instant::now() > gives_up {
                world.check(promise, verdict);
                break;
            }
        }
        self.has_held()
    }

    /// What the checks do not look at, such as tags, may still be under way, so the first spell does not count.
    async fn rest(&mut self) -> Option<()> {
        self.wait(REST).await?;
        self.settle("it stays converged").await?;
        tracing::info!("REST");
        {
            let mut world = self.world.lock();
            world.watchman.reads_at_rest = Some(0);
            for _ in 0..2 {
                let count = world.machines.len();
                let at = world.dice.usize(..count);
                world.silence(at);
            }
        }
        self.wait(REST).await?;
        let reads = self.world.lock().watchman.reads_at_rest.take().unwrap_or_default();
        self.world.lock().check(
            "a settled cluster reads little",
            if reads <= MAX_READS_AT_REST { Ok(()) } else { Err(format!("{reads} reads")) },
        );
        self.has_held()
    }

    async fn wait(&mut self, time: Duration) -> Option<()> {
        let ends = Instant::now() + time;
        while Instant::now() < ends {
            self.pass(MOMENT).await?;
        }
        Some(())
    }

    /// The heap that the controllers hold, as the difference that their end makes.
    async fn weigh(&mut self) -> Option<()> {
        let in_use = || HEAP.stats().bytes_allocated - HEAP.stats().bytes_deallocated;
        self.wait(Duration::from_hours(1)).await?;
        let before = in_use();
        self.replicas.drain(..).for_each(|mut replica| replica.crash());
        sleep(Duration::from_hours(1)).await;
        self.world.lock().outcome.held_bytes = Some(before.saturating_sub(in_use()));
        Some(())
    }
}

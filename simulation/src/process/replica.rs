//! One replica of the controller manager, which starts again whenever it ends.

mod azure;
mod kubernetes;

use std::{sync::Arc, time::Duration};

use azure_ccm::simulation::{Ending, Surroundings};
use azure_ccm_arm::Transport;
use parking_lot::Mutex;
use tokio::{task::JoinHandle, time::Instant};
use tokio_util::sync::CancellationToken;
use tower::service_fn;

use crate::{
    checks::Throttles,
    faults::random_duration,
    world::{CONFIG_SECRET, SharedWorld},
};

/// One run of a replica, from its start to its end.
pub(crate) struct Process {
    world: SharedWorld,
    pub(crate) number: u32,
    /// Tasks that the process spawned outlive it here, and must reach neither server.
    ended: CancellationToken,
    /// Until then, the API server hears nothing from it.
    cut_off_until: Mutex<Instant>,
    throttles: Mutex<Throttles>,
}

struct Running {
    process: Arc<Process>,
    sigterm: CancellationToken,
    task: JoinHandle<()>,
}

pub(crate) struct Replica {
    world: SharedWorld,
    running: Option<Running>,
    starts_at: Instant,
    uses_lease: bool,
}

impl Replica {
    pub(crate) fn new(world: &SharedWorld, uses_lease: bool) -> Self {
        Self { world: Arc::clone(world), running: None, starts_at: Instant::now(), uses_lease }
    }

    /// Restarts the process after a while, as the kubelet would.
    pub(crate) fn keep_running(&mut self) {
        if self.running.take_if(|running| running.task.is_finished()).is_some() {
            self.starts_at = Instant::now() + random_duration(&mut self.world.lock().rng, Duration::from_secs(10));
        }
        if self.running.is_none() && self.starts_at <= Instant::now() {
            self.start();
        }
    }

    pub(crate) fn is_leading(&self) -> bool {
        self.running.as_ref().is_some_and(|running| self.world.lock().checks.leader == Some(running.process.number))
    }

    pub(crate) fn crash(&mut self) {
        if let Some(Running { process, task, .. }) = &self.running {
            process.ended.cancel();
            task.abort();
        }
    }

    pub(crate) fn terminate(&mut self) {
        if let Some(running) = &self.running {
            running.sigterm.cancel();
        }
    }

    pub(crate) fn cut_off(&mut self, time: Duration) {
        if let Some(running) = &self.running {
            *running.process.cut_off_until.lock() = Instant::now() + time;
        }
    }

    fn start(&mut self) {
        let mut world = self.world.lock();
        let number = world.checks.register_process(self.uses_lease);
        let process = Arc::new(Process {
            world: Arc::clone(&self.world),
            number,
            ended: CancellationToken::new(),
            cut_off_until: Mutex::new(Instant::now()),
            throttles: Mutex::default(),
        });
        let ranges = if world.layout.is_dual_stack { "10.244.0.0/19,fd44::/59" } else { "10.244.0.0/19" };
        let mut flags = format!(
            "--enable-dynamic-reloading --cloud-config-secret-name={CONFIG_SECRET} --secure-port=0 --leader-elect={} \
             --instance-metadata-endpoint=http://metadata.invalid --cluster-name={}",
            self.uses_lease, world.cluster_name
        );
        if world.manages_routes {
            flags += &format!(" --allocate-node-cidrs --cluster-cidr={ranges}");
        } else {
            flags += " --configure-cloud-routes=false";
        }
        let [to_azure, to_kubernetes, own] = [(); 3].map(|()| Arc::clone(&process));
        let surroundings = Surroundings {
            azure: Transport::from_service(service_fn(move |request| Arc::clone(&to_azure).call_azure(request))),
            kubernetes: kube::Client::new(
                service_fn(move |request| Arc::clone(&to_kubernetes).call_kubernetes(request)),
                "default",
            ),
        };
        let sigterm = CancellationToken::new();
        let received = sigterm.clone();
        let delivered = CancellationToken::new();
        // Only the first wait ends: a second signal would cut the draining short.
        let termination = async move || {
            if delivered.is_cancelled() {
                std::future::pending::<()>().await;
            }
            received.cancelled().await;
            delivered.cancel();
        };
        let task = tokio::task::spawn_local(async move {
            let ending = azure_ccm::simulation::run(&flags, surroundings, termination).await;
            own.ended.cancel();
            tracing::info!(process = number, ?ending, "ENDED");
            let verdict = if let Ending::Failed(reason) = ending { Err(reason) } else { Ok(()) };
            own.world.lock().check("a process ends only when told to, or without its Lease", verdict);
        });
        self.running = Some(Running { process, sigterm, task });
    }
}

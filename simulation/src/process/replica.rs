//! One replica of the controller manager, which starts again whenever it ends.

use std::{sync::Arc, time::Duration};

use azure_ccm::simulation::{Ending, Surroundings};
use azure_ccm_arm::Transport;
use tokio::{sync::watch, task::JoinHandle, time::Instant};
use tokio_util::sync::CancellationToken;
use tower::service_fn;

use super::Process;
use crate::{
    actors::NODE_GROUPS,
    faults::random_duration,
    world::{CONFIG_SECRET, SET_NAMES, SharedWorld},
};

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
        let number = world.checks.register_process();
        if !self.uses_lease {
            world.checks.leader = Some(number);
        }
        let process = Process::new(&self.world, number, true);
        // A small cluster soon has to use a range again.
        let ranges = match (world.layout.is_large, world.layout.is_dual_stack) {
            (false, false) => "10.244.0.0/19",
            (false, true) => "10.244.0.0/19,fd44::/59",
            (true, false) => "10.244.0.0/15",
            (true, true) => "10.244.0.0/15,fd44::/55",
        };
        let mut flags = format!(
            "--enable-dynamic-reloading --cloud-config-secret-name={CONFIG_SECRET} --secure-port=0 --leader-elect={} \
             --instance-metadata-endpoint=http://metadata.invalid --cluster-name={}",
            self.uses_lease, world.cluster_name
        );
        if world.runs_every_controller {
            flags += &format!(" --allocate-node-cidrs --cluster-cidr={ranges}");
        } else {
            flags += " --configure-cloud-routes=false";
        }
        let (autoscaler, provider) = watch::channel(None);
        world.autoscaler.providers.retain(|_, provider| provider.has_changed().is_ok());
        if world.runs_every_controller && world.layout.has_autoscaler {
            flags += " --autoscaler-address=localhost:8086";
            flags.extend(SET_NAMES[..NODE_GROUPS].iter().map(|name| format!(" --autoscaler-nodes=1:1000:{name}")));
            world.autoscaler.providers.insert(number, provider);
        }
        let [to_azure, own] = [(); 2].map(|()| Arc::clone(&process));
        let surroundings = Surroundings {
            azure: Transport::from_service(service_fn(move |request| Arc::clone(&to_azure).call_azure(request))),
            kubernetes: process.kubernetes_client(),
            autoscaler,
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

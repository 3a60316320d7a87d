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
    checks::Warnings,
    weather::up_to,
    world::{CONFIG_SECRET, Shared},
};

/// One life of a replica.
pub(crate) struct Process {
    world: Shared,
    pub(crate) number: u32,
    /// Its stray tasks outlive it here, and must reach nothing.
    ended: CancellationToken,
    /// Until then, the API server hears nothing from it.
    cut_off_until: Mutex<Instant>,
    warnings: Mutex<Warnings>,
}

pub(crate) struct Replica {
    world: Shared,
    running: Option<(Arc<Process>, CancellationToken, JoinHandle<()>)>,
    starts_at: Instant,
    is_elected: bool,
}

impl Replica {
    pub(crate) fn new(world: &Shared, is_elected: bool) -> Self {
        Self { world: Arc::clone(world), running: None, starts_at: Instant::now(), is_elected }
    }

    /// Plays the kubelet.
    pub(crate) fn keep_running(&mut self) {
        if self.running.take_if(|(.., task)| task.is_finished()).is_some() {
            self.starts_at = Instant::now() + up_to(&mut self.world.lock().dice, 10_000);
        }
        if self.running.is_none() && self.starts_at <= Instant::now() {
            self.start();
        }
    }

    pub(crate) fn is_leading(&self) -> bool {
        self.running.as_ref().is_some_and(|(process, ..)| self.world.lock().watchman.leader == Some(process.number))
    }

    pub(crate) fn crash(&mut self) {
        if let Some((process, _, task)) = &self.running {
            process.ended.cancel();
            task.abort();
        }
    }

    pub(crate) fn terminate(&mut self) {
        self.running.iter().for_each(|(_, signal, _)| signal.cancel());
    }

    pub(crate) fn cut_off(&mut self, time: Duration) {
        self.running.iter().for_each(|(process, ..)| *process.cut_off_until.lock() = Instant::now() + time);
    }

    fn start(&mut self) {
        let mut world = self.world.lock();
        let number = world.watchman.admit_process(self.is_elected);
        let process = Arc::new(Process {
            world: Arc::clone(&self.world),
            number,
            ended: CancellationToken::new(),
            cut_off_until: Mutex::new(Instant::now()),
            warnings: Mutex::default(),
        });
        let ranges = if world.layout.is_dual_stack { "10.244.0.0/19,fd44::/59" } else { "10.244.0.0/19" };
        let flags = format!(
            "--enable-dynamic-reloading --cloud-config-secret-name={CONFIG_SECRET} --secure-port=0 --leader-elect={} \
             --instance-metadata-endpoint=http://metadata.invalid --allocate-node-cidrs --cluster-cidr={ranges}",
            self.is_elected
        );
        let (to_azure, to_kubernetes, own) = (Arc::clone(&process), Arc::clone(&process), Arc::clone(&process));
        let surroundings = Surroundings {
            azure: Transport::from_service(service_fn(move |request| Arc::clone(&to_azure).call_azure(request))),
            kubernetes: kube::Client::new(
                service_fn(move |request| Arc::clone(&to_kubernetes).call_kubernetes(request)),
                "default",
            ),
        };
        let (signal, signalled) = (CancellationToken::new(), CancellationToken::new());
        let heard = signal.clone();
        // Only the first wait ends: a second signal would cut the draining short.
        let termination = async move || {
            if signalled.is_cancelled() {
                std::future::pending::<()>().await;
            }
            heard.cancelled().await;
            signalled.cancel();
        };
        let task = tokio::task::spawn_local(async move {
            let ending = azure_ccm::simulation::run(&flags, surroundings, termination).await;
            own.ended.cancel();
            tracing::info!(process = number, ?ending, "ENDED");
            let verdict = if let Ending::Failed(reason) = ending { Err(reason) } else { Ok(()) };
            own.world.lock().check("a process ends only when told to, or without its Lease", verdict);
        });
        self.running = Some((process, signal, task));
    }
}

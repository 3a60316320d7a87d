//! The node managers. Each runs for as long as its VM does.

use std::{collections::BTreeMap, sync::Arc};

use azure_ccm_arm_sim::Vm;
use azure_ccm_node_manager::simulation::{StandIn, run};
use bytes::Bytes;
use http::{Request, Response, StatusCode};
use tokio::{task::JoinHandle, time::Instant};

use super::Process;
use crate::{
    actors::Power,
    faults::pick,
    world::{SharedWorld, World},
};

/// By the Node's name and the time at which its VM was started.
#[derive(Default)]
pub(crate) struct NodeManagers(BTreeMap<(String, Instant), NodeManager>);

struct NodeManager {
    process: Arc<Process>,
    task: JoinHandle<()>,
}

impl NodeManagers {
    pub(crate) fn follow_machines(&mut self, world: &SharedWorld) {
        let mut running = BTreeMap::new();
        for machine in &world.lock().machines {
            if machine.has_node_manager && machine.power == Power::Running {
                running.insert((machine.vm.node_name.clone(), machine.power_changed_at), machine.vm.clone());
            }
        }
        self.0.retain(|key, _| running.contains_key(key));
        for (key, vm) in running {
            self.0.entry(key).or_insert_with(|| NodeManager::start(world, vm));
        }
    }
}

impl NodeManager {
    fn start(world: &SharedWorld, vm: Vm) -> Self {
        let number = world.lock().checks.register_process();
        let process = Process::new(world, number, false);
        let flags = format!(
            "--node-name={} --scheduled-events --wait-routes --instance-metadata-endpoint=http://metadata.invalid",
            vm.node_name
        );
        let kubernetes = process.kubernetes_client();
        let for_metadata = Arc::clone(world);
        let metadata = StandIn::new(move |request| for_metadata.lock().answer_metadata(&vm, &request).into());
        let world = Arc::clone(world);
        let task = tokio::task::spawn_local(async move {
            let ending = run(&flags, kubernetes, metadata).await;
            world.lock().check("a node manager does not end", Err(format!("{ending:?}")));
        });
        Self { process, task }
    }
}

impl Drop for NodeManager {
    fn drop(&mut self) {
        self.process.ended.cancel();
        self.task.abort();
    }
}

impl World {
    fn answer_metadata(&mut self, vm: &Vm, request: &reqwest::Request) -> Response<Bytes> {
        if self.rng.f64() < self.fault_rates.azure_errors / 4.0 {
            self.record_fault("instance metadata: fails");
            let mut answer = Response::new(Bytes::from_static(b"{\"Events\": ["));
            *answer.status_mut() =
                pick(&mut self.rng, [StatusCode::OK, StatusCode::TOO_MANY_REQUESTS, StatusCode::INTERNAL_SERVER_ERROR]);
            return answer;
        }
        let mut plain = Request::new(Bytes::new());
        *plain.uri_mut() = request.url().as_str().parse().unwrap_or_default();
        *plain.headers_mut() = request.headers().clone();
        self.azure.answer_metadata_now(vm, &plain)
    }
}

//! A real node manager for each simulated VM, with the load balancers' health probes sent to them.

use std::{collections::HashMap, convert::Infallible, net::IpAddr, sync::Arc};

use anyhow::{Result, bail};
use azure_ccm_arm_sim::{ProbeAnswer, ProbeRequest, Server, Vm};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::{
    Cluster, Program,
    probes::{KubeProxy, probe},
    program::free_ports,
    until,
};

/// The port of a VM on which kube-proxy answers.
pub const KUBE_PROXY_PORT: u16 = 10256;
/// The port of a VM on which the node manager answers.
pub const NODE_MANAGER_PORT: u16 = 10356;

/// Has a cloud config ask for one probe of this port for all Services.
pub fn use_shared_probe(config: &mut Value, port: u16) {
    config["clusterServiceLoadBalancerHealthProbeMode"] = json!("shared");
    config["clusterServiceSharedLoadBalancerHealthProbePort"] = json!(port);
}

/// Node managers that poll Scheduled Events and answer probes. Dropping this stops them, and the probes.
///
/// All VMs share loopback, so a probe of a VM's [`NODE_MANAGER_PORT`] or [`KUBE_PROXY_PORT`] goes to the port that stands
/// for that one. Every other port is closed.
pub struct NodeManagers {
    /// By the name of the Node.
    running: HashMap<String, NodeManager>,
    _kube_proxy: KubeProxy,
    _probes: JoinSet<Infallible>,
}

struct NodeManager {
    program: Program,
    _metadata: Server,
}

/// The ports on loopback that stand for those of the VMs.
struct LoopbackPorts {
    kube_proxy: u16,
    /// By the VM's address.
    node_managers: HashMap<IpAddr, u16>,
}

impl NodeManagers {
    /// Starts a node manager for each of `vms`, and waits until all of them answer. Other VMs have only kube-proxy.
    pub async fn start(cluster: &Cluster, vms: &[Vm]) -> Result<Self> {
        let kube_proxy = KubeProxy::start().await?;
        // These servers listen first, so that none takes a port that has been chosen for a node manager.
        let mut metadata_servers = Vec::new();
        for vm in vms {
            metadata_servers.push(cluster.sim.serve_metadata(vm).await?);
        }
        let probe_ports = free_ports(vms.len())?;

        let mut running = HashMap::new();
        let mut loopback_ports = LoopbackPorts { kube_proxy: kube_proxy.port, node_managers: HashMap::new() };
        for ((vm, metadata), &probe_port) in vms.iter().zip(metadata_servers).zip(&probe_ports) {
            let program = cluster.node_manager(&[
                &format!("--node-name={}", vm.node_name),
                &format!("--instance-metadata-endpoint={}", metadata.url),
                &format!("--health-probe-port={probe_port}"),
                &format!("--health-probe-target-port={}", kube_proxy.port),
                "--scheduled-events=true",
            ])?;
            running.insert(vm.node_name.clone(), NodeManager { program, _metadata: metadata });
            loopback_ports.node_managers.extend(vm.addresses.iter().map(|&address| (address, probe_port)));
        }
        for (vm, port) in vms.iter().zip(probe_ports) {
            let answers = until("a node manager answers", async || Ok(probe(port, "/healthz").await? == 200));
            if let Err(error) = answers.await {
                bail!("{error}\n{}", running[&vm.node_name].program.log());
            }
        }

        let sim = cluster.sim.clone();
        let loopback_ports = Arc::new(loopback_ports);
        let mut probes = JoinSet::new();
        probes.spawn(async move { sim.run_health_probes(move |request| send(loopback_ports.clone(), request)).await });
        Ok(Self { running, _kube_proxy: kube_proxy, _probes: probes })
    }

    /// Kills the node manager of a VM, as the end of the VM would.
    pub fn stop(&mut self, vm: &Vm) {
        self.running.remove(&vm.node_name);
    }
}

async fn send(loopback_ports: Arc<LoopbackPorts>, request: ProbeRequest) -> ProbeAnswer {
    let port = match request.port {
        KUBE_PROXY_PORT => Some(loopback_ports.kube_proxy),
        NODE_MANAGER_PORT => loopback_ports.node_managers.get(&request.address).copied(),
        _ => None,
    };
    let Some(port) = port else { return ProbeAnswer::Failure };
    let is_success = match &request.path {
        Some(path) => probe(port, path).await.is_ok_and(|status| status == 200),
        None => tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok(),
    };
    if is_success { ProbeAnswer::Success } else { ProbeAnswer::Failure }
}

//! Whether every Node has someone to initialise it, and to answer its health probe.
//!
//! A Node that is left to nobody keeps the `uninitialized` taint, and never runs a pod. The usual way there is a change of
//! the node manager's image in upstream's chart, whose Windows DaemonSet then gets an image that has no Windows program.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use azure_ccm_component::{
    clients::describe,
    clock,
    node::{NodeView, UNINITIALIZED},
};
use azure_ccm_config::ProbeMode;
use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::Container};
use kube::{Api, api::ListParams};
use tokio::time::timeout;

use super::findings::{Findings, Status};
use crate::{context::Context, flags::Controller};

const LIST_TIMEOUT: Duration = Duration::from_secs(15);
/// A node manager's image can take this long to pull.
const MAX_INITIALISATION_TIME: Duration = Duration::from_mins(5);
const MAX_NAMES_SHOWN: usize = 10;
const KUBE_PROXY_PORT: u16 = 10256;
const LINUX: &str = "linux";
const LINUX_REMEDY: &str = "Run the node manager on these Nodes, or have the cloud-node controller take them: check --controllers and \
    --node-manager-os.";
const OTHER_REMEDY: &str = "Have the cloud-node controller take these Nodes: use --controllers=* and, if Linux Nodes have a node \
    manager, --node-manager-os=linux.";

/// A DaemonSet that runs a node manager, ours or upstream's.
struct NodeManager {
    name: String,
    image: String,
    node_selector: BTreeMap<String, String>,
    /// It has pods, and none of them is ready.
    is_down: bool,
    health_probe_port: Option<u16>,
    /// A `health-probe-proxy` runs in the same pod.
    has_probe_proxy: bool,
}

fn runs(container: &Container, program: &str) -> bool {
    let mut words = container.command.iter().flatten().chain(&container.image).chain([&container.name]);
    words.any(|word| word.contains(program))
}

impl NodeManager {
    fn new(daemon_set: DaemonSet) -> Option<Self> {
        let pod = daemon_set.spec?.template.spec?;
        let has_probe_proxy = pod.containers.iter().any(|container| runs(container, "health-probe-proxy"));
        let container = pod.containers.into_iter().find(|container| runs(container, "cloud-node-manager"))?;
        let mut arguments = container.command.iter().chain(&container.args).flatten();
        Some(Self {
            name: format!("{}/{}", daemon_set.metadata.namespace?, daemon_set.metadata.name?),
            health_probe_port: arguments.find_map(|word| word.strip_prefix("--health-probe-port=")?.parse().ok()),
            has_probe_proxy,
            image: container.image.unwrap_or_default(),
            node_selector: pod.node_selector.unwrap_or_default(),
            is_down: daemon_set
                .status
                .is_some_and(|status| status.desired_number_scheduled > 0 && status.number_ready == 0),
        })
    }

    fn selects(&self, node: &NodeView) -> bool {
        self.node_selector.iter().all(|(key, value)| node.labels.get(key) == Some(value))
    }

    fn is_for_linux(&self) -> bool {
        self.node_selector.get("kubernetes.io/os").is_some_and(|os| os == LINUX)
    }
}

/// Why it is in doubt that a Node, or the next one like it, will be initialised.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Problem {
    StillUninitialised,
    NoDaemonSet,
    DaemonSetIsDown(String),
    SharesImageWithLinux(String),
    CannotListDaemonSets(String),
}

pub(super) async fn check(context: &Context, nodes: &[Arc<NodeView>], findings: &mut Findings) {
    let flags = &context.flags;
    let is_left_to_others = |node: &&NodeView| !flags.runs(Controller::Node) || flags.leaves_to_node_manager(node);
    let nodes: Vec<_> = nodes.iter().map(Arc::as_ref).filter(|node| !node.is_outside_azure()).collect();
    let left_to_others: Vec<_> = nodes.iter().copied().filter(is_left_to_others).collect();
    let node_managers = list_node_managers(context).await;
    if left_to_others.is_empty() && flags.runs(Controller::Node) {
        findings.ok("the cloud-node controller initialises every Node");
    } else {
        check_initialisation(&left_to_others, &node_managers, findings);
    }
    if let Ok(node_managers) = &node_managers {
        check_health_probe(context, &nodes, node_managers, findings);
        let of_cloud_node: Vec<_> = nodes.iter().copied().filter(|node| !is_left_to_others(node)).collect();
        check_overlap(&of_cloud_node, node_managers, findings);
    }
}

/// Upstream's `cloud-node` initialises nothing, so a cluster may have it on beside a node manager and never have noticed.
fn check_overlap(of_cloud_node: &[&NodeView], node_managers: &[NodeManager], findings: &mut Findings) {
    let overlaps = |manager: &&NodeManager| of_cloud_node.iter().any(|node| manager.selects(node));
    if let Some(manager) = node_managers.iter().find(overlaps) {
        findings.warn(
            format!(
                "both the cloud-node controller and DaemonSet {} initialise Nodes, whichever is first",
                manager.name
            ),
            "Set --controllers=*,-cloud-node, or name the node manager's operating system in --node-manager-os.",
        );
    }
}

async fn list_node_managers(context: &Context) -> Result<Vec<NodeManager>, String> {
    let daemon_sets = Api::<DaemonSet>::all(context.clients.unfenced());
    match timeout(LIST_TIMEOUT, daemon_sets.list(&ListParams::default())).await {
        Ok(Ok(list)) => Ok(list.into_iter().filter_map(NodeManager::new).collect()),
        Ok(Err(error)) => Err(describe(&error)),
        Err(_) => Err("the API server does not answer".into()),
    }
}

fn check_initialisation(
    nodes: &[&NodeView],
    node_managers: &Result<Vec<NodeManager>, String>,
    findings: &mut Findings,
) {
    let mut groups = BTreeMap::<_, Vec<&NodeView>>::new();
    for node in nodes {
        if let Some(problem) = problem_of(node, node_managers) {
            groups.entry((operating_system(node), problem)).or_default().push(node);
        }
    }
    if groups.is_empty() {
        findings.ok(format!("{} Nodes are left to node managers, and none is overdue for initialisation", nodes.len()));
    }
    for ((os, problem), nodes) in groups {
        let (status, reason) = match problem {
            Problem::StillUninitialised => (Status::Failure, "they have been waiting for minutes".into()),
            // A static pod or a system service may have initialised them.
            Problem::NoDaemonSet if os == LINUX && !nodes.iter().any(|node| node.has_taint(UNINITIALIZED)) => {
                (Status::Warning, "no DaemonSet runs a node manager on them".into())
            }
            Problem::NoDaemonSet => (Status::Failure, "no DaemonSet runs a node manager on them".into()),
            Problem::DaemonSetIsDown(name) => (Status::Failure, format!("DaemonSet {name} has no ready pod")),
            Problem::SharesImageWithLinux(name) => (
                Status::Warning,
                format!("DaemonSet {name} shares its image with Linux, and ours has no program for {os}"),
            ),
            Problem::CannotListDaemonSets(error) => {
                (Status::Failure, format!("ours does not run on {os}, and no other can be looked for ({error})"))
            }
        };
        let message = format!("{os} Nodes would be left to nobody: they need a node manager, but {reason}");
        findings.list(status, message, names(&nodes), if os == LINUX { LINUX_REMEDY } else { OTHER_REMEDY });
    }
}

fn problem_of(node: &NodeView, node_managers: &Result<Vec<NodeManager>, String>) -> Option<Problem> {
    let is_linux = operating_system(node) == LINUX;
    let age = node.created.and_then(|created| Duration::try_from(clock::now().duration_since(created)).ok());
    let is_overdue = node.has_taint(UNINITIALIZED) && age.is_some_and(|age| age > MAX_INITIALISATION_TIME);
    if is_overdue {
        return Some(Problem::StillUninitialised);
    }
    let node_managers = match node_managers {
        Ok(node_managers) => node_managers,
        // The controller manager's own role may not list DaemonSets, and nearly every cluster has the Linux one.
        Err(_) if is_linux => return None,
        Err(error) => return Some(Problem::CannotListDaemonSets(error.clone())),
    };
    let selecting = node_managers.iter().filter(|node_manager| node_manager.selects(node));
    let Some(own) = selecting.min_by_key(|node_manager| node_manager.is_down) else {
        return Some(Problem::NoDaemonSet);
    };
    if own.is_down {
        return Some(Problem::DaemonSetIsDown(own.name.clone()));
    }
    let shares_image = node_managers.iter().any(|other| other.is_for_linux() && other.image == own.image);
    (!is_linux && shares_image).then(|| Problem::SharesImageWithLinux(own.name.clone()))
}

/// Draining by probe works only if the shared probe goes to the node managers, and then every Node needs one.
fn check_health_probe(context: &Context, nodes: &[&NodeView], node_managers: &[NodeManager], findings: &mut Findings) {
    let config = &context.config.load_balancer;
    let probed_port = (config.probe_mode == ProbeMode::Shared).then_some(config.shared_probe_port);
    let answering: Vec<_> =
        node_managers.iter().filter(|manager| manager.health_probe_port.is_some_and(|port| port != 0)).collect();
    let Some(first) = answering.first() else {
        let has_proxy = node_managers.iter().any(|manager| manager.has_probe_proxy);
        if let Some(port) = probed_port
            && port != KUBE_PROXY_PORT
            && !has_proxy
        {
            findings.warn(
                format!("no node manager answers the shared health probe on port {port}"),
                "Unless something else answers there, Services of policy Cluster get no connections. Set --health-probe-port.",
            );
        }
        return;
    };
    let probed: Vec<_> = answering.iter().filter(|manager| manager.health_probe_port == probed_port).collect();
    if probed.is_empty() {
        findings.warn(
            format!("DaemonSet {} answers health probes, but the load balancer does not probe its port", first.name),
            "Set clusterServiceLoadBalancerHealthProbeMode to shared, and clusterServiceSharedLoadBalancerHealthProbePort to that port.",
        );
        return;
    }
    let is_unanswered = |node: &&NodeView| {
        !node.is_excluded_from_load_balancers() && !probed.iter().any(|manager| manager.selects(node))
    };
    let unanswered: Vec<_> = nodes.iter().copied().filter(is_unanswered).collect();
    if unanswered.is_empty() {
        findings.ok("a node manager answers the shared health probe on every Node");
        return;
    }
    findings.list(
        Status::Warning,
        "no node manager answers the shared health probe on these Nodes",
        names(&unanswered),
        "They get no connections for Services of policy Cluster, unless a health-probe-proxy answers on that port.",
    );
}

fn operating_system(node: &NodeView) -> &str {
    node.operating_system().unwrap_or(LINUX)
}

fn names(nodes: &[&NodeView]) -> Vec<String> {
    let mut names: Vec<_> = nodes.iter().map(|node| node.name.to_string()).collect();
    names.sort();
    if names.len() > MAX_NAMES_SHOWN {
        let more = names.split_off(MAX_NAMES_SHOWN).len();
        names.push(format!("and {more} more"));
    }
    names
}

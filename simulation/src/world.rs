//! The true state: what Azure and Kubernetes hold, what was done to them, and which check has failed.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    net::IpAddr,
    sync::Arc,
};

use azure_ccm_arm_sim::{GROUP, LOCATION, Mode, SUBSCRIPTION, Sim, URL, json::merge};
use base64::prelude::{BASE64_STANDARD, Engine};
use fastrand::Rng;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    actors::{AutoscalerState, ForeignPart, GRACE, Machine, ServiceSpec},
    checks::CheckState,
    determinism::elapsed,
    faults::{False404s, FaultRates},
    kubernetes::{Kind, Store},
    layout::{Layout, PoolType},
    outage::Outage,
};

pub(crate) const CLUSTER_NAME: &str = "kubernetes";
pub(crate) const CONFIG_SECRET: &str = "config";
pub(crate) const SET_NAMES: [&str; 3] = ["uniform", "second", "available"];
/// Among several load balancers, each has the set at the same position as its primary one.
pub(crate) const LOAD_BALANCER_NAMES: [&str; 3] = [CLUSTER_NAME, "blue", "green"];

/// There is one thread, so the lock is never waited for.
pub(crate) type SharedWorld = Arc<Mutex<World>>;

/// What one seed came to.
#[derive(Debug, Default, Deserialize, Serialize)]
pub(crate) struct Outcome {
    /// The first promise that was broken.
    pub(crate) violation: Option<String>,
    /// A hash of every request, answer and change, with its time.
    pub(crate) digest: u64,
    pub(crate) seconds: u64,
    pub(crate) faults: BTreeMap<String, u64>,
    pub(crate) changes: BTreeMap<String, u64>,
    pub(crate) checked: BTreeMap<String, u64>,
    /// The heap that stopping the controllers frees, at the end of a run of days.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) held_bytes: Option<usize>,
}

pub(crate) struct World {
    pub(crate) rng: Rng,
    pub(crate) layout: Layout,
    pub(crate) azure: Sim,
    pub(crate) kubernetes: Store,
    pub(crate) fault_rates: FaultRates,
    pub(crate) false_404s: False404s,
    pub(crate) outage: Option<Outage>,
    /// The `--cluster-name` of the next process that starts.
    pub(crate) cluster_name: &'static str,
    /// Whether the next process that starts allocates pod ranges, writes routes and serves cluster-autoscaler.
    pub(crate) runs_every_controller: bool,
    /// A Uniform set, a Flexible one where the cloud has those, and an availability set.
    pub(crate) sets: [String; 3],
    /// Those that exist, and those that still have a Node.
    pub(crate) machines: Vec<Machine>,
    /// The Services that are to be served, by name.
    pub(crate) specs: BTreeMap<String, ServiceSpec>,
    /// How often a user has made or changed a Service, or has pruned orphans.
    pub(crate) user_edits: usize,
    pub(crate) foreign_parts: Vec<ForeignPart>,
    /// The addresses that a cluster of another name has in the NSG.
    pub(crate) other_cluster_addresses: Vec<IpAddr>,
    /// No more machines are added once there are this many.
    pub(crate) max_machines: usize,
    pub(crate) autoscaler: AutoscalerState,
    /// Requests that have been sent, and have not arrived.
    pub(crate) requests_on_their_way: usize,
    pub(crate) checks: CheckState,
    pub(crate) outcome: Outcome,
}

impl World {
    pub(crate) fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let azure = Sim::new();
        let mut knobs = azure.knobs();
        let layout = Layout::random(seed, &mut rng, &mut knobs);
        azure.configure(|held| *held = knobs.clone());
        tracing::info!(?layout, ?knobs);
        let sets = [
            azure.add_scale_set(SET_NAMES[0], Mode::Uniform),
            azure.add_scale_set(SET_NAMES[1], if layout.is_azure_stack { Mode::Uniform } else { Mode::Flexible }),
            azure.add_availability_set(SET_NAMES[2]),
        ];
        let mut world = Self {
            rng,
            layout,
            azure,
            kubernetes: Store::default(),
            fault_rates: FaultRates::default(),
            false_404s: False404s::default(),
            outage: None,
            cluster_name: CLUSTER_NAME,
            runs_every_controller: true,
            sets,
            machines: Vec::new(),
            specs: BTreeMap::new(),
            user_edits: 0,
            foreign_parts: Vec::new(),
            other_cluster_addresses: Vec::new(),
            max_machines: 0,
            autoscaler: AutoscalerState::default(),
            requests_on_their_way: 0,
            checks: CheckState::default(),
            outcome: Outcome::default(),
        };
        world.write_config();
        world
    }

    /// Each config differs from the last in one tag. Azure Policy may overrule the other.
    pub(crate) fn write_config(&mut self) {
        let mut config = json!({
            "resourceManagerEndpoint": URL, "useManagedIdentityExtension": true, "useInstanceMetadata": false,
            "subscriptionId": SUBSCRIPTION, "resourceGroup": GROUP, "location": LOCATION,
            "vnetName": "vnet", "subnetName": "nodes", "securityGroupName": "nsg", "routeTableName": "routes",
            "nodeInstanceNotFoundGracePeriodInSeconds": GRACE.as_secs(),
            "tags": format!("team=shop,config={}", self.kubernetes.version()),
        });
        if self.layout.is_azure_stack {
            let sign_in = json!({
                "cloud": "AzureStackCloud", "useManagedIdentityExtension": false,
                "tenantId": "adfs", "aadClientId": "app", "aadClientSecret": "secret",
            });
            merge(&mut config, &sign_in);
        }
        if self.layout.pool_type != PoolType::Nic {
            config["loadBalancerBackendPoolConfigurationType"] = json!("nodeIP");
        }
        if self.layout.pool_type == PoolType::IpOnSeveralLoadBalancers {
            let names = [self.cluster_name, LOAD_BALANCER_NAMES[1], LOAD_BALANCER_NAMES[2]];
            let entries = names.iter().zip(SET_NAMES).map(|(name, set)| json!({"name": name, "primaryVMSet": set}));
            config["multipleStandardLoadBalancerConfigurations"] = entries.take(self.layout.configurations).collect();
        }
        if self.layout.drains_by_admin_state {
            config["enableAdminStateDrain"] = true.into();
        }
        if self.kubernetes.get(Kind::Secrets, CONFIG_SECRET).is_none() {
            self.kubernetes.create(Kind::Secrets, json!({"metadata": {"name": CONFIG_SECRET}}));
        }
        let data: Value = json!({"cloud-config": BASE64_STANDARD.encode(config.to_string())});
        self.kubernetes.edit(Kind::Secrets, CONFIG_SECRET, |secret| secret["data"] = data);
    }

    pub(crate) fn add_to_digest(&mut self, what: impl Hash) {
        let mut hasher = DefaultHasher::new();
        (self.outcome.digest, elapsed().to_bits(), what).hash(&mut hasher);
        self.outcome.digest = hasher.finish();
    }

    pub(crate) fn record_fault(&mut self, fault: &str) {
        tracing::info!("FAULT {fault}");
        count(&mut self.outcome.faults, fault);
    }

    pub(crate) fn record_change(&mut self, change: &str, subject: &str) {
        tracing::info!("CHANGE {change}: {subject}");
        self.add_to_digest((change, subject));
        count(&mut self.outcome.changes, change);
    }

    /// Counts a check, and keeps the first failure.
    pub(crate) fn check(&mut self, what: &str, verdict: Result<(), String>) {
        count(&mut self.outcome.checked, what);
        if let Err(reason) = verdict {
            tracing::error!("VIOLATION {what}: {reason}");
            self.outcome.violation.get_or_insert_with(|| format!("at {:.3} s, {what}: {reason}", elapsed()));
        }
    }
}

fn count(counts: &mut BTreeMap<String, u64>, what: &str) {
    *counts.entry(what.into()).or_default() += 1;
}

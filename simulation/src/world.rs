//! The true state: what Azure and Kubernetes hold, what was done to them, and which check has failed.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use azure_ccm_arm_sim::{GROUP, LOCATION, Mode, ParentPut, SUBSCRIPTION, Sim, URL, json::merge};
use base64::prelude::{BASE64_STANDARD, Engine};
use fastrand::Rng;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    actors::{ForeignPart, GRACE, Machine, ServiceSpec},
    checks::CheckState,
    determinism::elapsed,
    faults::{False404s, FaultRates, one_in, pick, random_duration},
    kubernetes::{Kind, Store},
};

pub(crate) const CLUSTER_NAME: &str = "kubernetes";
pub(crate) const CONFIG_SECRET: &str = "config";

/// There is one thread, so the lock is never waited for.
pub(crate) type SharedWorld = Arc<Mutex<World>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PoolType {
    Nic,
    Ip,
    IpOnTwoLoadBalancers,
}

/// What a seed chooses once.
#[derive(Debug)]
pub(crate) struct Layout {
    pub(crate) pool_type: PoolType,
    pub(crate) is_dual_stack: bool,
    /// Azure Stack Hub, which has NIC-based pools, and no Flexible sets, IPv6 or private links.
    pub(crate) is_azure_stack: bool,
    pub(crate) parent_put: ParentPut,
    /// False 404s of VMs come for all VMs together, and not for one at a time.
    pub(crate) loses_all_vms: bool,
}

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
    /// The `--cluster-name` of the next process that starts.
    pub(crate) cluster_name: &'static str,
    /// Whether the next process that starts allocates pod ranges and writes routes.
    pub(crate) manages_routes: bool,
    /// A Uniform set, a Flexible one where the cloud has those, and an availability set.
    pub(crate) sets: [String; 3],
    /// Those that exist, and those that still have a Node.
    pub(crate) machines: Vec<Machine>,
    /// The Services that are to be served, by name.
    pub(crate) specs: BTreeMap<String, ServiceSpec>,
    pub(crate) foreign_parts: Vec<ForeignPart>,
    /// The addresses that a cluster of another name has in the NSG.
    pub(crate) other_cluster_addresses: Vec<IpAddr>,
    pub(crate) checks: CheckState,
    pub(crate) outcome: Outcome,
}

impl World {
    pub(crate) fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let azure = Sim::new();
        azure.configure(|knobs| {
            knobs.randomize(|count| rng.usize(..count));
            knobs.dual_stack = one_in(&mut rng, 3);
            knobs.older_windows = rng.bool();
            knobs.vm_zones = rng.bool();
            knobs.retry_after = !one_in(&mut rng, 4);
            knobs.recorded_speed = one_in(&mut rng, 5);
            knobs.operation_time = Duration::from_millis(200) + random_duration(&mut rng, Duration::from_secs(6));
            knobs.page_size = pick(&mut rng, [3, 100]);
            if one_in(&mut rng, 10) {
                knobs.use_azure_stack();
            }
            if rng.bool() {
                knobs.list_lag = random_duration(&mut rng, Duration::from_secs(20));
            }
        });
        let knobs = azure.knobs();
        let pool_type = pick(&mut rng, [PoolType::Nic, PoolType::Ip, PoolType::IpOnTwoLoadBalancers]);
        let layout = Layout {
            pool_type: if knobs.azure_stack { PoolType::Nic } else { pool_type },
            is_azure_stack: knobs.azure_stack,
            is_dual_stack: knobs.dual_stack,
            parent_put: knobs.parent_put,
            loses_all_vms: one_in(&mut rng, 3),
        };
        tracing::info!(?layout, ?knobs);
        let sets = [
            azure.add_scale_set("uniform", Mode::Uniform),
            azure.add_scale_set("second", if layout.is_azure_stack { Mode::Uniform } else { Mode::Flexible }),
            azure.add_availability_set("available"),
        ];
        let mut world = Self {
            rng,
            layout,
            azure,
            kubernetes: Store::default(),
            fault_rates: FaultRates::default(),
            false_404s: False404s::default(),
            cluster_name: CLUSTER_NAME,
            manages_routes: true,
            sets,
            machines: Vec::new(),
            specs: BTreeMap::new(),
            foreign_parts: Vec::new(),
            other_cluster_addresses: Vec::new(),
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
        if self.layout.pool_type == PoolType::IpOnTwoLoadBalancers {
            config["multipleStandardLoadBalancerConfigurations"] = json!([
                {"name": self.cluster_name, "primaryVMSet": "uniform"},
                {"name": "blue", "primaryVMSet": "second"},
            ]);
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

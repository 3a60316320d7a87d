//! The truth: what Azure and Kubernetes hold, what was done to them, and what has been seen to go wrong.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use azure_ccm_arm_sim::{GROUP, LOCATION, Mode, ParentPut, SUBSCRIPTION, Sim, URL};
use base64::prelude::{BASE64_STANDARD, Engine};
use fastrand::Rng;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    actors::{Foreign, GRACE, Machine, Wish},
    checks::Watchman,
    determinism::elapsed,
    kubernetes::{Kind, Store},
    weather::{Weather, up_to},
};

pub(crate) const CONFIG_SECRET: &str = "config";

/// There is one thread, so the lock is never waited for.
pub(crate) type Shared = Arc<Mutex<World>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pools {
    ByNic,
    ByAddress,
    /// By address, on two load balancers.
    Multiple,
}

#[derive(Debug)]
pub(crate) struct Layout {
    pub(crate) pools: Pools,
    pub(crate) is_dual_stack: bool,
    pub(crate) parent_put: ParentPut,
}

/// What one seed came to.
#[derive(Debug, Default, Deserialize, Serialize)]
pub(crate) struct Outcome {
    /// The first promise that was broken.
    pub(crate) violation: Option<String>,
    /// Of every request, answer and change, with its time.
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
    pub(crate) dice: Rng,
    pub(crate) layout: Layout,
    pub(crate) azure: Sim,
    pub(crate) kubernetes: Store,
    pub(crate) weather: Weather,
    /// A Uniform set, a Flexible one and an availability set.
    pub(crate) sets: [String; 3],
    /// Those that exist, and those that still have a Node.
    pub(crate) machines: Vec<Machine>,
    /// By the name of the Service.
    pub(crate) wishes: BTreeMap<String, Wish>,
    pub(crate) foreign: Vec<Foreign>,
    pub(crate) watchman: Watchman,
    pub(crate) outcome: Outcome,
}

impl World {
    pub(crate) fn new(seed: u64) -> Self {
        let (mut dice, azure) = (Rng::with_seed(seed), Sim::new());
        let layout = Layout {
            pools: [Pools::ByNic, Pools::ByAddress, Pools::Multiple][dice.usize(..3)],
            is_dual_stack: dice.u8(..3) == 0,
            parent_put: [ParentPut::Ignores, ParentPut::Applies, ParentPut::Clears][dice.usize(..5) / 2],
        };
        azure.configure(|knobs| {
            (knobs.dual_stack, knobs.parent_put, knobs.older_windows) =
                (layout.is_dual_stack, layout.parent_put, dice.bool());
            knobs.operation_time = Duration::from_millis(200) + up_to(&mut dice, 6000);
            knobs.list_lag = up_to(&mut dice, 20_000) * dice.u32(..2);
            knobs.page_size = if dice.bool() { 3 } else { 100 };
            tracing::info!(?layout, ?knobs);
        });
        let sets = [
            azure.add_scale_set("uniform", Mode::Uniform),
            azure.add_scale_set("flexible", Mode::Flexible),
            azure.add_availability_set("available"),
        ];
        let (kubernetes, weather, machines, wishes, foreign, watchman, outcome) = Default::default();
        let mut world =
            Self { dice, layout, azure, kubernetes, weather, sets, machines, wishes, foreign, watchman, outcome };
        world.kubernetes.create(Kind::Secrets, json!({"metadata": {"name": CONFIG_SECRET}}));
        world.write_config();
        world
    }

    /// Each config differs from the last in a tag.
    pub(crate) fn write_config(&mut self) {
        let mut config = json!({
            "resourceManagerEndpoint": URL, "useManagedIdentityExtension": true, "useInstanceMetadata": false,
            "subscriptionId": SUBSCRIPTION, "resourceGroup": GROUP, "location": LOCATION,
            "vnetName": "vnet", "subnetName": "nodes", "securityGroupName": "nsg", "routeTableName": "routes",
            "nodeInstanceNotFoundGracePeriodInSeconds": GRACE.as_secs(), "tags": format!("config={}", self.kubernetes.version()),
        });
        if self.layout.pools != Pools::ByNic {
            config["loadBalancerBackendPoolConfigurationType"] = json!("nodeIP");
        }
        if self.layout.pools == Pools::Multiple {
            config["multipleStandardLoadBalancerConfigurations"] = json!([{"name": "kubernetes", "primaryVMSet": "uniform"}, {"name": "blue", "primaryVMSet": "flexible"}]);
        }
        let data: Value = json!({"cloud-config": BASE64_STANDARD.encode(config.to_string())});
        self.kubernetes.edit(Kind::Secrets, CONFIG_SECRET, |secret| secret["data"] = data);
    }

    pub(crate) fn digest(&mut self, what: impl Hash) {
        let mut hasher = DefaultHasher::new();
        (self.outcome.digest, elapsed().to_bits(), what).hash(&mut hasher);
        self.outcome.digest = hasher.finish();
    }

    pub(crate) fn note_fault(&mut self, fault: &str) {
        tracing::info!("FAULT {fault}");
        count(&mut self.outcome.faults, fault);
    }

    pub(crate) fn note_change(&mut self, change: &str, subject: &str) {
        tracing::info!("CHANGE {change}: {subject}");
        self.digest((change, subject));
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
    match counts.get_mut(what) {
        Some(count) => *count += 1,
        None => drop(counts.insert(what.into(), 1)),
    }
}

//! A provider, called as the autoscaler would call it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use azure_ccm_arm::GroupId;
use azure_ccm_arm_sim::{GROUP, Mode, SUBSCRIPTION, Sim, Vm};
use azure_ccm_autoscaler::{
    Autoscaler, Discovery, Nodes, Settings,
    proto::{cloud_provider_server::CloudProvider, instance_status::InstanceState, *},
};
use azure_ccm_config::Config;
use azure_ccm_vmset::{ProviderId, Registry, conformance};
use parking_lot::Mutex;
use prost::Message;
use serde_json::json;
use tonic::{Code, Request};

#[derive(Default)]
pub(crate) struct Cluster {
    pub(crate) provider_ids: Mutex<Vec<String>>,
    pub(crate) departing: Mutex<Vec<ProviderId>>,
}

impl Nodes for Cluster {
    fn provider_ids(&self) -> HashMap<ProviderId, Arc<str>> {
        self.provider_ids.lock().iter().map(|text| (text.parse().unwrap(), text.as_str().into())).collect()
    }

    fn expect_deletion(&self, machines: &[ProviderId]) {
        self.departing.lock().extend_from_slice(machines);
    }
}

pub(crate) struct Fixture {
    pub(crate) provider: Autoscaler,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) registry: Registry,
}

pub(crate) async fn sleep_secs(seconds: u64) {
    tokio::time::sleep(Duration::from_secs(seconds)).await;
}

/// A group `workers` of three, with its id.
pub(crate) fn of_each_kind() -> impl Iterator<Item = (Sim, String, Vec<Vm>)> {
    [Some(Mode::Uniform), Some(Mode::Flexible), None].into_iter().map(|mode| {
        let sim = Sim::new();
        let set = mode.map_or_else(|| sim.add_availability_set("workers"), |mode| sim.add_scale_set("workers", mode));
        let vms = if mode.is_some() { sim.grow(&set, 3) } else { sim.add_agent_pool("workers", 3) };
        (sim, set, vms)
    })
}

impl Fixture {
    pub(crate) async fn start(sim: &Sim, specs: &[&str]) -> Self {
        let config = json!({"subscriptionId": SUBSCRIPTION, "resourceGroup": GROUP, "deployment": "cluster", "deploymentParameters": {"key": {"value": "0123"}}, "maxDeploymentsCount": 1});
        let config = Config::parse("test", config.to_string().as_bytes(), &|_| None).unwrap().config;
        let inventory = conformance::inventory(sim);
        let registry = Registry::new(inventory.clone(), azure_ccm_connect::built_in_kinds(&config, &inventory));
        let discovery = Discovery::new(
            specs.iter().filter_map(|spec| spec.parse().ok()).collect(),
            specs.iter().filter_map(|spec| spec.parse().ok()).collect(),
        );
        let cluster = Arc::<Cluster>::default();
        let mut settings = Settings::new(GroupId::new(SUBSCRIPTION, GROUP), discovery);
        settings.fast_delete = true;
        let provider = Autoscaler::new(settings, registry.clone(), cluster.clone());
        let watcher = provider.clone();
        tokio::spawn(async move { watcher.watch().await });
        sleep_secs(3).await;
        Self { provider, cluster, registry }
    }

    pub(crate) async fn groups(&self) -> Result<Vec<String>, Code> {
        self.provider.refresh(Request::new(RefreshRequest {})).await.map_err(|status| status.code())?;
        Ok(self
            .provider
            .node_groups(Request::new(NodeGroupsRequest {}))
            .await
            .unwrap()
            .into_inner()
            .node_groups
            .into_iter()
            .map(|group| group.debug)
            .collect())
    }

    pub(crate) async fn group_of(&self, provider_id: &str) -> String {
        let node = Some(ExternalGrpcNode { provider_id: provider_id.into(), ..Default::default() });
        self.provider
            .node_group_for_node(Request::new(NodeGroupForNodeRequest { node }))
            .await
            .unwrap()
            .into_inner()
            .node_group
            .unwrap()
            .id
    }

    pub(crate) async fn target(&self, id: &str) -> i32 {
        self.provider
            .node_group_target_size(Request::new(NodeGroupTargetSizeRequest { id: id.into() }))
            .await
            .unwrap()
            .into_inner()
            .target_size
    }

    /// Each with its state, and whether it has an error.
    pub(crate) async fn instances(&self, id: &str) -> Vec<(String, InstanceState, bool)> {
        let instances = self
            .provider
            .node_group_nodes(Request::new(NodeGroupNodesRequest { id: id.into() }))
            .await
            .unwrap()
            .into_inner()
            .instances;
        instances
            .into_iter()
            .map(|Instance { id, status }| {
                (id, status.as_ref().unwrap().instance_state(), status.unwrap().error_info.is_some())
            })
            .collect()
    }

    pub(crate) async fn template(&self, id: &str) -> Node {
        let request = Request::new(NodeGroupTemplateNodeInfoRequest { id: id.into() });
        let answer = self.provider.node_group_template_node_info(request).await.unwrap().into_inner();
        Node::decode(&answer.node_bytes[..]).unwrap()
    }

    pub(crate) async fn increase(&self, id: &str, delta: i32) -> Code {
        code(
            self.provider
                .node_group_increase_size(Request::new(NodeGroupIncreaseSizeRequest { id: id.into(), delta }))
                .await,
        )
    }

    pub(crate) async fn decrease(&self, id: &str, delta: i32) -> Code {
        code(
            self.provider
                .node_group_decrease_target_size(Request::new(NodeGroupDecreaseTargetSizeRequest {
                    id: id.into(),
                    delta,
                }))
                .await,
        )
    }

    pub(crate) async fn delete(&self, id: &str, provider_ids: &[&str]) -> Code {
        let nodes = provider_ids
            .iter()
            .map(|id| ExternalGrpcNode { provider_id: (*id).into(), ..Default::default() })
            .collect();
        code(
            self.provider
                .node_group_delete_nodes(Request::new(NodeGroupDeleteNodesRequest { id: id.into(), nodes }))
                .await,
        )
    }
}

fn code<T>(answer: Result<T, tonic::Status>) -> Code {
    answer.map_or_else(|status| status.code(), |_| Code::Ok)
}

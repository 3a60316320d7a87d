//! The RPCs.

use std::{collections::BTreeMap, sync::atomic::Ordering};

use azure_ccm_arm::Name;
use azure_ccm_vmset::{ProviderId, scaling::ScaleSet};
use prost::Message;
use tonic::{Request, Response, Status};

use crate::{
    Autoscaler,
    group::NodeGroup,
    options::options,
    proto::{cloud_provider_server::CloudProvider, *},
    refusal::Refusal,
    template,
};

type Answer<T> = Result<Response<T>, Status>;

impl Autoscaler {
    /// Fails until the groups are loaded, since cluster-autoscaler would take an empty answer to mean that there are none.
    fn with_all_groups<T>(&self, read: impl FnOnce(&BTreeMap<Name, NodeGroup>) -> T) -> Result<T, Refusal> {
        if !self.0.is_loaded.load(Ordering::Relaxed) {
            return Err(Refusal::NotLoaded);
        }
        self.0.groups.lock().as_ref().map(read).ok_or(Refusal::NotLoaded)
    }

    fn scale_set_template(&self, set: &ScaleSet, zone: Option<&str>) -> Result<Node, Status> {
        let model = &set.model;
        let Some(sizes) = self.0.registry.inventory().known_sizes(&model.location) else {
            return Err(Status::unavailable("the sizes of VMs have not been read from Azure yet"));
        };
        let Some(size) = sizes.get(&model.size) else {
            return Err(Status::failed_precondition(format!(
                "Azure lists no size {} in {}",
                model.size, model.location
            )));
        };
        Ok(template::scale_set_node(set, size, zone))
    }
}

#[tonic::async_trait]
impl CloudProvider for Autoscaler {
    async fn refresh(&self, _: Request<RefreshRequest>) -> Answer<RefreshResponse> {
        Ok(Response::new(self.with_all_groups(|_| RefreshResponse {})?))
    }

    async fn node_groups(&self, _: Request<NodeGroupsRequest>) -> Answer<NodeGroupsResponse> {
        Ok(Response::new(NodeGroupsResponse {
            node_groups: self.with_all_groups(|groups| groups.values().map(NodeGroup::describe).collect())?,
        }))
    }

    async fn node_group_for_node(&self, request: Request<NodeGroupForNodeRequest>) -> Answer<NodeGroupForNodeResponse> {
        let machine = request.into_inner().node.and_then(|node| node.provider_id.parse::<ProviderId>().ok());
        let has_machine = |group: &&NodeGroup| machine.as_ref().is_some_and(|machine| group.has(machine));
        let found = self.with_all_groups(|groups| groups.values().find(has_machine).map(NodeGroup::describe))?;
        Ok(Response::new(NodeGroupForNodeResponse { node_group: Some(found.unwrap_or_default()) }))
    }

    async fn node_group_target_size(
        &self,
        request: Request<NodeGroupTargetSizeRequest>,
    ) -> Answer<NodeGroupTargetSizeResponse> {
        let target = self.with_group(&request.into_inner().id.into(), |group| Ok(group.target_size()))?;
        Ok(Response::new(NodeGroupTargetSizeResponse { target_size: target.try_into().unwrap_or(i32::MAX) }))
    }

    /// Cluster-autoscaler compares ids with case, and deletes an instance that matches no Node. So a Node's own spelling is given.
    async fn node_group_nodes(&self, request: Request<NodeGroupNodesRequest>) -> Answer<NodeGroupNodesResponse> {
        let nodes = self.0.nodes.provider_ids();
        let mut instances: Vec<_> = self.with_group(&request.into_inner().id.into(), |group| {
            let members = group.members()?.iter().map(|(id, member)| {
                let spelling = nodes.get(id);
                let status = member.status(self.0.settings.fast_delete && spelling.is_none());
                Instance { id: spelling.map_or_else(|| id.to_string(), ToString::to_string), status: Some(status) }
            });
            Ok(members.collect())
        })?;
        instances.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(Response::new(NodeGroupNodesResponse { instances }))
    }

    async fn node_group_increase_size(
        &self,
        request: Request<NodeGroupIncreaseSizeRequest>,
    ) -> Answer<NodeGroupIncreaseSizeResponse> {
        let NodeGroupIncreaseSizeRequest { id, delta } = request.into_inner();
        self.increase(id.into(), delta).await?;
        Ok(Response::new(NodeGroupIncreaseSizeResponse {}))
    }

    async fn node_group_delete_nodes(
        &self,
        request: Request<NodeGroupDeleteNodesRequest>,
    ) -> Answer<NodeGroupDeleteNodesResponse> {
        let NodeGroupDeleteNodesRequest { id, nodes } = request.into_inner();
        self.delete(id.into(), nodes.into_iter().map(|node| node.provider_id).collect()).await?;
        Ok(Response::new(NodeGroupDeleteNodesResponse {}))
    }

    async fn node_group_decrease_target_size(
        &self,
        request: Request<NodeGroupDecreaseTargetSizeRequest>,
    ) -> Answer<NodeGroupDecreaseTargetSizeResponse> {
        let NodeGroupDecreaseTargetSizeRequest { id, delta } = request.into_inner();
        self.decrease(&id.into(), delta)?;
        Ok(Response::new(NodeGroupDecreaseTargetSizeResponse {}))
    }

    async fn node_group_template_node_info(
        &self,
        request: Request<NodeGroupTemplateNodeInfoRequest>,
    ) -> Answer<NodeGroupTemplateNodeInfoResponse> {
        let name = request.into_inner().id.into();
        let (set, zone) =
            self.with_group(&name, |group| Ok((group.azure.group.set.clone(), group.next_template_zone())))?;
        let node = match set {
            Some(set) => self.scale_set_template(&set, zone.as_deref())?,
            None => template::node_without_room(&name),
        };
        let bytes = node.encode_to_vec();
        Ok(Response::new(NodeGroupTemplateNodeInfoResponse { node_info: bytes.clone(), node_bytes: bytes }))
    }

    async fn node_group_get_options(
        &self,
        request: Request<NodeGroupAutoscalingOptionsRequest>,
    ) -> Answer<NodeGroupAutoscalingOptionsResponse> {
        let NodeGroupAutoscalingOptionsRequest { id, defaults } = request.into_inner();
        let set = self.with_group(&id.into(), |group| Ok(group.azure.group.set.clone()))?;
        Ok(Response::new(NodeGroupAutoscalingOptionsResponse {
            node_group_autoscaling_options: set.zip(defaults).and_then(|(set, defaults)| options(&set.tags, defaults)),
        }))
    }

    async fn gpu_label(&self, _: Request<GpuLabelRequest>) -> Answer<GpuLabelResponse> {
        Ok(Response::new(GpuLabelResponse { label: template::GPU_LABEL.into() }))
    }

    async fn get_available_gpu_types(
        &self,
        _: Request<GetAvailableGpuTypesRequest>,
    ) -> Answer<GetAvailableGpuTypesResponse> {
        let gpu_types =
            ["a100", "k80", "p100", "v100"].map(|model| (format!("nvidia-tesla-{model}"), Default::default())).into();
        Ok(Response::new(GetAvailableGpuTypesResponse { gpu_types }))
    }

    /// Cluster-autoscaler is exiting. The inventory serves the controllers too, so nothing is stopped.
    async fn cleanup(&self, _: Request<CleanupRequest>) -> Answer<CleanupResponse> {
        Ok(Response::new(CleanupResponse {}))
    }
}

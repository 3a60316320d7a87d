//! The RPCs.

use std::{collections::BTreeMap, sync::atomic::Ordering};

use azure_ccm_arm::{Error as AzureError, Name};
use azure_ccm_vmset::{Error, ProviderId};
use prost::Message;
use tonic::{Code, Request, Response, Status};

use crate::{
    Autoscaler,
    changes::Refusal,
    group::NodeGroup,
    options::options,
    proto::{cloud_provider_server::CloudProvider, *},
    template,
};

type Answer<T> = Result<Response<T>, Status>;

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let code = match &refusal {
            Refusal::NotLoaded | Refusal::Occupied => Code::Unavailable,
            Refusal::NoSuchGroup(_) | Refusal::Azure(Error::NotShown(_)) => Code::NotFound,
            Refusal::WrongSign(_) | Refusal::Foreign(_) => Code::InvalidArgument,
            Refusal::OutOfLimits(..) | Refusal::WouldDelete(_) => Code::OutOfRange,
            Refusal::Azure(Error::Azure(AzureError::Throttled { .. })) => Code::ResourceExhausted,
            Refusal::Azure(Error::Azure(AzureError::Forbidden(_))) => Code::PermissionDenied,
            Refusal::Azure(Error::Azure(AzureError::Refused(_)) | Error::Unconfigured(_)) => Code::FailedPrecondition,
            Refusal::Azure(_) => Code::Unavailable,
        };
        Self::new(code, refusal.to_string())
    }
}

impl Autoscaler {
    /// No groups is a different answer from none known yet.
    fn with_all<T>(&self, read: impl FnOnce(&BTreeMap<Name, NodeGroup>) -> T) -> Result<T, Refusal> {
        self.0
            .groups
            .lock()
            .as_ref()
            .filter(|_| self.0.is_loaded.load(Ordering::Relaxed))
            .map(read)
            .ok_or(Refusal::NotLoaded)
    }
}

/// A change goes on if its caller gives up, so that memory is never left behind Azure.
async fn detached(change: impl Future<Output = Result<(), Refusal>> + Send + 'static) -> Result<(), Status> {
    Ok(tokio::spawn(change).await.map_err(|_| Status::unavailable("the server is stopping"))??)
}

#[tonic::async_trait]
impl CloudProvider for Autoscaler {
    async fn refresh(&self, _: Request<RefreshRequest>) -> Answer<RefreshResponse> {
        Ok(Response::new(self.with_all(|_| RefreshResponse {})?))
    }

    async fn node_groups(&self, _: Request<NodeGroupsRequest>) -> Answer<NodeGroupsResponse> {
        Ok(Response::new(NodeGroupsResponse {
            node_groups: self.with_all(|groups| groups.values().map(NodeGroup::describe).collect())?,
        }))
    }

    async fn node_group_for_node(&self, request: Request<NodeGroupForNodeRequest>) -> Answer<NodeGroupForNodeResponse> {
        let machine = request.into_inner().node.and_then(|node| node.provider_id.parse::<ProviderId>().ok());
        let found = self.with_all(|groups| {
            groups
                .values()
                .find(|known| machine.as_ref().is_some_and(|machine| known.has(machine)))
                .map(NodeGroup::describe)
        })?;
        Ok(Response::new(NodeGroupForNodeResponse { node_group: Some(found.unwrap_or_default()) }))
    }

    async fn node_group_target_size(
        &self,
        request: Request<NodeGroupTargetSizeRequest>,
    ) -> Answer<NodeGroupTargetSizeResponse> {
        let target = self.with_group(&request.into_inner().id.into(), |known| Ok(known.target))?;
        Ok(Response::new(NodeGroupTargetSizeResponse { target_size: target.try_into().unwrap_or(i32::MAX) }))
    }

    /// The autoscaler compares ids with case, and deletes an instance that matches no Node. So a Node's own spelling is given.
    async fn node_group_nodes(&self, request: Request<NodeGroupNodesRequest>) -> Answer<NodeGroupNodesResponse> {
        let nodes = self.0.nodes.provider_ids();
        let mut instances: Vec<_> = self.with_group(&request.into_inner().id.into(), |known| {
            let members = known.members.as_ref().ok_or(Refusal::NotLoaded)?.iter().map(|(id, member)| {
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
        let (autoscaler, NodeGroupIncreaseSizeRequest { id, delta }) = (self.clone(), request.into_inner());
        detached(async move { autoscaler.increase(&id.into(), delta).await }).await?;
        Ok(Response::new(NodeGroupIncreaseSizeResponse {}))
    }

    async fn node_group_delete_nodes(
        &self,
        request: Request<NodeGroupDeleteNodesRequest>,
    ) -> Answer<NodeGroupDeleteNodesResponse> {
        let (autoscaler, NodeGroupDeleteNodesRequest { id, nodes }) = (self.clone(), request.into_inner());
        detached(async move {
            autoscaler.delete(&id.into(), nodes.into_iter().map(|node| node.provider_id).collect()).await
        })
        .await?;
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
        let set = self.with_group(&request.into_inner().id.into(), |known| Ok(known.group.set.clone()))?;
        let set = set.ok_or_else(|| Status::unimplemented("an agent pool has no model to make a template from"))?;
        let sizes = self
            .0
            .registry
            .inventory()
            .known_sizes()
            .ok_or_else(|| Status::unavailable("the sizes of VMs have not been read from Azure yet"))?;
        let size = sizes.get(&set.model.size).ok_or_else(|| {
            Status::failed_precondition(format!("Azure lists no size {} in {}", set.model.size, set.model.location))
        })?;
        let bytes = template::node(&set, size).encode_to_vec();
        Ok(Response::new(NodeGroupTemplateNodeInfoResponse { node_info: bytes.clone(), node_bytes: bytes }))
    }

    async fn node_group_get_options(
        &self,
        request: Request<NodeGroupAutoscalingOptionsRequest>,
    ) -> Answer<NodeGroupAutoscalingOptionsResponse> {
        let NodeGroupAutoscalingOptionsRequest { id, defaults } = request.into_inner();
        let set = self.with_group(&id.into(), |known| Ok(known.group.set.clone()))?;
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

    /// The autoscaler is exiting. The inventory is not its own, and goes on.
    async fn cleanup(&self, _: Request<CleanupRequest>) -> Answer<CleanupResponse> {
        Ok(Response::new(CleanupResponse {}))
    }
}

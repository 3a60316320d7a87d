//! What a path and method mean: the API version to ask for, and the limits that the request counts against.

use http::Method;

use crate::{ApiProfile, Kind, Name, ResourceId, budget::Policy};

/// All that the pipeline needs to know about a request, apart from its URL and body.
#[derive(Clone, Debug)]
pub(crate) struct Route {
    pub(crate) method: Method,
    pub(crate) path: ResourceId,
    pub(crate) subscription: Name,
    pub(crate) kind: Option<Kind>,
    pub(crate) verb: &'static str,
    pub(crate) policy: Policy,
    /// What the policy's per-resource limit counts by, if it has one for this call.
    pub(crate) resource: Option<ResourceId>,
    is_network: bool,
    is_scale_set_network: bool,
}

impl Route {
    pub(crate) fn new(method: Method, path: &ResourceId) -> Self {
        let (provider, rest) = path.split_at_provider().unwrap_or_default();
        let has_type = |name: &str| rest.iter().step_by(2).any(|found| found.eq_ignore_ascii_case(name));
        let is_compute = provider.eq_ignore_ascii_case("Microsoft.Compute");
        let is_scale_set_network = is_compute && (has_type("networkInterfaces") || has_type("publicIPAddresses"));
        let is_network = is_scale_set_network || provider.eq_ignore_ascii_case("Microsoft.Network");

        // A last segment without a name after it is a collection, or else an action or view of what precedes it.
        let ends_unnamed = rest.len() % 2 == 1;
        let is_list = ends_unnamed && method == Method::GET && path.name() != "instanceView";
        let action = (ends_unnamed && !is_list).then(|| path.name());
        let (above, _) = path.as_str().rsplit_once('/').unwrap_or_default();
        let above = ResourceId::unchecked(above.into());
        let subject = if action.is_some() { &above } else { path };
        let kind = if !is_scale_set_network {
            subject.kind().or_else(|| subject.parent()?.kind())
        } else if has_type("publicIPAddresses") {
            Some(Kind::PublicIPAddress)
        } else {
            Some(Kind::Interface)
        };
        let policy =
            if is_network { Policy::of_network(&method) } else { Policy::of(&method, kind, is_list, action.as_ref()) };
        let resource = match kind {
            // A list of instances counts against their scale set.
            Some(Kind::VirtualMachineScaleSetVM) if is_list => Some(above),
            // Actions on a scale set, such as deleting instances, count only against the subscription.
            Some(Kind::VirtualMachineScaleSet) if method == Method::POST => None,
            _ if is_list => None,
            _ => Some(subject.clone()),
        };
        let verb = match method {
            Method::GET if is_list => "list",
            Method::GET => "get",
            Method::PUT => "create_or_update",
            Method::PATCH => "update",
            Method::DELETE => "delete",
            _ => "action",
        };
        let subscription = path.subscription().unwrap_or_default();
        Self {
            method,
            path: path.clone(),
            subscription,
            kind,
            verb,
            policy,
            resource,
            is_network,
            is_scale_set_network,
        }
    }

    /// The poll, at `poll_path`, of the operation that this request began.
    pub(crate) fn poll(&self, poll_path: &str) -> Self {
        let policy = match self.policy {
            _ if self.is_network => Policy::NetworkRead,
            Policy::Unlisted { kind, .. } => Policy::Unlisted { kind, writes: false },
            _ => Policy::Operation,
        };
        let resource = Some(ResourceId::unchecked(poll_path.into()));
        Self { method: Method::GET, verb: "poll", policy, resource, ..self.clone() }
    }

    pub(crate) fn is_write(&self) -> bool {
        self.method != Method::GET
    }

    pub(crate) fn api_version(&self, profile: ApiProfile) -> &'static str {
        let is_provider = self.path.split_at_provider().is_none_or(|(_, rest)| rest.is_empty());
        let versions = profile.versions();
        match self.kind {
            _ if is_provider => versions.resource_manager,
            _ if self.is_scale_set_network => versions.scale_set_network,
            _ if self.is_network => versions.network,
            Some(Kind::VirtualMachine) => versions.virtual_machines,
            Some(Kind::Disk) => versions.disks,
            Some(Kind::Deployment) => versions.resource_manager,
            Some(Kind::Permission) => versions.permissions,
            Some(Kind::FileShare) => versions.storage,
            _ => versions.compute,
        }
    }
}

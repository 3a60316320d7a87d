//! The rights in Kubernetes that the flags and the config call for, and whether the identity in use has them.

use std::time::Duration;

use azure_ccm_component::clients::describe;
use k8s_openapi::api::{
    authentication::v1::SelfSubjectReview,
    authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec},
};
use kube::{Api, Client, api::PostParams};
use tokio::time::timeout;

use super::findings::{Findings, Status};
use crate::{cli::session::Caller, context::Context, flags::Controller};

const REVIEW_TIMEOUT: Duration = Duration::from_secs(15);
const HOW_TO_IMPERSONATE: &str = "--as=system:serviceaccount:NAMESPACE:NAME";

pub(super) async fn check(context: &Context, caller: Caller, findings: &mut Findings) {
    // Reviews are questions that store nothing, so they bypass the dry run.
    let client = context.clients.unfenced();
    let mut lacking = Vec::new();
    for right in needed_rights(context) {
        match is_allowed(&client, &right).await {
            Ok(true) => {}
            Ok(false) => lacking.push(describe_right(&right)),
            Err(error) => {
                findings.fail(error, "Check --kubeconfig, --context and --as.");
                return;
            }
        }
    }
    let user =
        user_name(&client).await.map_or_else(|| "this Kubernetes identity".into(), |name| format!("user {name}"));
    if lacking.is_empty() {
        findings.ok(format!("{user} has the rights in Kubernetes that the controller manager needs"));
        return;
    }
    match caller {
        Caller::Person => findings.warn(
            format!("the controller manager's rights in Kubernetes are not checked, since this runs as {user}"),
            &format!("To check them, name its ServiceAccount with {HOW_TO_IMPERSONATE}."),
        ),
        Caller::ControllerManager => findings.list(
            Status::Failure,
            format!("{user} lacks rights in Kubernetes"),
            lacking,
            &format!(
                "If the controller manager runs as this user, add them to its role. If not, use {HOW_TO_IMPERSONATE}."
            ),
        ),
    }
}

fn needed_rights(context: &Context) -> Vec<ResourceAttributes> {
    let flags = &context.flags;
    let load_balancers = &context.config.load_balancer.multiple;
    // With ServiceAccounts of their own, the controllers write with those accounts' rights.
    let writes = |controller| flags.runs(controller) && !flags.use_service_account_credentials;

    let drains = context.config.load_balancer.enable_admin_state_drain;
    let mut needed = rights("", "nodes", &["list", "watch"]);
    if writes(Controller::Node)
        || writes(Controller::Lifecycle)
        || writes(Controller::Ipam)
        || (drains && writes(Controller::Service))
    {
        needed.extend(rights("", "nodes", &["patch"]));
    }
    if writes(Controller::Lifecycle) {
        needed.extend(rights("", "nodes", &["delete"]));
    }
    if writes(Controller::Node) || writes(Controller::Route) {
        needed.extend(rights("", "nodes/status", &["patch"]));
    }
    if flags.runs(Controller::Service) {
        needed.extend(rights("", "services", &["list", "watch"]));
        if !load_balancers.is_empty() || drains {
            needed.extend(rights("discovery.k8s.io", "endpointslices", &["list", "watch"]));
        }
    }
    if writes(Controller::Service) {
        needed.extend(rights("", "services/status", &["patch"]));
        let mut selectors = load_balancers.iter().filter_map(|entry| entry.service_namespace_selector.as_ref());
        if selectors.any(|selector| !selector.is_empty()) {
            needed.extend(rights("", "namespaces", &["get"]));
        }
    }
    if flags.use_service_account_credentials {
        needed.extend(in_namespace("kube-system", rights("", "serviceaccounts", &["get", "create"])));
        needed.extend(in_namespace("kube-system", rights("", "serviceaccounts/token", &["create"])));
    } else {
        needed.extend(rights("", "events", &["create", "patch"]));
    }
    if flags.lease.leader_elect {
        let (namespace, name) = flags.lease.place();
        // RBAC cannot limit `create` to a name.
        needed.extend(in_namespace(namespace, rights("coordination.k8s.io", "leases", &["create"])));
        for right in in_namespace(namespace, rights("coordination.k8s.io", "leases", &["get", "update"])) {
            needed.push(ResourceAttributes { name: Some(name.into()), ..right });
        }
    }
    needed
}

/// One right for each verb on `path`, which is `resource` or `resource/subresource`.
fn rights(group: &str, path: &str, verbs: &[&str]) -> Vec<ResourceAttributes> {
    let mut segments = path.split('/').map(String::from);
    let target = ResourceAttributes {
        group: Some(group.into()),
        resource: segments.next(),
        subresource: segments.next(),
        ..Default::default()
    };
    verbs.iter().map(|verb| ResourceAttributes { verb: Some((*verb).into()), ..target.clone() }).collect()
}

fn in_namespace(namespace: &str, rights: Vec<ResourceAttributes>) -> impl Iterator<Item = ResourceAttributes> {
    rights.into_iter().map(|right| ResourceAttributes { namespace: Some(namespace.into()), ..right })
}

fn describe_right(right: &ResourceAttributes) -> String {
    let verb = right.verb.as_deref().unwrap_or_default();
    let mut text = format!("{verb} {}", right.resource.as_deref().unwrap_or_default());
    if let Some(subresource) = &right.subresource {
        text += &format!("/{subresource}");
    }
    if let Some(namespace) = &right.namespace {
        text += &format!(" in {namespace}");
    }
    text
}

async fn is_allowed(client: &Client, right: &ResourceAttributes) -> Result<bool, String> {
    let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(right.clone()), ..Default::default() };
    let review = SelfSubjectAccessReview { spec, ..Default::default() };
    match timeout(REVIEW_TIMEOUT, Api::all(client.clone()).create(&PostParams::default(), &review)).await {
        Ok(Ok(answer)) => Ok(answer.status.is_some_and(|status| status.allowed)),
        Ok(Err(error)) => Err(format!("the API server cannot be asked: {}", describe(&error))),
        Err(_) => Err("the API server does not answer".into()),
    }
}

async fn user_name(client: &Client) -> Option<String> {
    let reviews = Api::<SelfSubjectReview>::all(client.clone());
    let answer = timeout(REVIEW_TIMEOUT, reviews.create(&PostParams::default(), &SelfSubjectReview::default())).await;
    answer.ok()?.ok()?.status?.user_info?.username
}

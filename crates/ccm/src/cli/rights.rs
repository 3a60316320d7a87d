//! The rights that a config and its flags call for, and whether the identities in use have them.

use std::collections::{BTreeMap, BTreeSet};

use azure_ccm_arm::{GroupId, Kind, Target};
use azure_ccm_component::clients::describe;
use azure_ccm_config::PoolType;
use azure_ccm_lb::Settings;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use kube::Api;
use serde::Deserialize;

use super::doctor::{Findings, call};
use crate::{context::Context, flags::Controller};

/// Whether it is needed, then an API group, a resource, verbs, and a namespace.
type Right<'a> = (bool, &'a str, &'a str, &'a str, Option<&'a str>);

pub(super) async fn kubernetes(context: &Context, findings: &mut Findings) {
    let (flags, settings) = (&context.flags, Settings::new(&context.config, &context.flags.cluster_name));
    // With accounts of their own, the controllers' rights to write are those accounts'.
    let writes = |controller| flags.runs(controller) && !flags.use_service_account_credentials;
    let (lease_namespace, lease_name) = flags.lease.place();
    let needed: [Right<'_>; 13] = [
        (true, "", "nodes", "list watch", None),
        (
            writes(Controller::Node) || writes(Controller::Lifecycle) || writes(Controller::Ipam),
            "",
            "nodes",
            "patch",
            None,
        ),
        (writes(Controller::Lifecycle), "", "nodes", "delete", None),
        (writes(Controller::Node) || writes(Controller::Route), "", "nodes/status", "patch", None),
        (flags.runs(Controller::Service), "", "services", "list watch", None),
        (writes(Controller::Service), "", "services/status", "patch", None),
        (
            flags.runs(Controller::Service) && settings.is_multiple(),
            "discovery.k8s.io",
            "endpointslices",
            "list watch",
            None,
        ),
        (writes(Controller::Service) && settings.selects_namespaces(), "", "namespaces", "get", None),
        (!flags.use_service_account_credentials, "", "events", "create patch", None),
        (flags.lease.leader_elect, "coordination.k8s.io", "leases", "get update", Some(lease_namespace)),
        (flags.lease.leader_elect, "coordination.k8s.io", "leases", "create", Some(lease_namespace)),
        (flags.use_service_account_credentials, "", "serviceaccounts", "get create", Some("kube-system")),
        (flags.use_service_account_credentials, "", "serviceaccounts/token", "create", Some("kube-system")),
    ];
    let (reviews, mut lacking) = (Api::<SelfSubjectAccessReview>::all(context.clients.unfenced()), Vec::new());
    for (_, group, path, verbs, namespace) in needed.into_iter().filter(|right| right.0) {
        let (resource, subresource) =
            path.split_once('/').map_or((path, None), |(resource, part)| (resource, Some(part.into())));
        for verb in verbs.split(' ') {
            let name = (resource == "leases" && verb != "create").then(|| lease_name.into());
            let attributes = ResourceAttributes {
                group: Some(group.into()),
                resource: Some(resource.into()),
                subresource: subresource.clone(),
                verb: Some(verb.into()),
                namespace: namespace.map(Into::into),
                name,
                ..Default::default()
            };
            // A review is a question. It stores nothing.
            let review = SelfSubjectAccessReview {
                spec: SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() },
                ..Default::default()
            };
            match tokio::time::timeout(std::time::Duration::from_secs(15), reviews.create(&Default::default(), &review))
                .await
            {
                Ok(Ok(answer)) => {
                    lacking.extend(answer.status.is_none_or(|status| !status.allowed).then(|| format!("{verb} {path}")))
                }
                Ok(Err(error)) => {
                    return findings
                        .fail(format!("the API server cannot be asked: {}", describe(&error)), "Check --kubeconfig.");
                }
                Err(_) => return findings.fail("the API server does not answer", "Check --kubeconfig."),
            }
        }
    }
    if lacking.is_empty() {
        findings.ok("this Kubernetes identity has the rights that are needed");
    } else {
        findings.fail(format!("this Kubernetes identity may not {}", lacking.join(", ")), "Add that to its role.");
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Permission {
    actions: Vec<String>,
    not_actions: Vec<String>,
}

/// `*` stands for any text.
fn matches(pattern: &str, action: &str) -> bool {
    let (pattern, action) = (pattern.to_lowercase(), action.to_lowercase());
    let mut pieces = pattern.split('*');
    let (first, last) = (pieces.next().unwrap_or_default(), pieces.next_back());
    let Some(rest) = action.strip_prefix(first) else { return false };
    let rest = pieces.try_fold(rest, |rest, piece| rest.split_once(piece).map(|(_, after)| after));
    rest.is_some_and(|rest| last.map_or(rest.is_empty(), |last| rest.ends_with(last)))
}

fn azure_actions(context: &Context) -> BTreeMap<GroupId, BTreeSet<String>> {
    let (resources, own) = (&context.config.resources, &context.machines.own_group);
    let network = |name: &str| GroupId::new(resources.network_subscription_id.as_str(), name);
    let (serves, routes) = (context.flags.runs(Controller::Service), context.flags.runs(Controller::Route));
    let by_nic = serves && context.config.load_balancer.pool_type == PoolType::NodeIpConfiguration;
    let needed = [
        (true, own.clone(), "Compute/virtualMachines", "read"),
        (true, own.clone(), "Compute/virtualMachineScaleSets", "read virtualMachines/read"),
        (true, own.clone(), "Network/networkInterfaces", "read"),
        (by_nic, own.clone(), "Compute/virtualMachineScaleSets", "write virtualMachines/write"),
        (by_nic, own.clone(), "Network/networkInterfaces", "write"),
        (
            by_nic,
            network(&resources.load_balancer_resource_group),
            "Network/loadBalancers",
            "backendAddressPools/join/action",
        ),
        (
            serves && !by_nic,
            network(&resources.load_balancer_resource_group),
            "Network/loadBalancers",
            "backendAddressPools/write",
        ),
        (serves, network(&resources.load_balancer_resource_group), "Network/loadBalancers", "read write delete"),
        (serves, network(&resources.resource_group), "Network/publicIPAddresses", "read write delete join/action"),
        (serves, network(&resources.security_group_resource_group), "Network/networkSecurityGroups", "read write"),
        (serves, network(&resources.vnet_resource_group), "Network/virtualNetworks/subnets", "read join/action"),
        (routes, network(&resources.route_table_resource_group), "Network/routeTables", "read write"),
    ];
    let mut all = BTreeMap::<_, BTreeSet<_>>::new();
    for (_, group, kind, verbs) in needed.into_iter().filter(|need| need.0) {
        all.entry(group).or_default().extend(verbs.split(' ').map(|verb| format!("Microsoft.{kind}/{verb}")));
    }
    all
}

pub(super) async fn azure(context: &Context, findings: &mut Findings) {
    for (group, mut actions) in azure_actions(context) {
        let target = Target::from(group.collection(Kind::Permission)).query("api-version", "2022-04-01");
        match context.azure.list(target, &call(), Some::<Permission>).await {
            Ok(permissions) => {
                let has = |list: &[String], action: &str| list.iter().any(|pattern| matches(pattern, action));
                actions.retain(|action| {
                    !permissions
                        .iter()
                        .any(|permission| has(&permission.actions, action) && !has(&permission.not_actions, action))
                });
                if actions.is_empty() {
                    findings.ok(format!("this Azure identity has the rights that are needed in {}", group.name));
                } else {
                    findings.fail(format!("in {}, this Azure identity lacks {}", group.name, Vec::from_iter(actions).join(", ")), "Assign it the role in deploy/azure-role.json there, unless it has these on the resources themselves.");
                }
            }
            Err(error) => findings.warn(
                format!("its rights in {} cannot be read: {error}", group.name),
                "Check them by hand against deploy/azure-role.json.",
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_star_stands_for_any_text() {
        let patterns = [
            "*",
            "*/read",
            "microsoft.network/*",
            "Microsoft.*/load*/read",
            "Microsoft.Network/loadBalancers/read",
            "*/write",
            "Microsoft.Network",
            "Microsoft.Compute/*",
        ];
        assert_eq!(
            patterns.map(|pattern| super::matches(pattern, "Microsoft.Network/loadBalancers/read")),
            [true, true, true, true, true, false, false, false]
        );
    }
}

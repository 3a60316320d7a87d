//! `doctor`'s checks of the Services: that they are this cluster's, and that upstream could take them back unharmed.

use std::{collections::BTreeSet, sync::Arc};

use azure_ccm_arm::{
    DryRun, Name,
    network::{Family, SecurityGroup},
};
use azure_ccm_component::{
    flags::given,
    node::{DRAINING_TAINT, NodeView},
    watch::snapshot,
};
use azure_ccm_config::LoadBalancerSku;
use azure_ccm_lb::{
    ServiceStatus, Settings, Stage, Warning,
    model::{FrontendAddress, FrontendModel},
};

use super::findings::{Findings, Status};
use crate::{
    cli::{
        Session,
        current::{Versions, typed},
    },
    flags::Controller,
    services::{self, DryRunResult},
};

const RETAIN: &str = "service.beta.kubernetes.io/azure-pip-retain";
const GATEWAY: &str = "service.beta.kubernetes.io/azure-load-balancer-gateway";
/// Upstream's only deny rule is `k8s-azure-lb_deny-all_<family>`.
const NODE_PORT_DENY_RULE: &str = "k8s-azure-lb_deny_";
const IPV6_SUFFIX: &str = "-IPv6";
const PUBLIC_IP_SUFFIXES: [&str; 4] = ["-IPv4", IPV6_SUFFIX, "-alt4", "-alt6"];
/// A public IP's name has at least this much of its Service's name prefix, however long the cluster's name is.
const MIN_PREFIX_IN_PUBLIC_IP: usize = 12;

/// A state that a rollback would harm.
struct Hazard {
    /// Completes "after a rollback, upstream would".
    effect: &'static str,
    remedy: &'static str,
    items: Vec<String>,
}

/// Must follow the other checks of network resources, which would read this dry run's writes.
pub(super) async fn check(session: &Session, nodes: &[Arc<NodeView>], findings: &mut Findings) {
    let mut hazards = node_hazards(nodes);
    let mut is_complete = true;
    let context = &session.context;
    if context.flags.runs(Controller::Service) && context.config.load_balancer.sku != LoadBalancerSku::Basic {
        match read(session).await {
            Ok((DryRunResult { identity_mismatch: Some(mismatch), .. }, _)) => {
                findings.fail(mismatch.to_string(), "Correct --cluster-name. Until then no Service is served.");
                is_complete = false;
            }
            Ok((result, nsg)) => hazards.extend(service_hazards(&result.statuses, nsg.as_ref())),
            Err(why) => {
                findings.warn(format!("the Services are not checked: {why}"), "Mend that, and run this again.");
                is_complete = false;
            }
        }
    }
    hazards.retain(|hazard| !hazard.items.is_empty());
    if hazards.is_empty() && is_complete {
        findings.ok("no Service or Node is in a state that a rollback to upstream is known to harm");
    }
    for Hazard { effect, remedy, items } in hazards {
        findings.list(Status::Warning, format!("after a rollback, upstream would {effect}"), items, remedy);
    }
}

async fn read(session: &Session) -> Result<(DryRunResult, Option<SecurityGroup>), String> {
    let context = &session.context;
    let nsg = match Settings::new(&context.config, &context.flags.cluster_name).nsg() {
        Some(id) => typed(&Versions::read(session, id).await?.current)?,
        None => None,
    };
    let nodes = snapshot::<NodeView>(&context.clients, given(&context.flags.node_filter_requirements)).await?;
    let result = services::dry_run(context, nodes, &BTreeSet::new()).await?;
    let is_unjudged = |status: &&ServiceStatus| {
        status.service.stage != Stage::Deleting && status.model.is_none() && !status.is_frozen()
    };
    match result.statuses.iter().find(is_unjudged) {
        Some(status) if result.identity_mismatch.is_none() => {
            Err(format!("what {} needs cannot be read; `plan` says more", status.service.key()))
        }
        _ => Ok((result, nsg)),
    }
}

fn node_hazards(nodes: &[Arc<NodeView>]) -> Vec<Hazard> {
    let names = |is_affected: fn(&NodeView) -> bool| {
        let names: BTreeSet<_> = nodes.iter().filter(|node| is_affected(node)).map(|node| &node.name).collect();
        names.into_iter().map(ToString::to_string).collect()
    };
    vec![
        Hazard {
            effect: "leave these Nodes at adminState Down in their pools for good",
            remedy: "Turn off enableAdminStateDrain and --enable-admin-state-drain, and wait until their annotation admin-state-down has gone.",
            items: names(|node| node.admin_state_down.is_some()),
        },
        Hazard {
            effect: "leave the draining taint on these Nodes for good",
            remedy: "Remove cloudprovider.azure.microsoft.com/draining from them once their maintenance is over.",
            items: names(|node| node.has_taint(DRAINING_TAINT)),
        },
    ]
}

fn service_hazards(statuses: &[ServiceStatus], nsg: Option<&SecurityGroup>) -> Vec<Hazard> {
    let live: Vec<_> = statuses.iter().filter(|status| status.service.stage != Stage::Deleting).collect();
    let keys = |is_affected: fn(&ServiceStatus) -> bool| {
        live.iter().filter(|status| is_affected(status)).map(|status| status.service.key()).collect()
    };
    let rules = nsg.iter().flat_map(|nsg| &nsg.properties.rules);
    vec![
        Hazard {
            effect: "make these internal Services public",
            remedy: "Write azure-load-balancer-internal as \"true\", in lower case and without spaces.",
            items: keys(|status| status.warnings.iter().any(|warning| matches!(warning, Warning::InternalSpelling(_)))),
        },
        Hazard {
            effect: "point a shared frontend at the new address of the Service that has left it, and cut off the others",
            remedy: "Delete the Service that has left and make it anew, with its address pinned. Its new UID ends its claim.",
            items: live.iter().flat_map(|status| abandoned_frontends(status, &live)).collect(),
        },
        Hazard {
            effect: "not find these public IPs by their names, and replace or delete them",
            remedy: "Give each Service the annotation that is shown.",
            items: live.iter().flat_map(|status| misnamed_public_ips(status)).collect(),
        },
        Hazard {
            effect: "deny every port of the Nodes, to each other too, where these NSG rules deny only node ports",
            remedy: "On Services with floating IP off, remove azure-deny-all-except-load-balancer-source-ranges, and correct mistyped ranges.",
            items: rules
                .filter(|rule| rule.name.starts_with(NODE_PORT_DENY_RULE))
                .map(|rule| rule.name.to_string())
                .collect(),
        },
        Hazard {
            effect: "ignore azure-pip-retain, and delete the addresses of these Services when they go",
            remedy: "Pin each address with azure-pip-name, and remove the tag k8s-azure-service from its public IP.",
            items: keys(has_address_to_retain),
        },
        Hazard {
            effect: "ignore azure-load-balancer-gateway, so a frontend that it makes for these Services bypasses the gateway",
            remedy: "After each change of their addresses, chain their frontends by hand.",
            items: keys(|status| !annotation(status, GATEWAY).is_empty()),
        },
        Hazard {
            effect: "probe these Services over HTTP at /, where they have a TCP probe now",
            remedy: "Set azure-load-balancer-health-probe-request-path to a path that answers 200.",
            items: keys(|status| status.warnings.iter().any(|warning| matches!(warning, Warning::TcpProbeKept(_)))),
        },
        Hazard {
            effect: "act on the mistakes that freeze these Services now, which may cost them their addresses",
            remedy: "Correct them first. `explain service` names the cause.",
            items: keys(|status| status.is_frozen() && !status.service.published.is_empty()),
        },
    ]
}

fn annotation<'a>(status: &'a ServiceStatus, key: &str) -> &'a str {
    status.service.annotations.get(key).map_or("", |value| value.trim())
}

fn has_address_to_retain(status: &ServiceStatus) -> bool {
    let has_request = |frontend: &FrontendModel| matches!(&frontend.source, FrontendAddress::Public(public_ip) if public_ip.has_request_to_retain);
    annotation(status, RETAIN).eq_ignore_ascii_case("true")
        || status.model.iter().flat_map(|model| &model.frontends).any(has_request)
}

/// The frontends that are named after `founder` and that only other Services use. Upstream takes them for the founder's.
fn abandoned_frontends(founder: &ServiceStatus, all: &[&ServiceStatus]) -> Vec<String> {
    let Some(own) = &founder.model else { return Vec::new() };
    let prefix = founder.service.name_prefix();
    let is_abandoned = |frontend: &&FrontendModel| {
        frontend.name.starts_with(prefix.as_str()) && !own.frontends.iter().any(|own| own.name == frontend.name)
    };
    let mut items = Vec::new();
    for neighbour in all {
        let Some(model) = neighbour.model.as_ref().filter(|model| model.load_balancer == own.load_balancer) else {
            continue;
        };
        for frontend in model.frontends.iter().filter(is_abandoned) {
            let founder = founder.service.key();
            items.push(format!("{founder} has left frontend {} to {}", frontend.name, neighbour.service.key()));
        }
    }
    items
}

/// Such names come from a change of families or of IP tags, and from taking over the address of a Service of the same name.
fn misnamed_public_ips(status: &ServiceStatus) -> Vec<String> {
    let Some(model) = &status.model else { return Vec::new() };
    let service = &status.service;
    let mut items = Vec::new();
    for frontend in model.frontends.iter().filter(|frontend| !frontend.is_pinned) {
        let FrontendAddress::Public(public_ip) = &frontend.source else { continue };
        let Some(address) = frontend.address.filter(|address| !DryRun::is_stand_in(*address)) else { continue };
        let name = public_ip.id.name();
        let is_second_half = frontend.family == Family::V6 && service.ip_families().len() > 1;
        let suffix = is_second_half.then_some(IPV6_SUFFIX);
        if !is_upstreams_name(&name, &service.name_prefix(), suffix) {
            let key = if is_second_half { "azure-pip-name-ipv6" } else { "azure-pip-name" };
            items.push(format!("{} ({address}) needs service.beta.kubernetes.io/{key}: {name}", service.key()));
        }
    }
    items
}

fn is_upstreams_name(name: &Name, service_prefix: &Name, expected_suffix: Option<&str>) -> bool {
    let name = name.as_str().to_lowercase();
    let suffix = PUBLIC_IP_SUFFIXES.into_iter().find(|suffix| name.ends_with(&suffix.to_lowercase()));
    let start: String = service_prefix.as_str().chars().take(MIN_PREFIX_IN_PUBLIC_IP).collect();
    suffix == expected_suffix && name.contains(&start.to_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn upstream_knows_one_name_for_each_public_ip() {
        let prefix = Name::from("a0123456789abcdef0123456789abcde");
        let is_known = |tail: &str, suffix| is_upstreams_name(&format!("c-{prefix}{tail}").into(), &prefix, suffix);
        assert!(is_known("", None) && is_known("-IPv6", Some(IPV6_SUFFIX)) && is_known("-my-prefix", None));
        assert!(!["-IPv4", "-IPv6", "-alt4", "-ALT6"].into_iter().any(|tail| is_known(tail, None)));
        assert!(!is_known("", Some(IPV6_SUFFIX)));
        assert!(!is_upstreams_name(&"c-affffffffffffffffffffffffffffffff".into(), &prefix, None));
    }
}

//! `doctor`: whether this config and these identities can do the work.

mod azure_rights;
mod findings;
mod kubernetes_rights;
mod load_balancers;
mod node_managers;
mod resources;
mod rollback;

use std::sync::Arc;

use azure_ccm_arm::{Error, Kind, network::RouteTable};
use azure_ccm_component::{node::NodeView, watch::snapshot};
use azure_ccm_vmset::ProviderId;
use serde::de::IgnoredAny;

use self::{
    findings::Findings,
    resources::{call, named},
};
use super::session::{Output, Session};
use crate::{context::Context, flags::Controller, routes};

/// Azure's limit on the routes of a table, unless the subscription has a higher one.
const USUAL_ROUTE_LIMIT: usize = 400;
/// A bucket with fewer requests left than this gets a warning.
const LOW_QUOTA: f64 = 10.0;

/// Runs every check that can be run, and gives the exit status.
pub(super) async fn run(session: Result<Session, String>, output: Output) -> u8 {
    let mut findings = Findings::new(output);
    match session {
        Ok(session) => check_all(&session, &mut findings).await,
        Err(problems) => {
            problems.lines().for_each(|problem| findings.fail(problem, "Correct that, and run this again."))
        }
    }
    findings.finish()
}

async fn check_all(session: &Session, findings: &mut Findings) {
    let context = &session.context;
    findings.ok("the flags and the config can be used");
    for warning in &session.config_warnings {
        findings.warn(warning, "Correct the key, or remove it.");
    }
    kubernetes_rights::check(context, session.kubernetes_caller, findings).await;
    let nodes = match snapshot::<NodeView>(&context.clients, None).await {
        Ok(index) => Some(index.all()),
        Err(error) => {
            findings.fail(error, "The checks that need the Nodes are left out until they can be listed.");
            None
        }
    };
    if check_sign_in(context, findings).await {
        load_balancers::check(context, findings).await;
        check_route_table(context, nodes.as_ref().map_or(0, Vec::len), findings).await;
        azure_rights::check(session, findings).await;
        if let Some(nodes) = &nodes {
            rollback::check(session, nodes, findings).await;
        }
    }
    if let Some(nodes) = &nodes {
        check_provider_ids(context, nodes, findings);
        node_managers::check(context, nodes, findings).await;
        check_pod_ranges(context, nodes.len(), findings);
    }
    check_quota(context, findings);
}

/// Gives whether the cluster's resource group can be read.
async fn check_sign_in(context: &Context, findings: &mut Findings) -> bool {
    let group = &context.machines.own_group;
    let Err(error) = context.azure.get::<IgnoredAny>(group.collection(Kind::VirtualMachineScaleSet), &call()).await
    else {
        findings.ok(format!("signed in, and resource group {} can be read", group.name));
        return true;
    };
    let remedy = match &error {
        Error::SignIn(_) => "Check the credential in the config. Away from the cluster, use --azure-cli.",
        Error::NotFound { .. } => "Check subscriptionId and resourceGroup.",
        Error::Forbidden(_) => "Give the identity a role on the group.",
        Error::Throttled { .. } => "Find the client that spends the subscription's quota.",
        _ => "Check cloud, resourceManagerEndpoint, any proxy, and the network.",
    };
    findings.fail(format!("resource group {} cannot be read: {error}", group.name), remedy);
    false
}

/// Finds a config that is another cluster's.
fn check_provider_ids(context: &Context, nodes: &[Arc<NodeView>], findings: &mut Findings) {
    let own = &context.machines.own_group;
    let group_of = |node: &Arc<NodeView>| node.provider_id.as_ref()?.parse::<ProviderId>().ok()?.vm().group();
    let groups: Vec<_> = nodes.iter().filter_map(group_of).collect();
    match groups.first() {
        Some(other) if !groups.contains(own) => findings.warn(
            format!("no Node's VM is in {own}; they are in {other}"),
            "Check that this config is this cluster's.",
        ),
        _ => findings.ok(format!("{} of {} Nodes have a provider ID in Azure", groups.len(), nodes.len())),
    }
}

async fn check_route_table(context: &Context, node_count: usize, findings: &mut Findings) {
    if !context.flags.runs(Controller::Route) {
        return;
    }
    let Some(table) = routes::table(context) else {
        let message = "--configure-cloud-routes is on, and routeTableName is not set";
        findings.fail(message, "Set the key, or turn the flag off.");
        return;
    };
    let found: Option<RouteTable> = named(context, "routeTableName", Some(table.id), findings).await;
    let present = found.map_or(0, |table| table.properties.routes.len());
    let needed = present.max(node_count * context.flags.cluster_ranges().ranges().len());
    if needed * 10 >= USUAL_ROUTE_LIMIT * 8 {
        findings.warn(
            format!("the route table needs {needed} routes, and Azure may allow only {USUAL_ROUTE_LIMIT}"),
            "Check the subscription's limit, or use a network plugin that needs no routes.",
        );
    }
}

fn check_pod_ranges(context: &Context, node_count: usize, findings: &mut Findings) {
    for (range, mask) in context.flags.node_ranges() {
        // An IPv6 range can hold more than a `usize` counts, and no cluster comes near 2^24.
        let capacity = 1_usize << mask.saturating_sub(range.prefix_len()).min(24);
        let remedy = "Widen --cluster-cidr, or give each Node a smaller range.";
        findings.headroom(&format!("pod ranges of {range}"), node_count, capacity, remedy);
    }
}

fn check_quota(context: &Context, findings: &mut Findings) {
    let remedy = "Another client spends the subscription's quota. This one will wait for it.";
    for gauge in context.budget.gauges() {
        if !gauge.closed_for.is_zero() {
            findings.warn(format!("quota {} is used up for {} s", gauge.bucket, gauge.closed_for.as_secs()), remedy);
        } else if let Some(remaining) = gauge.remaining {
            let message = format!("quota {} has {remaining:.0} requests left", gauge.bucket);
            if remaining < LOW_QUOTA {
                findings.warn(message, remedy);
            } else {
                findings.ok(message);
            }
        }
    }
}

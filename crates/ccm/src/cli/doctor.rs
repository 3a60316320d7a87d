//! `doctor`: whether this config and these identities can do the work.

use std::time::Duration;

use azure_ccm_arm::{
    Call, Error, GroupId, Kind, Priority, Resource, ResourceId,
    network::{LoadBalancer, PublicIp, RouteTable, SecurityGroup},
};
use azure_ccm_component::node::NodeView;
use azure_ccm_config::LoadBalancerSku;
use azure_ccm_lb::Settings;
use serde::de::DeserializeOwned;

use super::{
    Session,
    printer::{Tone, say, short},
    rights, snapshot,
};
use crate::{context::Context, flags::Controller, routes};

#[derive(Default)]
pub(super) struct Findings {
    failures: usize,
    warnings: usize,
}

impl Findings {
    pub(super) fn ok(&mut self, what: impl AsRef<str>) {
        say(Tone::Good, format!("ok    {}", what.as_ref()));
    }

    pub(super) fn warn(&mut self, what: impl AsRef<str>, remedy: &str) {
        self.warnings += 1;
        say(Tone::Notable, format!("WARN  {}", what.as_ref()));
        say(Tone::Plain, format!("      {remedy}"));
    }

    pub(super) fn fail(&mut self, what: impl AsRef<str>, remedy: &str) {
        self.failures += 1;
        what.as_ref().lines().for_each(|line| say(Tone::Bad, format!("FAIL  {line}")));
        say(Tone::Plain, format!("      {remedy}"));
    }

    fn headroom(&mut self, what: &str, used: usize, most: usize, remedy: &str) {
        let words = format!("{what}: {used} of {most}");
        match used * 10 {
            _ if used >= most => self.fail(words, remedy),
            tenfold if tenfold >= most * 8 => self.warn(words, remedy),
            _ => self.ok(words),
        }
    }
}

pub(super) fn call() -> Call {
    Call::new(Priority::Normal).timeout(Duration::from_secs(20))
}

pub(super) async fn run(session: Result<Session, String>) -> u8 {
    let mut findings = Findings::default();
    match session {
        Err(problems) => findings.fail(problems, "Correct that, and run this again."),
        Ok(session) => {
            findings.ok("the flags and the config can be used");
            session.config_warnings.iter().for_each(|warning| findings.warn(warning, "Correct the key, or remove it."));
            rights::kubernetes(&session.context, &mut findings).await;
            let nodes =
                snapshot::<NodeView>(&session.context.clients, None).await.map(|index| index.all()).unwrap_or_default();
            if signs_in(&session.context, &mut findings).await {
                place(&session.context, &nodes, &mut findings);
                services(&session.context, &mut findings).await;
                pods(&session.context, nodes.len(), &mut findings).await;
                rights::azure(&session.context, &mut findings).await;
            }
            quota(&session.context, &mut findings);
        }
    }
    say(Tone::Plain, format!("{} failures, {} warnings.", findings.failures, findings.warnings));
    u8::from(findings.failures > 0)
}

async fn signs_in(context: &Context, findings: &mut Findings) -> bool {
    let group = &context.machines.own_group;
    let Err(error) =
        context.azure.get::<serde::de::IgnoredAny>(group.collection(Kind::VirtualMachineScaleSet), &call()).await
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

fn place(context: &Context, nodes: &[std::sync::Arc<NodeView>], findings: &mut Findings) {
    let own = &context.machines.own_group;
    let machines: Vec<_> = nodes
        .iter()
        .filter_map(|node| node.provider_id.as_ref()?.parse::<azure_ccm_vmset::ProviderId>().ok()?.vm().group())
        .collect();
    match machines.first() {
        Some(other) if !machines.contains(own) => findings.warn(
            format!("no Node's VM is in {own}; they are in {other}"),
            "Check that this config is this cluster's.",
        ),
        _ => findings.ok(format!("{} of {} Nodes have a provider ID in Azure", machines.len(), nodes.len())),
    }
}

/// A resource that the config names by `key`.
async fn named<P: DeserializeOwned + Default>(
    context: &Context,
    key: &str,
    id: Option<ResourceId>,
    findings: &mut Findings,
) -> Option<Resource<P>> {
    let Some(id) = id else {
        findings.warn(format!("{key} is not set"), "Set it, unless nothing in the cluster needs it.");
        return None;
    };
    let (name, location) = (short(id.as_str()), context.config.resources.location.replace(' ', ""));
    match context.azure.get::<Resource<P>>(&id, &call()).await {
        Ok(found) if found.location != "" && found.location != location.as_str() => {
            findings
                .fail(format!("{name} is in {}, and location is {location:?}", found.location), "Correct location.");
        }
        Ok(found) => {
            findings.ok(format!("{name} exists"));
            return Some(found);
        }
        Err(error @ Error::NotFound { .. }) => {
            findings.fail(format!("{key}: {error}"), "Correct its name or its resource group, or create it.")
        }
        Err(error) => findings
            .fail(format!("{key}: {name} cannot be read: {error}"), "Give the identity a role on its resource group."),
    }
    None
}

async fn services(context: &Context, findings: &mut Findings) {
    let (config, cluster) = (&context.config, &context.flags.cluster_name);
    if !context.flags.runs(Controller::Service) {
        return;
    }
    if config.load_balancer.sku == LoadBalancerSku::Basic {
        return findings.fail(
            "loadBalancerSku is basic, so no Service is served",
            "Upgrade the load balancers to Standard, and remove the key.",
        );
    }
    let (resources, settings) = (&config.resources, Settings::new(config, cluster));
    let group = |name: &str| GroupId::new(resources.network_subscription_id.as_str(), name);
    let network = resources
        .vnet_name
        .as_ref()
        .map(|name| group(&resources.vnet_resource_group).resource(Kind::VirtualNetwork, name));
    let subnet = network.zip(resources.subnet_name.as_ref()).map(|(network, name)| network.child("subnets", name));
    named::<azure_ccm_arm::network::SubnetProperties>(context, "vnetName or subnetName", subnet, findings).await;
    let security: Option<SecurityGroup> =
        named(context, "securityGroupName", settings.security_group().cloned(), findings).await;
    security.inspect(|group| {
        findings.headroom(
            "rules of the NSG",
            group.properties.rules.len(),
            1000,
            "Have Services share their source ranges, or remove rules.",
        )
    });
    for id in settings.balancers() {
        match context.azure.find::<LoadBalancer>(id, &call()).await {
            Ok(None) => {}
            Ok(Some(found)) if found.sku.name == "Basic" => {
                findings.fail(format!("load balancer {} is Basic", found.name), "Upgrade it to Standard.")
            }
            Ok(Some(found)) => findings.headroom(
                &format!("rules of load balancer {}", found.name),
                found.properties.rules.len(),
                300,
                "Add a load balancer, with multipleStandardLoadBalancerConfigurations.",
            ),
            Err(error) => {
                return findings.fail(
                    format!("{} cannot be read: {error}", short(id.as_str())),
                    "Check loadBalancerResourceGroup, and the identity's role on it.",
                );
            }
        }
    }
    let owner = |address: PublicIp| address.tag("k8s-azure-cluster-name").map(str::to_owned);
    let owners = context
        .azure
        .list(group(&resources.resource_group).collection(Kind::PublicIPAddress), &call(), owner)
        .await
        .unwrap_or_default();
    if let Some(other) = owners.first().filter(|_| !owners.iter().any(|owner| owner.eq_ignore_ascii_case(cluster))) {
        findings.warn(
            format!("the group's public IPs belong to cluster {other}, and --cluster-name is {cluster}"),
            "If they are this cluster's, give its name: under another, every Service gets a new address.",
        );
    }
}

async fn pods(context: &Context, nodes: usize, findings: &mut Findings) {
    let flags = &context.flags;
    if flags.runs(Controller::Route) {
        let Some(table) = routes::table(context) else {
            return findings.fail(
                "--configure-cloud-routes is on, and routeTableName is not set",
                "Set the key, or turn the flag off.",
            );
        };
        let found: Option<RouteTable> = named(context, "routeTableName", Some(table.id), findings).await;
        let routes =
            found.map_or(0, |table| table.properties.routes.len()).max(nodes * flags.cluster_ranges().ranges().len());
        if routes >= 320 {
            findings.warn(
                format!("the route table needs {routes} routes, and Azure may allow only 400"),
                "Check the subscription's limit, or use a network plugin that needs no routes.",
            );
        }
    }
    for (range, mask) in flags.node_ranges() {
        let most = 1_usize << u32::from(mask.saturating_sub(range.prefix_len())).min(24);
        findings.headroom(
            &format!("pod ranges of {range}"),
            nodes,
            most,
            "Widen --cluster-cidr, or give each Node a smaller range.",
        );
    }
}

fn quota(context: &Context, findings: &mut Findings) {
    for gauge in context.budget.gauges() {
        let remedy = "Another client spends the subscription's quota. This one will wait for it.";
        match gauge.remaining {
            _ if !gauge.closed_for.is_zero() => {
                findings.warn(format!("quota {} is used up for {} s", gauge.bucket, gauge.closed_for.as_secs()), remedy)
            }
            Some(left) if left < 10.0 => {
                findings.warn(format!("quota {} has {left:.0} requests left", gauge.bucket), remedy)
            }
            Some(left) => findings.ok(format!("quota {} has {left:.0} requests left", gauge.bucket)),
            None => {}
        }
    }
}

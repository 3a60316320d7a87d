//! `doctor`'s checks of the load balancers, the subnet, the NSG and the public IPs.

use azure_ccm_arm::{
    GroupId, Kind,
    network::{LoadBalancer, PublicIp, SecurityGroup},
};
use azure_ccm_config::LoadBalancerSku;
use azure_ccm_lb::Settings;

use super::{
    findings::Findings,
    resources::{call, named},
};
use crate::{cli::printer::short, context::Context, flags::Controller};

pub(super) async fn check(context: &Context, findings: &mut Findings) {
    let config = &context.config;
    let cluster = &context.flags.cluster_name;
    if !context.flags.runs(Controller::Service) {
        return;
    }
    if config.load_balancer.sku == LoadBalancerSku::Basic {
        findings.fail(
            "loadBalancerSku is basic, so no Service is served",
            "Upgrade the load balancers to Standard, and remove the key.",
        );
        return;
    }
    let resources = &config.resources;
    let settings = Settings::new(config, cluster);
    let group = |name: &str| GroupId::new(resources.network_subscription_id.as_str(), name);
    let network = resources
        .vnet_name
        .as_ref()
        .map(|name| group(&resources.vnet_resource_group).resource(Kind::VirtualNetwork, name));
    let subnet = network.zip(resources.subnet_name.as_ref()).map(|(network, name)| network.child("subnets", name));
    named::<azure_ccm_arm::network::SubnetProperties>(context, "vnetName or subnetName", subnet, findings).await;
    let security: Option<SecurityGroup> = named(context, "securityGroupName", settings.nsg().cloned(), findings).await;
    security.inspect(|group| {
        findings.headroom(
            "rules of the NSG",
            group.properties.rules.len(),
            1000,
            "Have Services share their source ranges, or remove rules.",
        )
    });
    for id in settings.load_balancers() {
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
                findings.fail(
                    format!("{} cannot be read: {error}", short(id.as_str())),
                    "Check loadBalancerResourceGroup, and the identity's role on it.",
                );
                return;
            }
        }
    }
    let owner = |address: PublicIp| address.tag("k8s-azure-cluster-name").map(str::to_owned);
    let public_ips = group(&resources.resource_group).collection(Kind::PublicIPAddress);
    let owners = match context.azure.list(public_ips, &call(), owner).await {
        Ok(owners) => owners,
        Err(error) => {
            findings.fail(
                format!("the group's public IPs cannot be listed: {error}"),
                "Check resourceGroup, and the identity's role on it.",
            );
            return;
        }
    };
    if let Some(other) = owners.first()
        && !owners.iter().any(|owner| owner.eq_ignore_ascii_case(cluster))
    {
        findings.warn(
            format!("the group's public IPs belong to cluster {other}, and --cluster-name is {cluster}"),
            "If they are this cluster's, give its name: under another, no Service is served.",
        );
    }
}

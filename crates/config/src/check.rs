//! Rules that span keys.

use std::collections::HashSet;

use crate::{Cloud, Config, ConfigType, Credential, LoadBalancerSku, PoolType, VmType, reader::Reader, tags};

const POOL_TYPE: &str = "loadBalancerBackendPoolConfigurationType";
const MULTIPLE: &str = "multipleStandardLoadBalancerConfigurations";

pub(crate) fn check(config: &Config, reader: &mut Reader) {
    cloud(&config.cloud, reader);
    identity(config, reader);
    resources(config, reader);
    load_balancer(config, reader);
    multiple_load_balancers(config, reader);
}

pub(crate) fn cloud(cloud: &Cloud, reader: &mut Reader) {
    match &cloud.resource_manager_endpoint {
        Some(url) if !["https://", "http://"].iter().any(|scheme| url.to_ascii_lowercase().starts_with(scheme)) => {
            reader.error("resourceManagerEndpoint", "expected a URL that starts with https://");
        }
        // The credential of a sovereign cloud must not be sent to the public one.
        None if cloud.known_kind().is_none() && cloud.resembles_other_cloud() => reader.error(
            "cloud",
            "not a known cloud; expected AzureChinaCloud, AzureUSGovernmentCloud, AzureStackCloud or AzurePublicCloud",
        ),
        None if cloud.known_kind().is_none() => reader.warn("cloud", "not a known cloud; taken as AzurePublicCloud"),
        _ => {}
    }
}

fn identity(config: &Config, reader: &mut Reader) {
    let identity = &config.identity;
    if identity.use_workload_identity && identity.federated_token_file.is_none() {
        reader.error("aadFederatedTokenFile", "workload identity needs it, or AZURE_FEDERATED_TOKEN_FILE");
    }
    match identity.credential() {
        Some(Credential::Managed(_))
            if identity.foreign_network_tenant().is_none() || identity.auxiliary_token_provider.is_some() => {}
        Some(Credential::Managed(_)) => {
            reader.error("auxiliaryTokenProvider", "a managed identity needs it to reach networkResourceTenantID");
        }
        Some(_) => {
            if identity.tenant_id.is_none() {
                reader.error("tenantId", "this credential needs it, or AZURE_TENANT_ID");
            }
            if identity.client_id.is_none() {
                reader.error("aadClientId", "this credential needs it, or AZURE_CLIENT_ID");
            }
        }
        None if identity.msi_data_plane_identity_path.is_some() => {
            reader.error("aadMSIDataPlaneIdentityPath", "this credential is internal to AKS and not supported");
        }
        None if config.cloud.config_type == ConfigType::File && !config.nodes.use_instance_metadata => {
            reader.error("cloudConfigType", "`file` needs a credential or useInstanceMetadata");
        }
        None => {}
    }
}

fn resources(Config { resources, nodes, .. }: &Config, reader: &mut Reader) {
    for (key, value) in [("subscriptionId", &resources.subscription_id), ("resourceGroup", &resources.resource_group)] {
        if value.is_empty() {
            reader.error(key, "is required");
        }
    }
    let names = [
        ("subscriptionId", Some(&resources.subscription_id)),
        ("resourceGroup", Some(&resources.resource_group)),
        ("vnetName", resources.vnet_name.as_ref()),
        ("subnetName", resources.subnet_name.as_ref()),
        ("securityGroupName", resources.security_group_name.as_ref()),
        ("routeTableName", resources.route_table_name.as_ref()),
    ];
    for (key, name) in names {
        check_name(key, name.map_or("", String::as_str), reader);
    }
    let with_fallbacks = [
        ("networkResourceSubscriptionID", &resources.network_subscription_id),
        ("vnetResourceGroup", &resources.vnet_resource_group),
        ("securityGroupResourceGroup", &resources.security_group_resource_group),
        ("routeTableResourceGroup", &resources.route_table_resource_group),
        ("loadBalancerResourceGroup", &resources.load_balancer_resource_group),
        ("privateLinkServiceResourceGroup", &resources.private_link_service_resource_group),
    ];
    for (key, name) in with_fallbacks {
        let is_fallback = *name == resources.resource_group || *name == resources.subscription_id;
        if !is_fallback {
            check_name(key, name, reader);
        }
    }
    if resources.location.is_empty() {
        reader.warn("location", "is not set; Azure will refuse to create network resources");
    }
    if resources.extended_location_name.is_some() != resources.extended_location_type.is_some() {
        reader.warn("extendedLocationName", "has no effect unless extendedLocationType is set with it");
    }
    tags::check(resources, reader);
    if nodes.disable_availability_set_nodes && nodes.vm_type != VmType::Vmss {
        reader.error("disableAvailabilitySetNodes", "needs vmType `vmss`");
    }
}

fn check_name(key: &str, name: &str, reader: &mut Reader) {
    if name.contains(['/', '?', '#']) {
        reader.error(key, "expected a name, not a resource ID or URL");
    } else if name.contains(['"', '“', '”', ',']) || name.contains(char::is_control) {
        // In YAML, `name: a,` and `name: “a”` are values, and would name a resource that does not exist.
        reader.error(key, "expected a name, without a comma, quotes or control characters");
    }
}

fn load_balancer(Config { load_balancer, .. }: &Config, reader: &mut Reader) {
    check_name("loadBalancerName", load_balancer.name.as_deref().unwrap_or_default(), reader);
    let gateway = [
        ("serviceGatewayEnabled", load_balancer.service_gateway_enabled),
        ("loadBalancerSku", load_balancer.sku == LoadBalancerSku::Service),
        (POOL_TYPE, load_balancer.pool_type == PoolType::PodIp),
    ];
    for (key, _) in gateway.into_iter().filter(|(_, asked)| *asked) {
        reader.error(key, "asks for the service gateway, which is internal to AKS and not supported");
    }
    if load_balancer.disable_outbound_snat && load_balancer.sku == LoadBalancerSku::Basic {
        reader.error("disableOutboundSNAT", "needs loadBalancerSku `standard`");
    }
}

fn multiple_load_balancers(Config { load_balancer, .. }: &Config, reader: &mut Reader) {
    if load_balancer.multiple.is_empty() || load_balancer.sku != LoadBalancerSku::Standard {
        return;
    }
    if load_balancer.pool_type == PoolType::NodeIpConfiguration {
        reader.error(MULTIPLE, format!("needs {POOL_TYPE} `nodeIP`"));
    }
    let mut seen = HashSet::new();
    for (index, entry) in load_balancer.multiple.iter().enumerate() {
        let path = |key: &str| format!("{MULTIPLE}[{index}].{key}");
        for (key, value) in [("name", &entry.name), ("primaryVMSet", &entry.primary_vm_set)] {
            if value.is_empty() {
                reader.error(&path(key), "is required");
            } else if !seen.insert((key, value.to_lowercase())) {
                reader.error(&path(key), "repeats that of an earlier entry");
            }
        }
        check_name(&path("name"), &entry.name, reader);
        let mut internal_names = load_balancer.multiple.iter().map(|other| format!("{}-internal", other.name));
        if internal_names.any(|name| entry.name.eq_ignore_ascii_case(&name)) {
            reader.error(&path("name"), "is that of another entry's internal load balancer");
        }
        let selectors = [
            ("serviceLabelSelector", &entry.service_label_selector),
            ("serviceNamespaceSelector", &entry.service_namespace_selector),
            ("nodeSelector", &entry.node_selector),
        ];
        for (key, selector) in selectors {
            let requirements = selector.iter().flat_map(|selector| &selector.match_expressions).enumerate();
            for (position, requirement) in requirements {
                if let Some(problem) = requirement.problem() {
                    reader.error(&path(&format!("{key}.matchExpressions[{position}]")), problem);
                }
            }
        }
    }
}

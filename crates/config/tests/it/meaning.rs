//! Defaults, precedence and derived values.

use std::time::Duration;

use azure_ccm_config::{Ceiling, Config, Credential, ManagedIdentity, Rate, VmType};

use crate::{REQUIRED, read_with};

#[test]
fn zero_empty_and_null_select_the_default() {
    let config = read_with(
        "vmssCacheTTLInSeconds: 0\nvnetResourceGroup: ''\nexcludeMasterFromStandardLB: null\nvmType:\n\
         routeTableResourceGroup: Other\nrouteUpdateIntervalInSeconds: 0",
    )
    .config;
    assert_eq!(config.caches.vmss, Duration::from_secs(600));
    assert_eq!(config.resources.vnet_resource_group, "rg");
    assert_eq!(config.resources.route_table_resource_group, "Other");
    assert_eq!(config.resources.network_subscription_id, "sub");
    assert_eq!(config.nodes.vm_type, VmType::Vmss);
    assert_eq!(config.routes.update_interval, None);
    assert!(config.load_balancer.exclude_master);
    assert!(!read_with("excludeMasterFromStandardLB: false").config.load_balancer.exclude_master);
}

#[test]
fn an_unknown_vm_type_acts_as_standard() {
    let loaded = read_with("vmType: other");
    assert_eq!((loaded.config.nodes.vm_type, loaded.warnings.len()), (VmType::Standard, 1));
}

#[test]
fn credentials_rank_and_the_environment_beats_the_file() {
    let keys = "tenantId: t\naadClientId: c\naadClientCertPath: /c.pem\n";
    let identity = |more: &str| read_with(&format!("{keys}{more}")).config.identity;
    assert!(matches!(identity("").credential(), Some(Credential::Certificate { .. })));
    assert!(matches!(identity("aadClientSecret: s").credential(), Some(Credential::Secret(_))));
    let managed = "aadClientSecret: s\nuseManagedIdentityExtension: true\nuserAssignedIdentityID: /Subscriptions/x";
    assert!(matches!(identity(managed).credential(), Some(Credential::Managed(ManagedIdentity::ResourceId(_)))));

    let environment = |name: &str| match name {
        "AZURE_FEDERATED_TOKEN_FILE" | "AZURE_CLIENT_ID" => Some("env".to_owned()),
        _ => Some(String::new()),
    };
    let text = format!("{REQUIRED}{keys}{managed}");
    let identity = Config::parse("", text.as_bytes(), &environment).unwrap().config.identity;
    assert!(matches!(identity.credential(), Some(Credential::Workload { .. })));
    assert_eq!((identity.client_id.as_deref(), identity.tenant_id.as_deref()), (Some("env"), Some("t")));
}

#[test]
fn a_ceiling_needs_the_switch_and_a_rate() {
    let none = Ceiling::default();
    assert_eq!(read_with("cloudProviderRateLimit: true").config.ceiling(None), none);
    assert_eq!(read_with("cloudProviderRateLimitQPS: 3").config.ceiling(None), none);

    let config = read_with(
        "cloudProviderRateLimit: true\ncloudProviderRateLimitQPS: 2.5\n\
         diskRateLimit: {cloudProviderRateLimit: false}\n\
         subnetsRateLimit: {cloudProviderRateLimitQPSWrite: 1, cloudProviderRateLimitBucketWrite: 9}",
    )
    .config;
    let read = Some(Rate { per_second: 2.5, burst: 3 });
    assert_eq!(config.ceiling(None), Ceiling { read, write: None });
    assert_eq!(config.ceiling(config.client_rate_limits.disk.as_ref()), none);
    let write = Some(Rate { per_second: 1.0, burst: 9 });
    assert_eq!(config.ceiling(config.client_rate_limits.subnets.as_ref()), Ceiling { read, write });
}

#[test]
fn selectors_match_as_in_kubernetes() {
    let config = read_with(
        "loadBalancerBackendPoolConfigurationType: nodeip
multipleStandardLoadBalancerConfigurations:
- name: kubernetes
  primaryVMSet: pool
  nodeSelector:
    matchLabels: {Tier: web}
    matchExpressions:
    - {key: zone, operator: NotIn, values: [1]}
    - {key: spot, operator: DoesNotExist}",
    )
    .config;
    let selector = config.load_balancer.multiple[0].node_selector.as_ref().unwrap();
    let matches = |labels: &[(&str, &'static str)]| {
        selector.matches(|key| labels.iter().find(|(name, _)| *name == key).map(|(_, value)| *value))
    };
    assert!(matches(&[("Tier", "web")]));
    assert!(matches(&[("Tier", "web"), ("zone", "2")]));
    assert!(!matches(&[("tier", "web")]));
    assert!(!matches(&[("Tier", "web"), ("zone", "1")]));
    assert!(!matches(&[("Tier", "web"), ("spot", "")]));
}

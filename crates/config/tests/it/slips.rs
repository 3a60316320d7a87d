//! A slip never reads as "off", "none" or "everything" where that would lose or open something.

use azure_ccm_config::CloudName;

use crate::{REQUIRED, read_with, refusal};

fn assert_refused(keys: &str, clue: &str) {
    let message = refusal(format!("{REQUIRED}{keys}"));
    assert!(message.contains(clue), "{keys}: {message}");
}

fn with_entry(keys: &str) -> String {
    format!(
        "loadBalancerBackendPoolConfigurationType: nodeIP
multipleStandardLoadBalancerConfigurations: [{{name: a, primaryVMSet: a, {keys}}}]"
    )
}

#[test]
fn preconfigured_pools_are_never_taken_for_ours() {
    assert_refused("preConfiguredBackendPoolLoadBalancerTypes: al", "expected one of");
    assert_refused("preConfiguredBackendPoolLoadBalancerTypes: internal,external", "expected one of");
    assert_refused(
        "preConfiguredBackendPoolLoadBalancerType: all",
        "did you mean preConfiguredBackendPoolLoadBalancerTypes?",
    );
}

#[test]
fn a_misspelt_key_is_refused_only_if_its_default_would_do_harm() {
    assert_refused(
        "loadBalancerBackendPoolConfigType: x\nloadBalancerNmae: a",
        ":5: loadBalancerNmae: unknown key, which is not safe",
    );
    assert_refused("load_balancer_backend_pool_configuration_type: nodeIP", "not safe to ignore");
    assert_eq!(read_with("loadBalancerNmae: a\nloadBalancerName: a").warnings.len(), 1);
    assert_eq!(read_with("vmCacheTTLInSecond: 5").warnings.len(), 1);
}

#[test]
fn a_mistyped_selector_never_matches_everything() {
    assert_refused(&with_entry("serviceLabelSelector: {tier: web}"), "serviceLabelSelector.tier: a selector has only");
    assert_refused(&with_entry("serviceLabelSelector: {example.com/tier: web}"), "expected only matchLabels");
    assert_refused(&with_entry("nodeSelector: {matchLables: {tier: web}}"), "did you mean matchLabels?");
    assert_refused(&with_entry("serviceLableSelector: {}"), "did you mean serviceLabelSelector?");
    assert_refused(&with_entry("allowServicePlacment: false"), "did you mean allowServicePlacement?");
}

#[test]
fn a_key_that_punctuation_has_swallowed_is_refused_and_one_that_is_commented_out_is_not() {
    let json = |member: &str| format!(r#"{{"subscriptionId": "s", "resourceGroup": "g", "location": "l", {member}}}"#);
    for member in [r#""loadBalancerName: a""#, "loadBalancerName:a", r#"“loadBalancerName”: "a""#] {
        let message = refusal(json(member));
        assert!(message.contains("loadBalancerName: cannot be read"), "{message}");
    }
    assert_eq!(crate::read(json(r#""// loadBalancerName": "a""#)).warnings.len(), 1);
}

#[test]
fn names_are_names() {
    assert_refused("loadBalancerResourceGroup: /subscriptions/s/resourceGroups/g", "expected a name");
    assert_refused("loadBalancerName: production,", "without a comma");
}

#[test]
fn a_mistyped_sovereign_cloud_is_not_the_public_one() {
    for name in ["AzureChina", "AzureChinaClod", "AzureGovernment", "AzureUSGov", "AzureStack"] {
        assert_refused(&format!("cloud: {name}"), "cloud: not a known cloud");
    }
    for name in ["AzurePublic", "public", "Azure", "AzurPublicCloud"] {
        assert_eq!(read_with(&format!("cloud: {name}")).config.cloud.kind(), CloudName::Public);
    }
}

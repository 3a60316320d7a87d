//! One config, as people save it.

use secrecy::ExposeSecret;

use crate::{read, read_with, warnings};

const SECRET: &str = r#"a//b #c /*d*/ "e\"#;
const JSON: &str = r#"{
    "tenantId": "tenant",
    "aadClientId": "client",
    "aadClientSecret": "a//b #c /*d*/ \"e\\",
    "resourceManagerEndpoint": "https:\/\/arm.example/",
    "subscriptionId": "sub",
    "resourceGroup": "rg",
    "location": "westeurope",
    "tagsMap": {"Owner": "Zoë \ud83d\ude00"},
    "vmCacheTTLInSeconds": 7
}
"#;
const YAML: &str = r#"---
# Cluster settings
TenantID: tenant
aadclientid: client
aadClientSecret: 'a//b #c /*d*/ "e\'
resourceManagerEndpoint: https://arm.example/
subscriptionID: sub  # production
ResourceGroup: RG
location: " westeurope "
vmType: VMSS
tagsMap:
  Owner: Zoë 😀
vmCacheTTLInSeconds: 7.0
"#;

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn every_form_means_the_same() {
    let forms = [
        YAML.into(),
        YAML.replace('\n', "\r\n").into(),
        format!("\u{feff}{JSON}").into(),
        JSON.replace('\n', "").replace("\": ", "\":").into(),
        JSON.replace("    ", "\t").replace("\n}", ",\n}").into(),
        JSON.replace("    ", "\u{a0}").into(),
        format!("# don't edit\n{}", JSON.replace(",\n", ",# it's \"so\n")).into(),
        format!("// don't edit\n{}// end", JSON.replace(",\n", ", // why\n")).into(),
        format!("/* a\nb */{}", JSON.replace(",\n", ",/* why */\n")).into(),
        utf16(&format!("\u{feff}{JSON}"), u16::to_le_bytes),
        utf16(&format!("\u{feff}{YAML}"), u16::to_be_bytes),
        JSON.replace("\": ", "\":/*prod*/").into(),
        JSON.replace("\": ", "\":\t").into(),
        JSON.replace('\n', "\r\n").replace(",\r", ", // why\r").into(),
        YAML.replace('\n', "\r").into(),
    ];
    let expected = read(JSON).config;
    assert_eq!(expected.resources.tags()["Owner"], "Zoë 😀");
    for (index, form) in forms.iter().enumerate() {
        let loaded = read(form as &Vec<u8>);
        assert_eq!(format!("{:?}", loaded.config), format!("{expected:?}"), "form {index}");
        assert_eq!(loaded.config.identity.client_secret.as_ref().unwrap().expose_secret(), SECRET, "form {index}");
        assert_eq!(warnings(&loaded), [""; 0], "form {index}");
    }
}

#[test]
fn names_that_look_like_other_types_keep_their_spelling() {
    let resources = read_with("vnetName: 0123\nsubnetName: y\ntagsMap: {cost: 1.50, on: true}").config.resources;
    assert_eq!(resources.vnet_name.as_deref(), Some("0123"));
    assert_eq!(resources.subnet_name.as_deref(), Some("y"));
    assert_eq!((resources.tags()["cost"].as_str(), resources.tags()["on"].as_str()), ("1.50", "true"));
}

#[test]
fn an_unknown_key_suggests_the_nearest() {
    let loaded = read_with("loadBalancerSkew: {nested: [1]}\nzzz: 1\nroute_table_name: x");
    let expected = [
        "azure.json:4: loadBalancerSkew: unknown key, ignored; did you mean loadBalancerSku?",
        "azure.json:5: zzz: unknown key, ignored",
        "azure.json:6: route_table_name: unknown key, ignored; did you mean routeTableName?",
    ];
    assert_eq!(warnings(&loaded), expected);
}

#[test]
fn the_last_of_a_repeated_key_counts() {
    let loaded = read_with("vnetName: a\nvnetName: b");
    assert_eq!(loaded.config.resources.vnet_name.as_deref(), Some("b"));
    assert_eq!(warnings(&loaded), ["azure.json:5: vnetName: is set more than once; this line counts"]);
}

#[test]
fn anchors_and_merges_are_followed() {
    let loaded = read_with(
        "diskRateLimit: &slow {cloudProviderRateLimitQPS: 1, cloudProviderRateLimitBucket: 2}\n\
         subnetsRateLimit: {cloudProviderRateLimitBucket: 3, <<: *slow}",
    );
    assert!(loaded.warnings.is_empty());
    let subnets = loaded.config.client_rate_limits.subnets.unwrap();
    assert_eq!((subnets.qps, subnets.bucket), (Some(1.0), Some(3)));
}

#[test]
fn yaml_in_flow_style_has_no_json_comments() {
    let config =
        read("{subscriptionId: s, resourceGroup: g, userAgent: 'a #b', resourceManagerEndpoint: https://arm,\n}")
            .config;
    assert_eq!(config.cloud.user_agent.as_deref(), Some("a #b"));
    assert_eq!(config.cloud.resource_manager_endpoint.as_deref(), Some("https://arm"));
}

#[test]
fn lines_are_counted_through_block_comments() {
    let loaded = read(JSON.replacen('\n', "/* a\nb */\n\"zzz\": 1,", 1));
    assert_eq!(warnings(&loaded), ["azure.json:3: zzz: unknown key, ignored"]);
}

#[test]
fn a_second_document_is_not_ignored_in_silence() {
    let loaded = read_with("---\nvnetName: a");
    assert_eq!(warnings(&loaded), ["azure.json:5: a second YAML document begins here, and all its keys are ignored"]);
}

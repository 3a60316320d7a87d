//! What is refused, and what is said about it.

use azure_ccm_config::{Config, MAX_SIZE};
use proptest::{prelude::*, test_runner::RngSeed};

use crate::{REQUIRED, refusal};

#[test]
fn all_problems_are_listed_by_key_and_line() {
    let message = refusal(
        "resourceGroup: rg
location: x
maximumLoadBalancerRuleCount: many
useInstanceMetadata: 'true'
aadClientSecret: [hunter2]
serviceGatewayEnabled: true
multipleStandardLoadBalancerConfigurations:
- {name: a, primaryVMSet: p}
- name: A
subscription: sub",
    );
    let expected = [
        "azure.json:3: maximumLoadBalancerRuleCount: expected a whole number",
        "azure.json:4: useInstanceMetadata: expected true or false, without quotes",
        "azure.json:5: aadClientSecret: expected a string",
        "azure.json:6: serviceGatewayEnabled: asks for the service gateway, which is internal to AKS and not supported",
        "azure.json:7: multipleStandardLoadBalancerConfigurations: needs loadBalancerBackendPoolConfigurationType `nodeIP`",
        "azure.json:9: multipleStandardLoadBalancerConfigurations[1].name: repeats that of an earlier entry",
        "azure.json:9: multipleStandardLoadBalancerConfigurations[1].primaryVMSet: is required",
        "azure.json: subscriptionId: is required",
        "azure.json:10: subscription: unknown key, ignored; did you mean subscriptionId?",
    ];
    assert_eq!(message.lines().collect::<Vec<_>>(), expected);
}

#[test]
fn what_is_not_a_config_is_named_for_what_it_is() {
    let bomb: String = (1..12).map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9))).collect();
    let tower: String = (1..99).map(|n| format!("a{n}: &a{n} {{<<: *a{}}}\n", n - 1)).collect();
    let cases: [(Vec<u8>, &str); 12] = [
        ("{'a': 1,\n// why\n\"vnetName\": \"b\"}".into(), "not valid JSON or YAML"),
        ("{\"a\": 1 / 2 // why\n}".into(), "not valid JSON or YAML"),
        ("".into(), "is empty"),
        ("# nothing\n".into(), "is empty"),
        ("eyJzdWJzY3JpcHRpb25JZCI6ICJzdWIifQo=".into(), "looks like base64"),
        ("{\n\"a\": \"b".into(), ":2: not valid JSON or YAML"),
        (b"a: b\nc: \xe9".into(), "neither UTF-8, nor UTF-16"),
        (format!("{REQUIRED}\0vnetName: x").into(), ":4: holds a NUL"),
        (format!("{REQUIRED}#{}", " ".repeat(MAX_SIZE)).into(), "larger than 1 MiB"),
        (format!("a: {}{}", "[".repeat(99), "]".repeat(99)).into(), "nested too deeply"),
        (format!("a0: &a0 x\n{bomb}").into(), "aliases expand"),
        (format!("a0: &a0 {{}}\n{tower}").into(), "nested too deeply"),
    ];
    for (text, clue) in cases {
        let message = refusal(text);
        assert!(message.starts_with("azure.json") && message.contains(clue), "{message} lacks {clue}");
    }
}

#[test]
fn a_missing_file_is_named() {
    let path = tempfile::tempdir().unwrap().path().join("absent.json");
    assert!(Config::load(&path).unwrap_err().to_string().contains("absent.json"));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_slip_of_the_hand_shows_the_secret(at in 0..130usize, cut in 0..3usize, slip in "[\"'{}\\[\\],:#/*&!\\\\\né ]{0,2}") {
        let text = r#"{"subscriptionId": "s", "aadClientSecret": "hunter2hunter2", "resourceGroup": "g", "tenantId": "t", "aadClientId": "c"}"#;
        let text = format!("{}{slip}{}", text.get(..at).unwrap_or(text), text.get(at + cut..).unwrap_or_default());
        let said = match Config::parse("azure.json", text.as_bytes(), &|_| None) {
            Ok(loaded) => format!("{:?}", loaded.warnings),
            Err(error) => format!("{error} {error:?}"),
        };
        prop_assert!(!said.contains("hunter2"), "{said}");
    }
}

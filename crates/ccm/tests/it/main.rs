//! What the program does with a command line or a config that it cannot use. No test here gets as far as a connection.
#![allow(clippy::unwrap_used)]

use std::process::{Command, Output};

fn run(config: Option<&str>, arguments: &[&str]) -> Output {
    let folder = tempfile::tempdir().unwrap();
    if let Some(text) = config {
        std::fs::write(folder.path().join("azure.json"), text).unwrap();
    }
    Command::new(env!("CARGO_BIN_EXE_cloud-controller-manager"))
        .current_dir(folder.path())
        .env_clear()
        .args(["--cloud-config=azure.json", "--secure-port=0", "--configure-cloud-routes=false"])
        .args(["--master=http://127.0.0.1:1", "--instance-metadata-endpoint=http://127.0.0.1:1"])
        .args(arguments)
        .output()
        .unwrap()
}

/// What the program prints to standard error before it exits with 1.
fn refusal(config: Option<&str>, arguments: &[&str]) -> String {
    let output = run(config, arguments);
    assert_eq!(output.status.code(), Some(1));
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_missing_config_is_named() {
    assert!(refusal(None, &[]).contains("azure.json"));
}

#[test]
fn every_problem_of_a_config_is_listed_with_no_secret() {
    let message = refusal(Some("{\n\"aadClientSecret\": [\"hunter2\"],\n\"loadBalancerSku\": \"huge\"\n}"), &[]);
    for word in ["azure.json:2", "aadClientSecret", "azure.json:3", "loadBalancerSku"] {
        assert!(message.contains(word), "{message}");
    }
    assert!(!message.contains("hunter2"));
}

#[test]
fn several_load_balancers_must_include_the_clusters_own() {
    let config = "subscriptionId: s
resourceGroup: g
loadBalancerBackendPoolConfigurationType: nodeIP
multipleStandardLoadBalancerConfigurations: [{name: blue, primaryVMSet: a}]";
    assert!(refusal(Some(config), &[]).contains("one entry must be named kubernetes"));
    let clashing = config.replace("}]", "}, {name: blue-internal, primaryVMSet: b}]");
    assert!(refusal(Some(&clashing), &[]).contains("another entry's internal load balancer"));
}

#[test]
fn a_bad_flag_is_named() {
    for flag in [
        "--cluster-cidr=10.0.0.0/33",
        "--node-cidr-mask-size-ipv4=8",
        "--node-monitor-period=soon",
        "--controllers=nodes",
        "--clutser-name=x",
        "--kube-api-qps=NaN",
        "--node-filter-requirements=pool in (a",
    ] {
        let message = refusal(None, &["--allocate-node-cidrs", "--cluster-cidr=10.244.0.0/16", flag]);
        assert!(message.contains(flag.split('=').next().unwrap()), "{message}");
    }
}

#[test]
fn a_flag_that_is_mistyped_after_a_command_is_named_with_the_right_one() {
    for command in ["plan", "doctor", "explain node a", "explain node", "explain service a/b"] {
        let arguments: Vec<_> = command.split(' ').chain(["--clustr-name=x"]).collect();
        let message = refusal(None, &arguments);
        assert!(message.contains("'--clustr-name'") && message.contains("'--cluster-name'"), "{command}: {message}");
    }
}

#[test]
fn a_flag_without_its_value_does_not_swallow_the_next() {
    let message = refusal(None, &["--cluster-name", "--dry-run"]);
    assert!(message.contains("--cluster-name needs a value, and is followed by the flag --dry-run"), "{message}");
}

#[test]
fn doctor_reports_an_unusable_config_in_json() {
    let output = run(Some("location: x"), &["doctor", "-o", "json"]);
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(report["failures"], 2);
    assert_eq!(report["checks"][0]["message"], "azure.json: subscriptionId: is required");
}

#[test]
fn shells_get_the_commands_and_flags_to_complete() {
    for shell in ["bash", "zsh", "fish"] {
        let output = run(None, &["completion", shell]);
        let script = String::from_utf8(output.stdout).unwrap();
        assert!(output.status.success());
        assert!(["explain", "azure-cli", "cluster-name"].iter().all(|word| script.contains(word)), "{shell}");
    }
}

#[test]
fn a_mistyped_cipher_suite_does_not_turn_tls_1_2_off() {
    let suite = "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA265";
    let message =
        refusal(None, &["--secure-port=10258", "--bind-address=127.0.0.1", &format!("--tls-cipher-suites={suite}")]);
    assert!(message.contains(suite), "{message}");
}

//! What the program does with a command line or a config that it cannot use. None of these gets as far as a connection.
#![allow(clippy::unwrap_used)]

use std::process::Command;

fn refusal(config: Option<&str>, flags: &[&str]) -> String {
    let folder = tempfile::tempdir().unwrap();
    config.inspect(|text| std::fs::write(folder.path().join("azure.json"), text).unwrap());
    let mut command = Command::new(env!("CARGO_BIN_EXE_cloud-controller-manager"));
    command.current_dir(folder.path()).env_clear().args([
        "--cloud-config=azure.json",
        "--secure-port=0",
        "--configure-cloud-routes=false",
    ]);
    let output = command
        .args(["--master=http://127.0.0.1:1", "--instance-metadata-endpoint=http://127.0.0.1:1"])
        .args(flags)
        .output()
        .unwrap();
    assert!(!output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_missing_config_is_named() {
    assert!(refusal(None, &[]).contains("azure.json"));
}

#[test]
fn every_problem_of_a_config_is_listed_with_no_secret() {
    let said = refusal(Some("{\n\"aadClientSecret\": [\"hunter2\"],\n\"loadBalancerSku\": \"huge\"\n}"), &[]);
    assert!(
        ["azure.json:2", "aadClientSecret", "azure.json:3", "loadBalancerSku"].iter().all(|word| said.contains(word)),
        "{said}"
    );
    assert!(!said.contains("hunter2"));
}

#[test]
fn several_load_balancers_must_include_the_clusters_own() {
    let config = "subscriptionId: s\nresourceGroup: g\nloadBalancerBackendPoolConfigurationType: nodeIP\nmultipleStandardLoadBalancerConfigurations: [{name: blue, primaryVMSet: a}]";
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
    ] {
        let said = refusal(None, &["--allocate-node-cidrs", "--cluster-cidr=10.244.0.0/16", flag]);
        assert!(said.contains(flag.split('=').next().unwrap()), "{said}");
    }
}

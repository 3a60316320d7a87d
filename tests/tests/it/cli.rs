//! The commands as a person runs them: with their own kubeconfig, for another identity, and into a script.

use std::path::PathBuf;

use anyhow::Result;
use azure_ccm_tests::{
    Cluster,
    objects::{self, NODES},
};
use serde_json::{Value, json};

/// A person's kubeconfig, whose current context leads nowhere. Its other contexts have the identities of their names.
fn personal_kubeconfig(cluster: &Cluster) -> Result<PathBuf> {
    let mut config: Value = serde_json::from_slice(&std::fs::read(cluster.kubeconfig("admin", cluster.port())?)?)?;
    let users = ["admin", "node-manager"];
    config["users"] = users.iter().map(|name| json!({"name": name, "user": {"token": name}})).collect();
    config["contexts"] =
        users.iter().map(|name| json!({"name": name, "context": {"cluster": "local", "user": name}})).collect();
    config["current-context"] = "absent".into();
    let path = cluster.folder().join("personal-kubeconfig");
    std::fs::write(&path, config.to_string())?;
    Ok(path)
}

/// The exit status, and standard output as JSON.
async fn run_as_person(cluster: &Cluster, line: &str) -> Result<(i32, Value)> {
    let output = cluster
        .command(&cluster.binary, &line.split(' ').collect::<Vec<_>>(), "ccm")?
        .env("KUBECONFIG", personal_kubeconfig(cluster)?)
        .args(["--kubeconfig=", "--configure-cloud-routes=false", "--output=json"])
        .output()
        .await?;
    Ok((output.status.code().unwrap(), serde_json::from_slice(&output.stdout)?))
}

fn checks_with<'a>(report: &'a Value, status: &str) -> Vec<&'a Value> {
    report["checks"].as_array().unwrap().iter().filter(|check| check["status"] == status).collect()
}

#[tokio::test]
async fn a_person_chooses_the_context_and_whose_rights_are_checked() -> Result<()> {
    let cluster = Cluster::start().await?;

    let (status, report) = run_as_person(&cluster, "plan --context=nowhere").await?;
    assert_eq!(status, 1);
    assert!(report["errors"][0].as_str().unwrap().contains("nowhere"), "{report}");

    // A person who may not delete Nodes is not told to get that right.
    let (status, report) = run_as_person(&cluster, "doctor --context=node-manager").await?;
    assert_eq!(status, 0, "{report}");
    assert!(checks_with(&report, "warning")[0]["remedy"].as_str().unwrap().contains("--as="), "{report}");
    assert!(!report.to_string().contains("delete nodes"), "{report}");

    let (status, report) = run_as_person(&cluster, "doctor --context=admin --as=ccm").await?;
    assert_eq!((status, &report["warnings"]), (0, &json!(0)), "{report}");
    assert!(report.to_string().contains("user ccm has the rights"), "{report}");

    let (status, report) = run_as_person(&cluster, "doctor --context=admin --as=node-manager").await?;
    assert_eq!(status, 1);
    let lacking = checks_with(&report, "failure")[0]["items"].as_array().unwrap();
    assert!(lacking.contains(&json!("delete nodes")) && !lacking.contains(&json!("patch nodes")), "{report}");
    Ok(())
}

#[tokio::test]
async fn a_node_is_explained_in_json() -> Result<()> {
    let cluster = Cluster::start().await?;
    let vm = cluster.sim.add_vm("worker", "worker");
    let node = cluster.api.create(NODES, &objects::settled_node(&vm)).await?;

    let (status, report) = run_as_person(&cluster, "explain --context=admin node worker").await?;
    assert_eq!((status, &report["action"], &report["ready"]), (0, &json!("none"), &json!(true)), "{report}");
    assert!(report["vm"]["id"].as_str().unwrap().eq_ignore_ascii_case(&vm.id), "{report}");
    let mut addresses = node["status"]["addresses"].as_array().unwrap().iter();
    assert!(addresses.any(|address| address["address"] == report["vm"]["addresses"][0]), "{report}");

    let (status, report) = run_as_person(&cluster, "explain node absent --context=admin").await?;
    assert_eq!((status, report), (1, json!({"errors": ["there is no node absent"]})));
    Ok(())
}

#[tokio::test]
async fn a_node_filter_is_refused_exactly_if_the_api_server_would_refuse_it() -> Result<()> {
    let cluster = Cluster::start().await?;
    let nodes = cluster.api.typed::<k8s_openapi::api::core::v1::Node>();
    let too_long = format!("a={}", "b".repeat(64));
    #[rustfmt::skip]
    let selectors = [
        " ", "a", "!a", "! a , b", "a=", "a = b", "a==B_1.c-d", "a!=b,c", "example.com/a=b", "a>1", "in in(in)", "a in ()",
        "a in (b, c),d notin (e)", "a in (b,)", "=", "a,", "a=b c", "a===b", "a=b=c", "a=-b", "a in (b", "a in b", "a in (b) c",
        "a is (b)", "a>b", "a>-1", "!a=b", "Example.com/a", "a/b/c", "/a", "a: b", "\"a=b\"", "a=b;c=d", &too_long,
    ];
    for selector in selectors {
        let is_valid = nodes.list(&kube::api::ListParams::default().labels(selector)).await.is_ok();
        let flag = format!("--node-filter-requirements={selector}");
        let (_, said) = cluster.run("explain node absent", &[&flag]).await?;
        let expected = if is_valid { "there is no node" } else { "--node-filter-requirements: " };
        assert!(said.contains(expected), "{selector}: {said}");
    }
    Ok(())
}

#[tokio::test]
async fn a_dry_run_names_the_fields_that_it_would_write_and_the_nodes() -> Result<()> {
    let cluster = Cluster::start().await?;
    cluster.api.create(NODES, &objects::settled_node(&cluster.sim.add_vm("worker", "worker"))).await?;
    cluster.api.create(objects::SERVICES, &objects::service("web", &[])).await?;
    let manager = cluster.controller_manager(&["--dry-run", "--log-format=json"])?;
    let has_audit_line = |(key, words): (&str, &str)| {
        let log = manager.log();
        let mut lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        lines.any(|line| line["target"] == "audit" && objects::text(&line[key]).contains(words))
    };
    let expected = [
        ("fields", "+frontendIPConfigurations["),
        ("fields", "metadata.finalizers"),
        ("fields", "status.loadBalancer.ingress"),
        ("cause", "shop/web"),
        ("cause", "worker"),
    ];
    azure_ccm_tests::until("all is named", async || Ok(expected.into_iter().all(has_audit_line)))
        .await
        .map_err(|error| error.context(manager.log()))?;
    Ok(())
}

#[tokio::test]
async fn a_plan_lists_the_services_of_a_write_one_a_line() -> Result<()> {
    let cluster = Cluster::start().await?;
    cluster.api.create(NODES, &objects::settled_node(&cluster.sim.add_vm("worker", "worker"))).await?;
    cluster.api.create_all(objects::SERVICES, ["a", "b"].map(|name| objects::service(name, &[]))).await?;
    let (status, plan) = cluster.run("plan", &[]).await?;
    assert_eq!(status, 2, "{plan}");
    assert!(plan.contains("    for shop/a\n    for shop/b\n"), "{plan}");
    Ok(())
}

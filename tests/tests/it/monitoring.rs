//! The dashboard and the alerts fit the metrics that the program has.

use std::{collections::BTreeSet, fs, process::Command};

use anyhow::Result;
use azure_ccm_arm_sim::network_id;
use azure_ccm_tests::{
    Cluster,
    objects::{self, NODES, SERVICES, items, text},
    until,
};
use serde_json::{Value, json};

use crate::https::fetch;

const PROMQL_FUNCTIONS: [&str; 2] = ["avg_over_time", "histogram_quantile"];
/// Metrics that may have no series until something has gone wrong.
const ONLY_AFTER_A_FAULT: [&str; 2] = ["azure_ccm_cluster_identity_mismatch", "azure_ccm_guard_refusals_total"];
/// Some of upstream's names go against Prometheus' conventions, and dashboards depend on them.
const UPSTREAM_PREFIXES: [&str; 3] = ["arm_request_", "cloudprovider_azure_", "provider_reconcile_"];

fn read(path: &str) -> Result<String> {
    Ok(fs::read_to_string(xtask::root().join(path))?)
}

fn alert_rules() -> Result<Vec<Value>> {
    let alerts: Value = serde_saphyr::from_str(&read("deploy/monitoring/alerts.yaml")?)?;
    Ok(items(&alerts["groups"][0]["rules"]).to_vec())
}

fn dashboard_queries() -> Result<Vec<String>> {
    let dashboard: Value = serde_json::from_str(&read("deploy/monitoring/dashboard.json")?)?;
    let targets = items(&dashboard["panels"]).iter().flat_map(|panel| items(&panel["targets"]));
    Ok(targets.map(|target| text(&target["expr"]).to_owned()).collect())
}

/// The metrics of a leader that has served one Service and frozen another.
async fn live_metrics() -> Result<String> {
    let cluster = Cluster::start().await?;
    let Cluster { api, sim, .. } = &cluster;
    api.create(NODES, &objects::settled_node(&sim.add_vm("solo", "solo"))).await?;
    api.create_all(SERVICES, [objects::service("web", &[]), objects::service("bad", &[("azure-pip-name", "missing")])])
        .await?;
    let port = Cluster::free_port()?;
    let _manager = cluster.controller_manager(&[
        "--leader-elect=true",
        &format!("--secure-port={port}"),
        "--authorization-always-allow-paths=/metrics",
    ])?;
    let expected = ["{standing=\"served\"} 1", "{standing=\"frozen\"} 1", "azure_ccm_budget_remaining{"];
    let mut metrics = String::new();
    until("the metrics show both Services", async || {
        (_, metrics) = fetch(port, "/metrics", "").await?;
        Ok(expected.iter().all(|series| metrics.contains(series)))
    })
    .await?;
    assert!(!sim.get(&network_id("loadBalancers", "kubernetes")).is_null());
    assert!(!metrics.contains("solo"), "a label has a Node's name");
    Ok(metrics)
}

#[tokio::test]
async fn every_metric_that_the_alerts_and_the_dashboard_query_exists() -> Result<()> {
    let mut queries = dashboard_queries()?;
    queries.extend(alert_rules()?.iter().map(|rule| text(&rule["expr"]).to_owned()));
    let words = queries.iter().flat_map(|query| query.split(|c: char| !c.is_alphanumeric() && c != '_'));
    let queried: BTreeSet<_> = words.filter(|word| word.contains('_') && !PROMQL_FUNCTIONS.contains(word)).collect();
    assert!(queried.len() > 10);

    let metrics = live_metrics().await?;
    let mut known: BTreeSet<_> = metrics.lines().filter_map(|line| line.split(['{', ' ']).next()).collect();
    known.extend(ONLY_AFTER_A_FAULT);
    assert_eq!(queried.difference(&known).collect::<Vec<_>>(), [&""; 0]);
    Ok(())
}

#[test]
fn every_alert_has_a_runbook_entry() -> Result<()> {
    let manual = read("docs/operations.md")?;
    let rules = alert_rules()?;
    assert!(!rules.is_empty());
    for rule in rules {
        let name = text(&rule["alert"]);
        assert!(manual.contains(&format!("| `{name}` |")), "{name} has no entry");
    }
    Ok(())
}

fn promtool(arguments: &str) -> Command {
    let mut command = Command::new("promtool");
    command.args(arguments.split(' ')).current_dir(xtask::root().join("deploy/monitoring"));
    command
}

#[tokio::test]
#[ignore = "needs promtool; .ci/run installs it and runs this"]
async fn promtool_accepts_the_metrics_the_alerts_and_the_dashboards_queries() -> Result<()> {
    xtask::output(&mut promtool("test rules alerts.test.yaml"))?;

    // promtool checks a query only as part of a rule.
    let folder = tempfile::tempdir()?;
    let rules_path = folder.path().join("rules");
    let as_rule = |(index, query)| json!({"record": format!("panel:{index}"), "expr": query});
    let rules: Value = dashboard_queries()?.iter().enumerate().map(as_rule).collect();
    fs::write(&rules_path, json!({"groups": [{"name": "dashboard", "rules": rules}]}).to_string())?;
    xtask::output(promtool("check rules").arg(rules_path))?;

    let metrics_path = folder.path().join("metrics");
    fs::write(&metrics_path, live_metrics().await?)?;
    let checked = promtool("check metrics").stdin(fs::File::open(metrics_path)?).output()?;
    let complaints = String::from_utf8([checked.stdout, checked.stderr].concat())?;
    let is_about_ours = |line: &&str| !UPSTREAM_PREFIXES.iter().any(|prefix| line.starts_with(prefix));
    assert_eq!(complaints.lines().filter(is_about_ours).collect::<Vec<_>>(), [""; 0]);
    // promtool exits with 3 when it has only complaints about style.
    assert!(matches!(checked.status.code(), Some(0 | 3)));
    Ok(())
}

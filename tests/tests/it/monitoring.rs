//! The dashboard and the alerts fit the metrics that the program has.

use std::{collections::BTreeSet, fs, process::Command};

use anyhow::Result;
use azure_ccm_arm_sim::network_id;
use azure_ccm_tests::{
    Cluster,
    objects::{self, NODES, SERVICES, text},
    until,
};
use serde_json::{Value, json};

use crate::https::fetch;

fn file(name: &str) -> Result<String> {
    Ok(fs::read_to_string(xtask::root().join(name))?)
}

fn dashboard_queries() -> Result<Vec<String>> {
    let dashboard: Value = serde_json::from_str(&file("deploy/monitoring/dashboard.json")?)?;
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    Ok(targets.map(|target| text(&target["expr"]).to_owned()).collect())
}

/// Of a leader that has served a Service and frozen another.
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
    let mut metrics = String::new();
    until("the metrics tell of it", async || {
        metrics = fetch(port, "/metrics", "").await?.1;
        Ok(["{standing=\"served\"} 1", "{standing=\"frozen\"} 1", "azure_ccm_budget_remaining{"]
            .iter()
            .all(|words| metrics.contains(words)))
    })
    .await?;
    assert!(!sim.get(&network_id("loadBalancers", "kubernetes")).is_null() && !metrics.contains("solo"));
    Ok(metrics)
}

#[tokio::test]
async fn every_metric_that_they_name_exists_and_every_alert_has_a_runbook_entry() -> Result<()> {
    let (alerts, manual, metrics) =
        (file("deploy/monitoring/alerts.yaml")?, file("docs/operations.md")?, live_metrics().await?);
    let after =
        |key: &str| alerts.lines().filter_map(|line| Some(line.split_once(key)?.1.to_owned())).collect::<Vec<_>>();
    let queries = [after("expr: "), dashboard_queries()?].concat();
    let words = queries.iter().flat_map(|query| query.split(|c: char| !c.is_alphanumeric() && c != '_'));
    let named: BTreeSet<_> =
        words.filter(|word| word.contains('_') && !["histogram_quantile", "avg_over_time"].contains(word)).collect();
    let served: BTreeSet<_> = metrics.lines().filter_map(|line| line.split(['{', ' ']).next()).collect();
    assert!(named.len() > 10);
    assert_eq!(named.difference(&served).collect::<Vec<_>>(), [&""; 0]);
    assert!(after("- alert: ").iter().all(|alert| manual.contains(&format!("| `{alert}` |"))));
    Ok(())
}

#[tokio::test]
#[ignore = "needs promtool; .ci/run installs it and runs this"]
async fn promtool_accepts_the_metrics_the_alerts_and_the_dashboards_queries() -> Result<()> {
    let promtool = |words: &str| {
        let mut command = Command::new("promtool");
        command.args(words.split(' ')).current_dir(xtask::root().join("deploy/monitoring"));
        command
    };
    xtask::output(&mut promtool("test rules alerts.test.yaml"))?;
    let folder = tempfile::tempdir()?;
    let rules: Value = dashboard_queries()?
        .iter()
        .enumerate()
        .map(|(at, query)| json!({"record": format!("panel:{at}"), "expr": query}))
        .collect();
    fs::write(folder.path().join("rules"), json!({"groups": [{"name": "dashboard", "rules": rules}]}).to_string())?;
    xtask::output(promtool("check rules").arg(folder.path().join("rules")))?;
    fs::write(folder.path().join("metrics"), live_metrics().await?)?;
    let checked = promtool("check metrics").stdin(fs::File::open(folder.path().join("metrics"))?).output()?;
    // Some of upstream's names go against Prometheus' conventions, and dashboards depend on them.
    let is_upstreams = |line: &&str| {
        ["arm_request_", "cloudprovider_azure_", "provider_reconcile_"].iter().any(|prefix| line.starts_with(prefix))
    };
    let complaints = String::from_utf8([checked.stdout, checked.stderr].concat())?;
    assert_eq!(complaints.lines().filter(|line| !is_upstreams(line)).collect::<Vec<_>>(), [""; 0]);
    assert!(matches!(checked.status.code(), Some(0 | 3)));
    Ok(())
}

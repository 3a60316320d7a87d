//! Scheduled Events and draining by probe, with upstream's rights.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use anyhow::Result;
use azure_ccm_arm_sim::{EventSource, Fault, Mode, Server, Vm};
use azure_ccm_tests::{
    Cluster, Program,
    objects::{self, DRAINING_TAINT, NODES, has_taint, items, text},
    probes::{KubeProxy, probe},
    until,
};
use serde_json::{Value, json};

use crate::{https::fetch, relay::Relay};

const LONG_NOTICE: Duration = Duration::from_mins(15);

/// A cluster with a Node whose name differs from its VM's, and a neighbour in the same scale set.
struct Fixture {
    cluster: Cluster,
    vm: Vm,
    neighbour: Vm,
    metadata: Server,
    probe_port: u16,
    kube_proxy: KubeProxy,
}

impl Fixture {
    async fn start() -> Result<Self> {
        let cluster = Cluster::start().await?;
        let mut vms = cluster.sim.grow(&cluster.sim.add_scale_set("spot", Mode::Uniform), 2);
        let neighbour = vms.remove(1);
        let vm = vms.remove(0);
        cluster.api.create(NODES, &objects::settled_node(&vm)).await?;
        let metadata = cluster.sim.serve_metadata(&vm).await?;
        Ok(Self {
            cluster,
            vm,
            neighbour,
            metadata,
            probe_port: Cluster::free_port()?,
            kube_proxy: KubeProxy::start().await?,
        })
    }

    fn node_manager(&self, extra_flags: &[&str]) -> Result<Program> {
        let flags = [
            format!("--node-name={}", self.vm.node_name),
            format!("--instance-metadata-endpoint={}", self.metadata.url),
            format!("--health-probe-port={}", self.probe_port),
            format!("--health-probe-target-port={}", self.kube_proxy.port),
            "--scheduled-events=true".into(),
        ];
        self.cluster
            .node_manager(&flags.iter().map(String::as_str).chain(extra_flags.iter().copied()).collect::<Vec<_>>())
    }

    fn schedule(&self, event_type: &str, notice: Duration) -> String {
        self.cluster.sim.schedule_event(event_type, EventSource::Platform, &[&self.vm], notice)
    }

    async fn node(&self) -> Result<Value> {
        self.cluster.api.node(&self.vm.node_name).await
    }

    async fn is_tainted(&self) -> Result<bool> {
        Ok(has_taint(&self.node().await?, DRAINING_TAINT))
    }

    async fn condition(&self) -> Result<Value> {
        let node = self.node().await?;
        let found =
            items(&node["status"]["conditions"]).iter().find(|condition| condition["type"] == "VMEventScheduled");
        Ok(found.cloned().unwrap_or_default())
    }

    async fn until_condition_names(&self, event_type: &str) -> Result<()> {
        until(event_type, async || Ok(text(&self.condition().await?["message"]).contains(event_type))).await?;
        assert_eq!(self.condition().await?["status"], "True");
        Ok(())
    }

    async fn until_clear(&self) -> Result<()> {
        until("the condition is false", async || Ok(self.condition().await?["reason"] == "NoVMEventScheduled")).await?;
        assert!(!self.is_tainted().await?);
        Ok(())
    }

    async fn set_taints(&self, taints: Value) -> Result<()> {
        self.cluster.api.patch(&format!("{NODES}/{}", self.vm.node_name), json!({"spec": {"taints": taints}})).await?;
        Ok(())
    }

    /// The status that the load balancer's probe gets.
    async fn probe(&self) -> Result<u16> {
        probe(self.probe_port, "/healthz").await
    }

    async fn until_probe_gets(&self, status: u16) -> Result<()> {
        until(&format!("the probe gets {status}"), async || Ok(self.probe().await? == status)).await?;
        Ok(())
    }

    /// Waits until the events have been polled three times more, each answered with `fault` if there is one.
    async fn let_it_poll(&self, fault: Option<Fault>) -> Result<()> {
        let polls = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&polls);
        self.cluster.sim.inject(move |call| {
            if !call.path.ends_with("/scheduledevents") {
                return None;
            }
            counter.fetch_add(1, Ordering::Relaxed);
            fault.clone()
        });
        until("it has polled", async || Ok(polls.load(Ordering::Relaxed) >= 3)).await?;
        Ok(())
    }
}

#[tokio::test]
async fn only_an_event_that_soon_stops_this_vm_drains_it() -> Result<()> {
    let fixture = Fixture::start().await?;
    let sim = &fixture.cluster.sim;
    sim.schedule_event("Preempt", EventSource::Platform, &[&fixture.neighbour], Duration::ZERO);
    let _manager = fixture.node_manager(&[])?;
    fixture.let_it_poll(None).await?;
    assert_eq!(fixture.condition().await?, Value::Null);

    for (event_type, notice, drains) in [
        ("Freeze", Duration::ZERO, false),
        ("Redeploy", LONG_NOTICE, false),
        ("Preempt", LONG_NOTICE, true),
        ("Reboot", Duration::from_secs(30), true),
    ] {
        let id = fixture.schedule(event_type, notice);
        fixture.until_condition_names(event_type).await?;
        assert_eq!(fixture.is_tainted().await?, drains, "{event_type}");
        assert_eq!(fixture.probe().await?, if drains { 503 } else { 200 }, "{event_type}");
        assert!(!sim.is_event_acknowledged(&id));
        sim.end_event(&id);
        fixture.until_clear().await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_drain_outlasts_unreadable_answers_and_ends_after_a_reboot() -> Result<()> {
    let fixture = Fixture::start().await?;
    let sim = &fixture.cluster.sim;
    let id = fixture.schedule("Reboot", Duration::ZERO);
    let manager = fixture.node_manager(&[])?;
    fixture.until_condition_names("Reboot").await?;

    let unreadable = Fault::Raw(200, Vec::new(), "{}".into());
    fixture.let_it_poll(Some(unreadable.clone())).await?;
    drop(manager);
    sim.end_event(&id);
    let _manager = fixture.node_manager(&[])?;
    fixture.let_it_poll(Some(unreadable)).await?;
    assert!(fixture.is_tainted().await?);
    fixture.until_probe_gets(503).await?;

    sim.heal();
    fixture.until_clear().await?;
    assert_eq!(fixture.probe().await?, 200);
    Ok(())
}

#[tokio::test]
async fn turning_scheduled_events_off_ends_the_drain() -> Result<()> {
    let fixture = Fixture::start().await?;
    fixture.schedule("Preempt", LONG_NOTICE);
    let manager = fixture.node_manager(&[])?;
    fixture.until_condition_names("Preempt").await?;
    drop(manager);
    let _manager = fixture.node_manager(&["--scheduled-events=false"])?;
    fixture.until_clear().await
}

#[tokio::test]
async fn the_probe_follows_events_while_the_api_server_is_out_of_reach() -> Result<()> {
    let fixture = Fixture::start().await?;
    let relay = Relay::to(fixture.cluster.port()).await?;
    relay.set_open(false);
    let kubeconfig = format!("--kubeconfig={}", fixture.cluster.kubeconfig("node-manager", relay.port)?.display());
    let _manager = fixture.node_manager(&[&kubeconfig])?;
    fixture.until_probe_gets(200).await?;

    fixture.schedule("Preempt", LONG_NOTICE);
    fixture.until_probe_gets(503).await?;
    assert!(!fixture.is_tainted().await?);
    relay.set_open(true);
    fixture.until_condition_names("Preempt").await
}

#[tokio::test]
async fn deleting_a_draining_node_does_not_put_its_vm_back_in_rotation() -> Result<()> {
    let fixture = Fixture::start().await?;
    let _manager = fixture.node_manager(&[])?;
    fixture.set_taints(json!([{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}])).await?;
    fixture.until_probe_gets(503).await?;
    fixture.cluster.api.delete(&format!("{NODES}/{}", fixture.vm.node_name)).await?;
    fixture.let_it_poll(None).await?;
    assert_eq!(fixture.probe().await?, 503);
    Ok(())
}

#[tokio::test]
async fn an_upgrade_that_overlaps_fails_no_probe() -> Result<()> {
    let fixture = Fixture::start().await?;
    let mut old = fixture.node_manager(&[])?;
    fixture.until_probe_gets(200).await?;
    let new = fixture.node_manager(&[])?;
    until("both listen", async || Ok(new.log().contains("Answering health probes"))).await?;
    old.signal("TERM")?;
    until("the old one has stopped", async || Ok(old.ended()?.is_some_and(|status| status.success()))).await?;
    for _ in 0..10 {
        assert_eq!(fixture.probe().await?, 200);
    }
    Ok(())
}

#[tokio::test]
async fn a_users_restart_is_acknowledged_after_the_drain_unless_it_names_other_vms() -> Result<()> {
    let fixture = Fixture::start().await?;
    let Fixture { cluster: Cluster { sim, .. }, vm, neighbour, .. } = &fixture;
    let shared = sim.schedule_event("Reboot", EventSource::User, &[vm, neighbour], LONG_NOTICE);
    let own = sim.schedule_event("Redeploy", EventSource::User, &[vm], LONG_NOTICE);
    let _manager = fixture.node_manager(&["--acknowledge-scheduled-events", "--scheduled-events-drain-time=1s"])?;
    until("acknowledged", async || Ok(sim.is_event_acknowledged(&own))).await?;
    assert!(fixture.is_tainted().await?);
    assert!(!sim.is_event_acknowledged(&shared));
    Ok(())
}

#[tokio::test]
async fn a_deletion_is_acknowledged_as_soon_as_the_node_has_gone() -> Result<()> {
    let fixture = Fixture::start().await?;
    let Fixture { cluster: Cluster { api, sim, .. }, vm, .. } = &fixture;
    let event = sim.schedule_event("Terminate", EventSource::User, &[vm], LONG_NOTICE);
    let _manager = fixture.node_manager(&["--acknowledge-scheduled-events", "--scheduled-events-drain-time=10m"])?;
    until("tainted", async || fixture.is_tainted().await).await?;
    assert!(!sim.is_event_acknowledged(&event));
    api.delete(&format!("{NODES}/{}", vm.node_name)).await?;
    until("acknowledged", async || Ok(sim.is_event_acknowledged(&event))).await?;
    Ok(())
}

#[tokio::test]
async fn others_taints_drain_a_node_and_the_controller_manager_reports_it() -> Result<()> {
    let fixture = Fixture::start().await?;
    let Fixture { cluster, vm, .. } = &fixture;
    cluster.api.grant("ccm", "reviews", &[("authentication.k8s.io", "tokenreviews", "create")]).await?;
    cluster.api.grant("ccm", "access", &[("authorization.k8s.io", "subjectaccessreviews", "create")]).await?;
    let port = Cluster::free_port()?;
    let _controller_manager = cluster.controller_manager(&[&format!("--secure-port={port}")])?;
    let _node_manager = fixture.node_manager(&[])?;
    let has_metric = async |line: &str| Ok(fetch(port, "/metrics", "admin").await?.1.contains(line));
    let has_event = async |words: &str| Ok(cluster.api.events(&vm.node_name).await?.join("\n").contains(words));
    until("it is watching", async || has_metric(r#"azure_ccm_nodes_draining{reason="karpenter"} 0"#).await).await?;

    for (key, reason) in [
        ("ToBeDeletedByClusterAutoscaler", "cluster_autoscaler"),
        ("karpenter.sh/disrupted", "karpenter"),
        (DRAINING_TAINT, "draining_taint"),
    ] {
        fixture.set_taints(json!([{"key": key, "effect": "NoSchedule"}])).await?;
        fixture.until_probe_gets(503).await?;
        until("the event", async || has_event(&format!("(taint {key})")).await).await?;
        until("the metric", async || has_metric(&format!(r#"draining{{reason="{reason}"}} 1"#)).await).await?;
        let (_, explanation) = cluster.run(&format!("explain node {}", vm.node_name), &[]).await?;
        assert!(explanation.lines().any(|line| line.starts_with("draining") && line.contains(key)), "{explanation}");
        assert!(has_taint(&fixture.node().await?, key));

        fixture.set_taints(json!([{"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}])).await?;
        fixture.until_probe_gets(200).await?;
    }
    until("the end is reported", async || has_event("NodeDrainEnded").await).await?;
    Ok(())
}

//! Snapshots of the steps that Services lead to, and of what those leave in Azure.

use azure_ccm_arm::network::Family;
use azure_ccm_arm_sim::Mode;
use azure_ccm_lb::Protocol;
use insta::assert_snapshot;
use serde_json::json;

use crate::{
    services::{INTERNAL, ON_NODES, annotate, name_prefix, service},
    world::{World, by_ip},
};

async fn story(world: &mut World) -> String {
    let names: Vec<_> = world.services.keys().cloned().collect();
    world.settle().await;
    let mut steps: Vec<_> = world
        .log
        .drain(..)
        .map(|step| names.iter().fold(step, |step, name| step.replace(&name_prefix(name), &format!("<{name}>"))))
        .collect();
    // Steps on different resources run side by side, and may end in any order.
    steps.sort_by_key(|step| step.split(" for ").next().map(str::to_owned));
    format!("{}\n\n{}", steps.join("\n"), world.state())
}

#[tokio::test(start_paused = true)]
async fn a_public_service_comes_and_goes() {
    let mut world = World::new(json!({"tags": "team=edge"}));
    world.add(service("web", &[80, 443], &[("azure-dns-label-name", "shop"), ("azure-pip-tags", "app=shop")]));
    assert_snapshot!(story(&mut world).await);
    world.assert_quiet().await;
    world.delete("web");
    assert_snapshot!(story(&mut world).await);
    assert!(world.services.is_empty());
}

#[tokio::test(start_paused = true)]
async fn rules_and_probes_follow_annotations() {
    let mut world = World::new(by_ip());
    let per_port = [
        ("port_80_no_lb_rule", "true"),
        ("port_81_no_probe_rule", "true"),
        ("port_82_health-probe_port", "P83"),
        ("port_83_health-probe_protocol", "HTTP"),
        ("port_83_health-probe_request-path", "/ready"),
        ("port_83_health-probe_interval", "9"),
    ];
    world.add(service("ports", &[80, 81, 82, 83], &per_port));
    world.add(service(
        "nodes",
        &[80],
        &[ON_NODES, ("azure-load-balancer-tcp-idle-timeout", "30"), ("azure-load-balancer-disable-tcp-reset", "true")],
    ));
    world.add(service(
        "ha",
        &[80, 81],
        &[
            INTERNAL,
            ("azure-load-balancer-enable-high-availability-ports", "true"),
            ("azure-load-balancer-internal-subnet", "ingress"),
        ],
    ));
    let mut local = service("local", &[53, 54, 55], &[INTERNAL]);
    (local.ports[1].protocol, local.ports[2].protocol, local.health_check_port, local.client_ip_affinity) =
        (Protocol::Udp, Protocol::Sctp, Some(32_000), true);
    world.add(local);
    world.settle().await;
    assert_snapshot!(world.state());
    world.assert_quiet().await;
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn each_family_has_only_the_nodes_that_speak_it() {
    let mut world = World::empty(json!({"clusterServiceLoadBalancerHealthProbeMode": "shared"}));
    let four = world.add_set("four", Mode::Uniform, 1);
    world.sim.configure(|knobs| knobs.dual_stack = true);
    world.add_set("both", Mode::Uniform, 1);
    for (name, annotations) in [("outside", &[][..]), ("inside", &[INTERNAL])] {
        let mut service = service(name, &[80], annotations);
        service.families = vec![Family::V4, Family::V6];
        world.add(service);
    }
    world.settle().await;
    assert_snapshot!(world.state());
    assert_eq!([world.services["outside"].published.len(), world.services["inside"].published.len()], [2, 2]);
    assert!(!world.sim.get(&four).to_string().contains("kubernetes-IPv6"));
    world.assert_quiet().await;
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn internal_ipv6_has_no_floating_ip_on_ha_ports_either() {
    let mut world = World::dual_stack(1);
    world.add(service("ha", &[80], &[INTERNAL, ("azure-load-balancer-enable-high-availability-ports", "true")]));
    world.get("ha").families = vec![Family::V4, Family::V6];
    world.settle().await;
    let state = world.state();
    assert!(
        state
            .lines()
            .filter(|line| line.contains(" rule "))
            .map(|rule| rule.contains("enableFloatingIP"))
            .eq([true, false]),
        "{state}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_service_that_gains_a_family_keeps_its_address() {
    let mut world = World::dual_stack(1);
    world.add(service("web", &[80], &[]));
    world.add(service("inside", &[80], &[INTERNAL]));
    world.services.values_mut().for_each(|service| service.families = vec![Family::V6]);
    world.settle().await;
    let before = [world.address("web"), world.address("inside")];
    world.services.values_mut().for_each(|service| service.families = vec![Family::V6, Family::V4]);
    world.settle().await;
    world.assert_served(&["web", "inside"]);
    assert_eq!([world.address("web"), world.address("inside")], before);
    assert!(world.services.values().all(|service| service.published[1].is_ipv4()));
    world.assert_quiet().await;
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_service_that_turns_internal_is_served_throughout() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.log.clear();
    annotate(world.get("web"), INTERNAL.0, INTERNAL.1);
    world.run_while(|world| world.state().contains(" rule ")).await;
    assert_snapshot!(story(&mut world).await);
    assert!(world.address("web").to_string().starts_with("10."));
}

#[tokio::test(start_paused = true)]
async fn a_tcp_probe_does_not_turn_into_an_http_one_unannounced() {
    let mut world = World::new(by_ip());
    world.add(service("old", &[80], &[]));
    world.settle().await;
    world.add(service("new", &[80], &[]));
    world.services.values_mut().for_each(|service| service.ports[0].app_protocol = Some("http".into()));
    world.settle().await;
    assert!(
        world.state().contains("probe <old>-TCP-80 protocol=Tcp")
            && world.state().contains("probe <new>-TCP-80 protocol=Http")
    );
    assert!(
        world.warnings("old")[0].starts_with("HealthProbeKept")
            && world.warnings("new")[0].starts_with("DefaultHealthProbePath")
    );

    annotate(world.get("old"), "azure-load-balancer-health-probe-request-path", "/healthz");
    world.settle().await;
    assert!(world.state().contains("probe <old>-TCP-80 protocol=Http") && world.warnings("old").is_empty());
}

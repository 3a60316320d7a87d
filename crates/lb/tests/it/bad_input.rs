//! A Service that cannot be served is told why, keeps what it has, holds up no other, and can be deleted.

use azure_ccm_arm_sim::{Fault, LOCATION, network_id};
use azure_ccm_lb::{Protocol, Service};
use serde_json::json;

use crate::{
    azure::{admits, load_balancer_id, owners_address},
    services::{INTERNAL, annotate, service},
    world::{World, by_ip},
};

#[tokio::test(start_paused = true)]
async fn each_mistake_freezes_its_service() {
    let cases: &[(&[(&str, &str)], &str)] = &[
        (
            &[("azure-load-balancer-tcp-idle-timeout", "3")],
            "azure-load-balancer-tcp-idle-timeout is \"3\"; set it to a whole number from 4 to 100",
        ),
        (
            &[("port_80_health-probe_interval", "40"), ("azure-load-balancer-health-probe-num-of-probe", "3")],
            "takes 120 s or more",
        ),
        (&[("port_80_health-probe_port", "nowhere")], "the name of one of the Service's ports"),
        (&[("azure-load-balancer-ipv4", "fd00::1")], "an IPv4 address"),
        (&[("azure-load-balancer-ipv4", "10.0.0.9")], "not a public address"),
        (&[("azure-load-balancer-ipv4", "203.0.113.77")], "has the address 203.0.113.77"),
        (&[("azure-pip-name", "missing")], "missing does not exist"),
        (&[("azure-pip-name", "../loadBalancers/kubernetes")], "a name of letters"),
        (&[("azure-pip-name", "owner-basic")], "not of the Standard SKU"),
        (&[("azure-pip-name", "owner-taken")], "is in use by"),
        (&[("azure-pip-prefix-id", "block")], "the resource id of a public IP prefix"),
        (&[("azure-load-balancer-resource-group", "missing")], "resource group missing does not exist"),
        (&[("azure-load-balancer-resource-group", "forbidden")], "give the cluster's identity a role"),
        (&[("azure-additional-public-ips", "1.2.3")], "IP addresses with commas"),
        (&[("azure-additional-public-ips", "10.0.0.4")], "is the address of Node"),
        (&[("azure-additional-public-ips", "10.0.7.50")], "may be any VM's"),
        (&[("azure-load-balancer-internal", "True")], "it has a public frontend"),
        (&[INTERNAL, ("azure-load-balancer-internal-subnet", "missing")], "subnets/missing does not exist"),
        (&[INTERNAL, ("azure-load-balancer-ipv4", "10.9.0.1")], "outside subnet nodes"),
        (&[INTERNAL, ("azure-pls-create", "true")], "none for IP-based pools"),
    ];
    for (annotations, words) in cases {
        let mut world = World::new(by_ip());
        for (name, field, value) in [
            ("owner-basic", "/sku", json!({"name": "Basic"})),
            ("owner-taken", "/properties", json!({"ipConfiguration": {"id": load_balancer_id("other")}})),
        ] {
            owners_address(&world.sim, &network_id("publicIPAddresses", name), "203.0.113.1");
            world
                .sim
                .edit(&network_id("publicIPAddresses", name), |address| *address.pointer_mut(field).unwrap() = value);
        }
        world.sim.inject(|call| call.path.contains("/forbidden/").then(|| Fault::code(403, "AuthorizationFailed")));
        world.add(service("web", &[80], &[]));
        world.settle().await;
        let before = world.state();
        annotations.iter().for_each(|(key, value)| annotate(world.get("web"), key, value));
        world.settle().await;
        world.assert_fails("web", words);
        assert_eq!(world.state(), before, "{words}");

        world.add(service("other", &[80], &[]));
        world.settle().await;
        world.assert_served(&["other"]);
        world.assert_clears().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_spec_that_azure_cannot_carry_gets_nothing() {
    let cases: [(fn(&mut Service), &str); 5] = [
        (|service| service.ports[0].protocol = Protocol::Sctp, "SCTP"),
        (|service| service.ports[0].node_port = None, "no node port"),
        (|service| service.ports[0].port = 65_535, "65535"),
        (|service| service.source_ranges = vec!["10.0.0.0/8".into()], "contradict"),
        (|web| web.ports = service("web", &(1..=301).collect::<Vec<_>>(), &[]).ports, "limit of 300 rules"),
    ];
    for (spoil, words) in cases {
        let mut world = World::new(by_ip());
        world.add(service("web", &[80], &[("azure-allowed-ip-ranges", "192.0.2.0/24")]));
        spoil(world.get("web"));
        world.settle().await;
        world.assert_fails("web", words);
        world.assert_clears().await;
        assert_eq!(world.writes(), [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_address_is_found_whether_it_is_made_just_before_or_long_after() {
    let mut world = World::new(by_ip());
    world.add(service("late", &[80], &[("azure-pip-name", "owner-late")]));
    world.settle().await;
    owners_address(&world.sim, &network_id("publicIPAddresses", "owner-early"), "203.0.113.1");
    world.add(service("early", &[80], &[("azure-load-balancer-ipv4", "203.0.113.1")]));
    world.run_while(|world| world.failure("early").is_none()).await;
    owners_address(&world.sim, &network_id("publicIPAddresses", "owner-late"), "203.0.113.2");
    world.run(70).await;
    world.assert_served(&["early", "late"]);
}

#[tokio::test(start_paused = true)]
async fn an_unknown_annotation_gets_a_suggestion_and_stops_nothing() {
    let mut world = World::new(by_ip());
    world.add(service(
        "web",
        &[80],
        &[("azure-dns-lable-name", "x"), ("port_80_health-probe-port", "1"), ("aws-load-balancer-type", "nlb")],
    ));
    world.settle().await;
    world.assert_served(&["web"]);
    let suggestions: Vec<_> =
        world.warnings("web").iter().map(|notice| notice.rsplit('/').next().unwrap().to_owned()).collect();
    assert_eq!(suggestions, ["azure-dns-label-name?", "port_80_health-probe_port?"]);
}

#[tokio::test(start_paused = true)]
async fn a_basic_load_balancer_is_never_deleted() {
    let mut world = World::new(by_ip());
    world.sim.put(&load_balancer_id("kubernetes"), json!({"location": LOCATION, "sku": {"name": "Basic"}}));
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.assert_fails("web", "is a Basic load balancer");
    world.delete("web");
    world.settle().await;
    assert_eq!((world.services.len(), world.writes().len()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn no_service_is_let_go_while_azure_cannot_be_read() {
    let faults: [fn() -> Fault; 4] = [
        || Fault::code(404, "ResourceGroupNotFound"),
        || Fault::code(403, "AuthorizationFailed"),
        || Fault::Raw(200, Vec::new(), "{}".into()),
        || Fault::Reset,
    ];
    for fault in faults {
        let mut world = World::new(by_ip());
        world.add(service("web", &[80], &[]));
        world.settle().await;
        world.restart();
        world.sim.inject(move |_| Some(fault()));
        world.delete("web");
        world.run(600).await;
        world.assert_fails("web", "cannot read");
        world.sim.heal();
        world.run(300).await;
        world.assert_clears().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_reserved_tag_and_a_misspelt_key_are_warned_of_and_stop_nothing() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[("azure-pip-tags", "a=null"), ("azure-dns-lable-name", "shop")]));
    world.get("web").annotations.insert("azure-load-balancer-tcp-idle-timeout".into(), "10".into());
    world.settle().await;
    world.assert_served(&["web"]);
    let warnings = world.warnings("web").join("\n");
    assert!(warnings.contains("a=null") && warnings.contains("azure-dns-label-name?"), "{warnings}");
    assert!(warnings.contains("service.beta.kubernetes.io/azure-load-balancer-tcp-idle-timeout?"), "{warnings}");
}

#[tokio::test(start_paused = true)]
async fn a_slip_in_a_key_that_keeps_clients_out_puts_no_service_on_the_internet() {
    let slips = [
        ("service.beta.kubernetes.io/azure-load-balancer-internl", "true"),
        ("service.kubernetes.io/azure-load-balancer-internal", "true"),
        ("services.beta.kubernetes.io/azure-load-balancer-internal", "true"),
        ("azure-load-balancer-internal", "true"),
        ("load-balancer-source-ranges", "203.0.113.0/24"),
        ("sevice.beta.kubernetes.io/load-balancer-source-ranges", "203.0.113.0/24"),
        ("service.beta.kubernetes.io/azure-allowed-ip-range", "203.0.113.0/24"),
        ("service.beta.kubernetes.io/azure-disable-load-balancer-nsg-rules", "true"),
    ];
    for (key, value) in slips {
        let mut world = World::new(by_ip());
        world.add(service("web", &[80], &[]));
        world.get("web").annotations.insert(key.into(), value.into());
        world.add(service(
            "portable",
            &[80],
            &[("aws-load-balancer-internal", "true"), ("azure-dns-lable-name", "shop")],
        ));
        world.settle().await;
        world.assert_fails("web", "correct it, or remove it");
        world.assert_served(&["portable"]);
        assert_eq!(world.sim.all("publicIPAddresses").len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_slip_in_the_key_of_a_prefix_a_subnet_or_a_resource_group_freezes_the_service() {
    for key in ["azure-pip-prefix-ids", "azure-load-balancer-internal-subent", "azure-load-balancer-resourcegroup"] {
        let mut world = World::new(by_ip());
        world.add(service("web", &[80], &[(key, "name")]));
        world.settle().await;
        world.assert_fails("web", "correct it, or remove it");
        assert_eq!(world.writes(), [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_service_with_a_mistyped_internal_switch_can_still_be_restricted() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    annotate(world.get("web"), "azure-load-balancer-internal", "yes");
    annotate(world.get("web"), "azure-allowed-ip-ranges", "203.0.113.0/24");
    world.settle().await;
    world.assert_fails("web", "azure-load-balancer-internal");
    let admitted = ["203.0.113.1", "198.51.100.9"].map(|source| admits(&world.sim, source, world.address("web"), 80));
    assert_eq!(admitted, [true, false]);
}

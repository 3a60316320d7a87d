//! Discovery, templates, options, and what reading costs.

use std::time::Duration;

use azure_ccm_arm_sim::{Fault, Mode, Sim};
use azure_ccm_autoscaler::{
    Listener, NodesSpec, TagSpec,
    proto::{cloud_provider_server::CloudProvider, *},
};
use proptest::{prelude::*, test_runner::RngSeed};
use prost::Message;
use serde_json::{Value, json};
use tonic::{Code, Request};

use crate::fixture::{Fixture, sleep_secs};

fn tagged(sim: &Sim, name: &str, tags: Value) -> String {
    let set = sim.add_scale_set(name, Mode::Uniform);
    sim.edit(&set, |set| set["tags"] = tags);
    set
}

#[tokio::test(start_paused = true)]
async fn groups_are_found_by_name_and_by_tags() {
    let sim = Sim::new();
    tagged(&sim, "own-limits", json!({"scale": "yes", "team": "a", "min": "2", "max": "7"}));
    tagged(&sim, "plain", json!({"scale": "yes", "team": "a"}));
    tagged(&sim, "named", json!({"scale": "yes", "team": "a", "min": "2", "max": "7"}));
    tagged(&sim, "upside-down", json!({"scale": "yes", "team": "a", "min": "9", "max": "7"}));
    tagged(&sim, "other-case", json!({"scale": "Yes", "team": "a"}));
    let half = tagged(&sim, "half", json!({"scale": "yes"}));
    let fixture = Fixture::start(&sim, &["label:scale=yes,min=0,max=5", "label:team=a,min=1,max=9", "3:4:named"]).await;
    assert_eq!(fixture.groups().await.unwrap(), ["named (3:4)", "own-limits (2:7)", "plain (1:5)"]);

    sim.edit(&half, |set| set["tags"]["team"] = json!("a"));
    sim.hide_from_lists(&half.replace("half", "plain"), true);
    sim.remove(&half.replace("half", "named"));
    sleep_secs(60).await;
    assert_eq!(fixture.groups().await.unwrap(), ["half (1:5)", "own-limits (2:7)", "plain (1:5)"]);
}

#[tokio::test(start_paused = true)]
async fn it_fails_until_it_knows_and_then_answers_through_any_outage() {
    let sim = Sim::new();
    let (vm, solo) = (sim.grow(&sim.add_scale_set("workers", Mode::Flexible), 1).remove(0), sim.add_vm("solo", "solo"));
    sim.inject(|_| Some(Fault::code(403, "AuthorizationFailed")));
    let fixture = Fixture::start(&sim, &["0:5:workers"]).await;
    assert_eq!(fixture.groups().await, Err(Code::Unavailable));
    sim.heal();
    sleep_secs(15).await;

    sim.exhaust("reads", Duration::from_hours(1));
    sleep_secs(1800).await;
    let spelling = vm.provider_id().replace("cluster-rg", "CLUSTER-RG");
    fixture.cluster.provider_ids.lock().push(spelling.clone());
    assert_eq!(
        (
            fixture.groups().await.unwrap().len(),
            fixture.target("workers").await,
            fixture.instances("workers").await.remove(0).0
        ),
        (1, 1, spelling)
    );
    assert_eq!(
        [
            fixture.group_of(&vm.provider_id()).await,
            fixture.group_of(&solo.provider_id()).await,
            fixture.group_of("kind://x").await
        ],
        ["workers", "", ""]
    );
    assert_eq!(fixture.increase("workers", 1).await, Code::ResourceExhausted);
}

/// How often Azure gets this kind of request in ten minutes, once an outage is five minutes old.
async fn late_requests(sim: &Sim, kind: &str) -> usize {
    sleep_secs(300).await;
    sim.take_calls();
    sleep_secs(600).await;
    sim.take_calls().iter().filter(|call| call.kind() == kind).count()
}

#[tokio::test(start_paused = true)]
async fn while_azure_is_down_it_is_asked_about_groups_at_most_every_ten_seconds() {
    let sim = Sim::new();
    sim.grow(&sim.add_scale_set("workers", Mode::Uniform), 1);
    let unavailable = || Fault::code(503, "ServiceUnavailable");
    sim.inject(move |_| Some(unavailable()));
    let fixture = Fixture::start(&sim, &["0:5:workers"]).await;
    let lists = late_requests(&sim, "GET virtualmachinescalesets").await;
    assert!((1..=61).contains(&lists), "{lists} lists");

    sim.heal();
    sleep_secs(70).await;
    let mut is_down = false;
    sim.inject(move |call| {
        let was_down = is_down;
        is_down |= call.is_write();
        was_down.then(unavailable).or(is_down.then_some(Fault::LoseAnswer))
    });
    fixture.increase("workers", 1).await;
    let reads = late_requests(&sim, "GET virtualmachinescalesets/*").await;
    assert!((1..=61).contains(&reads), "{reads} reads");
}

#[tokio::test(start_paused = true)]
async fn an_idle_hour_lists_sets_and_vms_once_a_minute_and_instances_when_their_time_is_up() {
    let sim = Sim::new();
    for (at, mode) in (0..10).flat_map(|at| [(at, Mode::Uniform), (at + 10, Mode::Flexible)]) {
        let set = sim.add_scale_set(&format!("set{at}"), mode);
        sim.edit(&set, |set| set["tags"] = json!({"scale": "yes"}));
        sim.grow(&set, 2);
    }
    sim.add_agent_pool("pool", 2);
    let fixture = Fixture::start(&sim, &["label:scale=yes,min=0,max=5", "1:5:pool"]).await;
    assert_eq!(fixture.groups().await.unwrap().len(), 21);
    sim.take_calls();
    sleep_secs(3600).await;
    let counts: Vec<_> = sim.counts().into_iter().map(|((kind, _), count)| (kind, count)).collect();
    let [(vms, 60), (sets, 60), (instances, 50..=60)] = &counts[..] else { unreachable!("{counts:?}") };
    assert_eq!(
        [vms, sets, instances],
        ["GET virtualmachines", "GET virtualmachinescalesets", "GET virtualmachinescalesets/*/virtualmachines"]
    );
}

#[tokio::test(start_paused = true)]
async fn an_empty_set_has_a_template_and_options() {
    let sim = Sim::new();
    let tags = [
        ("label_example.com_gpu~2kind", "v100"),
        ("taint_dedicated", "gpu:NoSchedule"),
        ("taint_odd", "x:Sometimes"),
        ("resources_cpu", "5500m"),
        ("resources_memory", "plenty"),
        ("autoscaling-options_scaledownunneededtime", "1m30s"),
    ];
    let set = tagged(
        &sim,
        "gpu",
        tags.into_iter()
            .map(|(key, value)| (format!("k8s.io_cluster-autoscaler_node-template_{key}"), value))
            .collect(),
    );
    sim.edit(&set, |set| {
        set["sku"]["name"] = json!("Standard_NC6s_v3_Promo");
        set["zones"] = json!(["2"]);
        set["properties"]["virtualMachineProfile"]["storageProfile"]["osDisk"]["diskSizeGB"] = json!(128);
    });
    tagged(&sim, "plain", json!({}));
    let provider = Fixture::start(&sim, &["0:5:gpu", "0:5:plain"]).await.provider;

    let answer = provider
        .node_group_template_node_info(Request::new(NodeGroupTemplateNodeInfoRequest { id: "gpu".into() }))
        .await
        .unwrap()
        .into_inner();
    assert_eq!(answer.node_info, answer.node_bytes);
    let Node { metadata: Some(metadata), spec: Some(spec), status: Some(status) } =
        Node::decode(&answer.node_bytes[..]).unwrap()
    else {
        unreachable!()
    };
    let capacity: Vec<_> =
        status.allocatable.iter().map(|(name, quantity)| format!("{name}={}", quantity.string)).collect();
    assert_eq!(capacity, ["cpu=5500m", "ephemeral-storage=128Gi", "memory=114688Mi", "nvidia.com/gpu=1", "pods=110"]);
    let labels =
        ["example.com/gpu_kind", "topology.kubernetes.io/zone", "kubernetes.azure.com/accelerator", "kubernetes.io/os"]
            .map(|key| metadata.labels[key].as_str());
    assert_eq!(labels, ["v100", "eastus-2", "nvidia", "linux"]);
    assert_eq!(
        spec.taints,
        [node::Taint { key: "dedicated".into(), value: "gpu".into(), effect: "NoSchedule".into() }]
    );

    let defaults = NodeGroupAutoscalingOptions {
        scale_down_utilization_threshold: 0.5,
        scale_down_unready_time: Some(Nanoseconds { duration: 7_000_000_000 }),
        max_node_provision_time: Some(Nanoseconds { duration: 900_000_000_000 }),
        ..Default::default()
    };
    let options = async |id: &str, defaults| {
        provider
            .node_group_get_options(Request::new(NodeGroupAutoscalingOptionsRequest {
                id: id.into(),
                defaults: Some(defaults),
            }))
            .await
            .unwrap()
            .into_inner()
            .node_group_autoscaling_options
    };
    let tuned = options("gpu", defaults).await.unwrap();
    assert_eq!(
        [tuned.scale_down_unneeded_duration, tuned.scale_down_unready_duration].map(|time| time.unwrap().seconds),
        [90, 7]
    );
    assert_eq!(
        (
            tuned.scale_down_unneeded_time.unwrap().duration,
            tuned.scale_down_utilization_threshold,
            tuned.max_node_provision_time.is_some()
        ),
        (90_000_000_000, 0.5, true)
    );
    assert_eq!(options("plain", defaults).await, None);
    let before_1_29 = NodeGroupAutoscalingOptions { max_node_provision_time: None, ..defaults };
    assert_eq!(options("gpu", before_1_29).await, None, "any options would make the provision time zero");
    assert_eq!(sim.calls().iter().filter(|call| call.shape == "skus").count(), 1);
}

#[tokio::test(start_paused = true)]
async fn successive_templates_have_every_zone_of_the_set() {
    let sim = Sim::new();
    sim.edit(&tagged(&sim, "zonal", json!({})), |set| set["zones"] = json!(["1", "2", "3"]));
    let fixture = Fixture::start(&sim, &["0:5:zonal"]).await;
    for _ in 0..2 {
        let mut zones = Vec::new();
        for _ in 0..3 {
            let labels = fixture.template("zonal").await.metadata.unwrap().labels;
            assert_eq!(labels["topology.disk.csi.azure.com/zone"], labels["topology.kubernetes.io/zone"]);
            zones.push(labels["topology.kubernetes.io/zone"].clone());
        }
        zones.sort();
        assert_eq!(zones, ["eastus-1", "eastus-2", "eastus-3"]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_agent_pool_has_a_template_on_which_no_pod_fits() {
    let sim = Sim::new();
    sim.add_agent_pool("pool", 1);
    let template = Fixture::start(&sim, &["1:5:pool"]).await.template("pool").await;
    assert_eq!(template.status.unwrap().allocatable["pods"].string, "0");
}

#[tokio::test(start_paused = true)]
async fn the_members_of_a_growing_flexible_set_are_known_whatever_the_expanded_list_holds() {
    for has_models in [true, false] {
        let sim = Sim::new();
        sim.configure(|knobs| knobs.expanded_list_has_models = has_models);
        sim.grow(&sim.add_scale_set("workers", Mode::Flexible), 1);
        let fixture = Fixture::start(&sim, &["0:5:workers"]).await;
        assert_eq!(fixture.increase("workers", 2).await, Code::Ok);
        sleep_secs(20).await;
        assert_eq!(fixture.instances("workers").await.len(), 3);
    }
}

#[test]
fn only_loopback_may_do_without_tls() {
    let accepted = ["127.0.0.1:1", "[::1]:1", "localhost:1", ":1", "0.0.0.0:1", "10.0.0.1:1", "example.com:1", "1"]
        .map(|address| Listener::new(address, None).is_ok());
    assert_eq!(accepted, [true, true, true, false, false, false, false, false]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn limits_are_taken_only_if_they_are_counts_in_order(min in -2..6_i64, max in prop_oneof![-2..6_i64, Just(1 << 31)]) {
        let is_sound = 0 <= min && min <= max && max < 1 << 31;
        prop_assert_eq!(format!("{min}:{max}:name").parse::<NodesSpec>().is_ok(), is_sound);
        prop_assert_eq!(format!("label:a=b,min={min},max={max}").parse::<TagSpec>().is_ok(), is_sound);
        let without_a_tag = format!("label:min={min},max={max}");
        prop_assert!(without_a_tag.parse::<TagSpec>().is_err());
    }
}

#[tokio::test(start_paused = true)]
async fn a_size_that_azure_adds_later_is_found_with_few_lists() {
    let sim = Sim::new();
    tagged(&sim, "new", json!({}));
    sim.inject(|call| (call.shape == "skus").then(|| Fault::Raw(200, Vec::new(), json!({"value": []}).to_string())));
    let fixture = Fixture::start(&sim, &["0:5:new"]).await;
    sleep_secs(200).await;
    sim.heal();
    sleep_secs(3600).await;
    assert_eq!(fixture.template("new").await.status.unwrap().allocatable["cpu"].string, "4");
    assert_eq!(sim.calls().iter().filter(|call| call.shape == "skus").count(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_size_that_azure_never_lists_costs_few_lists_and_no_other_group_its_template() {
    let sim = Sim::new();
    tagged(&sim, "known", json!({}));
    sim.edit(&tagged(&sim, "retired", json!({})), |set| set["sku"]["name"] = json!("Standard_A0"));
    let fixture = Fixture::start(&sim, &["0:5:known", "0:5:retired"]).await;
    sim.inject(|call| (call.shape == "skus").then(|| Fault::Raw(200, Vec::new(), json!({"value": []}).to_string())));
    sleep_secs(6 * 3600).await;
    assert_eq!(fixture.template("known").await.status.unwrap().allocatable["cpu"].string, "4");
    assert!((3..=8).contains(&sim.calls().iter().filter(|call| call.shape == "skus").count()));
}

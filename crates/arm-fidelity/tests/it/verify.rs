use std::{future::pending, time::Duration};

use azure_ccm_arm_fidelity::{
    replay::replay,
    verify::{Arm, Place, Report, checks, verify},
};
use azure_ccm_arm_sim::{
    Call, Fault, GROUP, IfNoneMatch, Knobs, LOCATION, ParentPut, ResourceState, SUBSCRIPTION, ScaleSetPatch, Sim,
};

fn place() -> Place {
    Place::new(SUBSCRIPTION, LOCATION, "Standard_D4s_v5")
}

async fn run_all(sim: &Sim) -> Report {
    verify(&Arm::simulated(sim).unwrap(), &place(), &checks(), pending(), |_| {}).await.unwrap()
}

/// What one check sees.
async fn seen_by(sim: &Sim, name: &str) -> Result<String, String> {
    let mut checks = checks();
    checks.retain(|check| check.name == name);
    let mut report = verify(&Arm::simulated(sim).unwrap(), &place(), &checks, pending(), |_| {}).await.unwrap();
    report.findings.remove(0).seen
}

#[tokio::test(start_paused = true)]
async fn by_default_all_is_as_expected_and_each_check_cleans_up_before_the_group_goes() {
    for recorded_speed in [false, true] {
        let sim = Sim::new();
        sim.configure(|knobs| knobs.recorded_speed = recorded_speed);
        let report = run_all(&sim).await;
        assert!(report.findings.iter().all(|finding| finding.is_as_expected()), "{report}");
        assert_eq!(sim.groups().len(), 1);

        let calls = sim.calls();
        assert!(calls.iter().all(|call| !call.path.contains(GROUP)), "only the new group is touched");
        let created = calls.iter().filter(|call| call.status == 201 && call.shape.matches('/').count() == 1);
        for creation in created {
            let deletes = |call: &Call| call.method == "DELETE" && call.path == creation.path && call.status == 202;
            assert!(calls.iter().any(deletes), "{} is left", creation.path);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn each_knob_turned_the_other_way_is_seen() {
    type Turn = fn(&mut Knobs);
    let cases: [(&str, Turn, &str); 20] = [
        ("if-none-match-network", |knobs| knobs.if_none_match = IfNoneMatch::Ignored, "overwrites"),
        ("if-none-match-network", |knobs| knobs.if_none_match = IfNoneMatch::Refused, "header refused with 400"),
        ("if-none-match-disk", |knobs| knobs.if_none_match = IfNoneMatch::Ignored, "overwrites"),
        ("if-none-match-disk", |knobs| knobs.if_none_match = IfNoneMatch::Refused, "header refused with 400"),
        ("parent-etag-on-new-pool", |knobs| knobs.parent_etag_matches_new_pool = false, "refused with 412"),
        ("scale-set-patch", |knobs| knobs.scale_set_patch = ScaleSetPatch::Drops, "loses ipTags, version, sku"),
        ("scale-set-patch", |knobs| knobs.scale_set_patch = ScaleSetPatch::Refuses, "refused with 400"),
        ("flexible-list-models", |knobs| knobs.expanded_list_has_models = false, "without models"),
        ("flexible-fault-domain", |knobs| knobs.flexible_vm_has_fault_domain = false, "not shown"),
        ("inline-ip-members", |knobs| knobs.parent_put = ParentPut::Applies, "applied"),
        ("inline-ip-members", |knobs| knobs.parent_put = ParentPut::Clears, "pool emptied"),
        ("omitted-nic-members", |knobs| knobs.keeps_omitted_nic_members = false, "members removed"),
        ("admin-state", |knobs| knobs.keeps_admin_state = false, "dropped"),
        ("admin-state-effect", |knobs| knobs.obeys_admin_state = false, "stays up"),
        ("get-shows-operation-end", |knobs| knobs.resource_state = ResourceState::Early, "Succeeded comes early"),
        (
            "get-shows-operation-end",
            |knobs| knobs.resource_state = ResourceState::Late(Duration::from_secs(5)),
            "Succeeded comes late",
        ),
        ("instance-write-set-etag", |knobs| knobs.scale_set_etag_lag = None, "unchanged for two minutes"),
        ("probe-threshold", |knobs| knobs.dropped_fields = vec!["probes.probeThreshold".into()], "dropped"),
        ("tags-as-sent", |knobs| knobs.policy_added_tags = [("new".into(), "tag".into())].into(), "tags added"),
        (
            "tags-as-sent",
            |knobs| knobs.policy_replaced_tags = [("Team".into(), "other".into())].into(),
            "values replaced",
        ),
    ];
    for (name, turn, expected) in cases {
        let sim = Sim::new();
        sim.configure(turn);
        assert_eq!(seen_by(&sim, name).await.as_deref(), Ok(expected), "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_that_has_no_knob_is_missed_when_azure_accepts_the_request() {
    type IsProbe = fn(&Call) -> bool;
    let has_precondition: IsProbe = |call| call.headers.contains_key("if-match");
    let cases: [(&str, IsProbe); 12] = [
        ("wrong-etag-on-pool", has_precondition),
        ("wrong-etag-on-nic", has_precondition),
        ("wrong-etag-on-subnet", has_precondition),
        ("wrong-etag-on-delete", has_precondition),
        ("etag-on-missing-resource", has_precondition),
        ("last-frontend", |call| call.body.to_string().contains("\"frontendIPConfigurations\":[]")),
        ("two-internal-load-balancers", |call| call.body.to_string().contains("-2/backendAddressPools")),
        ("long-tag-value", |call| call.body["tags"]["tag"].as_str().is_some_and(|value| value.len() > 256)),
        ("null-tag-value", |call| call.body["tags"]["tag"] == "null"),
        ("name-ending", |call| call.path.ends_with('-')),
        ("unknown-ip-tag", |call| call.body.to_string().contains("ipTags")),
        ("request-size", |call| call.size > 4 << 20),
    ];
    for (name, is_probe) in cases {
        let sim = Sim::new();
        sim.inject(move |call| is_probe(call).then(|| Fault::Raw(200, Vec::new(), String::new())));
        assert_eq!(seen_by(&sim, name).await.as_deref(), Ok("accepted"), "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_check_that_cannot_make_its_resources_has_no_answer() {
    let sim = Sim::new();
    sim.inject(|call| {
        (call.method == "PUT" && call.shape == "loadbalancers/*").then(|| Fault::code(400, "QuotaExceeded"))
    });
    assert!(seen_by(&sim, "last-frontend").await.unwrap_err().contains("QuotaExceeded"));
    assert_eq!(sim.groups().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_saved_exchanges_replay_without_a_difference_and_hold_no_secret() {
    let recordings = run_all(&Sim::new()).await.recordings;
    let saved = format!("{recordings:?}");
    for secret in [Sim::TOKEN_PREFIX, SUBSCRIPTION, "poll-signature", "adminPassword", "Aa1-"] {
        assert!(!saved.contains(secret), "{secret}");
    }
    let report = replay(&recordings).await.unwrap();
    assert!(report.differing() == 0 && report.agreed() > 200, "{report}");
}

#[tokio::test(start_paused = true)]
async fn a_group_that_exists_is_never_used_or_deleted() {
    let sim = Sim::new();
    let mut place = place();
    place.group = GROUP.into();
    let error = verify(&Arm::simulated(&sim).unwrap(), &place, &checks(), pending(), |_| {}).await.err().unwrap();
    assert!(error.to_string().contains("exists already"));
    assert!(sim.calls().iter().all(|call| !call.is_write()));
}

#[tokio::test(start_paused = true)]
async fn a_group_whose_creation_got_no_answer_is_deleted() {
    let sim = Sim::new();
    sim.inject(|call| (call.method == "PUT").then_some(Fault::LoseAnswer));
    assert!(verify(&Arm::simulated(&sim).unwrap(), &place(), &checks(), pending(), |_| {}).await.is_err());
    assert_eq!(sim.groups().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_deletion_of_the_group_is_repeated_and_reported_if_it_keeps_failing() {
    for (failures, is_left) in [(2, false), (100, true)] {
        let sim = Sim::new();
        let mut faults = std::iter::repeat_n(Fault::code(500, "InternalServerError"), failures);
        sim.inject(move |call| if call.method == "DELETE" { faults.next() } else { None });
        let report = verify(&Arm::simulated(&sim).unwrap(), &place(), &[], pending(), |_| {}).await.unwrap();
        assert_eq!(report.group_left.is_some(), is_left);
        assert_eq!(sim.groups().len(), 1 + usize::from(is_left));
    }
}

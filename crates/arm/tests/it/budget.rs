use std::time::Duration;

use azure_ccm_arm::{Call, Ceiling, Client, Error, Kind, Precondition, Priority, Rate, ResourceId, Result, Transport};
use azure_ccm_arm_sim::{Fault, Mode, Sim, network_id};
use futures::{FutureExt, future::join_all};
use proptest::prelude::*;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tower::ServiceExt;

use crate::{id, normal, seeded, settings, start, table};

const SECOND: Duration = Duration::from_secs(1);

async fn read_many(client: &Client, id: &ResourceId, count: usize, call: &Call) -> Vec<Result<Value>> {
    join_all((0..count).map(|_| client.get(id, call))).await
}

fn throttled(sim: &Sim) -> usize {
    sim.calls().iter().filter(|call| call.throttled).count()
}

#[tokio::test(start_paused = true)]
async fn a_closed_policy_costs_one_request_and_holds_up_no_other() {
    let (sim, client) = start();
    let vm = id(&sim.add_vm("vm", "vm").id);
    sim.exhaust("NetworkRead", 30 * SECOND);
    let began = Instant::now();
    let call = normal();
    let table = table();
    let other = async {
        sleep(SECOND).await;
        client.get::<Value>(&vm, &call).await.map(|_| began.elapsed())
    };
    let (reads, other) = tokio::join!(read_many(&client, &table, 100, &call), other);
    assert!(reads.iter().all(Result::is_ok));
    assert!(other.unwrap() < 2 * SECOND);
    assert_eq!(throttled(&sim), 1);
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_cannot_wait_learns_at_once_when_to_come_back() {
    let (sim, client) = start();
    sim.exhaust("reads", 100 * SECOND);
    let began = Instant::now();
    let error = client.get::<Value>(table(), &normal().max_queue_wait(5 * SECOND)).await.unwrap_err();
    assert!(matches!(error, Error::Throttled { until } if until >= began + 100 * SECOND), "{error}");
    assert!(began.elapsed() < SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_limit_on_one_scale_set_closes_no_other() {
    let (sim, client) = start();
    let [busy, calm] = ["busy", "calm"].map(|name| id(&sim.add_scale_set(name, Mode::Uniform)).join("virtualMachines"));
    let body = json!({"error": {"code": "OperationNotAllowed", "details": [{"code": "TooManyRequests", "target": "HighCostGetVMScaleSetResource"}]}});
    sim.inject(move |call| {
        call.path.contains("busy").then(|| Fault::Raw(429, vec![("retry-after", "600".into())], body.to_string()))
    });
    assert!(matches!(client.list(busy, &normal(), Some::<Value>).await, Err(Error::Throttled { .. })));
    assert!(client.list(calm, &normal().max_queue_wait(SECOND), Some::<Value>).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn busy_closes_nothing() {
    let (sim, client) = start();
    let body =
        json!({"error": {"code": "RetryableError", "details": [{"code": "RetryableErrorDueToAnotherOperation"}]}});
    sim.inject(move |_| Some(Fault::Raw(429, vec![("retry-after", "14".into())], body.to_string())));
    let body = json!({"location": "eastus"});
    let call = normal().max_queue_wait(SECOND);
    let error = client.put(table(), &body, Precondition::None, &call).await.unwrap_err();
    assert!(matches!(error, Error::Busy { retry_after: Some(wait), .. } if wait == 14 * SECOND));
    sim.heal();
    assert!(client.put(table(), &body, Precondition::None, &call).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn every_form_of_retry_after_is_obeyed() {
    let date = |seconds| format!("Wed, 21 Oct 2015 07:28:{seconds} GMT");
    for headers in [
        vec![("retry-after", "17".to_owned())],
        vec![("retry-after-ms", "17000".into()), ("retry-after", "1".into())],
        vec![("x-ms-retry-after-ms", "17000".into())],
        vec![("retry-after", date(27)), ("date", date(10))],
    ] {
        let (sim, client) = start();
        let mut first = Some(Fault::Raw(429, headers, String::new()));
        sim.inject(move |_| first.take());
        client.get::<Value>(table(), &normal()).await.unwrap();
        let calls = sim.calls();
        assert_eq!((calls[1].at - calls[0].at).as_secs(), 17);
    }
}

#[tokio::test(start_paused = true)]
async fn urgent_work_overtakes_and_background_work_still_ends() {
    let (sim, client) = start();
    let table = table();
    let patient = |priority| Call::new(priority).timeout(600 * SECOND);
    let timed = async |delay: u32, count, priority| {
        sleep(delay * SECOND).await;
        let began = Instant::now();
        assert!(read_many(&client, &table, count, &patient(priority)).await.iter().all(Result::is_ok));
        began.elapsed()
    };
    let stream = join_all((0..40).map(|step| timed(step * 5, 150, Priority::Normal)));
    let (_, urgent, background) =
        tokio::join!(stream, timed(100, 5, Priority::Urgent), timed(100, 5, Priority::Background));
    assert!(urgent < SECOND, "{urgent:?}");
    assert!(background > 5 * SECOND && background < 60 * SECOND, "{background:?}");
    assert_eq!(throttled(&sim), 0);
}

#[tokio::test(start_paused = true)]
async fn lifecycle_reads_take_a_third() {
    let (sim, client) = start();
    read_many(&client, &table(), 2000, &Call::new(Priority::Lifecycle).timeout(30 * SECOND)).await;
    assert!((300..=(250 + 30 * 25) / 3).contains(&sim.calls().len()), "{}", sim.calls().len());
}

#[tokio::test(start_paused = true)]
async fn the_older_windows_are_followed() {
    let (sim, client) = start();
    sim.configure(|knobs| knobs.older_windows = true);
    let sets: Vec<_> =
        (0..20).map(|n| id(&sim.add_scale_set(&format!("s{n}"), Mode::Uniform)).join("virtualMachines")).collect();
    for set in sets.iter().cycle().take(260) {
        client.list(set, &Call::new(Priority::Background).timeout(600 * SECOND), Some::<Value>).await.unwrap();
    }
    assert_eq!(throttled(&sim), 0);
}

#[tokio::test(start_paused = true)]
async fn a_ceiling_slows_only_its_own_kind_and_direction() {
    let sim = Sim::new();
    let mut settings = settings(&sim);
    settings.ceilings.insert(Kind::RouteTable, Ceiling { read: Some(Rate { per_second: 1.0, burst: 1 }), write: None });
    let client = Client::new(settings);
    let began = Instant::now();
    let call = normal();
    let table = table();
    let others = async {
        read_many(&client, &id(&network_id("networkSecurityGroups", "nsg")), 20, &call).await;
        client
            .put(&table, &json!({"location": "eastus"}), Precondition::None, &call)
            .await
            .unwrap()
            .finish()
            .await
            .unwrap();
        began.elapsed()
    };
    let (reads, others) = tokio::join!(read_many(&client, &table, 20, &call), others);
    assert!(reads.iter().all(Result::is_ok) && began.elapsed() >= 19 * SECOND && others < 4 * SECOND);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_mix_of_bursts_is_throttled_whatever_others_spent_first(
        spent in 0..240_u32,
        bursts in prop::collection::vec((0..20_u32, 1..200_usize, 0..4_usize), 1..5),
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let sim = runtime.block_on(async {
            let (sim, client) = start();
            let burst = async |&(delay, count, priority): &(u32, usize, usize)| {
                let priority = [Priority::Urgent, Priority::Normal, Priority::Lifecycle, Priority::Background][priority];
                sleep(delay * SECOND).await;
                read_many(&client, &table(), count, &Call::new(priority).timeout(600 * SECOND)).await
            };
            sim.spend("reads", spent);
            assert!(join_all(bursts.iter().map(burst)).await.iter().flatten().all(Result::is_ok));
            sim
        });
        prop_assert_eq!(throttled(&sim), 0);
    }

    /// A 404 reports no remainder.
    #[test]
    fn no_mix_of_questions_about_one_vm_is_throttled_whenever_its_bucket_is_refilled(
        exists: bool,
        bursts in prop::collection::vec((0..150_u32, 1..30_usize), 2..6),
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let sim = runtime.block_on(async {
            let (sim, client) = start();
            let vm = id(&sim.add_vm("vm", "vm").id);
            let call = normal().timeout(1200 * SECOND);
            let vm = if exists { vm } else { id(&format!("{vm}-unshown")) };
            let burst = async |&(delay, count): &(u32, usize)| {
                sleep(delay * SECOND).await;
                read_many(&client, &vm, count, &call).await
            };
            let answers = join_all(bursts.iter().map(burst)).await;
            assert!(answers.iter().flatten().all(|answer| !matches!(answer, Err(Error::Throttled { .. }))));
            sim
        });
        prop_assert_eq!(throttled(&sim), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_subscriptions_bucket_that_is_refilled_once_a_minute_is_used_in_full_and_not_overdrawn() {
    let (sim, client) = start();
    let vms = table().group().unwrap().collection(Kind::VirtualMachine);
    let began = Instant::now();
    let call = normal().timeout(600 * SECOND);
    let lists = join_all((0..900 + 2 * 300).map(|_| client.list(&vms, &call, Some::<Value>))).await;
    assert!(lists.iter().all(Result::is_ok));
    assert_eq!(throttled(&sim), 0);
    assert!(began.elapsed() < 180 * SECOND, "{:?}", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_bucket_that_reports_more_than_is_documented_is_used() {
    let sim = Sim::new();
    let vm = id(&sim.add_vm("vm", "vm").id);
    let wire = sim.clone();
    let mut settings = settings(&sim);
    settings.transport = Transport::from_service(tower::service_fn(move |request: http::Request<bytes::Bytes>| {
        if !request.uri().path().ends_with("/vm") {
            return wire.clone().oneshot(request).boxed();
        }
        let remainder = "Microsoft.Compute/LowCostGetResource;500";
        let answer = http::Response::builder().header("x-ms-ratelimit-remaining-resource", remainder);
        std::future::ready(Ok(answer.body("{}".into()).unwrap())).boxed()
    }));
    let began = Instant::now();
    read_many(&Client::new(settings), &vm, 100, &normal()).await.into_iter().collect::<Result<Vec<_>>>().unwrap();
    assert!(began.elapsed() < 5 * SECOND, "{:?}", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn each_of_computes_policies_for_vm_writes_closes_alone() {
    let (sim, client) = start();
    let vm = id(&sim.add_vm("vm", "vm").id);
    let detail = json!({"code": "TooManyRequests", "target": "AttachDetachVMDisksResource"});
    let body = json!({"error": {"code": "OperationNotAllowed", "details": [detail]}}).to_string();
    sim.inject(move |call| {
        Some(if call.path.ends_with("attachDetachDataDisks") {
            Fault::Raw(429, vec![("retry-after", "600".into())], body.clone())
        } else {
            Fault::Raw(200, Vec::new(), "{}".into())
        })
    });
    let call = normal().max_queue_wait(SECOND);
    let attach = client.post(vm.join("attachDetachDataDisks"), &json!({}), &call).await;
    assert!(matches!(attach, Err(Error::Throttled { .. })));
    assert!(client.patch(&vm, &json!({}), Precondition::None, &call).await.is_ok());
    assert!(client.put(&vm, &json!({}), Precondition::None, &call).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn deletions_of_instances_do_not_draw_on_their_scale_sets_bucket() {
    let (sim, client) = start();
    let set = id(&sim.add_scale_set("pool", Mode::Uniform));
    sim.inject(|_| Some(Fault::Raw(200, Vec::new(), "{}".into())));
    let call = normal().max_queue_wait(SECOND);
    for _ in 0..30 {
        assert!(client.post(set.join("delete"), &json!({"instanceIds": ["0"]}), &call).await.is_ok());
    }
    assert!(client.patch(&set, &json!({}), Precondition::None, &call).await.is_ok());
}

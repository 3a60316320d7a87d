use std::{cell::Cell, sync::Arc, time::Duration};

use azure_ccm_cache::Freshness;
use futures::future::join_all;
use proptest::{prelude::*, test_runner::RngSeed};
use tokio::time::{Instant, sleep, timeout};

use crate::source::{Fault, Source};

#[derive(Clone, Copy, Debug)]
enum Action {
    ReadTtl,
    ReadAny,
    ReadSince,
    Abandon,
    Write,
    Invalidate,
    ChangeUnseen,
    Throttle,
}

fn actions() -> impl Strategy<Value = Vec<(u64, Action)>> {
    use Action::*;
    let action =
        prop::sample::select(vec![ReadTtl, ReadAny, ReadSince, Abandon, Write, Invalidate, ChangeUnseen, Throttle]);
    prop::collection::vec((prop_oneof![0..40_u64, 600..640_u64], action), 1..60)
}

/// The source's value only grows, so "no older than" is "no less than".
async fn check(actions: Vec<(u64, Action)>) {
    let source = Source::new();
    let truth = Cell::new(1);
    let announced = Cell::new(0);
    let change = || {
        truth.set(truth.get() + 1);
        source.answer.set(Ok(Some(truth.get())));
    };
    let read = async |freshness: Freshness, least: u32| {
        if let Ok(snapshot) = source.read(0, freshness).await {
            assert!(*snapshot.value.unwrap() >= least);
            assert!(!(snapshot.stale && matches!(freshness, Freshness::Since(_))));
        }
    };
    let perform = async |(tenths, action): (u64, Action)| {
        let offset = u64::from(matches!(action, Action::ReadSince)) * 50;
        sleep(Duration::from_millis(tenths * 100 + offset)).await;
        match action {
            Action::ReadTtl => read(Freshness::Ttl, announced.get()).await,
            Action::ReadAny => read(Freshness::Any, announced.get()).await,
            Action::ReadSince => read(Freshness::Since(Instant::now()), truth.get()).await,
            Action::Abandon => drop(timeout(Duration::from_millis(300), source.read(0, Freshness::Ttl)).await),
            Action::ChangeUnseen => change(),
            Action::Throttle => source.answer.set(Err(Fault::Throttled(Instant::now() + Duration::from_secs(2)))),
            Action::Write => {
                change();
                announced.set(truth.get());
                source.cache.put(&0, Arc::new(truth.get()));
            }
            Action::Invalidate => {
                change();
                announced.set(truth.get());
                source.cache.invalidate(&0);
            }
        }
    };
    join_all(actions.into_iter().map(&perform)).await;
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_read_is_older_than_it_asked_for_or_than_a_write_before_it(actions in actions()) {
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build()?.block_on(check(actions));
    }
}

use std::{sync::Arc, time::Duration};

use azure_ccm_cache::{
    Freshness::{self, Any, Since, Ttl},
    Policy,
};
use futures::future::join_all;
use tokio::{
    join,
    time::{Instant, sleep, timeout},
};

use crate::source::{Fault, Source, TTL, pass};

const MOMENT: Duration = Duration::from_millis(100);

#[tokio::test(start_paused = true)]
async fn each_kind_of_read_has_its_own_idea_of_fresh() {
    let source = Source::new();
    source.value(Ttl).await;
    source.answer.set(Ok(Some(2)));
    assert_eq!(source.value(Ttl).await, Some(1));
    sleep(TTL).await;
    assert_eq!(source.value(Any).await, Some(1));
    assert_eq!(source.value(Ttl).await, Some(2));
    source.answer.set(Ok(Some(3)));
    assert_eq!(source.value(Since(Instant::now())).await, Some(3));
}

#[tokio::test(start_paused = true)]
async fn concurrent_misses_share_one_fetch_and_its_failure() {
    for answer in [Ok(Some(1)), Err(Fault::Broken)] {
        let source = Source::new();
        source.answer.set(answer);
        for read in join_all((0..50).map(|_| source.read(0, Ttl))).await {
            assert_eq!(read.map(|snapshot| snapshot.value.as_deref().copied()), answer);
        }
        assert_eq!(source.fetches.get(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_fetch_that_began_too_early_does_not_answer_since() {
    let source = Source::new();
    let late = async {
        sleep(MOMENT).await;
        source.answer.set(Ok(Some(2)));
        join_all((0..5).map(|_| source.value(Since(Instant::now())))).await
    };
    assert_eq!(join!(source.value(Ttl), late), (Some(1), vec![Some(2); 5]));
    assert_eq!(source.fetches.get(), 2);
}

#[tokio::test(start_paused = true)]
async fn absence_and_failure_are_remembered_briefly() {
    for answer in [Ok(None), Err(Fault::Broken)] {
        let source = Source::new();
        source.answer.set(answer);
        let _ = source.read(0, Any).await;
        source.answer.set(Ok(Some(2)));
        assert_eq!(source.read(0, Any).await.map(|snapshot| snapshot.value.as_deref().copied()), answer);
        pass(5).await;
        assert_eq!(source.value(Any).await, Some(2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_source_that_keeps_failing_is_asked_rarely_however_many_read() {
    let kinds: [fn() -> Freshness; 2] = [|| Ttl, || Since(Instant::now())];
    for freshness in kinds {
        let source = Source::new();
        source.answer.set(Err(Fault::Broken));
        let read_for = async |time| {
            let (began, fetches) = (Instant::now(), source.fetches.get());
            while began.elapsed() < time {
                assert_eq!(source.read(0, freshness()).await.unwrap_err(), Fault::Broken);
                pass(1).await;
            }
            source.fetches.get() - fetches
        };
        read_for(Duration::from_mins(3)).await;
        assert!((1..=4).contains(&read_for(Duration::from_mins(1)).await));
        source.answer.set(Ok(Some(2)));
        pass(15).await;
        assert_eq!(source.value(freshness()).await, Some(2));
    }
}

#[tokio::test(start_paused = true)]
async fn failures_that_are_far_apart_are_each_remembered_briefly() {
    let source = Source::new();
    source.answer.set(Err(Fault::Broken));
    for pause in [200, 1] {
        source.read(0, Ttl).await.unwrap_err();
        pass(pause).await;
    }
    source.answer.set(Ok(Some(2)));
    assert_eq!(source.value(Ttl).await, Some(2));
}

#[tokio::test(start_paused = true)]
async fn an_old_value_lives_on_while_the_source_throttles() {
    let source = Source::new();
    source.value(Ttl).await;
    sleep(TTL).await;
    let throttled = Fault::Throttled(Instant::now() + Duration::from_secs(1200));
    source.answer.set(Err(throttled));
    assert!(source.read(0, Ttl).await.unwrap().stale);

    pass(1000).await;
    source.cache.invalidate(&9);
    let snapshot = source.read(0, Ttl).await.unwrap();
    assert_eq!((snapshot.value.as_deref(), snapshot.stale, source.fetches.get()), (Some(&1), true, 2));
    assert_eq!(source.read(0, Since(Instant::now())).await.unwrap_err(), throttled);

    pass(200).await;
    source.answer.set(Ok(Some(2)));
    assert_eq!(source.value(Ttl).await, Some(2));
}

#[tokio::test(start_paused = true)]
async fn other_failures_are_not_hidden_by_an_old_value() {
    let source = Source::new();
    source.value(Ttl).await;
    sleep(TTL).await;
    source.answer.set(Err(Fault::Broken));
    assert_eq!(source.read(0, Ttl).await.unwrap_err(), Fault::Broken);
}

#[tokio::test(start_paused = true)]
async fn a_write_or_an_invalidation_beats_a_fetch_in_flight() {
    let source = Source::new();
    join!(source.value(Ttl), async { source.cache.put(&0, Arc::new(7)) });
    assert_eq!(source.value(Any).await, Some(7));

    let source = Source::new();
    let after_invalidation = async {
        source.answer.set(Ok(Some(2)));
        source.cache.invalidate(&0);
        source.value(Any).await
    };
    assert_eq!(join!(biased; source.value(Ttl), after_invalidation), (Some(1), Some(2)));
}

#[tokio::test(start_paused = true)]
async fn a_bulk_read_fills_only_the_keys_that_did_not_change_meanwhile() {
    let Source { cache, .. } = Source::new();
    let began = cache.mark();
    cache.invalidate(&0);
    cache.fill(&0, Arc::new(1), began);
    cache.fill(&1, Arc::new(1), began);
    assert_eq!((cache.peek(&0, Any).is_some(), cache.peek(&1, Ttl).is_some()), (false, true));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_takes_over_from_a_dropped_reader() {
    let source = Source::new();
    let (dropped, waiter) = join!(biased; timeout(MOMENT, source.value(Ttl)), source.value(Ttl));
    assert_eq!((dropped.is_err(), waiter), (true, Some(1)));
}

#[tokio::test(start_paused = true)]
async fn keys_do_not_wait_for_each_other() {
    let source = Source::new();
    let start = Instant::now();
    join_all((0..100).map(|key| source.read(key, Ttl))).await;
    assert_eq!(start.elapsed(), Duration::from_secs(1));
}

#[tokio::test(start_paused = true)]
async fn keys_that_nobody_asks_for_are_dropped() {
    let source = Source::new();
    source.read(1, Ttl).await.unwrap();
    for _ in 0..7 {
        source.value(Any).await;
        pass(60).await;
    }
    assert!(source.cache.latest(&1).is_none());
    assert_eq!(source.fetches.get(), 2, "the key that was asked for stayed");
}

#[tokio::test(start_paused = true)]
async fn a_disabled_cache_fetches_unless_told_since_when() {
    let source = Source::with(Policy::disabled());
    let start = Instant::now();
    for freshness in [Ttl, Any, Since(start)] {
        source.value(freshness).await;
    }
    assert_eq!(source.fetches.get(), 2);
}

#[tokio::test(start_paused = true)]
async fn handles_share_entries_but_not_lifetimes() {
    let source = Source::new();
    source.value(Ttl).await;
    sleep(TTL).await;
    let patient = source.cache.with_policy(Policy::ttl(Duration::MAX));
    assert_eq!((source.cache.peek(&0, Ttl).is_some(), patient.peek(&0, Ttl).is_some()), (false, true));
}

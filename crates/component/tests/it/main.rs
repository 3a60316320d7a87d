//! What needs no API server. The rest is covered by the workspace's `tests`.
#![allow(clippy::unwrap_used)]

mod events;
mod lease;
mod watch;

use std::time::Duration;

use azure_ccm_component::{
    fence::Fence,
    flags::{self, Inert},
    health::Health,
    logs::LogFlags,
    node::{Address, AddressKind, Identity, NodeView},
};
use proptest::{prelude::*, test_runner::RngSeed};
use tokio::time::{Instant, sleep};

#[derive(clap::Parser, Debug)]
struct Example {
    #[arg(long, default_value = "true")]
    on: bool,
    #[arg(long)]
    off_by_default: bool,
    #[arg(long, default_value = "x")]
    text: String,
    #[command(flatten)]
    logs: LogFlags,
}

fn parse(line: &str) -> Result<(bool, bool, String), clap::Error> {
    let arguments = ["program"].into_iter().chain(line.split_whitespace()).map(Into::into);
    let example: Example = flags::parse(&[Inert::Switch("old")], arguments)?.announce();
    Ok((example.on, example.off_by_default, example.text))
}

#[test]
fn flags_follow_gos_syntax() {
    assert_eq!(parse("").unwrap(), (true, false, "x".into()));
    assert_eq!(parse("--on=0 --off_by_default --text -a_b,* -v=2 --old").unwrap(), (false, true, "-a_b,*".into()));
    assert_eq!(
        parse("--on=F --on=T --text=a --text= --v 3 --profiling=false --version=false").unwrap(),
        (true, false, String::new())
    );
    for wrong in ["--on=yes", "--on false", "--unknown", "--text", "--text --off-by-default"] {
        assert!(parse(wrong).is_err(), "{wrong}");
    }
}

#[test]
fn durations_follow_gos_grammar() {
    for (text, milliseconds) in [("0", 0), ("1h30m", 5_400_000), ("1.5s", 1500), ("+.5m1ms", 30_001), ("2000µs", 2)] {
        assert_eq!(flags::duration(text), Ok(Duration::from_millis(milliseconds)), "{text}");
    }
    for wrong in ["", "5", "s", "-1s", "1d", "1s ", "1..2s", "99999999999999999999h"] {
        assert!(flags::duration(wrong).is_err(), "{wrong}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_duration_is_the_sum_of_its_parts(minutes in 0..999_u64, seconds in 0..999_u64, junk in "[^0-9.]{1,2}") {
        prop_assert_eq!(flags::duration(&format!("{minutes}m{seconds}s")), Ok(Duration::from_secs(minutes * 60 + seconds)));
        let spoilt = format!("{seconds}s{junk}");
        prop_assert!(flags::duration(&spoilt).is_err());
    }
}

#[tokio::test(start_paused = true)]
async fn the_fence_closes_at_its_deadline_and_shutting_waits_for_writes() {
    let fence = Fence::new(true);
    let second = Duration::from_secs(1);
    assert!(fence.enter().is_none());
    fence.open_until(Instant::now() + 10 * second);
    let write = fence.enter().unwrap();
    sleep(10 * second).await;
    assert!(fence.enter().is_none());

    assert!(!fence.shut(second).await);
    drop(write);
    assert!(fence.shut(second).await);
    fence.open_until(Instant::now() + 10 * second);
    assert!(fence.enter().is_none());
}

#[tokio::test(start_paused = true)]
async fn only_a_loop_that_has_no_heartbeat_has_stalled() {
    let health = Health::default();
    let _stuck = health.watch("stuck");
    let waiting = health.watch("waiting");
    let ended = health.watch("ended");
    drop(ended);
    waiting.during(sleep(Duration::from_mins(20))).await;
    assert_eq!(health.stalled(), ["stuck"]);
}

#[test]
fn addresses_are_written_only_if_they_differ_and_fit_the_kubelets() {
    let address = |text: &str| Address { kind: AddressKind::InternalIP, address: text.into() };
    let identity = Identity { addresses: vec![address("10.0.0.4"), address("fd00::4")], ..Identity::default() };
    let reversed = vec![address("fd00::4"), address("10.0.0.4")];
    let given = |ips: &str| NodeView { provided_ips: Some(ips.into()), ..NodeView::default() };

    let settled = NodeView { addresses: reversed.clone().into(), ..NodeView::default() };
    assert_eq!(identity.new_addresses(&settled), Ok(None));
    assert_eq!(Identity::default().new_addresses(&settled), Ok(None));
    assert_eq!(identity.new_addresses(&given("fd00:0::4,10.0.0.4")), Ok(Some(reversed)));
    assert!(identity.new_addresses(&given("10.0.0.5")).is_err());
}

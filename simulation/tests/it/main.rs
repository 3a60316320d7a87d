//! Fixed seeds, and that a seed is all there is to a run.

use std::process::Command;

use serde_json::Value;

/// Whether the run passed, and what it printed.
fn simulate(arguments: &str) -> (bool, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_simulate")).args(arguments.split(' ')).env_clear().output();
    let output = output.unwrap_or_else(|error| unreachable!("{error}"));
    (output.status.success(), String::from_utf8_lossy(&output.stdout).into_owned())
}

fn outcome(arguments: &str) -> Value {
    let (has_passed, printed) = simulate(arguments);
    assert!(has_passed, "{printed}");
    serde_json::from_str(printed.lines().last().unwrap_or_default()).unwrap_or_default()
}

#[test]
fn the_promises_hold_for_three_dozen_seeds() {
    let (has_passed, printed) = simulate("--seeds 36");
    assert!(has_passed && printed.contains("36 seeds"), "{printed}");
    for exercised in [
        "no live Node is deleted",
        "no running Node is tainted",
        "Azure: 429",
        "leader: crashes",
        "made anew",
        "annotation mistyped",
        "another's address named",
        "Service restored",
        "false 404 for all VMs",
        "changes the cluster's name",
        "starts under the same name",
        "another cluster's NSG entries stay",
        "leader: is paused",
        "retries become rare while a fault lasts",
        "autoscaler: grows a set",
        "no VM is deleted unasked",
        "an eviction taints its Node within 3 s",
    ] {
        assert!(printed.contains(exercised), "these seeds no longer come to {exercised:?}:\n{printed}");
    }
}

#[test]
fn a_seed_replays_exactly_whether_or_not_it_is_logged() {
    let first = outcome("--replay 1 --quiet");
    assert_eq!(first, outcome("--replay 1"));
    assert_ne!(first["digest"], outcome("--replay 2 --quiet")["digest"]);
}

#[test]
#[ignore = "it takes minutes without optimisation"]
fn a_week_of_churn_holds_little_more_memory_than_a_day() {
    let [day, week] = [1, 7].map(|days| outcome(&format!("--replay 3 --quiet --days {days}"))["held_bytes"].as_u64());
    assert!(day.zip(week).is_some_and(|(day, week)| week < day + day / 4), "{day:?} became {week:?}");
}

//! Fixed seeds, and that a seed is all there is to a run.

use std::process::Command;

use serde_json::Value;

/// Whether it held, and what it printed.
fn simulate(arguments: &str) -> (bool, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_simulate")).args(arguments.split(' ')).env_clear().output();
    let output = output.unwrap_or_else(|error| unreachable!("{error}"));
    (output.status.success(), String::from_utf8_lossy(&output.stdout).into_owned())
}

fn outcome(arguments: &str) -> Value {
    let (has_held, said) = simulate(arguments);
    assert!(has_held, "{said}");
    serde_json::from_str(said.lines().last().unwrap_or_default()).unwrap_or_default()
}

#[test]
fn the_promises_hold_for_three_dozen_seeds() {
    let (has_held, said) = simulate("--seeds 36");
    assert!(has_held && said.contains("36 seeds"), "{said}");
    for exercised in
        ["no live Node is deleted", "no running Node is tainted", "Azure: 429", "leader: crashes", "made anew"]
    {
        assert!(said.contains(exercised), "these seeds no longer come to {exercised:?}:\n{said}");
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

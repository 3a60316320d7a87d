//! Many seeds. Each has a process of its own, so that no state of one seed can affect the next.

use std::{collections::BTreeMap, ops::Range, path::Path};

use anyhow::{Result, bail};
use futures::{StreamExt, stream};
use tokio::process::Command;

use crate::world::Outcome;

/// Progress is reported by count, since the system's clock stands still in this program.
const SEEDS_PER_REPORT: u64 = 50;

/// Gives whether every seed passed.
pub(crate) fn run(seeds: Range<u64>, jobs: usize) -> Result<bool> {
    let program = &std::env::current_exe()?;
    let count = seeds.end - seeds.start;
    let mut total = Outcome::default();
    let mut done = 0;
    let mut failed = 0;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut outcomes =
            stream::iter(seeds).map(async |seed| (seed, run_seed(program, seed).await)).buffer_unordered(jobs);

        while let Some((seed, outcome)) = outcomes.next().await {
            let outcome =
                outcome.unwrap_or_else(|error| Outcome { violation: Some(format!("{error:#}")), ..Outcome::default() });
            if let Some(violation) = &outcome.violation {
                println!("seed {seed}: {violation}");
                failed += 1;
            }
            add(&mut total, outcome);
            done += 1;
            if done % SEEDS_PER_REPORT == 0 {
                eprintln!("{done} of {count} seeds, {} faults, {failed} failed", sum(&total.faults));
            }
        }
    });
    for (title, counts) in [("faults", &total.faults), ("changes", &total.changes), ("checked", &total.checked)] {
        println!("{title}:");
        counts.iter().for_each(|(what, count)| println!("{count:>12}  {what}"));
    }
    println!("{done} seeds, {} faults, {} simulated hours, {failed} failed", sum(&total.faults), total.seconds / 3600);
    if failed > 0 {
        println!("To see what happens in one: cargo xtask simulate --replay SEED");
    }
    Ok(failed == 0)
}

async fn run_seed(program: &Path, seed: u64) -> Result<Outcome> {
    let mut command = Command::new(program);
    let output = command.arg(format!("--replay={seed}")).arg("--quiet").output().await?;
    match serde_json::from_slice(&output.stdout) {
        Ok(outcome) => Ok(outcome),
        Err(_) => bail!("{}: {}", output.status, String::from_utf8_lossy(&output.stderr).trim()),
    }
}

fn sum(counts: &BTreeMap<String, u64>) -> u64 {
    counts.values().sum()
}

fn add(total: &mut Outcome, outcome: Outcome) {
    total.seconds += outcome.seconds;
    let pairs = [
        (&mut total.faults, outcome.faults),
        (&mut total.changes, outcome.changes),
        (&mut total.checked, outcome.checked),
    ];
    for (sums, counts) in pairs {
        counts.into_iter().for_each(|(what, count)| *sums.entry(what).or_default() += count);
    }
}

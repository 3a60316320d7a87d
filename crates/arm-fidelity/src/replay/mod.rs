//! `cargo xtask replay`: compares the client and the simulator with recordings of real Azure.
//!
//! For each exchange of a kind that the product uses:
//!
//! 1. the client's model must read the answer, and write it back without loss;
//! 2. the client must classify the answer rightly;
//! 3. the simulator must give the same status, error code and operation headers, and the same value for every field that
//!    the model reads.
//!
//! Nothing here opens a socket.

mod client;
mod fields;
mod headers;
mod kinds;
mod mirror;
mod report;
mod seeding;
mod simulator;

use anyhow::{Context, Result};

pub use self::report::{Entry, Report, Verdict};
use self::simulator::Session;
use crate::recording::Recording;

/// Replays each recording against a simulator of its own. tokio's clock should be paused, since the client waits as long
/// as the recorded answers tell it to.
pub async fn replay(recordings: &[Recording]) -> Result<Report> {
    let mut entries = Vec::new();
    for recording in recordings {
        let mut session = Session::new(recording)?;
        for (line, exchange) in &recording.exchanges {
            let place = format!("{}:{line}", recording.name);
            let verdict = session.replay(exchange).await.with_context(|| format!("cannot replay {place}"))?;
            entries.push(Entry { place, request: kinds::describe(exchange), verdict });
        }
    }
    Ok(Report { entries })
}

//! The time of day. Read it here and nowhere else, so that a simulation can replace it.

use k8s_openapi::jiff::Timestamp;

#[cfg(feature = "simulation")]
static PINNED: std::sync::OnceLock<(Timestamp, tokio::time::Instant)> = std::sync::OnceLock::new();

/// The present time of day.
pub fn now() -> Timestamp {
    #[cfg(feature = "simulation")]
    if let Some((time, instant)) = PINNED.get() {
        return *time + instant.elapsed();
    }
    Timestamp::now()
}

/// Sets the time of day, which from then on follows tokio's clock, paused or not.
#[cfg(feature = "simulation")]
pub fn pin(time: Timestamp) {
    PINNED.get_or_init(|| (time, tokio::time::Instant::now()));
}

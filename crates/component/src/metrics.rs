//! Declaring metrics. Each is meant for a `static`, and is registered when first used.

use prometheus::{GaugeVec, HistogramOpts, HistogramVec, IntCounterVec, Opts, TextEncoder, core::Collector};

/// The label values of a metric that has no labels.
pub const UNLABELLED: &[&str] = &[];

#[expect(clippy::expect_used, reason = "names and buckets are literals")]
fn registered<C: Collector + Clone + 'static>(collector: prometheus::Result<C>) -> C {
    let collector = collector.expect("a metric's declaration is valid");
    prometheus::register(Box::new(collector.clone())).expect("a metric is declared once");
    collector
}

/// Registers a counter with these label names.
pub fn counter(name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
    registered(IntCounterVec::new(Opts::new(name, help), labels))
}

/// Registers a gauge with these label names.
pub fn gauge(name: &str, help: &str, labels: &[&str]) -> GaugeVec {
    registered(GaugeVec::new(Opts::new(name, help), labels))
}

/// Registers a histogram with these label names and upper bounds.
pub fn histogram(name: &str, help: &str, labels: &[&str], buckets: &[f64]) -> HistogramVec {
    registered(HistogramVec::new(HistogramOpts::new(name, help).buckets(buckets.to_vec()), labels))
}

/// Every metric, in Prometheus' text format.
pub(crate) fn render() -> String {
    TextEncoder::new().encode_to_string(&prometheus::gather()).unwrap_or_default()
}

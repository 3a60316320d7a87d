//! Metrics of calls to Azure, under upstream's names.

use std::sync::LazyLock;

use azure_ccm_arm::{Budget, Exchange, Kind, Observer};
use prometheus::{
    GaugeVec, HistogramVec, IntCounterVec, register_gauge_vec, register_histogram_vec, register_int_counter_vec,
};

const LABELS: [&str; 4] = ["subscription_id", "resource_group", "resource", "method"];
const LEGACY_LABELS: [&str; 4] = ["request", "resource_group", "subscription_id", "source"];
const BUCKETS: [f64; 10] = [0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 60.0, 300.0, 600.0];

#[expect(clippy::expect_used, reason = "names and buckets are literals, and each metric is declared once")]
fn declared<T>(metric: prometheus::Result<T>) -> T {
    metric.expect("a metric's declaration is valid")
}

fn counter(name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
    declared(register_int_counter_vec!(name, help, labels))
}

fn bucket_gauge(name: &str, help: &str) -> GaugeVec {
    declared(register_gauge_vec!(name, help, &["subscription_id", "bucket"]))
}

fn histogram(name: &str, help: &str, labels: &[&str]) -> HistogramVec {
    declared(register_histogram_vec!(name, help, labels, BUCKETS.to_vec()))
}

/// The four metrics of one of upstream's two generations of names.
struct CallMetrics {
    duration: HistogramVec,
    errors: IntCounterVec,
    throttled: IntCounterVec,
    rate_limited: IntCounterVec,
}

impl CallMetrics {
    fn new([duration, errors, throttled, rate_limited]: [&str; 4], labels: &[&str], error_labels: &[&str]) -> Self {
        Self {
            duration: histogram(duration, "The time that calls to Azure took.", labels),
            errors: counter(errors, "Calls to Azure that failed.", &[labels, error_labels].concat()),
            throttled: counter(throttled, "Calls that Azure throttled.", labels),
            rate_limited: counter(rate_limited, "Calls that the budget had no room for.", labels),
        }
    }

    fn record(&self, exchange: &Exchange<'_>, labels: &[&str], error_labels: &[&str]) {
        // A call has no duration if the budget never let it be sent.
        let Some(took) = exchange.took else {
            self.rate_limited.with_label_values(labels).inc();
            return;
        };
        self.duration.with_label_values(labels).observe(took.as_secs_f64());
        if exchange.status.is_none_or(|status| status >= 300) {
            self.errors.with_label_values(&[labels, error_labels].concat()).inc();
        }
        if exchange.throttled {
            self.throttled.with_label_values(labels).inc();
        }
    }
}

static CURRENT: LazyLock<CallMetrics> = LazyLock::new(|| {
    let names = [
        "arm_request_duration_seconds",
        "arm_request_errors_counter_total",
        "arm_request_throttle_counter_total",
        "arm_request_rate_limit_counter_total",
    ];
    CallMetrics::new(names, &LABELS, &["status_code", "error_code"])
});
static LEGACY: LazyLock<CallMetrics> = LazyLock::new(|| {
    let names = ["duration_seconds", "errors", "throttled_count", "ratelimited_count"]
        .map(|name| format!("cloudprovider_azure_api_request_{name}"));
    CallMetrics::new(names.each_ref().map(String::as_str), &LEGACY_LABELS, &["code"])
});
static BUDGET_WAIT: LazyLock<HistogramVec> = LazyLock::new(|| {
    histogram("azure_ccm_budget_wait_seconds", "The time that calls waited for the budget.", &["priority"])
});
static REMAINING: LazyLock<GaugeVec> = LazyLock::new(|| {
    bucket_gauge("azure_ccm_budget_remaining", "The requests that a bucket is believed to have left.")
});
static CLOSED: LazyLock<GaugeVec> =
    LazyLock::new(|| bucket_gauge("azure_ccm_budget_closed_seconds", "How much longer Azure has closed a bucket for."));

/// Counts every request.
#[derive(Debug)]
pub struct RequestMetrics;

impl Observer for RequestMetrics {
    fn exchanged(&self, exchange: &Exchange<'_>) {
        let subscription = exchange.subscription.to_lowercase();
        let group = exchange.group.to_lowercase();
        let resource = exchange.kind.map_or("Provider", Kind::as_str);
        let status = exchange.status.map(|status| status.to_string()).unwrap_or_default();
        CURRENT.record(
            exchange,
            &[&subscription, &group, resource, exchange.verb],
            &[&status, exchange.code.unwrap_or_default()],
        );
        let request = format!("{}_{}", resource.to_lowercase(), exchange.verb);
        LEGACY.record(exchange, &[&request, &group, &subscription, ""], &[&status]);
        BUDGET_WAIT
            .with_label_values(&[format!("{:?}", exchange.priority).to_lowercase()])
            .observe(exchange.waited.as_secs_f64());
    }
}

/// Sets the gauges of the budget's buckets.
pub fn export_budget(budget: &Budget) {
    for gauge in budget.gauges() {
        let labels = [gauge.subscription.as_str(), &gauge.bucket];
        if let Some(remaining) = gauge.remaining {
            REMAINING.with_label_values(&labels).set(remaining);
        }
        CLOSED.with_label_values(&labels).set(gauge.closed_for.as_secs_f64());
    }
}

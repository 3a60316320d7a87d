//! Metrics of calls to Azure, under upstream's names.

use std::sync::LazyLock;

use azure_ccm_arm::{Budget, Exchange, Kind, Observer};
use azure_ccm_component::metrics::{counter, gauge, histogram};
use prometheus::{GaugeVec, HistogramVec, IntCounterVec};

const LABELS: [&str; 4] = ["subscription_id", "resource_group", "resource", "method"];
const OLDER_LABELS: [&str; 4] = ["request", "resource_group", "subscription_id", "source"];
const BUCKETS: [f64; 10] = [0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 60.0, 300.0, 600.0];

struct Family {
    duration: HistogramVec,
    errors: IntCounterVec,
    throttled: IntCounterVec,
    turned_away: IntCounterVec,
}

impl Family {
    fn new([duration, errors, throttled, turned_away]: [&str; 4], labels: &[&str], error_labels: &[&str]) -> Self {
        Self {
            duration: histogram(duration, "The time that calls to Azure took.", labels, &BUCKETS),
            errors: counter(errors, "Calls to Azure that failed.", &[labels, error_labels].concat()),
            throttled: counter(throttled, "Calls that Azure throttled.", labels),
            turned_away: counter(turned_away, "Calls that the budget had no room for.", labels),
        }
    }

    fn record(&self, exchange: &Exchange<'_>, labels: &[&str], error_labels: &[&str]) {
        let Some(took) = exchange.took else { return self.turned_away.with_label_values(labels).inc() };
        self.duration.with_label_values(labels).observe(took.as_secs_f64());
        if exchange.status.is_none_or(|status| status >= 300) {
            self.errors.with_label_values(&[labels, error_labels].concat()).inc();
        }
        if exchange.throttled {
            self.throttled.with_label_values(labels).inc();
        }
    }
}

static CURRENT: LazyLock<Family> = LazyLock::new(|| {
    let names = [
        "arm_request_duration_seconds",
        "arm_request_errors_counter_total",
        "arm_request_throttle_counter_total",
        "arm_request_rate_limit_counter_total",
    ];
    Family::new(names, &LABELS, &["status_code", "error_code"])
});
static OLDER: LazyLock<Family> = LazyLock::new(|| {
    let names = ["duration_seconds", "errors", "throttled_count", "ratelimited_count"]
        .map(|name| format!("cloudprovider_azure_api_request_{name}"));
    Family::new(names.each_ref().map(String::as_str), &OLDER_LABELS, &["code"])
});
static WAITS: LazyLock<HistogramVec> = LazyLock::new(|| {
    histogram("azure_ccm_budget_wait_seconds", "The time that calls waited for the budget.", &["priority"], &BUCKETS)
});
static REMAINING: LazyLock<GaugeVec> = LazyLock::new(|| {
    gauge(
        "azure_ccm_budget_remaining",
        "The requests that a bucket is believed to have left.",
        &["subscription_id", "bucket"],
    )
});
static CLOSED: LazyLock<GaugeVec> = LazyLock::new(|| {
    gauge(
        "azure_ccm_budget_closed_seconds",
        "How much longer Azure has closed a bucket for.",
        &["subscription_id", "bucket"],
    )
});

/// Counts every request.
#[derive(Debug)]
pub struct RequestMetrics;

impl Observer for RequestMetrics {
    fn exchanged(&self, exchange: &Exchange<'_>) {
        let (subscription, group) = (exchange.subscription.to_lowercase(), exchange.group.to_lowercase());
        let resource = exchange.kind.map_or("Provider", Kind::as_str);
        let status = exchange.status.map(|status| status.to_string()).unwrap_or_default();
        CURRENT.record(
            exchange,
            &[&subscription, &group, resource, exchange.verb],
            &[&status, exchange.code.unwrap_or_default()],
        );
        let request = format!("{}_{}", resource.to_lowercase(), exchange.verb);
        OLDER.record(exchange, &[&request, &group, &subscription, ""], &[&status]);
        WAITS
            .with_label_values(&[format!("{:?}", exchange.priority).to_lowercase()])
            .observe(exchange.waited.as_secs_f64());
    }
}

/// Sets the gauges of the budget's buckets.
pub fn export_budget(budget: &Budget) {
    for gauge in budget.gauges() {
        let labels = [gauge.subscription.as_str(), &gauge.bucket];
        gauge.remaining.inspect(|remaining| REMAINING.with_label_values(&labels).set(*remaining));
        CLOSED.with_label_values(&labels).set(gauge.closed_for.as_secs_f64());
    }
}

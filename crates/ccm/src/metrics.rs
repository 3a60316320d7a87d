//! The controllers' metrics. Those that upstream has keep its names and labels.

use std::{sync::LazyLock, time::Duration};

use azure_ccm_arm::Budget;
use azure_ccm_component::metrics::{UNLABELLED, counter, gauge, histogram};
use azure_ccm_config::Config;
use prometheus::{GaugeVec, HistogramVec, IntCounterVec};

const NODE_DELAYS: &[f64] = &[1.0, 4.0, 16.0, 64.0, 256.0, 1024.0];
const OPERATION: &[&str] = &["request", "resource_group", "subscription_id", "source"];

const NODE_SYNCS: &[f64] =
    &[1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0, 512.0, 1024.0, 2048.0, 4096.0, 8192.0, 16384.0];
const RECONCILE: &[&str] = &[
    "name",
    "spec_load_balancer_source_ranges",
    "annotations_allowed_service_tags",
    "annotations_allowed_ip_ranges",
    "annotations_internal_load_balancer",
    "annotations_load_balancer_source_ranges",
    "annotations_additional_public_ips",
    "annotations_pip_name",
    "annotations_pip_prefix",
];

/// Declares metrics that are registered when first used.
macro_rules! declare {
    ($($name:ident: $type:ty = $make:expr;)*) => {$(
        pub(crate) static $name: LazyLock<$type> = LazyLock::new(|| $make);
    )*};
}

declare! {
    CONFIG_IS_CURRENT: GaugeVec = gauge("azure_ccm_config_last_reload_successful", "0 while a bad config leaves the old in force.", &[]);
    NODES_DELETED: IntCounterVec = counter("azure_ccm_nodes_deleted_total", "Nodes deleted on proof that their VM is gone.", &[]);
    NODES_DRAINING: GaugeVec = gauge("azure_ccm_nodes_draining", "Nodes that are draining, by the reason.", &["reason"]);
    GUARD_REFUSALS: IntCounterVec = counter("azure_ccm_guard_refusals_total", "Writes that the guard held back. Each is a bug.", &["resource"]);
    IDENTITY_MISMATCH: GaugeVec = gauge("azure_ccm_cluster_identity_mismatch", "1 while nothing is written, since Azure shows another cluster name.", &[]);
    NODE_QUESTIONS: IntCounterVec = counter("azure_ccm_node_questions_total", "Questions about NotReady Nodes.", &["answer"]);
    NODE_SYNC_DELAY: HistogramVec =
        histogram("node_controller_initial_node_sync_delay_seconds", "From a Node's creation to its initialisation.", &[], NODE_DELAYS);
    TAINT_REMOVAL_DELAY: HistogramVec =
        histogram("node_controller_cloud_provider_taint_removal_delay_seconds", "From a Node's creation to the lifting of its taint.", &[], NODE_DELAYS);
    SERVICES: GaugeVec = gauge("azure_ccm_services", "Services of type LoadBalancer, by their state.", &["standing"]);
    DRIFT_REPAIRED: IntCounterVec = counter("azure_ccm_drift_repairs_total", "Writes that undid others' changes to load balancers, addresses, the NSG or links.", &[]);
    NODES_UNKNOWN: GaugeVec = gauge("azure_ccm_nodes_unknown", "NotReady Nodes of whose VM the last question brought no answer.", &[]);
    CACHE_READS: IntCounterVec = counter("azure_ccm_cache_reads_total", "Reads of the inventory.", &["cache", "result"]);
    CACHE_AGE: GaugeVec = gauge("azure_ccm_cache_age_seconds", "The age of the oldest answer that a cache gave in the last 15 s.", &["cache"]);
    ORPHANS: GaugeVec = gauge("azure_ccm_orphaned_resources", "Resources, and parts of them, that look like a Service's and match none.", &[]);
    RECONCILE_DURATION: HistogramVec = histogram(
        "provider_reconcile_duration_seconds", "From a Service's change to its being served or cleared away.", RECONCILE,
        &[0.1, 0.2, 0.5, 1.0, 5.0, 10.0, 60.0, 300.0, 600.0]
    );
    RECONCILE_ERRORS: IntCounterVec = counter("provider_reconcile_errors_counter_total", "Failures to serve or clear away a Service.", RECONCILE);
    POOL_SYNCS: IntCounterVec = counter("service_controller_loadbalancer_sync_total", "Writes of pool members.", &[]);
    POOL_SYNC_ERRORS: IntCounterVec = counter("service_controller_nodesync_error_total", "Writes of pool members that failed.", &[]);
    POOL_SYNC_LATENCY: HistogramVec = histogram("service_controller_nodesync_latency_seconds", "The time that writes of pool members took.", &[], NODE_SYNCS);
    HOST_UPDATE_LATENCY: HistogramVec =
        histogram("service_controller_update_loadbalancer_host_latency_seconds", "The time that successful writes of pool members took.", &[], NODE_SYNCS);
    ROUTE_SYNCS: IntCounterVec = counter("route_controller_route_sync_total", "Syncs of the route table.", &[]);
    RANGES_ALLOCATED: IntCounterVec = counter("node_ipam_controller_cidrset_cidrs_allocations_total", "Pod ranges taken.", &["clusterCIDR"]);
    RANGES_RELEASED: IntCounterVec = counter("node_ipam_controller_cidrset_cidrs_releases_total", "Pod ranges freed.", &["clusterCIDR"]);
    RANGE_USAGE: GaugeVec = gauge("node_ipam_controller_cidrset_usage_cidrs", "The share of the cluster's range that is taken.", &["clusterCIDR"]);
    RANGE_TRIES: HistogramVec = histogram(
        "node_ipam_controller_cidrset_allocation_tries_per_request", "Ranges passed over in a search.", &["clusterCIDR"], &[1.0, 5.0, 25.0, 125.0, 625.0]
    );
    OPERATION_DURATION: HistogramVec = histogram(
        "cloudprovider_azure_op_duration_seconds", "The time that operations took.", OPERATION,
        &[0.1, 0.2, 0.5, 1.0, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0, 60.0, 100.0, 200.0, 300.0, 600.0, 1200.0]
    );
    OPERATION_FAILURES: IntCounterVec = counter("cloudprovider_azure_op_failure_count", "Operations that failed.", OPERATION);
}

/// The series of `cloudprovider_azure_op_*` for one kind of operation on one source, such as a Service.
pub(crate) struct Operation([String; 4]);

impl Operation {
    pub(crate) fn new(config: &Config, request: &str, source: &str) -> Self {
        Self(
            [request, &config.resources.resource_group, &config.resources.network_subscription_id, source]
                .map(str::to_owned),
        )
    }

    pub(crate) fn succeeded(&self, took: Duration) {
        OPERATION_DURATION.with_label_values(&self.0).observe(took.as_secs_f64());
    }

    /// Drops the series of a source that is gone.
    pub(crate) fn forget(&self) {
        // Either series may never have been made.
        OPERATION_DURATION.remove_label_values(&self.0).ok();
        OPERATION_FAILURES.remove_label_values(&self.0).ok();
    }

    pub(crate) fn failed(&self) {
        OPERATION_FAILURES.with_label_values(&self.0).inc();
    }
}

/// Keeps the caches' metrics up to date.
pub(crate) async fn export_caches(inventory: azure_ccm_inventory::Inventory) {
    loop {
        for (cache, usage) in inventory.take_usage() {
            CACHE_READS.with_label_values(&[cache, "hit"]).inc_by(usage.hits);
            CACHE_READS.with_label_values(&[cache, "miss"]).inc_by(usage.misses);
            CACHE_AGE.with_label_values(&[cache]).set(usage.oldest.as_secs_f64());
        }
        tokio::time::sleep(Duration::from_secs(15)).await;
    }
}

/// Shows the metrics that have no labels from the start, and keeps the budget's gauges up to date.
pub(crate) async fn export(budget: Budget) {
    CONFIG_IS_CURRENT.with_label_values(UNLABELLED).set(1.0);
    NODES_UNKNOWN.with_label_values(UNLABELLED);
    for counter in [&NODES_DELETED, &ROUTE_SYNCS, &POOL_SYNCS, &POOL_SYNC_ERRORS, &DRIFT_REPAIRED] {
        counter.with_label_values(UNLABELLED);
    }
    for histogram in [&NODE_SYNC_DELAY, &TAINT_REMOVAL_DELAY, &POOL_SYNC_LATENCY, &HOST_UPDATE_LATENCY] {
        histogram.with_label_values(UNLABELLED);
    }
    loop {
        azure_ccm_connect::export_budget(&budget);
        tokio::time::sleep(Duration::from_secs(5)).await;
    }
}

//! Turns the engine's results into metrics.

use std::{collections::HashMap, sync::Arc, time::Duration};

use azure_ccm_component::metrics::UNLABELLED;
use azure_ccm_lb::{FinishedWrite, OperationKind, Progress, ReconcileResult, Service, ServiceStatus, Stage, Uid};

use crate::{
    context::Context,
    metrics::{self, Operation},
};

/// Upstream's names for a sync of a Service, in two families of metrics.
#[derive(Clone, Copy)]
struct SyncName {
    reconcile: &'static str,
    request: &'static str,
}

const ENSURE: SyncName = SyncName { reconcile: "EnsureLoadBalancer", request: "services_ensure_loadbalancer" };
const DELETE: SyncName =
    SyncName { reconcile: "EnsureLoadBalancerDeleted", request: "services_ensure_loadbalancer_deleted" };

const STANDINGS: [&str; 4] = ["served", "pending", "frozen", "failing"];
const GUARDED_RESOURCES: [&str; 5] = ["load_balancer", "backend_pool", "public_ip", "nsg", "private_link_service"];

/// The annotations whose use `provider_reconcile_*` has as labels, in the order of those.
const LABELLED_ANNOTATIONS: [&str; 7] = [
    "service.beta.kubernetes.io/azure-allowed-service-tags",
    "service.beta.kubernetes.io/azure-allowed-ip-ranges",
    "service.beta.kubernetes.io/azure-load-balancer-internal",
    "service.beta.kubernetes.io/load-balancer-source-ranges",
    "service.beta.kubernetes.io/azure-additional-public-ips",
    "service.beta.kubernetes.io/azure-pip-name",
    "service.beta.kubernetes.io/azure-pip-prefix-id",
];

pub(super) struct Measures {
    context: Arc<Context>,
    /// The label under which each Service is counted in `azure_ccm_services`.
    standings: HashMap<Uid, &'static str>,
}

impl Measures {
    pub(super) fn new(context: Arc<Context>) -> Self {
        for standing in STANDINGS {
            metrics::SERVICES.with_label_values(&[standing]).set(0.0);
        }
        // An alert on a counter's increase needs the series before its first step.
        for resource in GUARDED_RESOURCES {
            metrics::GUARD_REFUSALS.with_label_values(&[resource]);
        }
        Self { context, standings: HashMap::new() }
    }

    pub(super) fn record(&mut self, result: &ReconcileResult, orphans: usize) {
        let count = |standing: &str| metrics::SERVICES.with_label_values(&[standing]);
        for status in &result.changed {
            let now = standing(status);
            count(now).inc();
            if let Some(before) = self.standings.insert(status.service.uid.clone(), now) {
                count(before).dec();
            }
        }
        for before in result.removed.iter().filter_map(|uid| self.standings.remove(uid)) {
            count(before).dec();
        }
        for write in &result.writes {
            self.count_write(write);
        }
        for refusal in &result.guard_refusals {
            metrics::GUARD_REFUSALS.with_label_values(&[guarded_resource(refusal.kind)]).inc();
        }
        metrics::ORPHANS.with_label_values(UNLABELLED).set(orphans as f64);
        metrics::IDENTITY_MISMATCH
            .with_label_values(UNLABELLED)
            .set(u8::from(result.identity_mismatch.is_some()).into());
    }

    /// These writes serve many Services at once, so their source is the controller.
    fn count_write(&self, write: &FinishedWrite) {
        let is_repair = write.is_repair && !write.has_failed;
        metrics::DRIFT_REPAIRED.with_label_values(UNLABELLED).inc_by(is_repair.into());
        let (request, source) = match write.kind {
            OperationKind::WriteClusterPool | OperationKind::WriteMembers => {
                count_pool_sync(write);
                ("services_update_loadbalancer", "service_controller")
            }
            OperationKind::WriteLocalPool => {
                ("services_local_update_backend_pool", "local_service_backend_pool_updater")
            }
            OperationKind::MigratePool => ("services_migrate_to_ip_based_backend_pool", "service_controller"),
            OperationKind::WritePrivateLink | OperationKind::WriteSubnet => {
                ("services_ensure_privatelinkservice", "service_controller")
            }
            OperationKind::DeletePrivateLink => ("services_ensure_privatelinkservice_deleted", "service_controller"),
            _ => return,
        };
        let operation = Operation::new(&self.context.config, request, source);
        if write.has_failed {
            operation.failed();
        } else {
            operation.succeeded(write.took);
        }
    }
}

fn count_pool_sync(write: &FinishedWrite) {
    let seconds = write.took.as_secs_f64();
    metrics::POOL_SYNCS.with_label_values(UNLABELLED).inc();
    metrics::POOL_SYNC_LATENCY.with_label_values(UNLABELLED).observe(seconds);
    if write.has_failed {
        metrics::POOL_SYNC_ERRORS.with_label_values(UNLABELLED).inc();
    } else {
        metrics::HOST_UPDATE_LATENCY.with_label_values(UNLABELLED).observe(seconds);
    }
}

fn standing(status: &ServiceStatus) -> &'static str {
    match (&status.failure, &status.progress) {
        (Some(_), _) if status.is_frozen() => "frozen",
        (Some(_), _) => "failing",
        (None, Progress::Served(_)) => "served",
        (None, _) => "pending",
    }
}

fn guarded_resource(kind: OperationKind) -> &'static str {
    match kind {
        OperationKind::CreatePublicIp
        | OperationKind::UpdatePublicIp
        | OperationKind::RetainPublicIp
        | OperationKind::DeletePublicIp => "public_ip",
        OperationKind::WriteClusterPool | OperationKind::WriteLocalPool | OperationKind::WriteMembers => "backend_pool",
        OperationKind::WriteNsg => "nsg",
        OperationKind::WritePrivateLink | OperationKind::DeletePrivateLink => "private_link_service",
        _ => "load_balancer",
    }
}

fn sync_name(service: &Service) -> SyncName {
    if service.stage == Stage::Deleting { DELETE } else { ENSURE }
}

fn reconcile_labels(service: &Service) -> Vec<&'static str> {
    let annotated = LABELLED_ANNOTATIONS.map(|key| service.annotations.contains_key(key));
    let used = [!service.source_ranges.is_empty()].into_iter().chain(annotated);
    let values = used.map(|is_used| if is_used { "true" } else { "false" });
    [sync_name(service).reconcile].into_iter().chain(values).collect()
}

pub(super) fn sync_succeeded(context: &Context, service: &Service, took: Duration) {
    metrics::RECONCILE_DURATION.with_label_values(&reconcile_labels(service)).observe(took.as_secs_f64());
    Operation::new(&context.config, sync_name(service).request, &service.key()).succeeded(took);
}

pub(super) fn sync_failed(context: &Context, service: &Service) {
    metrics::RECONCILE_ERRORS.with_label_values(&reconcile_labels(service)).inc();
    Operation::new(&context.config, sync_name(service).request, &service.key()).failed();
}

/// Drops the series that have a Service's name as a label.
pub(super) fn forget_service(context: &Context, service: &Service) {
    for name in [ENSURE, DELETE] {
        Operation::new(&context.config, name.request, &service.key()).forget();
    }
}

//! Turns the engine's reports into events and metrics.

use std::{collections::HashMap, sync::Arc, time::Duration};

use azure_ccm_component::{
    events::{ObjectRef, Recorder},
    metrics::UNLABELLED,
};
use azure_ccm_lb::{Notice, Purpose, Report, Service, Stage, Standing, Turn, Uid, Written};
use tokio::time::Instant;

use super::members::Members;
use crate::{
    context::Context,
    metrics::{self, Operation},
};

/// Events expire after an hour, and a Warning that still holds must not.
const REMINDER: Duration = Duration::from_mins(20);
const ENSURE: (&str, &str) = ("EnsureLoadBalancer", "services_ensure_loadbalancer");
const DELETE: (&str, &str) = ("EnsureLoadBalancerDeleted", "services_ensure_loadbalancer_deleted");

pub(super) struct Progress {
    context: Arc<Context>,
    events: Recorder,
    provider_events: Recorder,
    told: HashMap<Uid, Told>,
}

/// What has been said of one Service since it last changed.
struct Told {
    service: Arc<Service>,
    /// When its present trouble or change began; `None` once it is served.
    since: Option<Instant>,
    failure: Option<Arc<str>>,
    notices: Vec<Notice>,
    reminded: Instant,
}

fn subject(service: &Service) -> ObjectRef {
    ObjectRef {
        kind: "Service",
        namespace: Some(service.namespace.clone()),
        name: service.name.clone(),
        uid: service.uid.to_string(),
    }
}

fn is_same_request(before: &Arc<Service>, now: &Arc<Service>) -> bool {
    before == now || {
        let mut before = Service::clone(before);
        before.published.clone_from(&now.published);
        before == **now
    }
}

/// The labels of `provider_reconcile_*`.
fn features<'a>(name: &'a str, service: &Service) -> Vec<&'a str> {
    let keys = [
        "azure-allowed-service-tags",
        "azure-allowed-ip-ranges",
        "azure-load-balancer-internal",
        "load-balancer-source-ranges",
        "azure-additional-public-ips",
        "azure-pip-name",
        "azure-pip-prefix-id",
    ];
    let annotated = keys.map(|key| service.annotations.contains_key(&format!("service.beta.kubernetes.io/{key}")));
    let used = [!service.source_ranges.is_empty()].into_iter().chain(annotated);
    [name].into_iter().chain(used.map(|is_used| if is_used { "true" } else { "false" })).collect()
}

impl Progress {
    pub(super) fn new(context: Arc<Context>) -> Self {
        let [events, provider_events] =
            ["service-controller", "azure-cloud-provider"].map(|name| context.recorder(name, name));
        Self { context, events, provider_events, told: HashMap::new() }
    }

    pub(super) fn tell(&mut self, turn: &Turn, members: &Members) {
        let mut before = std::mem::take(&mut self.told);
        for report in turn.reports.iter().filter(|report| report.service.stage != Stage::Unguarded) {
            let told =
                before.remove(&report.service.uid).filter(|told| is_same_request(&told.service, &report.service));
            let mut told = told.unwrap_or_else(|| self.begin(&report.service));
            self.follow(&mut told, report, members.is_empty());
            self.told.insert(report.service.uid.clone(), told);
        }
        for (gone, (_, request)) in before.values().flat_map(|gone| [(gone, ENSURE), (gone, DELETE)]) {
            Operation::new(&self.context.config, request, &gone.service.key()).forget();
        }
        for (node, reason) in
            turn.node_failures.iter().filter_map(|(name, reason)| Some((members.subject(name)?, reason)))
        {
            self.events.warning(node, "UpdateLoadBalancerFailed", reason);
        }
        turn.written.iter().for_each(|written| self.count(written));
        let standing = |report: &Report| match (&report.failure, &report.standing) {
            (Some(_), _) if report.is_frozen => "frozen",
            (Some(_), _) => "failing",
            (None, Standing::Served(_)) => "served",
            (None, _) => "pending",
        };
        for name in ["served", "pending", "frozen", "failing"] {
            metrics::SERVICES
                .with_label_values(&[name])
                .set(turn.reports.iter().filter(|report| standing(report) == name).count() as f64);
        }
        metrics::ORPHANS.with_label_values(UNLABELLED).set(turn.orphans as f64);
    }

    fn begin(&self, service: &Arc<Service>) -> Told {
        match service.stage {
            Stage::Leaving => self.events.normal(subject(service), "DeletingLoadBalancer", "Deleting load balancer"),
            _ => self.events.normal(subject(service), "EnsuringLoadBalancer", "Ensuring load balancer"),
        }
        Told {
            service: Arc::clone(service),
            since: Some(Instant::now()),
            failure: None,
            notices: Vec::new(),
            reminded: Instant::now(),
        }
    }

    fn follow(&self, told: &mut Told, report: &Report, has_no_nodes: bool) {
        let service = &report.service;
        told.service = Arc::clone(service);
        if told.reminded.elapsed() > REMINDER {
            (told.failure, told.notices, told.reminded) = (None, Vec::new(), Instant::now());
        }
        for notice in &report.notices {
            if !told.notices.contains(notice) {
                self.provider_events.warning(subject(service), notice.reason(), notice);
                told.notices.push(notice.clone());
            }
        }
        if let Some(failure) = &report.failure {
            told.since.get_or_insert_with(Instant::now);
            if told.failure.replace(Arc::clone(failure)).as_ref() != Some(failure) {
                self.warn(service, failure);
            }
            return;
        }
        let Some(since) = told.since.take_if(|_| report.standing != Standing::Pending) else { return };
        let (name, request) = if report.standing == Standing::Cleared {
            self.events.normal(subject(service), "DeletedLoadBalancer", "Deleted load balancer");
            DELETE
        } else {
            self.events.normal(subject(service), "EnsuredLoadBalancer", "Ensured load balancer");
            if has_no_nodes {
                self.events.warning(
                    subject(service),
                    "UnAvailableLoadBalancer",
                    "There are no available nodes for LoadBalancer",
                );
            }
            ENSURE
        };
        told.failure = None;
        metrics::RECONCILE_DURATION.with_label_values(&features(name, service)).observe(since.elapsed().as_secs_f64());
        Operation::new(&self.context.config, request, &service.key()).succeeded(since.elapsed());
    }

    pub(super) fn warn(&self, service: &Service, failure: &str) {
        let ((name, request), reason, doing) = match service.stage {
            Stage::Leaving => (DELETE, "DeleteLoadBalancerFailed", "deleting"),
            _ => (ENSURE, "SyncLoadBalancerFailed", "syncing"),
        };
        self.events.warning(subject(service), reason, format!("Error {doing} load balancer: {failure}"));
        metrics::RECONCILE_ERRORS.with_label_values(&features(name, service)).inc();
        Operation::new(&self.context.config, request, &service.key()).failed();
    }

    /// These writes serve many Services at once, so their source is the controller.
    fn count(&self, written: &Written) {
        metrics::DRIFT_REPAIRED.with_label_values(UNLABELLED).inc_by((written.is_repair && !written.failed).into());
        let (request, source) = match written.purpose {
            Purpose::Nodes => ("services_update_loadbalancer", "service_controller"),
            Purpose::Endpoints => ("services_local_update_backend_pool", "local_service_backend_pool_updater"),
            Purpose::Migration => ("services_migrate_to_ip_based_backend_pool", "service_controller"),
            Purpose::Link => ("services_ensure_privatelinkservice", "service_controller"),
            Purpose::LinkRemoval => ("services_ensure_privatelinkservice_deleted", "service_controller"),
            _ => return,
        };
        let operation = Operation::new(&self.context.config, request, source);
        if written.failed {
            operation.failed()
        } else {
            operation.succeeded(written.took)
        }
        if written.purpose == Purpose::Nodes {
            metrics::POOL_SYNCS.with_label_values(UNLABELLED).inc();
            metrics::POOL_SYNC_LATENCY.with_label_values(UNLABELLED).observe(written.took.as_secs_f64());
            if written.failed {
                metrics::POOL_SYNC_ERRORS.with_label_values(UNLABELLED).inc();
            } else {
                metrics::HOST_UPDATE_LATENCY.with_label_values(UNLABELLED).observe(written.took.as_secs_f64());
            }
        }
    }
}

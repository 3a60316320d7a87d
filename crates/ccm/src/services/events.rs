//! Turns the engine's results into events on Services and Nodes.

use std::{collections::HashMap, sync::Arc, time::Duration};

use azure_ccm_component::events::{ObjectRef, Recorder};
use azure_ccm_lb::{Failure, FailureKind, Progress, ReconcileResult, Service, ServiceStatus, Stage, Uid, Warning};
use tokio::time::Instant;

use super::{measures, members::Members};
use crate::context::Context;

/// Events expire after an hour, and a Warning that still holds must not.
const REMINDER: Duration = Duration::from_mins(20);

pub(super) struct Events {
    context: Arc<Context>,
    controller: Recorder,
    provider: Recorder,
    syncs: HashMap<Uid, Sync>,
    reminded: Instant,
}

/// What has been said of one Service since it last changed.
struct Sync {
    service: Arc<Service>,
    /// When the Service's present change or failure began. `None` once the Service is served or cleaned up.
    since: Option<Instant>,
    failure: Option<Failure>,
    warnings: Vec<Warning>,
}

fn object_ref(service: &Service) -> ObjectRef {
    ObjectRef {
        kind: "Service",
        namespace: Some(service.namespace.clone()),
        name: service.name.clone(),
        uid: service.uid.to_string(),
    }
}

impl Events {
    pub(super) fn new(context: Arc<Context>) -> Self {
        Self {
            controller: context.recorder("service-controller", "service-controller"),
            provider: context.recorder("azure-cloud-provider", "azure-cloud-provider"),
            context,
            syncs: HashMap::new(),
            reminded: Instant::now(),
        }
    }

    pub(super) fn record(&mut self, result: &ReconcileResult, members: &Members) {
        let has_begun = |status: &&ServiceStatus| matches!(status.service.stage, Stage::Active | Stage::Deleting);
        for status in result.changed.iter().filter(has_begun) {
            let service = &status.service;
            let running = self.syncs.remove(&service.uid).filter(|sync| sync.service.is_same_request(service));
            let mut sync = running.unwrap_or_else(|| self.begin(service));
            self.follow(&mut sync, status);
            self.syncs.insert(service.uid.clone(), sync);
        }
        for sync in result.removed.iter().filter_map(|uid| self.syncs.remove(uid)) {
            measures::forget_service(&self.context, &sync.service);
        }
        for retained in &result.retained {
            let name = retained.id.name();
            let group = retained.id.group().map(|group| group.name).unwrap_or_default();
            let message = format!(
                "Public IP {name} in resource group {group} is now yours, and costs money until you delete it. To use it again, set service.beta.kubernetes.io/azure-pip-name: {name}"
            );
            self.provider.normal(object_ref(&retained.service), "PublicIPRetained", message);
        }
        for failed in &result.node_failures {
            if let Some(node) = members.object_ref(&failed.node) {
                self.controller.warning(node, "UpdateLoadBalancerFailed", &failed.failure);
            }
        }
    }

    /// Records again the Warnings that still hold, if it is time to.
    pub(super) fn remind(&mut self) {
        if self.reminded.elapsed() < REMINDER {
            return;
        }
        self.reminded = Instant::now();
        for sync in self.syncs.values() {
            for warning in &sync.warnings {
                self.provider.warning(object_ref(&sync.service), warning.reason(), warning);
            }
            if let Some(failure) = &sync.failure {
                self.report_failure(&sync.service, failure);
            }
        }
    }

    fn begin(&self, service: &Arc<Service>) -> Sync {
        match service.stage {
            Stage::Deleting => {
                self.controller.normal(object_ref(service), "DeletingLoadBalancer", "Deleting load balancer")
            }
            _ => self.controller.normal(object_ref(service), "EnsuringLoadBalancer", "Ensuring load balancer"),
        }
        Sync { service: Arc::clone(service), since: Some(Instant::now()), failure: None, warnings: Vec::new() }
    }

    fn follow(&self, sync: &mut Sync, status: &ServiceStatus) {
        let service = &status.service;
        sync.service = Arc::clone(service);
        for warning in status.warnings.iter().filter(|warning| !sync.warnings.contains(warning)) {
            self.provider.warning(object_ref(service), warning.reason(), warning);
        }
        sync.warnings.clone_from(&status.warnings);
        if let Some(failure) = &status.failure {
            sync.since.get_or_insert_with(Instant::now);
            if sync.failure.replace(failure.clone()).as_ref() != Some(failure) {
                self.report_failure(service, failure);
            }
            return;
        }
        if status.progress == Progress::Pending {
            return;
        }
        let Some(since) = sync.since.take() else { return };
        sync.failure = None;
        if status.progress == Progress::Cleared {
            self.controller.normal(object_ref(service), "DeletedLoadBalancer", "Deleted load balancer");
        } else {
            self.controller.normal(object_ref(service), "EnsuredLoadBalancer", "Ensured load balancer");
        }
        measures::sync_succeeded(&self.context, service, since.elapsed());
    }

    fn report_failure(&self, service: &Service, failure: &Failure) {
        if failure.kind == FailureKind::NoMembers {
            let message = "There are no available nodes for LoadBalancer";
            self.controller.warning(object_ref(service), "UnAvailableLoadBalancer", message);
        }
        self.warn(service, &failure.message);
    }

    pub(super) fn warn(&self, service: &Service, message: &str) {
        let (reason, doing) = match service.stage {
            Stage::Deleting => ("DeleteLoadBalancerFailed", "deleting"),
            _ => ("SyncLoadBalancerFailed", "syncing"),
        };
        self.controller.warning(object_ref(service), reason, format!("Error {doing} load balancer: {message}"));
        measures::sync_failed(&self.context, service);
    }
}

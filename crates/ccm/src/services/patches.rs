//! Finalizers and statuses. Both go through `services/status`, which is all that the `service-controller` account may write.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    future::pending,
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use azure_ccm_backoff::Backoff;
use azure_ccm_component::{
    clients::{describe, status_of},
    watch::{Entry, Index},
};
use azure_ccm_lb::{Progress, ReconcileResult, Service, Stage, Uid};
use futures::future::OptionFuture;
use k8s_openapi::api::core::v1 as core;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};

use super::{
    condition_queue::ConditionQueue,
    views::{FINALIZER, ServiceView},
};
use crate::context::Context;

const MAX_IN_FLIGHT: usize = 8;
/// The watch shows a patch long before this. If it does not, the patch was undone.
const WATCH_LAG: Duration = Duration::from_secs(10);
/// How long a patch waits when its Service has changed since the engine judged it.
const OUTDATED_WAIT: Duration = Duration::from_secs(1);
const RETRIES: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_mins(1));
/// Failures in a row that users are not troubled with.
const QUIET_FAILURES: u32 = 2;

/// One write to a Service.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ServicePatch {
    AddFinalizer,
    SetIngress(Vec<IpAddr>),
    RemoveFinalizer,
}

/// A patch that keeps failing.
pub(super) struct PatchFailure {
    pub(super) service: Arc<Service>,
    pub(super) message: String,
}

pub(super) struct Patches {
    client: Client,
    is_dry_run: bool,
    services: Index<ServiceView>,
    wanted: HashMap<Uid, Wanted>,
    in_flight: HashSet<Uid>,
    sending: JoinSet<(Uid, ServicePatch, kube::Result<()>)>,
    /// `None` in a dry run, where conditions would drown the changes that matter.
    conditions: Option<ConditionQueue>,
}

struct Wanted {
    service: Arc<Service>,
    /// What the engine has said. The patch is worked out from it and from the Service as it is when its turn comes.
    progress: Progress,
    patch: ServicePatch,
    due: Instant,
    failures: u32,
}

impl ServicePatch {
    /// What is to be written to a Service that is now `current`.
    pub(super) fn needed(current: &Service, progress: &Progress) -> Option<Self> {
        let set = |addresses: &[IpAddr]| addresses.iter().copied().collect::<BTreeSet<_>>();
        match (current.stage, progress) {
            (Stage::NeedsFinalizer, _) => Some(Self::AddFinalizer),
            (Stage::Active, Progress::Served(addresses)) if set(addresses) != set(&current.published) => {
                Some(Self::SetIngress(addresses.clone()))
            }
            (Stage::Deleting, Progress::Cleared) => Some(Self::RemoveFinalizer),
            _ => None,
        }
    }

    /// The UID makes the patch fail on another Service of the same name. The version keeps the finalizer on one that has turned
    /// back into a load balancer unseen, since Azure resources would then be made for a Service without one.
    fn body(&self, entry: &Entry<ServiceView>, conditions: Vec<Value>) -> Value {
        let uid = &entry.view.uid;
        let mut body = match self {
            Self::AddFinalizer => json!({"metadata": {"uid": uid, "finalizers": [FINALIZER]}}),
            Self::SetIngress(addresses) => {
                let ingress: Vec<_> = addresses.iter().map(|address| json!({"ip": address})).collect();
                json!({"metadata": {"uid": uid}, "status": {"loadBalancer": {"ingress": ingress}}})
            }
            Self::RemoveFinalizer => {
                let mut body = json!({
                    "metadata": {"uid": uid, "resourceVersion": entry.version, "$deleteFromPrimitiveList/finalizers": [FINALIZER]},
                });
                // The status of a Service with a class is another controller's.
                if !entry.view.has_class {
                    body["status"] = json!({"loadBalancer": {"ingress": null}});
                }
                body
            }
        };
        if !conditions.is_empty() {
            body["status"]["conditions"] = conditions.into();
        }
        body
    }
}

impl Patches {
    pub(super) async fn new(context: &Context, services: Index<ServiceView>) -> Self {
        let client = context.clients.controller("service-controller");
        let is_dry_run = context.clients.is_dry_run();
        let mut conditions = None;
        if !is_dry_run {
            conditions = Some(ConditionQueue::new(client.clone(), services.clone()).await);
        }
        Self {
            services,
            client,
            is_dry_run,
            conditions,
            wanted: HashMap::new(),
            in_flight: HashSet::new(),
            sending: JoinSet::new(),
        }
    }

    pub(super) fn update(&mut self, result: &ReconcileResult) {
        if let Some(conditions) = &mut self.conditions {
            conditions.update(result);
        }
        for status in &result.changed {
            let uid = &status.service.uid;
            let before = self.wanted.remove(uid);
            let Some(patch) =
                self.current(&status.service).and_then(|(current, _)| ServicePatch::needed(&current, &status.progress))
            else {
                continue;
            };
            let (due, failures) = match before.filter(|before| before.patch == patch) {
                Some(before) => (before.due, before.failures),
                None => (Instant::now(), 0),
            };
            let wanted = Wanted {
                service: Arc::clone(&status.service),
                progress: status.progress.clone(),
                patch,
                due,
                failures,
            };
            self.wanted.insert(uid.clone(), wanted);
        }
        for uid in &result.removed {
            self.wanted.remove(uid);
        }
    }

    /// The Service as the watch shows it now.
    fn current(&self, known: &Service) -> Option<(Arc<Service>, Entry<ServiceView>)> {
        let entry = self.services.entry(&known.key())?;
        let service = entry.view.service.clone().filter(|service| service.uid == known.uid)?;
        Some((service, entry))
    }

    /// Sends patches, until one has failed often enough to be reported. It loses nothing if it is cancelled.
    pub(super) async fn send(&mut self) -> PatchFailure {
        loop {
            let next = self.next_due();
            let is_idle = self.in_flight.is_empty() && next.as_ref().is_none_or(|(due, _)| *due > Instant::now());
            tokio::select! {
                Some(Ok((uid, patch, outcome))) = self.sending.join_next() => {
                    if let Some(failure) = self.sent(&uid, &patch, outcome) {
                        return failure;
                    }
                }
                uid = when_due(next) => self.begin(&uid),
                Some(()) = OptionFuture::from(self.conditions.as_mut().map(|queue| queue.run(is_idle))) => {}
            }
        }
    }

    fn next_due(&self) -> Option<(Instant, Uid)> {
        if self.in_flight.len() >= MAX_IN_FLIGHT {
            return None;
        }
        let waiting = self.wanted.values().filter(|wanted| !self.in_flight.contains(&wanted.service.uid));
        let next = waiting.min_by_key(|wanted| (wanted.due, wanted.service.created))?;
        Some((next.due, next.service.uid.clone()))
    }

    /// A patch that no longer fits its Service waits: the engine's next status replaces it, unless the Service turns back.
    fn begin(&mut self, uid: &Uid) {
        let Some(wanted) = self.wanted.get(uid) else { return };
        let Some((current, entry)) = self.current(&wanted.service) else {
            self.wanted.remove(uid);
            return;
        };
        let is_needed = ServicePatch::needed(&current, &wanted.progress).as_ref() == Some(&wanted.patch);
        let Some(wanted) = self.wanted.get_mut(uid) else { return };
        if !is_needed {
            wanted.due = Instant::now() + OUTDATED_WAIT;
            return;
        }
        let api = Api::<core::Service>::namespaced(self.client.clone(), &current.namespace);
        let patch = wanted.patch.clone();
        let conditions = match (&patch, &self.conditions) {
            (ServicePatch::RemoveFinalizer, _) => entry.view.conditions.removal_entries(),
            (_, Some(queue)) => queue.patch_entries(&entry.view),
            (_, None) => Vec::new(),
        };
        let mut body = patch.body(&entry, conditions);
        // A dry run's finalizer never arrives, so the addresses that would follow it are shown in the same patch.
        if self.is_dry_run
            && patch == ServicePatch::AddFinalizer
            && let Progress::Served(addresses) = &wanted.progress
            && *addresses != current.published
        {
            body["status"] = ServicePatch::SetIngress(addresses.clone()).body(&entry, Vec::new())["status"].take();
        }
        self.in_flight.insert(uid.clone());
        self.sending.spawn(async move {
            let outcome = api.patch_status(&current.name, &PatchParams::default(), &Patch::Strategic(body)).await;
            (current.uid.clone(), patch, outcome.map(drop))
        });
    }

    fn sent(&mut self, uid: &Uid, patch: &ServicePatch, outcome: kube::Result<()>) -> Option<PatchFailure> {
        self.in_flight.remove(uid);
        let wanted = self.wanted.get_mut(uid).filter(|wanted| wanted.patch == *patch)?;
        let Some(error) = outcome.err().filter(|error| status_of(error) != Some(404)) else {
            wanted.due = Instant::now() + WATCH_LAG;
            return None;
        };
        wanted.failures += 1;
        wanted.due = Instant::now() + RETRIES.delay(wanted.failures);
        (wanted.failures > QUIET_FAILURES).then(|| PatchFailure {
            service: Arc::clone(&wanted.service),
            message: format!("cannot update its finalizer or status: {}", describe(&error)),
        })
    }
}

async fn when_due(next: Option<(Instant, Uid)>) -> Uid {
    let Some((due, uid)) = next else { return pending().await };
    if due > Instant::now() {
        sleep_until(due).await;
    }
    uid
}

//! Finalizers and statuses. Both go through `services/status`, which is all that the `service-controller` account may write.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use azure_ccm_backoff::Backoff;
use azure_ccm_component::{
    clients::{describe, status_of},
    watch::Index,
};
use azure_ccm_lb::{Report, Service, Stage, Standing, Uid};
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
    progress::Progress,
    views::{FINALIZER, ServiceView},
};
use crate::context::Context;

const AT_ONCE: usize = 8;
/// The watch shows a patch long before this. If it does not, the patch was undone.
const ECHO: Duration = Duration::from_secs(10);
const OUTDATED: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Change {
    Guard,
    Publish(Vec<IpAddr>),
    Release,
}

struct Wanted {
    service: Arc<Service>,
    change: Change,
    due: Instant,
    failures: u32,
}

pub(super) struct Patches {
    client: Client,
    services: Index<ServiceView>,
    wanted: HashMap<Uid, Wanted>,
    in_flight: BTreeSet<Uid>,
    sending: JoinSet<(Uid, Change, kube::Result<()>)>,
}

impl Patches {
    pub(super) fn new(context: &Context, services: Index<ServiceView>) -> Self {
        Self {
            services,
            client: context.clients.controller("service-controller"),
            wanted: HashMap::new(),
            in_flight: BTreeSet::new(),
            sending: JoinSet::new(),
        }
    }

    pub(super) fn want(&mut self, reports: &[Report]) {
        let mut before = std::mem::take(&mut self.wanted);
        for report in reports {
            let Some((service, _)) = self.current(&report.service) else { continue };
            let Some(change) = change(&service, report) else { continue };
            let same = before.remove(&service.uid).filter(|wanted| wanted.change == change);
            self.wanted.insert(
                service.uid.clone(),
                same.unwrap_or_else(|| Wanted { service, change, due: Instant::now(), failures: 0 }),
            );
        }
    }

    fn current(&self, known: &Service) -> Option<(Arc<Service>, Box<str>)> {
        let entry = self.services.entry(&known.key())?;
        Some((entry.view.service.clone().filter(|service| service.uid == known.uid)?, entry.version))
    }

    /// Sends patches for as long as it runs. It loses nothing if it is cancelled.
    pub(super) async fn send(&mut self, progress: &mut Progress) {
        loop {
            let waiting = self.wanted.values().filter(|wanted| !self.in_flight.contains(&wanted.service.uid));
            let next = waiting
                .min_by_key(|wanted| (wanted.due, wanted.service.created))
                .filter(|_| self.in_flight.len() < AT_ONCE);
            tokio::select! {
                            Some(Ok((uid, change, outcome))) = self.sending.join_next() => self.sent(&uid, &change, outcome, progress),
                            Some(service) = async { let wanted = next?; sleep_until(wanted.due).await; Some(Arc::clone(&wanted.service)) } => self.begin(service),
                            else => std::future::pending().await,
            }
        }
    }

    /// A patch that was wanted at another stage waits: the next report replaces it, unless the Service turns back.
    fn begin(&mut self, service: Arc<Service>) {
        let current = self.current(&service).filter(|(current, _)| current.stage == service.stage);
        let Some(wanted) = self.wanted.get_mut(&service.uid) else { return };
        let Some((_, version)) = current else { return wanted.due = Instant::now() + OUTDATED };
        self.in_flight.insert(service.uid.clone());
        self.sending.spawn(patch(self.client.clone(), service, version, wanted.change.clone()));
    }

    fn sent(&mut self, uid: &Uid, change: &Change, outcome: kube::Result<()>, progress: &mut Progress) {
        self.in_flight.remove(uid);
        let Some(wanted) = self.wanted.get_mut(uid).filter(|wanted| wanted.change == *change) else { return };
        match outcome {
            Err(error) if status_of(&error) != Some(404) => {
                wanted.failures += 1;
                wanted.due = Instant::now()
                    + Backoff::new(Duration::from_millis(250), Duration::from_mins(1)).delay(wanted.failures);
                if wanted.failures > 2 {
                    progress
                        .warn(&wanted.service, &format!("cannot update its finalizer or status: {}", describe(&error)));
                }
            }
            _ => wanted.due = Instant::now() + ECHO,
        }
    }
}

pub(super) fn change(current: &Service, report: &Report) -> Option<Change> {
    let set = |addresses: &[IpAddr]| addresses.iter().copied().collect::<BTreeSet<_>>();
    match (current.stage, &report.standing) {
        (Stage::Unguarded, _) => Some(Change::Guard),
        (Stage::Wanted, Standing::Served(addresses)) if set(addresses) != set(&current.published) => {
            Some(Change::Publish(addresses.clone()))
        }
        (Stage::Leaving, Standing::Cleared) => Some(Change::Release),
        _ => None,
    }
}

/// The UID makes the patch fail on another Service of the same name. The version keeps the finalizer on one that has turned
/// back into a load balancer unseen: what is then made for it would have no guard.
fn body(uid: &str, version: &str, change: &Change) -> Value {
    match change {
        Change::Guard => json!({"metadata": {"uid": uid, "finalizers": [FINALIZER]}}),
        Change::Publish(addresses) => {
            let ingress: Vec<_> = addresses.iter().map(|address| json!({"ip": address})).collect();
            json!({"metadata": {"uid": uid}, "status": {"loadBalancer": {"ingress": ingress}}})
        }
        Change::Release => json!({
            "metadata": {"uid": uid, "resourceVersion": version, "$deleteFromPrimitiveList/finalizers": [FINALIZER]},
            "status": {"loadBalancer": {"ingress": null}},
        }),
    }
}

async fn patch(
    client: Client,
    service: Arc<Service>,
    version: Box<str>,
    change: Change,
) -> (Uid, Change, kube::Result<()>) {
    let api = Api::<core::Service>::namespaced(client, &service.namespace);
    let outcome = api
        .patch_status(&service.name, &PatchParams::default(), &Patch::Strategic(body(&service.uid, &version, &change)))
        .await;
    (service.uid.clone(), change, outcome.map(drop))
}

//! The labels of namespaces, for `serviceNamespaceSelector`. They are fetched, not watched: upstream needs only `get`.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use azure_ccm_component::clients::describe;
use azure_ccm_lb::{Service, Stage};
use k8s_openapi::api::core::v1::Namespace;
use kube::Api;
use tokio::time::{Instant, sleep_until};

use crate::context::Context;

const LIFETIME: Duration = Duration::from_mins(5);
const RETRY: Duration = Duration::from_secs(10);

type Labels = Result<BTreeMap<String, String>, String>;

pub(super) struct Namespaces {
    /// `None` if no selector needs them.
    api: Option<Api<Namespace>>,
    /// With when each is to be fetched.
    known: HashMap<String, (Instant, Option<Labels>)>,
    fetching: tokio::task::JoinSet<(String, Labels)>,
}

impl Namespaces {
    pub(super) fn new(context: &Context, are_needed: bool) -> Self {
        let api = are_needed.then(|| Api::all(context.clients.controller("azure-cloud-provider")));
        Self { api, known: HashMap::new(), fetching: Default::default() }
    }

    /// Gives Services their namespaces' labels, and puts them in a fixed order. One whose labels are on their way waits.
    pub(super) fn label(&mut self, mut services: Vec<Arc<Service>>) -> Vec<Arc<Service>> {
        services.sort_by(|a, b| a.uid.cmp(&b.uid));
        if self.api.is_some() {
            self.known.retain(|name, _| services.iter().any(|service| service.namespace == *name));
            for service in services.iter_mut().filter(|service| service.stage == Stage::Wanted).map(Arc::make_mut) {
                let (_, labels) = self.known.entry(service.namespace.clone()).or_insert_with(|| (Instant::now(), None));
                service.namespace_labels = labels.clone();
                service.stage = if labels.is_some() { Stage::Wanted } else { Stage::Unguarded };
            }
        }
        services
    }

    /// Ends when a namespace has been fetched. It loses nothing if it is cancelled.
    pub(super) async fn look_up(&mut self) {
        if self.fetching.is_empty() {
            let next = self.known.iter().min_by_key(|(_, (due, _))| *due).map(|(name, (due, _))| (name.clone(), *due));
            let Some((api, (name, due))) = self.api.clone().zip(next) else { return std::future::pending().await };
            sleep_until(due).await;
            self.fetching.spawn(async move {
                let labels = api
                    .get(&name)
                    .await
                    .map(|found| found.metadata.labels.unwrap_or_default())
                    .map_err(|error| describe(&error));
                (name, labels)
            });
        }
        let Some(Ok((name, fetched))) = self.fetching.join_next().await else { return };
        if let Some((due, labels)) = self.known.get_mut(&name) {
            *due = Instant::now() + if fetched.is_ok() { LIFETIME } else { RETRY };
            if fetched.is_ok() || !matches!(labels, Some(Ok(_))) {
                *labels = Some(fetched);
            }
        }
    }
}

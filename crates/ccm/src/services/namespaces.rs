//! The labels of namespaces, for `serviceNamespaceSelector`. They are fetched, not watched: upstream needs only `get`.

use std::{
    collections::{BTreeMap, HashMap},
    future::pending,
    sync::Arc,
    time::Duration,
};

use azure_ccm_component::clients::describe;
use azure_ccm_lb::{Service, Stage};
use k8s_openapi::api::core::v1::Namespace;
use kube::Api;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};

use crate::context::Context;

const LIFETIME: Duration = Duration::from_mins(5);
const RETRY: Duration = Duration::from_secs(10);

/// The labels, or why they cannot be read.
type Labels = Result<BTreeMap<String, String>, String>;

pub(super) struct Namespaces {
    /// `None` if no selector needs namespaces.
    api: Option<Api<Namespace>>,
    known: HashMap<String, Known>,
    fetching: JoinSet<(String, Labels)>,
}

struct Known {
    fetch_at: Instant,
    /// `None` until the first answer.
    labels: Option<Labels>,
}

impl Namespaces {
    pub(super) fn new(context: &Context, are_needed: bool) -> Self {
        let api = are_needed.then(|| Api::all(context.clients.controller("azure-cloud-provider")));
        Self { api, known: HashMap::new(), fetching: JoinSet::new() }
    }

    /// Gives a Service its namespace's labels. Until those have been fetched, the Service has the stage
    /// `NeedsNamespace`, so that nothing is made for it.
    pub(super) fn label(&mut self, mut service: Arc<Service>) -> Arc<Service> {
        if self.api.is_none() || service.stage != Stage::Active {
            return service;
        }
        let unfetched = || Known { fetch_at: Instant::now(), labels: None };
        let known = self.known.entry(service.namespace.clone()).or_insert_with(unfetched);
        let labelled = Arc::make_mut(&mut service);
        labelled.namespace_labels.clone_from(&known.labels);
        if known.labels.is_none() {
            labelled.stage = Stage::NeedsNamespace;
        }
        service
    }

    pub(super) fn forget(&mut self, namespace: &str) {
        self.known.remove(namespace);
    }

    /// Whether there has been an answer about each namespace.
    pub(super) fn are_all_fetched(&self) -> bool {
        self.known.values().all(|known| known.labels.is_some())
    }

    pub(super) fn first_error(&self) -> Option<&String> {
        self.known.values().find_map(|known| known.labels.as_ref()?.as_ref().err())
    }

    /// Waits until a namespace has been fetched, and gives its name. It loses nothing if it is cancelled.
    pub(super) async fn look_up(&mut self) -> String {
        if self.fetching.is_empty() {
            let next = self.known.iter().min_by_key(|(_, known)| known.fetch_at);
            let Some((api, (name, known))) = self.api.clone().zip(next) else { return pending().await };
            sleep_until(known.fetch_at).await;
            self.fetching.spawn(fetch(api, name.clone()));
        }
        let Some(Ok((name, fetched))) = self.fetching.join_next().await else { return pending().await };
        if let Some(known) = self.known.get_mut(&name) {
            known.fetch_at = Instant::now() + if fetched.is_ok() { LIFETIME } else { RETRY };
            // Labels that were read once outlast an error.
            if fetched.is_ok() || !matches!(known.labels, Some(Ok(_))) {
                known.labels = Some(fetched);
            }
        }
        name
    }
}

async fn fetch(api: Api<Namespace>, name: String) -> (String, Labels) {
    let labels = match api.get(&name).await {
        Ok(namespace) => Ok(namespace.metadata.labels.unwrap_or_default()),
        Err(error) => Err(describe(&error)),
    };
    (name, labels)
}

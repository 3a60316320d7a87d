//! Hands each change of a Service or an EndpointSlice to the engine.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use azure_ccm_component::watch::{Index, ObjectKey};
use azure_ccm_lb::{Engine, Service, Settings, Stage};

use super::{
    namespaces::Namespaces,
    views::{ServiceView, SliceView},
};
use crate::context::Context;

pub(super) struct Feed {
    services: Index<ServiceView>,
    slices: Option<Index<SliceView>>,
    namespaces: Namespaces,
    is_dry_run: bool,
    /// The Services that the engine has been given, as the watch showed them.
    given: HashMap<ObjectKey, Arc<Service>>,
    has_had_services: bool,
    /// The Service that each slice belongs to, and the slices of each Service.
    service_of_slice: HashMap<ObjectKey, ObjectKey>,
    slices_of_service: HashMap<ObjectKey, HashSet<ObjectKey>>,
}

impl Feed {
    pub(super) fn new(
        context: &Context,
        settings: &Settings,
        services: Index<ServiceView>,
        slices: Option<Index<SliceView>>,
    ) -> Self {
        Self {
            services,
            slices,
            namespaces: Namespaces::new(context, settings.selects_namespaces()),
            is_dry_run: context.clients.is_dry_run(),
            given: HashMap::new(),
            has_had_services: false,
            service_of_slice: HashMap::new(),
            slices_of_service: HashMap::new(),
        }
    }

    pub(super) fn has_had_services(&self) -> bool {
        self.has_had_services
    }

    pub(super) fn namespaces(&self) -> &Namespaces {
        &self.namespaces
    }

    pub(super) fn services_changed(&mut self, keys: HashSet<ObjectKey>, engine: &mut Engine) {
        for key in keys {
            let view = self.services.get(&key);
            let now = view.as_ref().and_then(|view| view.service.clone());
            let before = self.given.remove(&key);
            if let Some(before) = before.filter(|before| now.as_ref().is_none_or(|now| now.uid != before.uid)) {
                let is_still_there = view.is_some_and(|view| view.uid == before.uid);
                if is_still_there || self.services.was_deleted(before.uid.as_str()) {
                    engine.delete_service(&before.uid);
                } else {
                    engine.forget_service(&before.uid);
                }
            }
            if let Some(service) = now {
                self.given.insert(key.clone(), Arc::clone(&service));
                self.has_had_services = true;
                self.give(service, engine);
                self.give_endpoints(&key, engine);
            }
        }
    }

    fn give(&mut self, mut service: Arc<Service>, engine: &mut Engine) {
        // No finalizer is added in a dry run, and what would follow it is to be shown all the same.
        if self.is_dry_run && service.stage == Stage::NeedsFinalizer {
            Arc::make_mut(&mut service).stage = Stage::Active;
        }
        engine.apply_service(self.namespaces.label(service));
    }

    /// Waits until the labels of a namespace have been fetched, and gives its name. It loses nothing if it is cancelled.
    pub(super) async fn look_up_namespace(&mut self) -> String {
        self.namespaces.look_up().await
    }

    pub(super) fn namespace_changed(&mut self, namespace: &str, engine: &mut Engine) {
        let services: Vec<_> = self.given.values().filter(|service| service.namespace == namespace).cloned().collect();
        if services.is_empty() {
            self.namespaces.forget(namespace);
        }
        for service in services {
            self.give(service, engine);
        }
    }

    pub(super) fn slices_changed(&mut self, keys: HashSet<ObjectKey>, engine: &mut Engine) {
        let Some(slices) = &self.slices else { return };
        let mut changed_services = HashSet::new();
        for key in keys {
            if let Some(service) = self.service_of_slice.remove(&key) {
                let remaining = self.slices_of_service.entry(service.clone()).or_default();
                remaining.remove(&key);
                if remaining.is_empty() {
                    self.slices_of_service.remove(&service);
                }
                changed_services.insert(service);
            }
            if let Some(slice) = slices.get(&key) {
                self.slices_of_service.entry(slice.service.clone()).or_default().insert(key.clone());
                self.service_of_slice.insert(key, slice.service.clone());
                changed_services.insert(slice.service.clone());
            }
        }
        for service in &changed_services {
            self.give_endpoints(service, engine);
        }
    }

    fn give_endpoints(&self, key: &ObjectKey, engine: &mut Engine) {
        let Some(slices) = &self.slices else { return };
        if self.given.get(key).is_none_or(|service| service.health_check_port.is_none()) {
            return;
        }
        let mut nodes = BTreeSet::new();
        let mut ready_nodes = BTreeSet::new();
        for slice in self.slices_of_service.get(key).into_iter().flatten().filter_map(|slice| slices.get(slice)) {
            nodes.extend(slice.nodes.iter().cloned());
            ready_nodes.extend(slice.ready_nodes.iter().cloned());
        }
        engine.set_endpoints(key, nodes);
        engine.set_ready_endpoints(key, ready_nodes);
    }
}

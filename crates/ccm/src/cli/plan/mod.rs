//! `plan`: all that the controllers would do now. This file gathers that, and `report` prints it.

mod report;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use azure_ccm_arm::{Call, Change, DryRun, Kind, Name, Priority, ResourceId};
use azure_ccm_component::{
    flags::given,
    node::{NodeView, UNINITIALIZED},
    watch::snapshot,
};
use azure_ccm_config::LoadBalancerSku;
use azure_ccm_lb::{Progress, ServiceStatus};
use serde::de::IgnoredAny;
use serde_json::Value;

use self::report::{Action, Entry, Plan, Resource};
use super::{
    Output, Session,
    current::written_for,
    diff,
    printer::{self, progress},
};
use crate::{
    context::Context,
    flags::Controller,
    nodes::{LifecycleAction, planned_actions},
    routes,
    services::{self, DryRunResult, ServicePatch, is_shortfall, ready_endpoints},
};

const FIRST_READ_TIMEOUT: Duration = Duration::from_secs(30);

/// For the name prefix of each Service, its `namespace/name`.
type ServicesByPrefix = BTreeMap<Name, String>;

pub(super) async fn run(session: &Session) -> Result<u8, String> {
    let mut plan = Plan::default();
    let mut services = ServicesByPrefix::new();
    match plan.gather(session).await {
        Ok(found) => services = found,
        Err(why) => {
            plan.errors.insert(why);
        }
    }
    for (id, error) in session.dry_run.unread() {
        plan.errors.insert(format!("cannot read {id}: {error}"));
    }
    for (id, change) in session.dry_run.changes() {
        plan.resources.push(resource(id, &change, &services));
    }
    match session.output {
        Output::Text => plan.print(),
        Output::Json => printer::json(&plan),
    }
    Ok(plan.exit_status())
}

fn resource(id: ResourceId, change: &Change, services: &ServicesByPrefix) -> Resource {
    let (action, mut fields) = match (&change.before, &change.after) {
        (_, None) => (Action::Delete, Vec::new()),
        (None, Some(after)) => (Action::Create, diff::fields(&Value::Null, after)),
        (Some(before), Some(after)) => (Action::Change, diff::fields(before, after)),
    };
    for field in &mut fields {
        let Some(child) = &field.child else { continue };
        let owner = services.iter().find(|(prefix, _)| child.starts_with(prefix.as_str()));
        field.service = owner.map(|(_, key)| key.clone());
    }
    let mut causes = BTreeSet::new();
    for cause in &change.causes {
        if cause.objects.is_empty() {
            causes.insert(cause.action.clone());
        }
        causes.extend(cause.objects.iter().map(ToString::to_string));
    }
    Resource { id, action, causes, fields }
}

/// A cluster that is wrongly named, or cannot be reached, must not pass for one that needs nothing.
async fn require_readable_group(context: &Context) -> Result<(), String> {
    let sets = context.machines.own_group.collection(Kind::VirtualMachineScaleSet);
    let call = Call::new(Priority::Normal).timeout(FIRST_READ_TIMEOUT);
    match context.azure.get::<IgnoredAny>(&sets, &call).await {
        Ok(_) => Ok(()),
        Err(error) => Err(format!("cannot read {sets}: {error}")),
    }
}

impl Plan {
    async fn gather(&mut self, session: &Session) -> Result<ServicesByPrefix, String> {
        let context = &session.context;
        let flags = &context.flags;
        let selector = given(&flags.node_filter_requirements);
        let index = snapshot::<NodeView>(&context.clients, selector).await?;
        let mut nodes = index.all();
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        progress("Reading Azure");
        require_readable_group(context).await?;

        if flags.runs(Controller::Node) {
            for node in nodes.iter().filter(|node| node.has_taint(UNINITIALIZED)) {
                self.objects.push(Entry::node(&node.name, "initialise", "it is new"));
            }
        }
        let mut deleted = BTreeSet::new();
        if flags.runs(Controller::Lifecycle) {
            progress("Asking about Nodes that are NotReady");
            deleted = self.add_lifecycle_actions(planned_actions(context, &nodes).await);
        }
        if flags.runs(Controller::Ipam) || flags.runs(Controller::Route) {
            // These two controllers see every Node, whatever the filter says.
            if selector.is_some() {
                nodes = snapshot::<NodeView>(&context.clients, None).await?.all();
            }
            self.add_pod_network(context, nodes, &deleted).await?;
        }
        if !flags.runs(Controller::Service) || context.config.load_balancer.sku == LoadBalancerSku::Basic {
            return Ok(ServicesByPrefix::new());
        }
        progress("Planning load balancers");
        let result = services::dry_run(context, index, &deleted).await?;
        self.add_services(&result, &session.dry_run.changes());
        self.add_missing_endpoints(context, &result.statuses).await;
        Ok(result.statuses.iter().map(|status| (status.service.name_prefix(), status.service.key())).collect())
    }

    /// Returns the names of the Nodes that would be deleted.
    fn add_lifecycle_actions(&mut self, actions: Vec<(Arc<str>, LifecycleAction)>) -> BTreeSet<Arc<str>> {
        let mut deleted = BTreeSet::new();
        for (name, action) in actions {
            match action {
                LifecycleAction::Nothing => {}
                LifecycleAction::Delete(proof) => {
                    self.objects.push(Entry::node(&name, Entry::DELETE, proof));
                    deleted.insert(name);
                }
                LifecycleAction::Taint(why) => self.objects.push(Entry::node(&name, "taint", why)),
                LifecycleAction::RemoveTaints => {
                    self.objects.push(Entry::node(&name, "lift the shutdown taints", "it is Ready"));
                }
                LifecycleAction::Keep(why) => self.warnings.push(Entry::node(&name, "kept", why)),
                LifecycleAction::Unknown(why) => {
                    self.errors.insert(format!("cannot read the VM of node {name}: {why}"));
                }
            }
        }
        deleted
    }

    async fn add_pod_network(
        &mut self,
        context: &Context,
        nodes: Vec<Arc<NodeView>>,
        deleted: &BTreeSet<Arc<str>>,
    ) -> Result<(), String> {
        let (going, staying): (Vec<_>, Vec<_>) = nodes.into_iter().partition(|node| deleted.contains(&node.name));
        if context.flags.runs(Controller::Ipam) {
            for node in staying.iter().filter(|node| node.pod_cidrs.is_empty() && !node.deleting) {
                self.objects.push(Entry::node(&node.name, "give a pod range", "it has none"));
                if context.flags.runs(Controller::Route) {
                    self.objects.push(Entry::node(&node.name, "add a route", "it is to get a pod range"));
                }
            }
        }
        if context.flags.runs(Controller::Route) {
            progress("Planning routes");
            let planned = routes::dry_run(context, &staying, &going).await;
            for unrouted in planned.map_err(|error| format!("cannot plan the routes: {error}"))? {
                self.warnings.push(Entry::node(&unrouted.node, "unrouted", unrouted.reason));
            }
        }
        Ok(())
    }

    fn add_services(&mut self, result: &DryRunResult, changes: &BTreeMap<ResourceId, Change>) {
        self.objects.extend(result.patches.iter().map(|(key, patch)| patch_entry(key, patch)));
        for failed in &result.node_failures {
            self.warnings.push(Entry::node(&failed.node, "not in its pools", &failed.failure));
        }
        if let Some(mismatch) = &result.identity_mismatch {
            self.errors.insert(mismatch.to_string());
            return;
        }
        for status in &result.statuses {
            self.add_status(status);
            // The plan takes it that Azure accepts each write, and the running controller manager may know better.
            let key = status.service.key();
            if let Some(reported) = result.conditions.get(&key).and_then(|conditions| conditions.degraded())
                && status.failure.is_none()
                && !status.warnings.iter().any(|warning| warning.reason() == reported.reason)
                && written_for(changes, &key).next().is_some()
            {
                self.add_degraded(&key, "failing", &reported.message);
            }
        }
        self.orphans = result.orphans.iter().map(|orphan| orphan.id.clone()).collect();
        self.orphans.dedup();
    }

    /// A Service may well be scaled to zero, so this is no reason for status 2.
    async fn add_missing_endpoints(&mut self, context: &Context, statuses: &[ServiceStatus]) {
        let services = statuses.iter().map(|status| &*status.service);
        let local: Vec<_> = services.filter(|service| ready_endpoints::needs_endpoints(service)).collect();
        match ready_endpoints::ready_nodes(context, &local).await {
            Ok(ready) => {
                for (key, _) in ready.iter().filter(|(_, nodes)| nodes.is_empty()) {
                    self.warnings.push(Entry::service(key, "without a ready endpoint", ready_endpoints::NONE_READY));
                }
            }
            Err(why) => {
                for service in local {
                    self.warnings.push(Entry::service(&service.key(), "not checked for endpoints", &why));
                }
            }
        }
    }

    fn add_status(&mut self, status: &ServiceStatus) {
        let key = status.service.key();
        for warning in &status.warnings {
            if is_shortfall(warning) {
                self.add_degraded(&key, "warned", warning);
            } else {
                self.warnings.push(Entry::service(&key, "warned", warning));
            }
        }
        let why = match &status.failure {
            Some(failure) if status.is_frozen() => {
                self.add_degraded(&key, "frozen", failure);
                return;
            }
            Some(failure) => &failure.message,
            None if status.progress == Progress::Pending => {
                "something that it needs is being written, or cannot be read"
            }
            None => return,
        };
        self.errors.insert(format!("cannot plan service {key} to its end: {why}"));
    }
}

fn patch_entry(key: &str, patch: &ServicePatch) -> Entry {
    let shown = |address: &IpAddr| {
        if DryRun::is_stand_in(*address) { "an address that Azure chooses".into() } else { address.to_string() }
    };
    match patch {
        ServicePatch::AddFinalizer => Entry::service(key, "add the finalizer", "it is new"),
        ServicePatch::SetIngress(addresses) => {
            Entry::service(key, "publish", addresses.iter().map(shown).collect::<Vec<_>>().join(", "))
        }
        ServicePatch::RemoveFinalizer => Entry::service(key, "remove the finalizer", "nothing of its would be left"),
    }
}

//! `plan`: all that the controllers would do now.

use std::{collections::BTreeSet, sync::Arc};

use azure_ccm_arm::{Change, DryRun, ResourceId};
use azure_ccm_component::{
    flags::given,
    node::{NodeView, UNINITIALIZED},
    watch::snapshot,
};
use azure_ccm_config::LoadBalancerSku;
use azure_ccm_lb::{NodeFailure, Orphan, Progress, ServiceStatus};
use serde::Serialize;
use serde_json::Value;

use super::{
    Output, Session,
    diff::{self, Field, show},
    printer::{self, Tone, progress, say, short},
};
use crate::{
    flags::Controller,
    nodes::{LifecycleAction, planned_actions},
    routes,
    services::{self, DryRunResult, ServicePatch},
};

#[derive(Default, Serialize)]
struct Plan {
    resources: Vec<Resource>,
    /// Writes to Nodes and Services.
    objects: Vec<Entry>,
    /// What would be left as it is, with a Warning.
    warnings: Vec<Entry>,
    orphans: Vec<ResourceId>,
    /// With any, the rest is incomplete.
    errors: BTreeSet<String>,
}

#[derive(Serialize)]
struct Resource {
    id: ResourceId,
    action: &'static str,
    causes: BTreeSet<String>,
    fields: Vec<Field>,
}

#[derive(Serialize)]
struct Entry {
    object: String,
    action: &'static str,
    reason: String,
}

fn entry(kind: &str, name: &str, action: &'static str, reason: impl ToString) -> Entry {
    Entry { object: format!("{kind} {name}"), action, reason: reason.to_string() }
}

pub(super) async fn run(session: &Session) -> Result<u8, String> {
    let mut plan = Plan::default();
    let reports = plan.gather(session).await.unwrap_or_else(|why| {
        plan.errors.insert(why);
        Vec::new()
    });
    plan.errors.extend(session.dry_run.unread().iter().map(|(id, error)| format!("cannot read {id}: {error}")));
    plan.resources =
        session.dry_run.changes().into_iter().map(|(id, change)| resource(id, &change, &reports)).collect();
    match session.output {
        Output::Text => plan.print(),
        Output::Json => printer::json(&plan),
    }
    Ok(if plan.errors.is_empty() { 2 * u8::from(plan.resources.len() + plan.objects.len() > 0) } else { 1 })
}

fn resource(id: ResourceId, change: &Change, reports: &[ServiceStatus]) -> Resource {
    let (action, mut fields) = match (&change.before, &change.after) {
        (_, None) => ("delete", Vec::new()),
        (before, Some(after)) => (
            if before.is_some() { "change" } else { "create" },
            diff::fields(before.as_ref().unwrap_or(&Value::Null), after),
        ),
    };
    let stems: Vec<_> = reports.iter().map(|report| (report.service.name_prefix(), &report.service)).collect();
    for field in &mut fields {
        let part = field.path.split_once('[').map(|(_, part)| azure_ccm_arm::Name::from(part)).unwrap_or_default();
        field.service =
            stems.iter().find(|(stem, _)| part.starts_with(stem.as_str())).map(|(_, service)| service.key());
    }
    let causes = change
        .causes
        .iter()
        .flat_map(|cause| match cause.objects.as_slice() {
            [] => vec![cause.action.clone()],
            objects => objects.iter().map(|object| object.to_string()).collect(),
        })
        .collect();
    Resource { id, action, causes, fields }
}

impl Plan {
    async fn gather(&mut self, session: &Session) -> Result<Vec<ServiceStatus>, String> {
        let (context, flags) = (&session.context, &session.context.flags);
        let selector = given(&flags.node_filter_requirements);
        let index = snapshot::<NodeView>(&context.clients, selector).await?;
        let mut nodes = index.all();
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        // A cluster that is wrongly named or cannot be reached must not pass for one that needs nothing.
        progress("Reading Azure");
        let call =
            azure_ccm_arm::Call::new(azure_ccm_arm::Priority::Normal).timeout(std::time::Duration::from_secs(30));
        let sets = context.machines.own_group.collection(azure_ccm_arm::Kind::VirtualMachineScaleSet);
        context
            .azure
            .get::<serde::de::IgnoredAny>(&sets, &call)
            .await
            .map_err(|error| format!("cannot read {sets}: {error}"))?;

        if flags.runs(Controller::Node) {
            self.objects.extend(
                nodes
                    .iter()
                    .filter(|node| node.has_taint(UNINITIALIZED))
                    .map(|node| entry("node", &node.name, "initialise", "it is new")),
            );
        }
        let mut deleted = BTreeSet::new();
        if flags.runs(Controller::Lifecycle) {
            progress("Asking about Nodes that are NotReady");
            deleted = self.add_lifecycle_actions(planned_actions(context, &nodes).await);
        }
        if flags.runs(Controller::Ipam) || flags.runs(Controller::Route) {
            let all =
                if selector.is_some() { snapshot::<NodeView>(&context.clients, None).await?.all() } else { nodes };
            let (going, all): (Vec<_>, Vec<_>) = all.into_iter().partition(|node| deleted.contains(&node.name));
            let unranged =
                all.iter().filter(|node| flags.runs(Controller::Ipam) && node.pod_cidrs.is_empty() && !node.deleting);
            self.objects.extend(unranged.map(|node| entry("node", &node.name, "give a pod range", "it has none")));
            if flags.runs(Controller::Route) {
                progress("Planning routes");
                let unrouted = routes::dry_run(context, &all, &going)
                    .await
                    .map_err(|error| format!("cannot plan the routes: {error}"))?;
                self.warnings.extend(
                    unrouted.into_iter().map(|unrouted| entry("node", &unrouted.node, "unrouted", unrouted.reason)),
                );
            }
        }
        if !flags.runs(Controller::Service) || context.config.load_balancer.sku == LoadBalancerSku::Basic {
            return Ok(Vec::new());
        }
        progress("Planning load balancers");
        Ok(self.take_services(services::dry_run(context, index, &deleted).await?))
    }

    /// Returns the names of the Nodes that would be deleted.
    fn add_lifecycle_actions(&mut self, actions: Vec<(Arc<str>, LifecycleAction)>) -> BTreeSet<Arc<str>> {
        let mut deleted = BTreeSet::new();
        for (name, action) in actions {
            match action {
                LifecycleAction::Nothing => {}
                LifecycleAction::Delete(proof) => {
                    self.objects.push(entry("node", &name, "delete", proof.to_string()));
                    deleted.insert(name);
                }
                LifecycleAction::Taint(why) => self.objects.push(entry("node", &name, "taint", why.to_string())),
                LifecycleAction::RemoveTaints => {
                    self.objects.push(entry("node", &name, "lift the shutdown taints", "it is Ready"));
                }
                LifecycleAction::Keep(why) => self.warnings.push(entry("node", &name, "kept", why.to_string())),
                LifecycleAction::Unknown(why) => {
                    self.errors.insert(format!("cannot read the VM of node {name}: {why}"));
                }
            }
        }
        deleted
    }

    fn take_services(
        &mut self,
        DryRunResult { statuses: reports, patches, node_failures, orphans }: DryRunResult,
    ) -> Vec<ServiceStatus> {
        let address = |address: std::net::IpAddr| {
            if DryRun::is_stand_in(address) { "an address that Azure chooses".into() } else { address.to_string() }
        };
        self.objects.extend(patches.into_iter().map(|(name, patch)| match patch {
            ServicePatch::AddFinalizer => entry("service", &name, "add the finalizer", "it is new"),
            ServicePatch::SetIngress(addresses) => {
                entry("service", &name, "publish", addresses.into_iter().map(address).collect::<Vec<_>>().join(", "))
            }
            ServicePatch::RemoveFinalizer => {
                entry("service", &name, "remove the finalizer", "nothing of its would be left")
            }
        }));
        self.warnings.extend(
            node_failures
                .into_iter()
                .map(|NodeFailure { node, failure, .. }| entry("node", &node, "not in its pools", failure)),
        );
        for report in &reports {
            let name = report.service.key();
            self.warnings.extend(report.warnings.iter().map(|notice| entry("service", &name, "warned", notice)));
            match &report.failure {
                Some(why) if report.is_frozen() => self.warnings.push(entry("service", &name, "frozen", why)),
                Some(why) => _ = self.errors.insert(format!("cannot plan service {name} to its end: {why}")),
                None if report.progress == Progress::Pending => _ = self.errors.insert(format!(
                    "cannot plan service {name} to its end: something that it needs is being written, or cannot be read"
                )),
                None => {}
            }
        }
        self.orphans = orphans.into_iter().map(|Orphan { id, .. }| id).collect();
        self.orphans.dedup();
        reports
    }

    fn print(&self) {
        for Resource { id, action, causes, fields } in &self.resources {
            let (tone, sign) = match *action {
                "create" => (Tone::Good, '+'),
                "delete" => (Tone::Bad, '-'),
                _ => (Tone::Notable, '~'),
            };
            say(
                tone,
                format!("{sign} {} ({})", short(id.as_str()), causes.iter().cloned().collect::<Vec<_>>().join("; ")),
            );
            for Field { path, before, after, service } in fields {
                let whose = service.as_ref().map(|service| format!("  # {service}")).unwrap_or_default();
                match (before, after) {
                    (Value::Null, _) => say(Tone::Good, format!("    + {path}: {}{whose}", show(after))),
                    (_, Value::Null) => say(Tone::Bad, format!("    - {path}: {}{whose}", show(before))),
                    _ => say(Tone::Notable, format!("    ~ {path}: {} -> {}{whose}", show(before), show(after))),
                }
            }
        }
        for Entry { object, action, reason } in &self.objects {
            let (tone, sign) = if *action == "delete" { (Tone::Bad, '-') } else { (Tone::Notable, '~') };
            say(tone, format!("{sign} {object}: {action}: {reason}"));
        }
        self.warnings.iter().for_each(|Entry { object, action, reason }| {
            say(Tone::Notable, format!("! {object} is {action}: {reason}"))
        });
        self.orphans.iter().for_each(|id| {
            say(
                Tone::Notable,
                format!("? {} looks like ours and matches no Service; it would be left alone", short(id.as_str())),
            )
        });
        self.errors.iter().for_each(|error| say(Tone::Bad, format!("error: {error}")));
        let count = |action| self.resources.iter().filter(|resource| resource.action == action).count();
        match self.resources.len() + self.objects.len() {
            _ if !self.errors.is_empty() => say(Tone::Bad, "This plan is incomplete."),
            0 => say(Tone::Good, "No changes."),
            _ => say(
                Tone::Plain,
                format!(
                    "Plan: in Azure, {} to create, {} to change, {} to delete; in Kubernetes, {} to write.",
                    count("create"),
                    count("change"),
                    count("delete"),
                    self.objects.len()
                ),
            ),
        }
    }
}

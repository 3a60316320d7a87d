//! `prune`: lists what Services have left behind in Azure, and with `--yes` deletes it.

use std::collections::BTreeSet;

use azure_ccm_config::LoadBalancerSku;
use azure_ccm_lb::{Engine, Orphan, OrphanGroup, OrphanKind};
use serde::Serialize;

use super::{
    FAILED, Output, Session,
    printer::{self, Tone, progress, say, short},
};
use crate::{context::Context, services};

/// There are five stages. More steps are needed for each load balancer that goes, and when someone else writes in between.
const MAX_STEPS: usize = 30;
const HAS_ORPHANS: u8 = 2;

#[derive(Serialize)]
struct Report {
    /// All that was found, deleted or not.
    services: Vec<OrphanGroup>,
    deleted: BTreeSet<Orphan>,
    errors: Vec<String>,
}

pub(super) async fn run(session: &Session, deletes: bool) -> Result<u8, String> {
    let context = &session.context;
    if context.config.load_balancer.sku == LoadBalancerSku::Basic {
        return Err("loadBalancerSku is basic, and Basic load balancers are never touched; upgrade to Standard".into());
    }
    progress("Reading Azure");
    let mut engine = services::engine_for_survey(context).await?;
    services::survey(context, &mut engine).await?;
    let mut report = Report { services: engine.prunable(), deleted: BTreeSet::new(), errors: Vec::new() };
    if deletes {
        progress("Deleting");
        let outcome = report.delete(context, &mut engine).await;
        report.errors.extend(outcome.err());
    }
    match session.output {
        Output::Text => report.print(deletes),
        Output::Json => printer::json(&report),
    }
    if !report.errors.is_empty() {
        return Ok(FAILED);
    }
    Ok(if report.remaining().next().is_some() { HAS_ORPHANS } else { 0 })
}

impl Report {
    fn remaining(&self) -> impl Iterator<Item = &Orphan> {
        self.services.iter().flat_map(|group| &group.orphans).filter(|orphan| !self.deleted.contains(orphan))
    }

    async fn delete(&mut self, context: &Context, engine: &mut Engine) -> Result<(), String> {
        let chosen = self.remaining().cloned().collect();
        for _ in 0..MAX_STEPS {
            let step = engine.prune(&chosen).await;
            self.deleted.extend(step.deleted);
            self.errors.extend(step.errors.iter().map(ToString::to_string));
            if step.is_finished || !self.errors.is_empty() {
                return Ok(());
            }
            services::survey(context, engine).await?;
        }
        Err("something else keeps writing these resources; try again later".into())
    }

    fn print(&self, deletes: bool) {
        for group in &self.services {
            say(Tone::Plain, heading(group));
            for orphan in &group.orphans {
                if self.deleted.contains(orphan) {
                    say(Tone::Good, format!("  deleted {}", describe(orphan)));
                } else if orphan.kind == OrphanKind::PublicIp {
                    say(Tone::Notable, format!("  {}, which costs money", describe(orphan)));
                } else {
                    say(Tone::Plain, format!("  {}", describe(orphan)));
                }
            }
        }
        let deleted = self.deleted.len();
        let summary = match self.remaining().count() {
            0 if deleted == 0 => "No orphans.".into(),
            0 => format!("Deleted: {deleted}."),
            left if !deletes => format!("Orphans: {left}. Nothing was deleted; --yes deletes them."),
            left if !self.errors.is_empty() => format!("Deleted: {deleted}. Left: {left}."),
            left => format!(
                "Deleted: {deleted}. Left: {left}, since something uses them, or Azure keeps the last frontend of a load balancer that must stay."
            ),
        };
        say(Tone::Plain, summary);
        printer::errors(&self.errors.join("\n"));
    }
}

fn heading(group: &OrphanGroup) -> String {
    let service = match (&group.service, &group.name_prefix) {
        (Some(service), _) => format!("Service {service}"),
        (None, Some(prefix)) => format!("The Service with the name prefix {prefix}"),
        (None, None) => "Unknown Services".into(),
    };
    let addresses: Vec<_> = group.addresses.iter().map(ToString::to_string).collect();
    if addresses.is_empty() {
        format!("{service} left:")
    } else {
        format!("{service}, at {}, left:", addresses.join(" and "))
    }
}

fn describe(orphan: &Orphan) -> String {
    let id = short(orphan.id.as_str());
    match orphan.destination {
        Some(destination) => format!("{destination} in {id}"),
        None => id,
    }
}

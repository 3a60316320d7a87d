//! What `plan` has found, and how it is printed.

use std::collections::BTreeSet;

use azure_ccm_arm::ResourceId;
use serde::Serialize;
use serde_json::Value;

use crate::cli::{
    FAILED,
    diff::{Field, show},
    printer::{Tone, say, short},
};

#[derive(Default, Serialize)]
pub(super) struct Plan {
    pub(super) resources: Vec<Resource>,
    /// Writes to Nodes and Services.
    pub(super) objects: Vec<Entry>,
    /// What would be left as it is, with a Warning.
    pub(super) warnings: Vec<Entry>,
    /// The Services that would still not be as they ask. `warnings` says why.
    pub(super) degraded: BTreeSet<String>,
    pub(super) orphans: Vec<ResourceId>,
    /// With any, the rest is incomplete.
    pub(super) errors: BTreeSet<String>,
}

/// A resource that would be written.
#[derive(Serialize)]
pub(super) struct Resource {
    pub(super) id: ResourceId,
    pub(super) action: Action,
    pub(super) causes: BTreeSet<String>,
    pub(super) fields: Vec<Field>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Action {
    Create,
    Change,
    Delete,
}

/// What would happen to a Node or a Service.
#[derive(Serialize)]
pub(super) struct Entry {
    object: String,
    action: &'static str,
    reason: String,
}

impl Entry {
    pub(super) const DELETE: &str = "delete";

    pub(super) fn node(name: &str, action: &'static str, reason: impl ToString) -> Self {
        Self { object: format!("node {name}"), action, reason: reason.to_string() }
    }

    pub(super) fn service(key: &str, action: &'static str, reason: impl ToString) -> Self {
        Self { object: format!("service {key}"), action, reason: reason.to_string() }
    }
}

impl Plan {
    pub(super) fn add_degraded(&mut self, key: &str, state: &'static str, reason: impl ToString) {
        self.warnings.push(Entry::service(key, state, reason));
        self.degraded.insert(key.into());
    }

    pub(super) fn exit_status(&self) -> u8 {
        if !self.errors.is_empty() {
            FAILED
        } else if self.has_changes() || !self.degraded.is_empty() {
            2
        } else {
            0
        }
    }

    fn has_changes(&self) -> bool {
        !self.resources.is_empty() || !self.objects.is_empty()
    }

    pub(super) fn print(&self) {
        for resource in &self.resources {
            resource.print();
        }
        for Entry { object, action, reason } in &self.objects {
            let (tone, sign) = if *action == Entry::DELETE { (Tone::Bad, '-') } else { (Tone::Notable, '~') };
            say(tone, format!("{sign} {object}: {action}: {reason}"));
        }
        for Entry { object, action, reason } in &self.warnings {
            say(Tone::Notable, format!("! {object} is {action}: {reason}"));
        }
        for id in &self.orphans {
            let name = short(id.as_str());
            say(Tone::Notable, format!("? {name} looks like ours and matches no Service; it would be left alone"));
        }
        for error in &self.errors {
            say(Tone::Bad, format!("error: {error}"));
        }
        self.print_summary();
    }

    fn print_summary(&self) {
        if !self.errors.is_empty() {
            say(Tone::Bad, "This plan is incomplete.");
            return;
        }
        if !self.has_changes() {
            if !self.degraded.is_empty() {
                say(Tone::Bad, format!("Services that are not as they ask: {}.", self.degraded.len()));
            }
            say(Tone::Good, "No changes.");
            return;
        }
        let count = |action| self.resources.iter().filter(|resource| resource.action == action).count();
        let summary = format!(
            "Plan: in Azure, {} to create, {} to change, {} to delete; in Kubernetes, {} to write.",
            count(Action::Create),
            count(Action::Change),
            count(Action::Delete),
            self.objects.len()
        );
        say(Tone::Plain, summary);
    }
}

impl Resource {
    fn print(&self) {
        let (tone, sign) = match self.action {
            Action::Create => (Tone::Good, '+'),
            Action::Change => (Tone::Notable, '~'),
            Action::Delete => (Tone::Bad, '-'),
        };
        let name = short(self.id.as_str());
        match self.causes.first() {
            Some(cause) if self.causes.len() == 1 => say(tone, format!("{sign} {name} ({cause})")),
            _ => {
                say(tone, format!("{sign} {name}"));
                for cause in &self.causes {
                    say(Tone::Plain, format!("    for {cause}"));
                }
            }
        }
        for Field { path, before, after, service, .. } in &self.fields {
            let owner = service.as_ref().map(|service| format!("  # {service}")).unwrap_or_default();
            match (before, after) {
                (Value::Null, _) => say(Tone::Good, format!("    + {path}: {}{owner}", show(after))),
                (_, Value::Null) => say(Tone::Bad, format!("    - {path}: {}{owner}", show(before))),
                _ => say(Tone::Notable, format!("    ~ {path}: {} -> {}{owner}", show(before), show(after))),
            }
        }
    }
}

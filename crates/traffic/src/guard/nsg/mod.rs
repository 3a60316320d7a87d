//! Checks a write of the NSG by what it admits, whatever shape its rules take.
//!
//! Only destinations whose rules change are looked at. Destinations that are alike, as most Nodes are, are checked once,
//! and so are ports that have the same rules and the same Services. So ranges, ports and Nodes are never multiplied.

mod balancing_rules;
mod entries;
mod listeners;

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
};

use azure_ccm_arm::network::{Access, Family, SecurityGroup, SecurityRule, TransportProtocol};

pub(super) use self::balancing_rules::{NewPath, check_new_paths};
use self::{
    entries::{Entries, RuleList, Span},
    listeners::{Destination, Directory, Listener, Role, permitted, required},
};
use super::{Guard, Refusal, Service, Violation, index::Owner, ownership::is_generated_nsg_rule};
use crate::{
    security_rule::destination_texts,
    sources::{AZURE_LOAD_BALANCER, Sources, VIRTUAL_NETWORK},
};

pub(super) fn check_put(guard: &Guard<'_>, written: &SecurityGroup) -> Result<(), Refusal> {
    let Some(held) = guard.documents.nsg else {
        return Err(Violation::NotOurs.because("the NSG has not been read".into()));
    };
    check_foreign_rules(held, written)?;
    check_wide_destinations(held, written)?;

    let mut entries = Entries::default();
    let before = entries.read(held);
    let after = entries.read(written);
    let mut changed: Vec<_> = before.keys().chain(after.keys()).copied().collect();
    changed.retain(|address| before.get(address) != after.get(address));
    if changed.is_empty() {
        return Ok(());
    }
    changed.sort_unstable();
    changed.dedup();

    let directory = Directory::new(guard);
    let mut checked = HashSet::new();
    for address in changed {
        let rules_before = before.get(&address).map_or(&[][..], Vec::as_slice);
        let rules_after = after.get(&address).map_or(&[][..], Vec::as_slice);
        let destination = directory.classify(address);
        if checked.insert((destination.clone(), rules_before, rules_after)) {
            let change =
                Change { guard, directory: &directory, entries: &entries, held: &before, address, destination };
            change.check(rules_before, rules_after)?;
        }
    }
    Ok(())
}

fn check_foreign_rules(held: &SecurityGroup, written: &SecurityGroup) -> Result<(), Refusal> {
    let is_foreign = |rule: &&SecurityRule| !is_generated_nsg_rule(&rule.name);
    let mut after: HashMap<_, _> =
        written.properties.rules.iter().filter(is_foreign).map(|rule| (&rule.name, &rule.properties)).collect();
    for rule in held.properties.rules.iter().filter(is_foreign) {
        if after.remove(&rule.name) != Some(&rule.properties) {
            return Err(Violation::NotOurs.because(format!("NSG rule {} would be changed or removed", rule.name)));
        }
    }
    match after.keys().min() {
        Some(name) => Err(Violation::NotOurs.because(format!("NSG rule {name} would be added under a foreign name"))),
        None => Ok(()),
    }
}

/// Our rules list single addresses. A prefix, a tag or `*` would reach beyond any Service.
fn check_wide_destinations(held: &SecurityGroup, written: &SecurityGroup) -> Result<(), Refusal> {
    fn wide(nsg: &SecurityGroup) -> impl Iterator<Item = (&SecurityRule, &str)> {
        let ours = nsg.properties.rules.iter().filter(|rule| is_generated_nsg_rule(&rule.name));
        let all = ours.flat_map(|rule| destination_texts(rule).map(move |text| (rule, text)));
        all.filter(|(_, text)| text.parse::<IpAddr>().is_err())
    }
    for (rule, text) in wide(written) {
        if !wide(held).any(|(old, old_text)| old_text == text && old.properties.access == rule.properties.access) {
            let is_deny = rule.properties.access == Access::Deny;
            let violation = if is_deny { Violation::DeniesNodeTraffic } else { Violation::AdmitsSource };
            return Err(violation.because(format!("NSG rule {} would have the destination {text}", rule.name)));
        }
    }
    Ok(())
}

/// Azure's health probes are admitted by default, and a rule of ours may have to keep that so.
fn without_probes(sources: &Sources, family: Family) -> Sources {
    sources.minus(&Sources::tag(family, AZURE_LOAD_BALANCER))
}

/// One destination whose rules change.
struct Change<'c, 'a> {
    guard: &'c Guard<'a>,
    directory: &'c Directory<'c, 'a>,
    entries: &'c Entries<'c>,
    /// The rules of every address before the write.
    held: &'c HashMap<IpAddr, RuleList>,
    address: IpAddr,
    destination: Destination,
}

/// One port of a destination, or the ports of a span on which nobody listens.
struct Cell<'c, 'a> {
    protocol: TransportProtocol,
    port: u16,
    span: &'c Span,
    /// The listeners on the port, of every protocol.
    listeners: &'c [Listener<'a>],
}

impl<'a> Cell<'_, 'a> {
    /// The Services that serve the port, or else the restricted ones that have published it, or else all that ask for it.
    fn deciders(&self) -> Vec<Listener<'a>> {
        let mut listeners: Vec<_> = self.listeners.iter().copied().filter(|one| one.takes(self.protocol)).collect();
        if listeners.iter().any(is_serving) {
            listeners.retain(is_serving);
        }
        let is_listing = |listener: &Listener<'_>| matches!(listener.role, Role::Listing(_));
        let is_restricted = |service: &Service| service.sources.as_ref().is_some_and(|rules| rules.is_restricted());
        if listeners.iter().any(|listener| is_listing(listener) && listener.service().is_some_and(is_restricted)) {
            listeners.retain(is_listing);
        }
        listeners
    }
}

fn is_serving(listener: &Listener<'_>) -> bool {
    matches!(listener.role, Role::Serving(..))
}

impl<'a> Change<'_, 'a> {
    fn check(&self, before: &[usize], after: &[usize]) -> Result<(), Refusal> {
        let listeners = self.directory.listeners(&self.destination);
        for protocol in [TransportProtocol::Tcp, TransportProtocol::Udp] {
            let spans = self.entries.changed_spans(before, after, protocol);
            let mut compared = HashSet::new();
            for span in &spans {
                let heard = listeners.range(span.ports.clone()).map(|(port, list)| (*port, list.as_slice()));
                let silent = span.ports.clone().find(|port| !listeners.contains_key(port)).map(|port| (port, &[][..]));
                for (port, listeners) in heard.chain(silent) {
                    let cell = Cell { protocol, port, span, listeners };
                    self.check_node_traffic(&cell)?;
                    let deciders = cell.deciders();
                    let key: Vec<_> = deciders.iter().map(|listener| self.signature(listener)).collect();
                    if compared.insert((&span.before, &span.after, key)) {
                        self.check_sources(&cell, &deciders)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// All that [`Self::check_sources`] reads from a listener.
    fn signature(&self, listener: &Listener<'a>) -> (Option<&'a str>, bool, Option<Kind>) {
        (listener.service().map(|service| service.uid.as_str()), is_serving(listener), self.protected_kind(listener))
    }

    fn family(&self) -> Family {
        Family::of(self.address)
    }

    fn is_node(&self) -> bool {
        matches!(self.destination, Destination::Node(..))
    }

    fn describe(&self, cell: &Cell<'_, '_>) -> String {
        format!("{} {}/{}", self.address, cell.protocol, cell.port)
    }

    fn check_node_traffic(&self, cell: &Cell<'_, '_>) -> Result<(), Refusal> {
        let is_newly_denied = self.entries.denies(&cell.span.after) && !self.entries.denies(&cell.span.before);
        let asks_for_deny = |service: &Service| service.denies_others() || service.sources.is_none();
        if !self.is_node() || !is_newly_denied || cell.listeners.iter().filter_map(Listener::service).any(asks_for_deny)
        {
            return Ok(());
        }
        let detail = format!("{} is the node port of no Service that asks for the deny rule", self.describe(cell));
        Err(Violation::DeniesNodeTraffic.because(detail))
    }

    /// The kind of address at which a listener's traffic must go on, if it must.
    fn protected_kind(&self, listener: &Listener<'_>) -> Option<Kind> {
        let kind = |is_internal| if is_internal { Kind::Internal } else { Kind::Public };
        match listener.role {
            Role::Serving(service, route) if self.guard.needs_route(service, &route) => {
                Some(kind(route.frontend.is_internal()))
            }
            Role::Listing(service) if service.is_active() && service.families.contains(&self.family()) => {
                Some(kind(service.internal))
            }
            _ => None,
        }
    }

    fn check_sources(&self, cell: &Cell<'_, 'a>, deciders: &[Listener<'a>]) -> Result<(), Refusal> {
        let family = self.family();
        let space = self.guard.space();
        let is_inside = self.is_node() || space.is_in_virtual_network(self.address);
        let before = self.entries.admitted(&cell.span.before, family, is_inside);
        let after = self.entries.admitted(&cell.span.after, family, is_inside);
        let gained = without_probes(&after.minus(&space.expand(&before)), family);
        let lost = without_probes(&space.expand(&before).minus(&space.expand(&after)), family);
        let services = || deciders.iter().filter_map(Listener::service);

        let unasked = if gained.is_empty() { gained } else { gained.minus(&self.permitted(cell, deciders)) };
        if !unasked.is_empty() {
            let detail = format!("{unasked} would reach {}", self.describe(cell));
            return Err(Violation::AdmitsSource.because(detail).harming(services()));
        }
        for listener in deciders {
            let Some(service) = listener.service() else { continue };
            let Some(kind) = self.protected_kind(listener) else { continue };
            let cut = match &service.sources {
                // A lost `*` covers every tag, even one that is still admitted by its name.
                Some(rules) => required(rules, kind == Kind::Internal, family).intersection(&lost).minus(&after),
                // The clients of a public address come from outside.
                None if kind == Kind::Public => lost.minus(&space.expand(&Sources::tag(family, VIRTUAL_NETWORK))),
                None if self.is_node() && cell.span.before.is_empty() && self.is_denied_on_other_nodes(cell) => {
                    continue;
                }
                None => lost.clone(),
            };
            if !cut.is_empty() {
                let detail = format!("{cut} would no longer reach {}", self.describe(cell));
                return Err(Violation::CutsService.because(detail).harming([service]));
            }
        }
        let lifts_deny = self.entries.denies(&cell.span.before) && !self.entries.denies(&cell.span.after);
        if (!lost.is_empty() || lifts_deny) && !self.has_evidence(cell, deciders) {
            let detail = format!("the NSG entry for {} is tied to no Service of this cluster", self.describe(cell));
            return Err(Violation::LacksEvidence.because(detail));
        }
        Ok(())
    }

    fn permitted(&self, cell: &Cell<'_, '_>, deciders: &[Listener<'_>]) -> Sources {
        let family = self.family();
        let mut sources = Sources::none(family);
        if !deciders.iter().any(is_serving) {
            // No load-balancing rule serves the port, so Azure's default rule for the virtual network harms no Service.
            sources.add(&Sources::tag(family, VIRTUAL_NETWORK));
        }
        for listener in deciders {
            let Some(service) = listener.service() else { continue };
            sources.add(&permitted(service, family));
            let is_settled = service.is_active() && self.protected_kind(listener).is_some();
            if self.is_node() && !is_settled {
                sources.add(&self.admitted_on_other_nodes(cell));
            }
        }
        self.guard.space().expand(&sources)
    }

    /// A Service that is frozen, or in the midst of a change, gets on a new Node what it has on the others.
    fn admitted_on_other_nodes(&self, cell: &Cell<'_, '_>) -> Sources {
        let family = self.family();
        let mut sources = Sources::tag(family, VIRTUAL_NETWORK);
        let held: HashSet<_> = self.held.values().flatten().collect();
        for rule in held.into_iter().map(|index| &self.entries.rules[*index]) {
            if rule.access == Access::Allow && rule.has_protocol(cell.protocol) && rule.has_port(cell.port) {
                sources.add(rule.sources(family));
            }
        }
        sources
    }

    fn is_denied_on_other_nodes(&self, cell: &Cell<'_, '_>) -> bool {
        let of_nodes =
            self.held.iter().filter(|(address, _)| matches!(self.directory.classify(**address), Destination::Node(..)));
        let mut rules = of_nodes.flat_map(|(_, list)| list).map(|index| &self.entries.rules[*index]);
        rules.any(|rule| rule.access == Access::Deny && rule.has_protocol(cell.protocol) && rule.has_port(cell.port))
    }

    fn has_evidence(&self, cell: &Cell<'_, '_>, deciders: &[Listener<'_>]) -> bool {
        let is_accounted_for = |index: &usize| {
            let rule = self.entries.rules[*index].document;
            matches!(self.guard.owner(&rule.name), Owner::Service(_)) || self.guard.evidence.pruned.contains(&rule.id)
        };
        let mut removed = cell.span.before.iter().filter(|index| !cell.span.after.contains(index)).peekable();
        if removed.peek().is_some() && removed.all(is_accounted_for) {
            return true;
        }
        let serves_only_orphans = !deciders.is_empty() && deciders.iter().all(|listener| listener.service().is_none());
        !serves_only_orphans && (self.is_node() || self.directory.is_tied(self.address))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    Public,
    Internal,
}

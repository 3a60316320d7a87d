//! Public IPs. Each is worked out from all the Services that use it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use azure_ccm_arm::{
    Name, ResourceId, Sku,
    network::{DnsSettings, IpTag, PublicIp},
};

use super::{
    Action, Body, Put, Step, Urgency, World,
    board::Board,
    case::{Anchor, Case, Halt, is_underway},
    frontends::zones,
    origins::address_of,
    ownership::{self, CLUSTER, LABELLER, USERS},
};
use crate::{
    intent::{Origin, Subject},
    names,
    observed::Source,
    problem::Problem,
};

/// The cases that have to do with one public IP.
#[derive(Default)]
struct Parties {
    /// With the index of their front.
    wanting: Vec<(usize, usize)>,
    /// Those that its tag names.
    named: Vec<usize>,
}

pub(super) fn plan<'a>(world: &World<'a>, cases: &mut [Case<'a>], steps: &mut Vec<Step>) {
    let mut all = BTreeMap::<ResourceId, Parties>::new();
    let mut by_key = HashMap::<&Name, Vec<usize>>::new();
    for (index, case) in cases.iter().enumerate() {
        by_key.entry(&case.subject.key).or_default().push(index);
        for (at, front) in
            case.fronts.iter().enumerate().filter(|(_, front)| case.halted.is_none() && !front.is_replaced)
        {
            if let Some(id) = &front.public_ip {
                all.entry(id.clone()).or_default().wanting.push((index, at));
            }
        }
    }
    for public_ip in world.observed.addresses.all() {
        for index in
            ownership::users(world.settings, public_ip).iter().flatten().filter_map(|user| by_key.get(user)).flatten()
        {
            all.entry(public_ip.id.clone()).or_default().named.push(*index);
        }
    }
    // Halts wait until the end, so that one address of a Service is not judged by what became of its other.
    let mut halts = Vec::new();
    for (id, parties) in &all {
        let held = world.observed.addresses.get(id);
        let board = world.boards.iter().find(|board| board.frontend_at(&Anchor::Public(id.clone())).is_some());
        let mut address = Address { world, id, held, board, parties, halts: &mut halts };
        let step = address.step(cases);
        let is_pending = step.is_some() || world.writing.contains_key(id);
        for (index, _) in &parties.wanting {
            match held {
                Some(held)
                    if !is_pending
                        && (is_underway(&held.properties.provisioning_state) || address_of(held).is_none())
                        && board.is_none() =>
                {
                    halts.push((*index, Halt::Underway(Source::Address(id.clone()))));
                }
                // Its rules can go on changing while an address that is in use is written.
                Some(_) if board.is_some() || !is_pending => cases[*index].unfinished |= is_pending,
                _ => halts.push((*index, Halt::Waiting)),
            }
        }
        if let Some(step) = step {
            parties
                .named
                .iter()
                .for_each(|index| cases[*index].unfinished |= step.causes.contains(cases[*index].uid()));
            steps.push(step);
        }
    }
    halts.into_iter().for_each(|(index, halt)| cases[index].halt(halt));
}

struct Address<'w, 'a> {
    world: &'w World<'a>,
    id: &'w ResourceId,
    held: Option<&'w PublicIp>,
    /// The load balancer that it is on.
    board: Option<&'w Board<'a>>,
    parties: &'w Parties,
    halts: &'w mut Vec<(usize, Halt)>,
}

impl Address<'_, '_> {
    fn step(&mut self, cases: &[Case<'_>]) -> Option<Step> {
        let source = Source::Address(self.id.clone());
        let wanting: Vec<_> = self.parties.wanting.iter().map(|(index, _)| *index).collect();
        let is_done_with_it = |index: &usize| !wanting.contains(index) && self.is_let_go_by(&cases[*index]);
        let (going, mut staying): (Vec<_>, Vec<_>) = self.parties.named.iter().copied().partition(is_done_with_it);
        // A namesake that has nothing to do with it would not delete it, and so must not keep the other from doing that.
        staying.retain(|index| self.held.is_some_and(|held| self.was_made_or_used_for(cases[*index].subject, held)));
        let uids = || wanting.iter().chain(&going).map(|index| cases[*index].uid().clone()).collect();
        let mut users = self.held.map_or_else(|| Some(Vec::new()), |held| ownership::users(self.world.settings, held));
        if let Some(users) = &mut users {
            let is_among =
                |indexes: &[usize], user: &Name| indexes.iter().any(|index| cases[*index].subject.key == *user);
            users.retain(|user| !is_among(&going, user) || is_among(&staying, user));
            // A Service that pins it and is frozen just now will come back to it.
            let pinning = cases
                .iter()
                .filter(|case| case.halted.is_some() && self.held.is_some_and(|held| is_pinned_by(case.subject, held)));
            let heirs: Vec<_> = if users.is_empty() && wanting.is_empty() { pinning.collect() } else { Vec::new() };
            for key in wanting.iter().map(|index| &cases[*index]).chain(heirs).map(|case| &case.subject.key) {
                if !users.contains(key) {
                    users.push(key.clone());
                }
            }
        }
        if let Some(held) = self.held.filter(|_| users.as_ref().is_some_and(Vec::is_empty)) {
            let is_free = self.board.is_none() && outside_user(self.world, held).is_none();
            let is_theirs = going.iter().any(|index| self.was_made_or_used_for(cases[*index].subject, held));
            return (is_free && is_theirs).then(|| Step::new(Action::delete(source, held, Vec::new()), uids()));
        }
        let has_failed = users.is_some()
            && self
                .held
                .is_some_and(|held| held.properties.provisioning_state == azure_ccm_arm::ProvisioningState::Failed);
        // One that has failed blocks its whole load balancer, so it is mended even if its own Service is frozen.
        if wanting.is_empty() && going.is_empty() && !(has_failed && self.board.is_some()) {
            return None;
        }
        let mut document = match self.held {
            Some(held) => held.clone(),
            None => self.blank(cases).map_err(|halt| self.halts.push((wanting[0], halt))).ok()?,
        };
        if let Some(users) = &users {
            self.manage(cases, users, &mut document);
        }
        self.label(cases, users.as_deref(), &mut document);
        if self.held == Some(&document) && !has_failed {
            return None;
        }
        let mut step = Step::new(Action::Put(Put::whole(source, self.held, Body::Address(document))), uids());
        step.holds_up = self.board.map(|board| board.slot.id.clone());
        if has_failed && self.board.is_some() {
            step.urgency = Urgency::Urgent;
        }
        Some(step)
    }

    fn is_let_go_by(&self, case: &Case<'_>) -> bool {
        let rules =
            self.board.and_then(|board| Some(board.users(&board.frontend_at(&Anchor::Public(self.id.clone()))?.name)));
        let has_rules = rules.unwrap_or_default().iter().any(|rule| rule.name.starts_with(case.subject.stem.as_str()));
        case.halted.is_none() && !has_rules && !self.world.is_writing_a_balancer_for(case.uid())
    }

    /// A tag names a Service by name alone, and may stem from an earlier one of that name, as after a restore.
    fn was_made_or_used_for(&self, subject: &Subject, held: &PublicIp) -> bool {
        names::is_address_of(&held.name, &self.world.settings.cluster, &subject.stem)
            || is_pinned(subject, held)
            || address_of(held).is_some_and(|address| subject.service.published.contains(&address))
    }

    fn blank(&self, cases: &[Case<'_>]) -> Result<PublicIp, Halt> {
        let (index, at) = self.parties.wanting[0];
        let half = cases[index].fronts[at].half;
        let Origin::Managed { prefix, .. } = &half.origin else { return Err(Halt::Waiting) };
        let mut document: PublicIp = self.world.settings.blank(self.id);
        document.zones = zones(self.world)?.into();
        document.properties.version = half.family.as_str().into();
        document.properties.prefix = prefix.clone().map(Into::into);
        ownership::write(&mut document, CLUSTER, Some(&self.world.settings.cluster));
        Ok(document)
    }

    fn manage(&self, cases: &[Case<'_>], users: &[Name], document: &mut PublicIp) {
        let settings = self.world.settings;
        if ownership::users(settings, document).as_deref() != Some(users) {
            ownership::write(document, USERS, Some(&users.iter().map(Name::as_str).collect::<Vec<_>>().join(",")));
        }
        let intents: Vec<_> = self.parties.wanting.iter().filter_map(|(index, _)| cases[*index].intent()).collect();
        if document.sku.name != "Standard" && !intents.is_empty() {
            (document.sku, document.properties.allocation) = (Sku::named("Standard"), "Static".into());
        }
        // The tags of a Service that is frozen, or gone, are not known, and must not be pruned.
        if intents.len() >= users.len() {
            let annotated = intents.iter().rev().flat_map(|intent| intent.public.tags.iter().cloned());
            ownership::retag(&mut document.tags, &settings.tagging.and(annotated));
        }
        let wanted = intents.iter().find_map(|intent| intent.public.ip_tags.as_ref());
        if let Some(wanted) = wanted.filter(|wanted| {
            (self.held.is_none() || settings.options.enable_ip_tag_mutation) && !has_ip_tags(document, wanted)
        }) {
            let tag = |(kind, tag): &(String, String)| IpTag {
                kind: kind.as_str().into(),
                tag: tag.as_str().into(),
                ..Default::default()
            };
            document.properties.ip_tags = wanted.iter().map(tag).collect();
        }
    }

    /// One Service sets the DNS label: the one that the tag names, or else the oldest that asks.
    fn label(&mut self, cases: &[Case<'_>], users: Option<&[Name]>, document: &mut PublicIp) {
        let tagged = ownership::read(document, LABELLER).map(Name::from);
        let mut labeller = tagged.filter(|name| users.is_some_and(|users| users.contains(name)));
        let label_of =
            |document: &PublicIp| document.properties.dns.as_ref().map(|dns| dns.label.clone()).unwrap_or_default();
        for (index, _) in &self.parties.wanting {
            let key = &cases[*index].subject.key;
            let Some(wanted) = cases[*index].intent().and_then(|intent| intent.public.dns_label.as_deref()) else {
                continue;
            };
            match labeller.as_ref().filter(|holder| *holder != key) {
                Some(_) if label_of(document) == wanted => {}
                Some(holder) => {
                    self.halts.push((*index, Problem::LabelTaken(self.id.name(), holder.to_string()).into()))
                }
                None if wanted.is_empty() => {
                    labeller = None;
                    document.properties.dns.take_if(|dns| dns.label != "");
                }
                None => {
                    labeller = Some(key.clone());
                    if label_of(document) != wanted {
                        let kept = document.properties.dns.take().unwrap_or_default();
                        document.properties.dns = Some(DnsSettings { label: wanted.into(), fqdn: None, ..kept });
                    }
                }
            }
        }
        if users.is_some() {
            ownership::write(document, LABELLER, labeller.as_ref().map(Name::as_str));
        }
    }
}

fn is_pinned(subject: &Subject, public_ip: &PublicIp) -> bool {
    let pins = &subject.claims.pins;
    pins.public_ips.contains(&public_ip.id)
        || address_of(public_ip).is_some_and(|address| pins.addresses.contains(&address))
}

/// Whether a Service that is staying pins a public IP.
pub(super) fn is_pinned_by(subject: &Subject, public_ip: &PublicIp) -> bool {
    !subject.is_leaving() && is_pinned(subject, public_ip)
}

/// What a public IP is attached to, other than our load balancers. Their own documents are fresher than this link.
pub(super) fn outside_user<'p>(world: &World<'_>, public_ip: &'p PublicIp) -> Option<&'p ResourceId> {
    let users = public_ip.properties.user.iter().chain(&public_ip.properties.nat_gateway).map(|link| &link.id);
    users.into_iter().find(|user| !world.boards.iter().any(|board| user.is_within(&board.slot.id)))
}

pub(super) fn has_ip_tags(public_ip: &PublicIp, wanted: &[(String, String)]) -> bool {
    let held: BTreeSet<_> =
        public_ip.properties.ip_tags.iter().map(|tag| (tag.kind.clone(), tag.tag.clone())).collect();
    held == wanted.iter().map(|(kind, tag)| (kind.as_str().into(), tag.as_str().into())).collect()
}

//! Which Services the tag of a managed public IP is to name.

use std::collections::HashSet;

use azure_ccm_arm::{Name, network::PublicIp};

use super::{PublicIpDiff, User};
use crate::{
    actual::address_of,
    diff::{Desired, DesiredState, load_balancer::are_rules_in_place},
    evidence,
    history::ServiceRecord,
    inputs::Inputs,
    tags,
};

impl PublicIpDiff<'_> {
    /// The Services that the tag names, and that are done with the public IP: they have no rule on it, and if they have had it,
    /// what takes its place works.
    pub(super) fn leaving(&self, tagged: &[Name]) -> Vec<&Desired<'_>> {
        let named = self.group.iter().filter(|desired| tagged.contains(&desired.parsed().key));
        named.filter(|desired| self.is_done_with_it(desired) && !self.is_its_successors(desired)).collect()
    }

    /// A tag names a Service by name alone. While a deleted Service and its successor are both here, it means the successor,
    /// unless the public IP was the deleted one's.
    fn is_its_successors(&self, desired: &Desired<'_>) -> bool {
        let Inputs { settings, azure, services, .. } = self.inputs;
        let ServiceRecord { parsed, history } = desired.record;
        let was_its_own = evidence::is_named_after(settings, &self.id.name(), &parsed.name_prefix)
            || parsed.has_published(azure.public_ips.get(self.id).and_then(address_of))
            || history.recent.public_ips.contains(self.id);
        parsed.is_deleting() && !was_its_own && services.with_key(&parsed.key).any(|other| !other.parsed.is_deleting())
    }

    pub(super) fn is_done_with_it(&self, desired: &Desired<'_>) -> bool {
        let prefix = &desired.parsed().name_prefix;
        let actual = self.inputs.azure.public_ips.get(self.id);
        let has_had_it = actual.is_none_or(|actual| evidence::is_given_up(actual, desired.record));
        let is_being_written = self.inputs.writes.is_writing_a_load_balancer_for(desired.uid());
        let is_elsewhere = match &desired.state {
            DesiredState::Model(_) if !has_had_it => true,
            DesiredState::Model(model) => !is_being_written && are_rules_in_place(self.inputs, desired.parsed(), model),
            DesiredState::Removed => !is_being_written,
            DesiredState::Unchanged(_) => false,
        };
        is_elsewhere
            && !self.users.iter().any(|user| user.desired.uid() == desired.uid())
            && !self.attachment().is_some_and(|(index, frontend)| index.is_used_by(frontend, prefix))
    }

    /// The Services for the tag: the one that the public IP was made for, and then the others in order of arrival.
    pub(super) fn remaining(&self, tagged: &[Name], leaving: &[&Desired<'_>], actual: &PublicIp) -> Vec<Name> {
        let Inputs { settings, services, .. } = self.inputs;
        let has_left = |key: &&Name| leaving.iter().any(|left| left.parsed().key == **key);
        let mut remaining: Vec<Name> = tagged.iter().filter(|key| !has_left(key)).cloned().collect();
        let mut coming: Vec<&Name> = self.users.iter().map(User::key).collect();
        // A Service keeps the address while it is frozen if it pins it, had no room in the tag, or has moved off its own
        // address and still has that in its status or on its frontend.
        if remaining.is_empty() && coming.is_empty() {
            let has_rules = |desired: &Desired<'_>| {
                let prefix = &desired.parsed().name_prefix;
                self.attachment().is_some_and(|(index, frontend)| index.is_used_by(frontend, prefix))
            };
            let still_has_it = |desired: &Desired<'_>| {
                let parsed = desired.parsed();
                let is_published = parsed.has_published(address_of(actual))
                    && evidence::is_named_after(settings, &actual.name, &parsed.name_prefix);
                let is_on_its_frontend = self.attachment().is_some_and(|(_, frontend)| parsed.is_owner_of(frontend));
                desired.is_unchanged() && !parsed.is_deleting() && (is_published || is_on_its_frontend)
            };
            let pinning: HashSet<_> = services.pinning(actual).map(|record| record.parsed.uid()).collect();
            let keeps_it =
                |desired: &&Desired<'_>| pinning.contains(desired.uid()) || has_rules(desired) || still_has_it(desired);
            let others = self.group.iter().filter(keeps_it);
            coming.extend(others.map(|desired| &desired.parsed().key));
        }
        for key in coming {
            if !remaining.contains(key) {
                remaining.push(key.clone());
            }
        }
        // After a restore from a backup, only its place in the tag shows whose the address is.
        let is_maker =
            |record: &ServiceRecord| evidence::is_named_after(settings, &actual.name, &record.parsed.name_prefix);
        remaining.sort_by_key(|key| !services.with_key(key).any(is_maker));
        self.make_room_for_retaining_service(&mut remaining);
        remaining
    }

    /// The tag may have no room for all Services, and only one that it names can have the public IP retained.
    fn make_room_for_retaining_service(&self, services: &mut [Name]) {
        let retains =
            |key: &Name| self.inputs.services.with_key(key).any(|record| record.parsed.refs.retains_public_ip);
        let Some(position) = services.iter().position(retains).filter(|position| *position > 1) else { return };
        if !tags::join_services(services).split(',').any(|named| retains(&named.into())) {
            services[1..=position].rotate_right(1);
        }
    }

    /// Whether a Service that the tag names would lose nothing if the public IP became the user's: it pins the address, or is
    /// being deleted.
    pub(super) fn needs_no_tag(&self, key: &Name) -> bool {
        match self.users.iter().find(|user| user.key() == key) {
            Some(user) => user.frontend.is_pinned,
            None => self.inputs.services.with_key(key).all(|record| record.parsed.is_deleting()),
        }
    }
}

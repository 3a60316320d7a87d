//! A public IP's DNS label: which Service sets it, and when it comes off so that another address can have it.

use azure_ccm_arm::{
    Name,
    network::{DnsSettings, Family, PublicIp},
};

use super::{PublicIpDiff, User};
use crate::{
    Pending,
    actual::dns_label_of,
    diff::{Desired, Finding, Findings},
    evidence,
    history::ServiceRecord,
    tags,
};

impl PublicIpDiff<'_> {
    /// A DNS label can be on one public IP only. This gives the Service for whose sake the label is to come off this one: a
    /// Service that has moved to another address with its label, or one whose address stays behind unused, on a last frontend
    /// or for a frozen Service that pins it.
    pub(super) fn must_give_up_dns_label<'d>(
        &'d self,
        actual: &PublicIp,
        leaving: &[&'d Desired<'d>],
    ) -> Option<&'d Desired<'d>> {
        let label = Name::from(dns_label_of(actual));
        if label == "" || self.users.iter().any(|user| user.model.public_ip_options.dns_label.as_ref() == Some(&label))
        {
            return None;
        }
        let has_rules = self.attachment().is_some_and(|(index, frontend)| index.is_frontend_used(frontend));
        let has_to_stay = self.attachment().is_some_and(|(index, _)| index.frontends().len() == 1)
            || self.inputs.services.pinning(actual).next().is_some();
        let is_stranded = has_to_stay && !has_rules && self.users.is_empty();
        let owner = tags::DNS_LABEL_OWNER.read(actual).unwrap_or_default();
        let stranded = leaving.iter().copied().find(|left| is_stranded && left.parsed().key == owner);
        let has_moved = |desired: &&Desired<'_>| {
            let wants_label =
                desired.model().is_some_and(|model| model.public_ip_options.dns_label.as_ref() == Some(&label));
            let has_address_of_family = desired.model().is_some_and(|model| {
                model
                    .public_ips()
                    .any(|(frontend, _)| frontend.family == Family::from_version(&actual.properties.version))
            });
            // A managed public IP that only this Service has left is about to be deleted, label and all.
            let is_about_to_go = self.users.is_empty()
                && !is_stranded
                && leaving.iter().any(|left| left.uid() == desired.uid())
                && tags::services(actual).len() == 1
                && evidence::is_given_up(actual, desired.record);
            wants_label
                && has_address_of_family
                && !is_about_to_go
                && self.has_moved_off(actual, desired.record)
                && self.is_done_with_it(desired)
        };
        stranded.or_else(|| self.group.iter().find(has_moved))
    }

    /// Whether a Service may take its DNS label off a public IP that it does not use. The label is the Service's even on an
    /// orphan, which may not be deleted.
    fn has_moved_off(&self, public_ip: &PublicIp, record: &ServiceRecord) -> bool {
        let is_managed = evidence::managed_for(self.inputs.settings, public_ip).is_some();
        let has_set_label = tags::DNS_LABEL_OWNER.read(public_ip).is_some_and(|owner| record.parsed.key == owner);
        evidence::is_given_up(public_ip, record) || (is_managed && has_set_label)
    }

    /// `services` is `None` for a user's own public IP, which gets the label and no tag.
    pub(super) fn set_dns_label(&self, body: &mut PublicIp, services: Option<&[Name]>, findings: &mut Findings) {
        let tagged_owner = tags::DNS_LABEL_OWNER.read(body).map(Name::from);
        let mut owner = tagged_owner.filter(|owner| services.is_some_and(|services| services.contains(owner)));
        for user in self.users {
            let Some(label) = &user.model.public_ip_options.dns_label else { continue };
            if owner.as_ref().is_some_and(|owner| owner != user.key()) {
                continue;
            }
            if *label == "" {
                owner = None;
                remove_dns_label(body);
            } else if *label != dns_label_of(body) && self.is_on_former_address(user, label) {
                findings.push((user.desired.uid().clone(), Finding::Waits(Pending::Settings)));
            } else {
                owner = Some(user.key().clone());
                set_dns_label(body, label);
            }
        }
        if services.is_some() {
            tags::DNS_LABEL_OWNER.write(body, owner.as_ref().map(Name::as_str));
        }
    }

    /// Whether a Service has us write the label, so that a failed state of a user's own public IP may be our doing.
    pub(super) fn asks_for_dns_label(&self) -> bool {
        self.users.iter().any(|user| user.model.public_ip_options.dns_label.is_some())
    }

    /// Whether the label is still on an address that the Service is moving away from. The new one then does without at first.
    fn is_on_former_address(&self, user: &User<'_>, label: &Name) -> bool {
        user.desired.record.public_ips(self.inputs.azure).into_iter().any(|other| {
            other.id != *self.id
                && *label == dns_label_of(other)
                && Family::from_version(&other.properties.version) == user.frontend.family
                && self.has_moved_off(other, user.desired.record)
        })
    }
}

fn set_dns_label(body: &mut PublicIp, label: &Name) {
    if *label != dns_label_of(body) {
        let other_settings = body.properties.dns.take().unwrap_or_default();
        body.properties.dns = Some(DnsSettings { label: label.clone(), fqdn: None, ..other_settings });
    }
}

pub(super) fn remove_dns_label(body: &mut PublicIp) {
    body.properties.dns.take_if(|dns| dns.label != "");
}

//! Chooses the public IP of one address family of a Service.

use azure_ccm_arm::{
    Name, ProvisioningState, ResourceId,
    network::{Family, NetworkSku, PublicIp, Rule},
};

use super::{
    Allocations, Blocked, FrontendAddress, PublicIpModel, ResolvedAddress, ServiceModel, is_first_user, require_listed,
    successor, zones,
};
use crate::{
    Warning,
    actual::{FrontendIp, Presence, Query, address_of, dns_label_of, ip_tags_of},
    evidence::{is_users_own, managed_for, may_repair},
    history::ServiceRecord,
    inputs::Inputs,
    names,
    problem::Problem,
    spec::{FamilySpec, ManagedIds, PublicIpSource, ServiceSpec},
    tags,
};

/// `earlier` has the Service's other family, if that has been resolved.
pub(super) fn resolve<'a>(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    spec: &ServiceSpec,
    family: &'a FamilySpec,
    source: &PublicIpSource,
    earlier: &[ResolvedAddress<'_>],
    warnings: &mut Vec<Warning>,
) -> Result<ResolvedAddress<'a>, Blocked> {
    let public_ips = &inputs.azure.public_ips;
    let group = &record.parsed.refs.public_ip_group;
    require_listed(public_ips.collection().listing(group), group, Query::PublicIps(group.clone()))?;
    let mut model = match source {
        PublicIpSource::Managed { ids, ip_prefix } => {
            let chooser = ManagedChooser { inputs, record, spec, family: family.family, ids, earlier };
            let model = chooser.choose()?;
            for id in [&model.id].into_iter().chain(&model.replacement) {
                if !record.history.is_new && public_ips.collection().may_be_unlisted(id) {
                    return Err(Blocked::Unread(Query::PublicIp(id.clone())));
                }
            }
            PublicIpModel { ip_prefix: ip_prefix.clone(), ..model }
        }
        PublicIpSource::Named(id) => match public_ips.collection().presence(id) {
            None => return Err(Blocked::Unread(Query::PublicIp(id.clone()))),
            Some(Presence::Present(public_ip)) => PublicIpModel::of(&public_ip.id),
            Some(_) => return Err(Blocked::found_in(Query::PublicIp(id.clone()), Problem::Missing(id.clone()))),
        },
        PublicIpSource::Pinned(address) => {
            let found = public_ips.with_address(*address).find(|found| found.id.group().as_ref() == Some(group));
            let problem = || Problem::NoSuchAddress(group.clone(), *address);
            PublicIpModel::of(&found.ok_or_else(|| Blocked::found_in(Query::PublicIps(group.clone()), problem()))?.id)
        }
    };
    model.is_users_own = is_users_own(inputs.settings, inputs.azure, &model.id);
    let actual = public_ips.get(&model.id);
    let existing = inputs.azure.frontend_with_public_ip(&model.id);
    if let Some(actual) = actual {
        model.has_request_to_retain = !model.is_users_own && tags::RETAIN_FOR.read(actual).is_some();
        check_fit(inputs, actual, family.family, existing.is_some())
            .map_err(|problem| Blocked::found_in(Query::PublicIp(actual.id.clone()), problem))?;
        if model.are_ip_tags_rewritten {
            warnings.push(Warning::IpTagsRewritten(actual.name.clone()));
        } else if model.replacement.is_none() && keeps_other_ip_tags(inputs, record, spec, actual) {
            let warning = if model.is_users_own { Warning::IpTagsOfRetained } else { Warning::IpTagsKept };
            warnings.push(warning(actual.name.clone()));
        }
    }
    if actual.is_none() || model.replacement.is_some() {
        model.zones = zones(inputs)?;
    }
    Ok(ResolvedAddress {
        spec: family,
        address: actual.and_then(address_of),
        existing: existing.map(|(index, frontend)| (index.lb, frontend.name.clone())),
        source: FrontendAddress::Public(model),
    })
}

impl PublicIpModel {
    fn of(id: &ResourceId) -> Self {
        Self {
            id: id.clone(),
            ip_prefix: None,
            zones: Vec::new(),
            replacement: None,
            has_request_to_retain: false,
            are_ip_tags_rewritten: false,
            is_kept_alternate: false,
            is_users_own: false,
        }
    }
}

fn check_fit(inputs: &Inputs<'_>, public_ip: &PublicIp, family: Family, is_attached: bool) -> Result<(), Problem> {
    let unfit = |why| Err(Problem::UnfitPublicIp(public_ip.name.clone(), why));
    if Family::from_version(&public_ip.properties.version) != family {
        return unfit("is of the other address family");
    }
    // A managed public IP is mended by a write of ours.
    if !is_attached && managed_for(inputs.settings, public_ip).is_none() {
        if !public_ip.sku.is(NetworkSku::Standard) {
            return unfit("is not of the Standard SKU");
        }
        if public_ip.properties.provisioning_state == ProvisioningState::Failed
            && !may_repair(inputs.settings, public_ip)
        {
            return unfit("is in state Failed");
        }
    }
    match inputs.azure.outside_user(public_ip) {
        Some(user) => Err(Problem::PublicIpInUse(public_ip.name.clone(), user.clone())),
        None => Ok(()),
    }
}

/// Whether a managed or retained public IP has other IP tags than the Service asks for, and will not be changed in place.
fn keeps_other_ip_tags(inputs: &Inputs<'_>, record: &ServiceRecord, spec: &ServiceSpec, public_ip: &PublicIp) -> bool {
    let is_managed = managed_for(inputs.settings, public_ip).is_some();
    let is_retained = tags::RETAINED_FROM.read(public_ip).is_some();
    let may_change_them = inputs.settings.options.enable_ip_tag_mutation && is_first_user(inputs, record, public_ip);
    let has_others = spec.public_ip.ip_tags.as_ref().is_some_and(|wanted| *wanted != ip_tags_of(public_ip));
    (is_managed || is_retained) && has_others && !may_change_them
}

/// Chooses among the names that a managed public IP may have.
///
/// IP tags cannot change in place, so a change goes by way of the alternate name: that public IP is made first, and the
/// frontend moves to it only once Azure has accepted its tags. Then the usual name, which upstream looks for after a rollback,
/// is made anew, unless a read or a write fails first. An address that has been published stays, under whichever name.
struct ManagedChooser<'a> {
    inputs: &'a Inputs<'a>,
    record: &'a ServiceRecord,
    spec: &'a ServiceSpec,
    family: Family,
    ids: &'a ManagedIds,
    earlier: &'a [ResolvedAddress<'a>],
}

impl ManagedChooser<'_> {
    fn choose(&self) -> Result<PublicIpModel, Blocked> {
        let ServiceRecord { parsed, history } = self.record;
        let mut existing = self.existing();
        existing.sort_by_key(|public_ip| (!parsed.has_published(address_of(public_ip)), !self.is_attached(public_ip)));
        let Some(&current) = existing.first() else { return self.create() };

        if self.has_wanted_ip_tags(current) {
            // Staying may end the failure, and must not begin the move anew for that.
            let has_stalled =
                self.inputs.stalled.contains(parsed.uid()) || history.recent.kept_alternates.contains(&current.id);
            if has_stalled && current.id == self.ids.alternate {
                return Ok(PublicIpModel { is_kept_alternate: true, ..PublicIpModel::of(&current.id) });
            }
            return Ok(PublicIpModel::of(&self.usual_name_in_place_of(current, &existing)));
        }
        let mut model = PublicIpModel::of(&current.id);
        let is_accepted = |other: &&&PublicIp| {
            self.has_wanted_ip_tags(other) && other.properties.provisioning_state == ProvisioningState::Succeeded
        };
        let is_replaceable = self.is_replaceable(current);
        // Once the rules have moved, another Service may take the old address, and there is no way back.
        if let Some(accepted) = existing.iter().find(is_accepted)
            && (is_replaceable || self.has_rules_on(accepted))
        {
            return Ok(PublicIpModel::of(&accepted.id));
        }
        if !is_replaceable {
            return Ok(model);
        }
        let wanted = &self.spec.public_ip.ip_tags;
        let others = &existing[1..];
        let is_made_otherwise = others.iter().any(|other| !self.has_wanted_ip_tags(other));
        model.are_ip_tags_rewritten =
            history.rewritten_ip_tags == *wanted || (is_made_otherwise && history.requested_ip_tags == *wanted);
        if !model.are_ip_tags_rewritten && !is_made_otherwise {
            let made = others.first().map(|other| &other.id);
            model.replacement = made.or_else(|| self.free_id()).or(Some(&self.ids.alternate)).cloned();
        }
        Ok(model)
    }

    /// The Service's own public IPs of this family, or else the one that it inherits.
    fn existing(&self) -> Vec<&PublicIp> {
        let azure = self.inputs.azure;
        let parsed = &self.record.parsed;
        let is_own = |public_ip: &&PublicIp| {
            // With a very long cluster name, upstream's name for the public IP is the same for all Services.
            let is_its_own = self.ids.to_create.contains(&public_ip.id)
                || tags::services(public_ip).contains(&parsed.key)
                || parsed.has_published(address_of(public_ip));
            is_its_own && Family::from_version(&public_ip.properties.version) == self.family
        };
        let mut existing: Vec<_> = self.ids.all().filter_map(|id| azure.public_ips.get(id)).filter(is_own).collect();
        existing.extend(
            self.record.public_ips(azure).into_iter().filter(|found| self.has_uncut_name(found)).filter(is_own),
        );
        let inherited = successor::inherited_public_ip(self.inputs, self.record, self.family);
        let is_in_use = |public_ip: &&PublicIp| existing.is_empty() || parsed.has_published(address_of(public_ip));
        let inherited = inherited.filter(is_in_use);
        existing.extend(inherited);
        existing
    }

    /// Early releases of upstream did not cut a long name short to leave room for a suffix.
    fn has_uncut_name(&self, public_ip: &PublicIp) -> bool {
        let [usual, _] = &self.ids.to_create;
        let cluster = &self.inputs.settings.cluster;
        public_ip.name == *format!("{cluster}-{}", self.record.parsed.name_prefix)
            && public_ip.name.as_str().len() > usual.name().as_str().len()
            && public_ip.name.starts_with(usual.name().as_str())
            && public_ip.id.group() == usual.group()
    }

    fn create(&self) -> Result<PublicIpModel, Blocked> {
        let [usual, _] = &self.ids.to_create;
        let id = self.free_id().unwrap_or(usual);
        let azure = self.inputs.azure;
        // A PUT would overwrite a public IP that a list or a 404 hides, so any sign of one calls for certainty.
        let is_unexplained = |address| {
            Family::of(address) == self.family
                && azure.public_ips.with_address(address).next().is_none()
                && azure.frontend_with_ip(&FrontendIp::Private(address)).is_none()
        };
        let may_exist = azure.frontend_with_public_ip(id).is_some()
            || self.record.parsed.published_frontend_addresses().any(is_unexplained);
        if may_exist && !matches!(azure.public_ips.collection().presence(id), Some(Presence::Absent)) {
            return Err(Blocked::Unread(Query::PublicIp(id.clone())));
        }
        Ok(PublicIpModel::of(id))
    }

    /// The name for a new public IP, unless the Service has it in this family. The other family may have the usual one.
    fn free_id(&self) -> Option<&ResourceId> {
        let is_of_other_family = |id: &ResourceId| {
            let is_chosen = self.earlier.iter().any(|other| other.ip() == Some(FrontendIp::Public(id.clone())));
            let actual = self.inputs.azure.public_ips.get(id);
            is_chosen || actual.is_some_and(|actual| Family::from_version(&actual.properties.version) != self.family)
        };
        let id = self.ids.to_create.iter().find(|id| !is_of_other_family(id))?;
        self.inputs.azure.public_ips.get(id).is_none().then_some(id)
    }

    fn usual_name_in_place_of(&self, current: &PublicIp, existing: &[&PublicIp]) -> ResourceId {
        let parsed = &self.record.parsed;
        let stays = current.id != self.ids.alternate
            || parsed.has_published(address_of(current))
            || !self.is_replaceable(current);
        if stays {
            return current.id.clone();
        }
        let remade = existing[1..].iter().find(|other| self.has_wanted_ip_tags(other)).map(|other| &other.id);
        remade.or_else(|| self.free_id()).unwrap_or(&current.id).clone()
    }

    fn is_attached(&self, public_ip: &PublicIp) -> bool {
        self.inputs.azure.frontend_with_public_ip(&public_ip.id).is_some()
    }

    fn has_rules_on(&self, public_ip: &PublicIp) -> bool {
        let frontend = self.inputs.azure.frontend_with_public_ip(&public_ip.id);
        frontend.is_some_and(|(index, frontend)| index.is_used_by(&frontend.name, &self.record.parsed.name_prefix))
    }

    fn has_wanted_ip_tags(&self, public_ip: &PublicIp) -> bool {
        self.inputs.settings.options.enable_ip_tag_mutation
            || self.spec.public_ip.ip_tags.as_ref().is_none_or(|wanted| *wanted == ip_tags_of(public_ip))
    }

    /// An address that is the user's, that is to be retained, or that is shared, is never replaced.
    fn is_replaceable(&self, public_ip: &PublicIp) -> bool {
        let parsed = &self.record.parsed;
        let Some(tagged) = managed_for(self.inputs.settings, public_ip) else { return false };
        // An inherited public IP is taken over first: a replacement made sooner would leave the predecessor's rules on it.
        let is_taken_over = self.ids.all().any(|id| *id == public_ip.id) || parsed.has_published(address_of(public_ip));
        let is_to_be_retained = parsed.refs.retains_public_ip || tags::RETAIN_FOR.read(public_ip).is_some();
        is_taken_over && tagged.contains(&parsed.key) && !is_to_be_retained && !self.is_shared(public_ip)
    }

    /// Neither an orphan's rule nor a Service that was refused the address shares it. The tag may name one that was refused later.
    fn is_shared(&self, public_ip: &PublicIp) -> bool {
        let Inputs { azure, services, .. } = self.inputs;
        let is_of_others = |rule: &Rule| match names::prefix_in(&rule.name) {
            Some(prefix) => prefix != self.record.parsed.name_prefix && services.with_prefix(&prefix).is_some(),
            None => true,
        };
        let frontend = azure.frontend_with_public_ip(&public_ip.id);
        let was_granted = |other: &ServiceRecord| other.parsed.has_published(address_of(public_ip));
        frontend.is_some_and(|(index, frontend)| index.rules_on(&frontend.name).any(is_of_others))
            || services.pinning(public_ip).any(was_granted)
    }
}

/// One Service sets the DNS label of a public IP: the one that its tag names, or one that is served there and asks for the label that it has,
/// or else the first that asks.
pub(super) fn check_dns_label(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    model: &ServiceModel,
    allocations: &Allocations<'_>,
) -> Result<(), Problem> {
    let Some(wanted) = &model.public_ip_options.dns_label else { return Ok(()) };
    for (_, public_ip) in model.public_ips() {
        let tagged = inputs.azure.public_ips.get(&public_ip.id).and_then(|actual| {
            let owner = Name::from(tags::DNS_LABEL_OWNER.read(actual)?);
            managed_for(inputs.settings, actual)?.contains(&owner).then(|| (owner, Name::from(dns_label_of(actual))))
        });
        let holding = || {
            let actual = inputs.azure.public_ips.get(&public_ip.id)?;
            let label = Name::from(dns_label_of(actual));
            let mut others = allocations.group.iter().map(|other| &other.parsed).filter(|other| !other.is_deleting());
            let holder = others.find(|other| {
                other.has_published(address_of(actual)) && other.refs.dns_label.as_ref() == Some(&label)
            })?;
            Some((holder.key.clone(), label))
        };
        let Some((owner, label)) =
            tagged.or_else(holding).or_else(|| allocations.dns_labels.get(&public_ip.id).cloned())
        else {
            continue;
        };
        if owner != record.parsed.key && label != *wanted {
            return Err(Problem::DnsLabelTaken(public_ip.id.name(), owner));
        }
    }
    Ok(())
}

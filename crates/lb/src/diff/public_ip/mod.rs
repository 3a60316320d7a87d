//! Public IPs. Each is worked out from all the Services that use it.

mod dns_label;
mod services_tag;

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use azure_ccm_arm::{
    Name, ProvisioningState, ResourceId,
    network::{Allocation, IpTag, NetworkSku, PublicIp},
};

use self::dns_label::remove_dns_label;
use super::{Desired, Finding, Findings, user_tags};
use crate::{
    Pending, Uid,
    actual::{LoadBalancerIndex, Query, address_of, dns_label_of, ip_tags_of},
    evidence::{self, ReleasedPublicIp},
    inputs::Inputs,
    model::{FrontendModel, PublicIpModel, ServiceModel},
    operation::{Fingerprint, Operation, OperationKind, Request, Requester, Urgency},
    spec::IpTags,
    tags,
};

/// A Service whose model has a public IP, as its frontend's or as the replacement of that.
struct User<'a> {
    desired: &'a Desired<'a>,
    model: &'a ServiceModel,
    frontend: &'a FrontendModel,
    public_ip: &'a PublicIpModel,
    is_replacement: bool,
}

/// The diff of one public IP.
struct PublicIpDiff<'a> {
    inputs: &'a Inputs<'a>,
    group: &'a [Desired<'a>],
    id: &'a ResourceId,
    /// The one with the best claim first.
    users: &'a [User<'a>],
    nsg_pending: &'a HashSet<Uid>,
}

/// `nsg_pending` are the Services whose NSG entries are still to change.
pub(super) fn diff(
    inputs: &Inputs<'_>,
    group: &[Desired<'_>],
    nsg_pending: &HashSet<Uid>,
    findings: &mut Findings,
) -> Vec<Operation> {
    let mut users_by_id = BTreeMap::<&ResourceId, Vec<User<'_>>>::new();
    for desired in group {
        for public_ip in desired.record.public_ips(inputs.azure) {
            users_by_id.entry(&public_ip.id).or_default();
        }
        let Some(model) = desired.model() else { continue };
        for (frontend, public_ip) in model.public_ips() {
            let user = |is_replacement| User { desired, model, frontend, public_ip, is_replacement };
            users_by_id.entry(&public_ip.id).or_default().push(user(false));
            if let Some(replacement) = &public_ip.replacement {
                users_by_id.entry(replacement).or_default().push(user(true));
            }
        }
    }
    let mut operations = Vec::new();
    for (id, users) in &mut users_by_id {
        users.sort_by_key(|user| user.frontend.is_pinned);
        let diff = PublicIpDiff { inputs, group, id, users, nsg_pending };
        operations.extend(match inputs.azure.public_ips.collection().document(id) {
            None => diff.create(findings),
            Some(actual) => diff.update(actual, findings),
        });
    }
    operations
}

/// A failed public IP blocks its whole load balancer, so it is repaired even if it is an orphan, which is in no group.
pub(crate) fn repairs_of_orphans(inputs: &Inputs<'_>) -> Vec<Operation> {
    let Inputs { settings, azure, services, .. } = inputs;
    let repair = |public_ip: &PublicIp| {
        let (index, _) = azure.frontend_with_public_ip(&public_ip.id)?;
        let tagged = evidence::managed_for(settings, public_ip)?;
        if services.is_empty() || tagged.iter().any(|key| services.with_key(key).next().is_some()) {
            return None;
        }
        let request = Request::PutPublicIp(Arc::new(public_ip.clone()));
        let mut operation =
            Operation::send(Query::PublicIp(public_ip.id.clone()), OperationKind::UpdatePublicIp, request, Vec::new());
        operation.blocks = Some(index.lb);
        operation.urgency = Urgency::Urgent;
        Some(operation)
    };
    azure.public_ips.failed().filter_map(repair).collect()
}

/// Whether a frontend can be given this public IP now. Azure refuses one that is being written.
pub(super) fn is_usable(inputs: &Inputs<'_>, id: &ResourceId) -> bool {
    let Some(actual) = inputs.azure.public_ips.get(id) else { return false };
    if inputs.azure.frontend_with_public_ip(id).is_some() {
        return true;
    }
    let state = &actual.properties.provisioning_state;
    address_of(actual).is_some()
        && actual.sku.is(NetworkSku::Standard)
        && !state.is_in_progress()
        && *state != ProvisioningState::Failed
        && !inputs.writes.is_writing(&Query::PublicIp(id.clone()))
}

impl User<'_> {
    fn key(&self) -> &Name {
        &self.desired.parsed().key
    }

    /// What the Service waits for while the public IP cannot be used.
    fn requester(&self) -> Requester {
        Requester::new(self.desired.uid(), if self.is_replacement { Pending::Settings } else { Pending::PublicIp })
    }
}

impl PublicIpDiff<'_> {
    fn resource(&self) -> Query {
        Query::PublicIp(self.id.clone())
    }

    /// The load balancer that the public IP is on, and the name of its frontend.
    fn attachment(&self) -> Option<(&LoadBalancerIndex, &Name)> {
        let (index, frontend) = self.inputs.azure.frontend_with_public_ip(self.id)?;
        Some((index, &frontend.name))
    }

    fn create(&self, findings: &mut Findings) -> Option<Operation> {
        let first = self.users.first()?;
        let settings = self.inputs.settings;
        let mut body: PublicIp = settings.new_resource(self.id);
        body.zones = first.public_ip.zones.clone().into();
        body.properties.version = first.frontend.family.into();
        body.properties.prefix = first.public_ip.ip_prefix.clone().map(Into::into);
        make_standard(&mut body);
        if let Some(ip_tags) = &first.model.public_ip_options.ip_tags {
            set_ip_tags(&mut body, ip_tags);
        }
        let services: Vec<_> = self.users.iter().map(|user| user.key().clone()).collect();
        tags::CLUSTER.write(&mut body, Some(&settings.cluster));
        tags::SERVICES.write(&mut body, Some(&tags::join_services(&services)));
        self.set_user_tags(&mut body, &services);
        self.set_dns_label(&mut body, Some(&services), findings);
        let requesters = self.users.iter().map(User::requester).collect();
        let request = Request::PutPublicIp(Arc::new(body));
        Some(Operation::send(self.resource(), OperationKind::CreatePublicIp, request, requesters))
    }

    fn update(&self, actual: &Arc<PublicIp>, findings: &mut Findings) -> Option<Operation> {
        let tagged = evidence::managed_for(self.inputs.settings, actual);
        let leaving = self.leaving(tagged.as_deref().unwrap_or_default());
        let mut cleaning_up: Vec<_> =
            leaving.iter().filter(|left| evidence::is_given_up(actual, left.record)).collect();
        let mut body = PublicIp::clone(actual);
        let mut services = tagged.clone();
        if let Some(services) = &mut services {
            let remaining = self.remaining(services, &leaving, actual);
            let retaining = cleaning_up.iter().map(|left| left.parsed()).find(|left| left.refs.retains_public_ip);
            let retained_for = retaining.map(|left| left.key.clone()).or(tags::RETAIN_FOR.read(actual).map(Name::from));
            if let Some(key) = retained_for.filter(|_| !cleaning_up.is_empty()) {
                if remaining.iter().all(|key| self.needs_no_tag(key)) {
                    // The tag's first Service has the best claim, and may return to the address, also after a restore.
                    return self.retain(actual, services.first()?, &leaving, findings);
                }
                // The request to retain the address has to outlast the Service that made it.
                tags::RETAIN_FOR.write(&mut body, Some(key.as_str()));
            }
            // While the Service that the public IP was made for uses it, another's name can go without evidence of a release.
            let has_stale_name = !leaving.is_empty() && self.users.iter().any(|user| !user.frontend.is_pinned);
            let lacks_name = self.users.iter().any(|user| !services.contains(user.key()));
            if remaining.is_empty() {
                if let Some(deletion) = self.delete(actual, &leaving, findings) {
                    return Some(deletion);
                }
            } else if !cleaning_up.is_empty() || has_stale_name || lacks_name {
                tags::SERVICES.write(&mut body, Some(&tags::join_services(&remaining)));
                *services = remaining;
            }
            if body.tags == actual.tags {
                cleaning_up.clear();
            }
        }
        let mut requesters: Vec<_> =
            cleaning_up.iter().map(|left| Requester::new(left.uid(), Pending::Cleanup)).collect();
        // A Service that the tag is to name must not be let go before that write has been read back.
        if !requesters.is_empty() {
            let is_named_in = |tag: &Option<Vec<Name>>, key: &Name| tag.iter().flatten().any(|named| named == key);
            let is_newly_named = |desired: &&Desired<'_>| {
                is_named_in(&services, &desired.parsed().key) && !is_named_in(&tagged, &desired.parsed().key)
            };
            let newly_named = self.group.iter().filter(is_newly_named);
            requesters.extend(newly_named.map(|desired| Requester::new(desired.uid(), Pending::Settings)));
        }
        if let Some(holder) = self.must_give_up_dns_label(actual, &leaving) {
            remove_dns_label(&mut body);
            if services.is_some() {
                tags::DNS_LABEL_OWNER.write(&mut body, None);
            }
            requesters.push(Requester::new(holder.uid(), Pending::Cleanup));
        }
        if let Some(services) = &services
            && !self.users.is_empty()
        {
            self.set_managed_settings(&mut body, services);
        }
        self.set_dns_label(&mut body, services.as_deref(), findings);
        self.put(actual, body, requesters, findings)
    }

    fn put(
        &self,
        actual: &PublicIp,
        body: PublicIp,
        mut requesters: Vec<Requester>,
        findings: &mut Findings,
    ) -> Option<Operation> {
        let attached_to = self.attachment().map(|(index, _)| index.lb);
        let may_repair = evidence::may_repair(self.inputs.settings, actual) || self.asks_for_dns_label();
        let has_failed = may_repair && actual.properties.provisioning_state == ProvisioningState::Failed;
        let is_in_use = attached_to.is_some() || !self.users.is_empty();
        let needs_repair = (has_failed && is_in_use) || body.sku != actual.sku;
        let mut cosmetic = None;
        if needs_repair {
            let requester = |user: &User<'_>| match attached_to {
                Some(_) => Requester::new(user.desired.uid(), Pending::Settings),
                None => user.requester(),
            };
            requesters.extend(self.users.iter().map(requester));
        } else if requesters.is_empty() {
            // A public IP that is being written cannot be attached, so settings wait until the frontend has it.
            if attached_to.is_none() {
                self.note_unusable(findings);
                return None;
            }
            let wanted = (user_tags::differences(&actual.tags, &body.tags), dns_label_of(&body), ip_tags_of(&body));
            let fingerprint = Fingerprint::of(&wanted);
            if body == *actual || self.inputs.is_accepted(&self.resource(), fingerprint) {
                return None;
            }
            cosmetic = Some(fingerprint);
            requesters.extend(self.users.iter().map(|user| Requester::new(user.desired.uid(), Pending::Settings)));
        }
        let request = Request::PutPublicIp(Arc::new(body));
        let mut operation = Operation::send(self.resource(), OperationKind::UpdatePublicIp, request, requesters);
        operation.cosmetic = cosmetic;
        operation.blocks = attached_to;
        // A failed public IP blocks its whole load balancer, so it is repaired even if its own Service is frozen.
        if has_failed && attached_to.is_some() {
            operation.urgency = Urgency::Urgent;
        }
        Some(operation)
    }

    fn note_unusable(&self, findings: &mut Findings) {
        if is_usable(self.inputs, self.id) || self.inputs.writes.is_writing(&self.resource()) {
            return;
        }
        for user in self.users {
            let Requester { uid, pending, .. } = user.requester();
            findings.push((uid, Finding::WaitsForOthers(pending, self.resource())));
        }
    }

    /// The public IP is the last thing that shows whose its address is, so it outlasts the NSG's entries for that.
    /// Gives whether it has to wait for those. If so, the Services that are being deleted wait too: one that went while the tag
    /// still names it would leave a public IP that nobody may delete.
    fn wait_for_nsg(&self, actual: &PublicIp, leaving: &[&Desired<'_>], findings: &mut Findings) -> bool {
        let has_entries = address_of(actual).is_some_and(|address| self.inputs.azure.has_nsg_entries_for(address));
        let may_be_getting_entries = self.inputs.writes.is_writing(&Query::Nsg);
        let is_pending = leaving.iter().any(|left| self.nsg_pending.contains(left.uid()));
        let must_wait = (has_entries || may_be_getting_entries) && is_pending;
        if must_wait {
            let deleting = leaving.iter().filter(|left| left.parsed().is_deleting());
            findings.extend(deleting.map(|left| (left.uid().clone(), Finding::Waits(Pending::Cleanup))));
        }
        must_wait
    }

    fn retain(
        &self,
        actual: &PublicIp,
        retained_from: &Name,
        leaving: &[&Desired<'_>],
        findings: &mut Findings,
    ) -> Option<Operation> {
        if self.wait_for_nsg(actual, leaving, findings) {
            return None;
        }
        let mut body = actual.clone();
        tags::disown(&mut body, retained_from);
        // The label stays with the address, unless a Service takes it along to another.
        if self.must_give_up_dns_label(actual, &[]).is_some() {
            remove_dns_label(&mut body);
        }
        let requesters = leaving.iter().map(|left| Requester::new(left.uid(), Pending::Cleanup)).collect();
        let request = Request::PutPublicIp(Arc::new(body));
        let mut operation = Operation::send(self.resource(), OperationKind::RetainPublicIp, request, requesters);
        operation.blocks = self.attachment().map(|(index, _)| index.lb);
        Some(operation)
    }

    fn delete(&self, actual: &Arc<PublicIp>, leaving: &[&Desired<'_>], findings: &mut Findings) -> Option<Operation> {
        let Inputs { settings, azure, .. } = self.inputs;
        if self.wait_for_nsg(actual, leaving, findings) {
            return None;
        }
        let released = leaving.iter().find_map(|left| ReleasedPublicIp::check(settings, azure, actual, left.record))?;
        let requesters = leaving.iter().map(|left| Requester::new(left.uid(), Pending::Cleanup)).collect();
        let request = Request::DeletePublicIp(released);
        Some(Operation::send(self.resource(), OperationKind::DeletePublicIp, request, requesters))
    }

    fn set_managed_settings(&self, body: &mut PublicIp, services: &[Name]) {
        if !body.sku.is(NetworkSku::Standard) {
            make_standard(body);
        }
        self.set_user_tags(body, services);
        // IP tags decide how all traffic to the address is routed, so a Service that came to share it cannot change them.
        let first = self.users.iter().find(|user| Some(user.key()) == services.first());
        if self.inputs.settings.options.enable_ip_tag_mutation
            && let Some(ip_tags) = first.and_then(|first| first.model.public_ip_options.ip_tags.as_ref())
            && *ip_tags != ip_tags_of(body)
        {
            set_ip_tags(body, ip_tags);
        }
    }

    /// Where Services disagree on a tag, the one that came first has its way.
    fn set_user_tags(&self, body: &mut PublicIp, services: &[Name]) {
        // The tags of a Service that is frozen, or gone, are not known, and must be neither pruned nor overridden.
        if !services.iter().all(|key| self.users.iter().any(|user| user.key() == key)) {
            return;
        }
        let mut users: Vec<_> = self.users.iter().collect();
        users.sort_by_key(|user| services.iter().position(|key| key == user.key()).unwrap_or(usize::MAX));
        let annotated = users.iter().rev().flat_map(|user| user.model.public_ip_options.tags.iter().cloned());
        let mut tagging = self.inputs.settings.tagging.and(annotated);
        if users.iter().any(|user| user.model.public_ip_options.has_invalid_tag) {
            tagging = tagging.without_pruning();
        }
        tags::apply_user_tags(&mut body.tags, &tagging);
    }
}

fn make_standard(body: &mut PublicIp) {
    body.sku = NetworkSku::Standard.into();
    body.properties.allocation = Allocation::Static.into();
}

fn set_ip_tags(body: &mut PublicIp, ip_tags: &IpTags) {
    let tag = |(kind, tag): &(Name, Name)| IpTag { kind: kind.clone(), tag: tag.clone(), ..Default::default() };
    body.properties.ip_tags = ip_tags.iter().map(tag).collect();
}

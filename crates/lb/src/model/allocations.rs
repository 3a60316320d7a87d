//! What is handed out to Services, first come first served, and does not show in Azure yet.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use azure_ccm_arm::{Name, ResourceId, network::TransportProtocol};

use super::{FrontendModel, PoolMembers, ServiceModel, SourceRules, placement};
use crate::{
    Uid, actual::FrontendIp, held_ports::AddressPort, history::ServiceRecord, inputs::Inputs, problem::Problem,
    settings::LbId,
};

/// How much of each load balancer's limits is promised to Services whose parts have not been written. It spans all Services.
#[derive(Debug, Default)]
pub(crate) struct Capacity {
    by_service: HashMap<Uid, (LbId, Load)>,
    by_load_balancer: HashMap<LbId, Load>,
}

/// Parts of a load balancer that count against its limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Load {
    pub(super) frontends: usize,
    pub(super) rules: usize,
    pub(super) private_links: usize,
}

/// What has been given to the Services of one group, which are those that may want the same thing.
#[derive(Debug)]
pub(crate) struct Allocations<'a> {
    pub(super) capacity: &'a mut Capacity,
    /// The Services of the group, whether or not they have been resolved.
    pub(super) group: &'a [&'a ServiceRecord],
    pub(super) frontends: HashMap<FrontendIp, (LbId, FrontendModel)>,
    /// With the name of the rule that has each.
    pub(super) ports: HashMap<FrontendIp, Vec<(TransportProtocol, u16, Name)>>,
    /// By address: the ports that Services hold, whether or not their rules exist.
    held_ports: HashMap<IpAddr, Vec<(AddressPort, &'a ServiceRecord)>>,
    /// With the Service that has each, and its sources.
    pub(super) additional_addresses: HashMap<IpAddr, Vec<(Name, Arc<SourceRules>)>>,
    /// By public IP: the Service that sets the label, and the label.
    pub(super) dns_labels: HashMap<ResourceId, (Name, Name)>,
    pub(crate) held_up: HeldUp,
    pub(super) local_pools: BTreeSet<Name>,
    /// By frontend.
    pub(super) private_links: HashMap<ResourceId, ResourceId>,
}

impl Capacity {
    pub(super) fn promised(&self, lb: LbId) -> Load {
        self.by_load_balancer.get(&lb).copied().unwrap_or_default()
    }

    pub(crate) fn release(&mut self, uid: &Uid) {
        let Some((lb, load)) = self.by_service.remove(uid) else { return };
        let total = self.by_load_balancer.entry(lb).or_default();
        total.frontends -= load.frontends;
        total.rules -= load.rules;
        total.private_links -= load.private_links;
    }

    fn promise(&mut self, uid: &Uid, lb: LbId, load: Load) {
        self.release(uid);
        if load == Load::default() {
            return;
        }
        self.by_service.insert(uid.clone(), (lb, load));
        let total = self.by_load_balancer.entry(lb).or_default();
        total.frontends += load.frontends;
        total.rules += load.rules;
        total.private_links += load.private_links;
    }
}

impl<'a> Allocations<'a> {
    /// What the Services of `group` were promised before is taken back.
    pub(crate) fn new(capacity: &'a mut Capacity, group: &'a [&'a ServiceRecord]) -> Self {
        let mut held_ports = HashMap::<_, Vec<_>>::new();
        for record in group {
            capacity.release(record.parsed.uid());
            for held in record.history.held_ports.all() {
                held_ports.entry(held.address).or_default().push((*held, *record));
            }
        }
        Self {
            capacity,
            group,
            frontends: HashMap::new(),
            ports: HashMap::new(),
            held_ports,
            additional_addresses: HashMap::new(),
            dns_labels: HashMap::new(),
            held_up: HeldUp::default(),
            local_pools: BTreeSet::new(),
            private_links: HashMap::new(),
        }
    }

    /// The Service that holds a port and still asks for it, unless `asking` holds that port too.
    pub(super) fn other_holder(&self, wanted: AddressPort, asking: &ServiceRecord) -> Option<&'a ServiceRecord> {
        if asking.history.held_ports.all().contains(&wanted) {
            return None;
        }
        let is_in_the_way = |(held, holder): &&(AddressPort, &ServiceRecord)| {
            held.overlaps(wanted) && holder.parsed.uid() != asking.parsed.uid() && held.is_asked_for_by(&holder.parsed)
        };
        self.held_ports.get(&wanted.address)?.iter().find(is_in_the_way).map(|(_, holder)| *holder)
    }

    /// Gives a Service all that its model has, unless that passes a limit of its load balancer.
    pub(super) fn grant(
        &mut self,
        inputs: &Inputs<'_>,
        record: &ServiceRecord,
        model: &ServiceModel,
    ) -> Result<(), Problem> {
        let key = &record.parsed.key;
        let load = placement::check_limits(inputs, record, model, self)?;
        self.capacity.promise(record.parsed.uid(), model.lb, load);
        for frontend in &model.frontends {
            let Some(ip) = frontend.ip() else { continue };
            let ports = frontend.rules.iter().map(|rule| (rule.protocol, rule.frontend_port, rule.name.clone()));
            self.ports.entry(ip.clone()).or_default().extend(ports);
            self.frontends.entry(ip).or_insert_with(|| (model.lb, frontend.clone()));
        }
        for address in &model.additional_addresses {
            self.additional_addresses.entry(*address).or_default().push((key.clone(), Arc::clone(&model.nsg_rules)));
        }
        if let Some(label) = &model.public_ip_options.dns_label {
            for (_, public_ip) in model.public_ips() {
                self.dns_labels.entry(public_ip.id.clone()).or_insert_with(|| (key.clone(), label.clone()));
            }
        }
        let local_pools = model.pools().filter(|pool| pool.members != PoolMembers::Nodes);
        self.local_pools.extend(local_pools.map(|pool| pool.name.clone()));
        if let Some(link) = model.private_link.as_ref().filter(|link| link.is_owner) {
            self.private_links.insert(link.frontend.clone(), link.id.clone());
        }
        Ok(())
    }
}

/// The Services of a group that cannot change just now.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct HeldUp {
    /// Those that keep ports which they no longer ask for.
    pub(crate) keep_ports: BTreeSet<Uid>,
    /// Those that ask for a private link service, and are frozen.
    pub(crate) cannot_make_link: BTreeSet<Uid>,
}

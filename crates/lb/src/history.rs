//! What this process has seen a Service ask for and have. Azure and Kubernetes show only the present, and a removal needs
//! evidence that the Service gave something up. A restart loses the history, which can leave an orphan and never a loss.

use std::{collections::BTreeSet, net::IpAddr};

use azure_ccm_arm::{
    GroupId, ResourceId,
    network::{Family, Frontend, PublicIp},
};

use crate::{
    Reported, Settings, Stage,
    actual::{AzureState, FrontendIp, LoadBalancerIndex, address_of},
    evidence::{has_generated_name, is_users_own, managed_for},
    held_ports::HeldPorts,
    model::{FrontendAddress, ServiceModel},
    settings::ConfigurationId,
    spec::{IpTags, ParsedService},
};

/// A Service, with its history.
#[derive(Debug)]
pub(crate) struct ServiceRecord {
    pub(crate) parsed: ParsedService,
    pub(crate) history: History,
}

#[derive(Debug, Default)]
pub(crate) struct History {
    /// The Service was first seen without finalizer or status, so no earlier process has made anything for it.
    pub(crate) is_new: bool,
    /// The Service has been seen with our finalizer, which someone may have removed since.
    has_had_finalizer: bool,
    /// Where the Service was last placed, so that it keeps its load balancer while it waits for an address.
    pub(crate) configuration: Option<ConfigurationId>,
    /// Public IPs that the Service has had without pinning them. They stay its own through a pin that comes and goes.
    pub(crate) managed_public_ips: BTreeSet<ResourceId>,
    /// Public IPs that a Service of the same name was seen to leave when it was deleted, on a last frontend that could not go.
    pub(crate) predecessors_public_ips: BTreeSet<ResourceId>,
    /// The IP tags with which a replacement of the Service's public IP was asked of Azure.
    pub(crate) requested_ip_tags: Option<IpTags>,
    /// IP tags that Azure did not give the replacement.
    pub(crate) rewritten_ip_tags: Option<IpTags>,
    /// An earlier process began the Service's deletion, and reported [`Reported::has_public_ip_to_delete`].
    pub(crate) had_public_ip_to_delete: bool,
    pub(crate) held_ports: HeldPorts,
    /// What the Service has asked for since it was last settled.
    pub(crate) recent: Recent,
}

#[derive(Debug, Default)]
pub(crate) struct Recent {
    pub(crate) public_ips: BTreeSet<ResourceId>,
    pub(crate) frontend_addresses: BTreeSet<IpAddr>,
    /// Those of them that were taken from the conditions. These may date from before a rollback, and another cluster may have
    /// the address by now.
    pub(crate) reported_addresses: BTreeSet<IpAddr>,
    pub(crate) additional_addresses: BTreeSet<IpAddr>,
    pub(crate) pinned: BTreeSet<FrontendIp>,
    /// Public IPs of the alternate name on which a failure has left the Service.
    pub(crate) kept_alternates: BTreeSet<ResourceId>,
    /// Public IPs that the Service has pinned, or that others used on its frontend, while it had no model: it was frozen, or waited
    /// for a read or for its finalizer. One whose last user leaves is kept in this Service's name.
    pub(crate) awaited_public_ips: BTreeSet<ResourceId>,
    /// Likewise, the addresses of private frontends. One whose last user leaves is kept for this Service.
    pub(crate) awaited_private_addresses: BTreeSet<IpAddr>,
    /// Ports and node ports.
    pub(crate) ports: BTreeSet<u16>,
    /// The Service's node ports, including those that only its rules in Azure have shown.
    pub(crate) node_ports: BTreeSet<u16>,
    pub(crate) was_local: bool,
}

impl History {
    pub(crate) fn begin(parsed: &ParsedService) -> Self {
        // Conditions on a new Service date from before a rollback, since upstream does not remove them.
        if parsed.service.stage == Stage::NeedsFinalizer && !parsed.is_published() {
            return Self { is_new: true, ..Self::default() };
        }
        let reported = &parsed.service.reported;
        let mut recent = Recent::default();
        // The conditions stand in for a status that the API server has wiped.
        if !parsed.is_published() {
            let with_rules = reported.held_ports.iter().map(|held| &held.address);
            recent.reported_addresses.extend(with_rules.chain(&reported.addresses_without_rules));
            recent.frontend_addresses.clone_from(&recent.reported_addresses);
            recent.ports.extend(reported.held_ports.iter().map(|held| held.port));
        }
        Self {
            had_public_ip_to_delete: reported.has_public_ip_to_delete,
            held_ports: HeldPorts::reported(parsed),
            recent,
            ..Self::default()
        }
    }

    /// The public IPs that the Service gives up if it does not want them now.
    pub(crate) fn former_public_ips(&self) -> impl Iterator<Item = &ResourceId> {
        self.recent.public_ips.iter().chain(&self.recent.awaited_public_ips).chain(&self.predecessors_public_ips)
    }

    /// Whether this process may have made a public IP for the Service in a group, even if it has never read that back.
    pub(crate) fn has_asked_for_public_ip_in(&self, settings: &Settings, azure: &AzureState, group: &GroupId) -> bool {
        let mut in_group = self.recent.public_ips.iter().filter(|id| id.group().as_ref() == Some(group));
        in_group.any(|id| has_generated_name(settings, id) && !is_users_own(settings, azure, id))
    }

    pub(crate) fn note_request(&mut self, parsed: &ParsedService) {
        self.has_had_finalizer |= parsed.service.stage != Stage::NeedsFinalizer;
        self.recent.ports.extend(parsed.port_numbers());
        self.recent.node_ports.extend(parsed.service.ports.iter().filter_map(|port| port.node_port));
        // The API server wipes the status of a Service that stops being a load balancer.
        let published = parsed.published_frontend_addresses();
        let published = published.filter(|address| !self.recent.additional_addresses.contains(address));
        self.recent.frontend_addresses.extend(published);
        self.recent.was_local |= parsed.service.is_local();
        self.had_public_ip_to_delete &= parsed.is_deleting();
    }

    pub(crate) fn note_model(&mut self, model: &ServiceModel) {
        self.configuration = Some(model.lb.configuration);
        self.recent.additional_addresses.extend(&model.additional_addresses);
        for frontend in &model.frontends {
            self.recent.frontend_addresses.extend(frontend.address);
            if frontend.is_pinned {
                self.recent.pinned.extend(frontend.ip());
            }
            let FrontendAddress::Public(public_ip) = &frontend.source else { continue };
            self.recent.public_ips.insert(public_ip.id.clone());
            self.recent.public_ips.extend(public_ip.replacement.clone());
            if !frontend.is_pinned {
                self.managed_public_ips.insert(public_ip.id.clone());
            }
            if public_ip.is_kept_alternate {
                self.recent.kept_alternates.insert(public_ip.id.clone());
            }
            if public_ip.are_ip_tags_rewritten {
                self.rewritten_ip_tags.clone_from(&model.public_ip_options.ip_tags);
            }
        }
    }

    /// A Service whose rules are moved to another address or load balancer is seen to give up the old one, published or not.
    /// Rules of a family that it has dropped are no evidence against a public IP, since upstream leaves those behind,
    /// unless the Service has no address at all: its status was wiped when it stopped being a load balancer.
    pub(crate) fn note_former_addresses(&mut self, azure: &AzureState, parsed: &ParsedService, model: &ServiceModel) {
        for index in azure.load_balancers() {
            for frontend in index.frontends_used_by(&parsed.name_prefix) {
                let address = azure.frontend_address(frontend);
                let has_family = model.frontends.iter().any(|wanted| Some(wanted.family) == address.map(Family::of));
                if index.lb.internal || index.lb != model.lb || has_family || !parsed.is_published() {
                    self.recent
                        .public_ips
                        .extend(frontend.properties.public_ip.as_ref().map(|public_ip| public_ip.id.clone()));
                    self.recent.frontend_addresses.extend(address);
                }
            }
        }
        // Only a change of IP tags puts a Service on the alternate name, and it gives up the public IP of the usual one.
        for (family, ids) in parsed.managed_ids() {
            if model.public_ips().any(|(_, public_ip)| public_ip.id == ids.alternate) {
                let usual = ids.to_create.iter().filter_map(|id| azure.public_ips.get(id));
                let replaced = usual.filter(|public_ip| Family::from_version(&public_ip.properties.version) == family);
                self.recent.public_ips.extend(replaced.map(|public_ip| public_ip.id.clone()));
            }
        }
    }

    /// Whether a load balancer's only frontend has no rules, and has an address that the Service has just moved off. If it is
    /// named after another Service, only this history ties it to the Service, which removes it once it is no longer the last.
    pub(crate) fn has_left_last_frontend(&self, azure: &AzureState, index: &LoadBalancerIndex) -> bool {
        let address = index.unused_last_frontend().and_then(|only| azure.frontend_address(only));
        address.is_some_and(|address| self.recent.frontend_addresses.contains(&address))
    }

    /// Nothing is left of what the Service asked for earlier.
    pub(crate) fn settle(&mut self, parsed: &ParsedService, model: &ServiceModel) {
        self.recent = Recent::default();
        self.requested_ip_tags = None;
        self.note_model(model);
        self.note_request(parsed);
        let current = &self.recent.public_ips;
        self.managed_public_ips.retain(|id| current.contains(id));
    }
}

impl ServiceRecord {
    /// The rules of a Service that is being deleted can go before their frontend, and may be all that ties it to that.
    pub(crate) fn note_addresses_of_deletion(&mut self, azure: &AzureState) {
        if !self.parsed.is_deleting() {
            return;
        }
        let used = azure.load_balancers().iter().flat_map(|index| index.frontends_used_by(&self.parsed.name_prefix));
        self.history.recent.frontend_addresses.extend(used.filter_map(|frontend| azure.frontend_address(frontend)));
    }

    /// For a Service that has no model: the addresses that are kept for it when their users leave.
    pub(crate) fn note_awaited_addresses(&mut self, settings: &Settings, azure: &AzureState) {
        self.note_awaited_pins(azure);
        self.note_lent_public_ips(settings, azure);
    }

    fn note_awaited_pins(&mut self, azure: &AzureState) {
        let pins = &self.parsed.refs.pins;
        let by_address = pins.addresses.iter().flat_map(|address| azure.public_ips.with_address(*address));
        let ids = by_address.map(|public_ip| &public_ip.id).chain(&pins.public_ips);
        self.history.recent.awaited_public_ips.extend(ids.cloned());
        let has_frontend = |address: &&IpAddr| azure.frontend_with_ip(&FrontendIp::Private(**address)).is_some();
        self.history.recent.awaited_private_addresses.extend(pins.addresses.iter().filter(has_frontend));
    }

    /// A managed public IP that others use on a frontend of the Service's name is left to it when they go.
    fn note_lent_public_ips(&mut self, settings: &Settings, azure: &AzureState) {
        let Self { parsed, history } = self;
        let frontends =
            azure.load_balancers().iter().flat_map(|index| index.frontends_named_after(&parsed.name_prefix));
        let attached = frontends.filter_map(|frontend| Some(&frontend.properties.public_ip.as_ref()?.id));
        let is_of_others = |id: &&ResourceId| {
            let users = azure.public_ips.get(id).and_then(|public_ip| managed_for(settings, public_ip));
            users.is_some_and(|users| !users.contains(&parsed.key))
        };
        history.recent.awaited_public_ips.extend(attached.filter(is_of_others).cloned());
    }

    /// The node ports that the Service's rules in Azure send traffic to.
    pub(crate) fn forwarded_node_ports<'a>(&'a self, azure: &'a AzureState) -> impl Iterator<Item = u16> + use<'a> {
        let rules = azure.load_balancers().iter().flat_map(|index| index.rules_of(&self.parsed.name_prefix));
        let to_nodes = rules.filter(|rule| rule.properties.floating_ip != Some(true));
        to_nodes.filter_map(|rule| u16::try_from(rule.properties.backend_port?).ok())
    }

    /// The existing public IPs that the Service may have, or have had.
    pub(crate) fn public_ips<'a>(&self, azure: &'a AzureState) -> Vec<&'a PublicIp> {
        let Self { parsed, history } = self;
        let public_ips = &azure.public_ips;
        let frontends = azure.load_balancers().iter().flat_map(|index| self.frontends_on(index));
        let attached = frontends.filter_map(|frontend| Some(&frontend.properties.public_ip.as_ref()?.id));
        let mut all: Vec<_> = attached.chain(&history.recent.public_ips).filter_map(|id| public_ips.get(id)).collect();
        all.extend(public_ips.tagged_with(&parsed.key));
        all.extend(parsed.service.published.iter().flat_map(|address| public_ips.with_address(*address)));
        all.sort_by_key(|public_ip| &public_ip.id);
        all.dedup_by_key(|public_ip| &public_ip.id);
        all
    }

    pub(crate) fn to_report(&self, settings: &Settings, azure: &AzureState) -> Reported {
        let Self { parsed, history } = self;
        let group = &parsed.refs.public_ip_group;
        let is_managed_there = |public_ip: &PublicIp| {
            public_ip.id.group().as_ref() == Some(group) && managed_for(settings, public_ip).is_some()
        };
        let has_public_ip_to_delete = parsed.is_deleting()
            && *group != settings.public_ip_group
            && (history.had_public_ip_to_delete
                || history.has_asked_for_public_ip_in(settings, azure, group)
                || self.public_ips(azure).into_iter().any(is_managed_there));
        let held_ports = history.held_ports.all().to_vec();
        let has_rules = |address: IpAddr| held_ports.iter().any(|held| held.address == address);
        let may_have_entries = |address: IpAddr| azure.nsg().is_none() || azure.has_nsg_entries_for(address);
        let addresses = history.recent.frontend_addresses.iter().copied();
        let addresses_without_rules =
            addresses.filter(|address| !has_rules(*address) && may_have_entries(*address)).collect();
        Reported { held_ports, addresses_without_rules, has_public_ip_to_delete }
    }

    /// Whether the Service has never had our finalizer, before which nothing is made for it in Azure.
    pub(crate) fn has_made_nothing(&self) -> bool {
        self.history.is_new && !self.history.has_had_finalizer
    }

    /// Whether an earlier process may have made an internal load balancer for the Service, of which no sign is to be seen.
    pub(crate) fn may_have_unseen_load_balancer(&self, azure: &AzureState) -> bool {
        let Self { parsed, history } = self;
        let may_be_internal = parsed.source_rules.as_ref().is_none_or(|rules| rules.internal);
        let is_seen = || azure.load_balancers().iter().any(|index| index.has_parts_of(&parsed.name_prefix));
        may_be_internal && !history.is_new && !parsed.is_published() && !is_seen()
    }

    /// Whether the Service pins an address that is not in its status.
    pub(crate) fn awaits_pin(&self, azure: &AzureState) -> bool {
        let pins = &self.parsed.refs.pins;
        let named = pins.public_ips.iter().filter_map(|id| address_of(azure.public_ips.get(id)?));
        named.chain(pins.addresses.iter().copied()).any(|address| !self.parsed.has_published(Some(address)))
    }

    /// Whether the Service, or a deleted one of the same name, has left a load balancer's only frontend behind without rules.
    pub(crate) fn has_last_frontend(&self, azure: &AzureState) -> bool {
        azure.load_balancers().iter().any(|index| {
            let Some(only) = index.unused_last_frontend() else { return false };
            // A shared public IP passes to its last user, while its frontend keeps the name of the first.
            let is_its_own = |id: &ResourceId| {
                self.history.predecessors_public_ips.contains(id)
                    || azure.public_ips.tagged_with(&self.parsed.key).any(|tagged| tagged.id == *id)
            };
            let has_its_public_ip = only.properties.public_ip.as_ref().is_some_and(|link| is_its_own(&link.id));
            has_its_public_ip || self.frontends_on(index).next().is_some()
        })
    }

    /// The frontends that are named after the Service, or that its rules use. A frontend may be repeated.
    pub(crate) fn frontends_on<'a>(
        &self,
        index: &'a LoadBalancerIndex,
    ) -> impl Iterator<Item = &'a Frontend> + use<'a> {
        let prefix = &self.parsed.name_prefix;
        index.frontends_named_after(prefix).chain(index.frontends_used_by(prefix))
    }
}

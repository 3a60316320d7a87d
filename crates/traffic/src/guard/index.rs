//! Finds Services, Nodes and Azure's resources by name and by address, and says whose each part is.

use std::{cell::OnceCell, collections::HashMap, net::IpAddr};

use azure_ccm_arm::{
    Name, ResourceId,
    network::{PublicIp, Rule},
};

use super::{
    Guard, Node, Service,
    ownership::{name_prefix, prefix_in, tagged_services},
};
use crate::documents::{PublicIps, ResolvedFrontend, ResolvedLoadBalancer, address_of, id_of};

type Services<'a, K> = HashMap<K, Vec<&'a Service>>;

#[derive(Default)]
pub(super) struct Indexes<'a> {
    public_ips: OnceCell<PublicIps<'a>>,
    public_ips_by_address: OnceCell<HashMap<IpAddr, &'a PublicIp>>,
    load_balancers: OnceCell<Vec<ResolvedLoadBalancer<'a>>>,
    routes: OnceCell<Vec<Route<'a>>>,
    services_by_prefix: OnceCell<HashMap<Name, &'a Service>>,
    services_by_name: OnceCell<Services<'a, &'a Name>>,
    services_by_address: OnceCell<Services<'a, IpAddr>>,
    services_by_pinned_id: OnceCell<Services<'a, &'a ResourceId>>,
    nodes: OnceCell<HashMap<IpAddr, &'a Node>>,
}

/// Whose a rule, probe or frontend is, by its name.
#[derive(Clone, Copy)]
pub(super) enum Owner<'a> {
    Service(&'a Service),
    /// It was made for a Service that this cluster does not have.
    Orphan,
    Foreign,
}

/// A load-balancing rule, with where it is and whose it is.
#[derive(Clone, Copy)]
pub(super) struct Route<'a> {
    pub(super) load_balancer: &'a ResourceId,
    pub(super) frontend: ResolvedFrontend<'a>,
    pub(super) rule: &'a Rule,
    pub(super) owner: Owner<'a>,
}

impl<'a> Route<'a> {
    pub(super) fn service(&self) -> Option<&'a Service> {
        match self.owner {
            Owner::Service(service) => Some(service),
            Owner::Orphan | Owner::Foreign => None,
        }
    }
}

impl<'a> Guard<'a> {
    pub(super) fn public_ips(&self) -> &PublicIps<'a> {
        self.indexes.public_ips.get_or_init(|| self.documents.public_ips_by_id())
    }

    pub(super) fn public_ip_at(&self, address: IpAddr) -> Option<&'a PublicIp> {
        let with_address = |public_ip: &&'a PublicIp| Some((address_of(public_ip)?, *public_ip));
        let build = || self.documents.public_ips.iter().filter_map(with_address).collect();
        self.indexes.public_ips_by_address.get_or_init(build).get(&address).copied()
    }

    pub(super) fn load_balancers(&self) -> &[ResolvedLoadBalancer<'a>] {
        self.indexes.load_balancers.get_or_init(|| {
            let documents = self.documents.load_balancers.iter();
            documents.map(|document| ResolvedLoadBalancer::new(document, self.public_ips())).collect()
        })
    }

    pub(super) fn load_balancer(&self, id: &ResourceId) -> Option<&ResolvedLoadBalancer<'a>> {
        self.load_balancers().iter().find(|load_balancer| load_balancer.document.id == *id)
    }

    /// The load-balancing rules of every load balancer.
    pub(super) fn routes(&self) -> &[Route<'a>] {
        self.indexes.routes.get_or_init(|| {
            let mut routes = Vec::new();
            for load_balancer in self.load_balancers() {
                routes.extend(load_balancer.rules().iter().filter_map(|rule| self.route(load_balancer, rule)));
            }
            routes
        })
    }

    pub(super) fn route(&self, load_balancer: &ResolvedLoadBalancer<'a>, rule: &'a Rule) -> Option<Route<'a>> {
        Some(Route {
            load_balancer: &load_balancer.document.id,
            frontend: load_balancer.frontend_of(rule)?,
            rule,
            owner: self.owner(&rule.name),
        })
    }

    pub(super) fn owner(&self, name: &Name) -> Owner<'a> {
        let Some(prefix) = prefix_in(name) else { return Owner::Foreign };
        let build = || self.services.iter().map(|service| (name_prefix(&service.uid), *service)).collect();
        match self.indexes.services_by_prefix.get_or_init(build).get(&prefix) {
            Some(service) => Owner::Service(service),
            None => Owner::Orphan,
        }
    }

    /// The Services with this `namespace/name`. There are two while a Service is being cleaned up beside its successor.
    pub(super) fn services_named(&self, name: &str) -> &[&'a Service] {
        let index = self.indexes.services_by_name.get_or_init(|| self.group_services(|service| [&service.name]));
        index.get(&Name::from(name)).map_or(&[], Vec::as_slice)
    }

    /// The Services that pin or publish an address, gave it up, or that the tags of its public IP name. They take over
    /// what a predecessor left there.
    pub(super) fn claimants(&self, address: Option<IpAddr>, public_ip: Option<&PublicIp>) -> Vec<&'a Service> {
        let by_address = self.indexes.services_by_address.get_or_init(|| {
            self.group_services(|service| {
                let others = service.pinned_addresses.iter().chain(&service.given_up).copied();
                service.published_frontends().chain(others)
            })
        });
        let mut claimants = address.and_then(|address| by_address.get(&address)).cloned().unwrap_or_default();
        if let Some(public_ip) = public_ip {
            let build = || self.group_services(|service| &service.pinned_public_ips);
            let by_id = self.indexes.services_by_pinned_id.get_or_init(build);
            claimants.extend(by_id.get(&public_ip.id).into_iter().flatten());
            claimants.extend(tagged_services(public_ip, &self.cluster.name).flat_map(|name| self.services_named(name)));
        }
        claimants.sort_by_key(|service| &service.uid);
        claimants.dedup_by_key(|service| &service.uid);
        claimants
    }

    pub(super) fn claimants_of(&self, frontend: &ResolvedFrontend<'_>) -> Vec<&'a Service> {
        self.claimants(frontend.address, frontend.public_ip)
    }

    pub(super) fn node_at(&self, address: IpAddr) -> Option<&'a Node> {
        let nodes = self.indexes.nodes.get_or_init(|| {
            let mut nodes = HashMap::with_capacity(self.nodes.len());
            for node in self.nodes {
                for address in &node.addresses {
                    // A new Node can have the address of an old one that is still being deleted.
                    let entry = nodes.entry(*address).or_insert(node);
                    if node.is_member {
                        *entry = node;
                    }
                }
            }
            nodes
        });
        nodes.get(&address).copied()
    }

    /// Whether `prune` was told to delete an orphaned rule, or the frontend or load balancer that has it.
    pub(super) fn is_pruned(&self, route: &Route<'_>) -> bool {
        let ids = [Some(&route.rule.id), id_of(&route.rule.properties.frontend), Some(route.load_balancer)];
        ids.into_iter().flatten().any(|id| self.evidence.pruned.contains(id))
    }

    fn group_services<K, I>(&self, keys: impl Fn(&'a Service) -> I) -> Services<'a, K>
    where
        K: Eq + std::hash::Hash,
        I: IntoIterator<Item = K>,
    {
        let mut groups = Services::new();
        for service in self.services {
            for key in keys(service) {
                groups.entry(key).or_default().push(*service);
            }
        }
        groups
    }
}

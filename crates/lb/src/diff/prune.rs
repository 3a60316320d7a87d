//! The writes that delete orphans.
//!
//! They come in stages, in the order that Azure needs: private link services, rules, NSG entries, frontends, public IPs. Only a
//! frontend or a public IP shows whose an NSG entry is, so a run that stops after any stage leaves orphans that are found again.

use std::{
    collections::{BTreeSet, HashSet},
    net::IpAddr,
    sync::Arc,
};

use azure_ccm_arm::{
    ResourceId,
    network::{LoadBalancer, Pool, SecurityRule},
};

use crate::{
    Orphan, OrphanKind,
    actual::{LoadBalancerIndex, NsgRule, Query, name_of, pools_of},
    evidence::ReleasedPublicIp,
    inputs::Inputs,
    model,
    operation::Request,
    settings::LbId,
};

/// One write, with the orphans that it deletes.
#[derive(Debug)]
pub(crate) struct Removal {
    pub(crate) resource: Query,
    pub(crate) request: Request,
    pub(crate) orphans: Vec<Orphan>,
}

impl Removal {
    pub(crate) fn deleted_load_balancer(&self) -> Option<LbId> {
        match (&self.request, &self.resource) {
            (Request::DeleteLoadBalancer(_), Query::LoadBalancer(lb)) => Some(*lb),
            _ => None,
        }
    }
}

struct Pruner<'a> {
    inputs: &'a Inputs<'a>,
    orphans: &'a BTreeSet<Orphan>,
    wanted: &'a BTreeSet<LbId>,
}

/// The writes of the first stage that has any. The load balancers that are `wanted` by a Service stay.
pub(crate) fn next_stage(inputs: &Inputs<'_>, orphans: &BTreeSet<Orphan>, wanted: &BTreeSet<LbId>) -> Vec<Removal> {
    let pruner = Pruner { inputs, orphans, wanted };
    let indexes = inputs.azure.load_balancers();
    let stages: [&dyn Fn() -> Vec<Removal>; 5] = [
        &|| pruner.of_kind(OrphanKind::PrivateLink).filter_map(|orphan| pruner.private_link(orphan)).collect(),
        &|| indexes.iter().filter_map(|index| pruner.rules(index)).collect(),
        &|| pruner.nsg_entries().into_iter().collect(),
        &|| indexes.iter().filter_map(|index| pruner.frontends(index)).collect(),
        &|| pruner.of_kind(OrphanKind::PublicIp).filter_map(|orphan| pruner.public_ip(orphan)).collect(),
    ];
    stages.into_iter().map(|stage| stage()).find(|removals| !removals.is_empty()).unwrap_or_default()
}

impl Pruner<'_> {
    fn of_kind(&self, kind: OrphanKind) -> impl Iterator<Item = &Orphan> {
        self.orphans.iter().filter(move |orphan| orphan.kind == kind)
    }

    fn parts_of(&self, index: &LoadBalancerIndex, kind: OrphanKind) -> Vec<Orphan> {
        self.of_kind(kind).filter(|orphan| orphan.id.is_within(&index.id)).cloned().collect()
    }

    fn private_link(&self, orphan: &Orphan) -> Option<Removal> {
        let link = self.inputs.azure.private_links.get(&orphan.id)?;
        // The first request takes only the connections, if the link has any.
        let has_connections = link.properties.connections.iter().any(|connection| connection.id.is_within(&link.id));
        Some(Removal {
            resource: Query::PrivateLink(link.id.clone()),
            request: Request::DeletePrivateLink(Arc::new(link.clone())),
            orphans: if has_connections { Vec::new() } else { vec![orphan.clone()] },
        })
    }

    /// Rules, with the probes and pools that no other rule uses.
    fn rules(&self, index: &LoadBalancerIndex) -> Option<Removal> {
        let mut orphans = self.parts_of(index, OrphanKind::Rule);
        let staying: Vec<_> = index.all_rules().filter(|rule| !has(&orphans, &rule.id)).collect();
        let probes: HashSet<_> =
            staying.iter().filter_map(|rule| rule.properties.probe.as_ref()).map(name_of).collect();
        let pools: HashSet<_> = staying.iter().flat_map(|rule| pools_of(rule)).collect();
        let has_nics = |pool: &Pool| !pool.properties.ip_configurations.is_empty();
        for probe in self.parts_of(index, OrphanKind::Probe) {
            if !probes.contains(&probe.id.name()) {
                orphans.push(probe);
            }
        }
        for pool in self.parts_of(index, OrphanKind::Pool) {
            if !pools.contains(&pool.id.name()) && !index.pool(&pool.id.name()).is_some_and(has_nics) {
                orphans.push(pool);
            }
        }
        without_parts(index, orphans)
    }

    fn frontends(&self, index: &LoadBalancerIndex) -> Option<Removal> {
        let azure = self.inputs.azure;
        let mut orphans = self.parts_of(index, OrphanKind::Frontend);
        orphans
            .retain(|orphan| !index.is_frontend_used(&orphan.id.name()) && azure.private_link_on(&orphan.id).is_none());
        if orphans.is_empty() || index.frontends().iter().any(|frontend| !has(&orphans, &frontend.id)) {
            return without_parts(index, orphans);
        }
        // Azure refuses a write that takes a load balancer's last frontend.
        if model::must_stay(self.inputs, index, &HashSet::new()) || self.wanted.contains(&index.lb) {
            orphans.pop();
            return without_parts(index, orphans);
        }
        let request = Request::DeleteLoadBalancer(Arc::clone(index.document()));
        Some(Removal { resource: Query::LoadBalancer(index.lb), request, orphans })
    }

    fn nsg_entries(&self) -> Option<Removal> {
        let orphans: Vec<_> = self.of_kind(OrphanKind::NsgEntry).cloned().collect();
        if orphans.is_empty() {
            return None;
        }
        let held = self.inputs.azure.nsg()?.document();
        let mut body = held.as_ref().clone();
        body.properties.rules.retain_mut(|rule| {
            let id = held.id.child("securityRules", &rule.name);
            let mut entries = orphans.iter().filter(|orphan| orphan.id == id);
            entries.all(|entry| entry.destination.is_some_and(|destination| remove_destination(rule, destination)))
        });
        Some(Removal { resource: Query::Nsg, request: Request::PutNsg(Arc::new(body)), orphans })
    }

    fn public_ip(&self, orphan: &Orphan) -> Option<Removal> {
        let released = ReleasedPublicIp::pruned(self.inputs.azure, orphan)?;
        let request = Request::DeletePublicIp(released);
        Some(Removal { resource: Query::PublicIp(orphan.id.clone()), request, orphans: vec![orphan.clone()] })
    }
}

fn has(orphans: &[Orphan], id: &ResourceId) -> bool {
    orphans.iter().any(|orphan| orphan.id == *id)
}

fn without_parts(index: &LoadBalancerIndex, orphans: Vec<Orphan>) -> Option<Removal> {
    if orphans.is_empty() {
        return None;
    }
    let mut body = LoadBalancer::clone(index.document());
    let properties = &mut body.properties;
    properties.frontends.retain(|frontend| !has(&orphans, &frontend.id));
    properties.rules.retain(|rule| !has(&orphans, &rule.id));
    properties.probes.retain(|probe| !has(&orphans, &probe.id));
    properties.pools.retain(|pool| !has(&orphans, &pool.id));
    properties.pools.iter_mut().for_each(Pool::omit_nic_members);
    let request = Request::PutLoadBalancer { body: Arc::new(body), base: Some(Arc::clone(index.document())) };
    Some(Removal { resource: Query::LoadBalancer(index.lb), request, orphans })
}

/// Gives whether the rule has a destination left.
fn remove_destination(rule: &mut SecurityRule, destination: IpAddr) -> bool {
    let is_it = |text: &str| text.parse() == Ok(destination);
    rule.properties.destination.take_if(|text| is_it(text));
    rule.properties.destinations.retain(|text| !is_it(text));
    NsgRule::destination_texts(rule).next().is_some()
}

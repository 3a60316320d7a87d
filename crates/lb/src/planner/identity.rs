//! Checks the cluster's name against Azure. Under a wrong `--cluster-name`, or beside another cluster of the same name, the
//! first write would cut off live Services or send their traffic to the wrong Nodes.

use std::collections::BTreeSet;

use azure_ccm_arm::{Name, network::PublicIp};
use azure_ccm_vmset::PoolTarget;

use crate::{
    Settings, Uid,
    actual::{LoadBalancerIndex, OtherLoadBalancer, Query, address_of, ip_members, pools_of, service_pools},
    evidence::is_named_after,
    history::ServiceRecord,
    inputs::Inputs,
    names, tags,
};

/// Why nothing is written and no finalizer is released.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says it")]
pub enum IdentityMismatch {
    #[error(
        "nothing is written to Azure, since Service {service} has {what} under the cluster name {other}, and --cluster-name is {ours}; start under the name that the cluster has always had"
    )]
    OtherName { service: Name, what: String, other: Name, ours: Name },
    #[error(
        "nothing is written to Azure, since load balancer {0} serves only Services and running VMs that this cluster does not know; if another cluster has the same --cluster-name, give this one a name of its own"
    )]
    OtherCluster(Name),
    #[error(
        "nothing is written to Azure, since Service {service} has rules on load balancer {load_balancer}, which the cloud config does not name, and nothing there has the cluster name {ours}; start under the name that the cluster has always had, or put that load balancer back in the config"
    )]
    UnknownName { service: Name, load_balancer: Name, ours: Name },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Identity {
    Matches,
    /// The cluster's name cannot be checked until this query has been read.
    Unread(Query),
    Mismatch(IdentityMismatch),
}

/// `unverified` are the Services that an earlier process may have served. Those that are found in order are taken out.
pub(super) fn check(inputs: &Inputs<'_>, unverified: &mut BTreeSet<Uid>) -> Identity {
    let mut unread = None;
    let mut mismatch = None;
    unverified.retain(|uid| {
        let Some(record) = inputs.services.get(uid) else { return false };
        match check_service(inputs, record) {
            Identity::Matches => unread_public_ips(inputs, record).is_some(),
            Identity::Unread(query) => {
                unread.get_or_insert(query);
                true
            }
            Identity::Mismatch(found) => {
                mismatch.get_or_insert(found);
                true
            }
        }
    });
    let of_services = mismatch.map(Identity::Mismatch).or(unread.map(Identity::Unread));
    let mut of_load_balancers = inputs.azure.load_balancers().iter().map(|index| check_load_balancer(inputs, index));
    of_services.or_else(|| of_load_balancers.find(|found| *found != Identity::Matches)).unwrap_or(Identity::Matches)
}

fn check_service(inputs: &Inputs<'_>, record: &ServiceRecord) -> Identity {
    let Inputs { settings, azure, .. } = inputs;
    let parsed = &record.parsed;
    let mismatch = |what: String, other: Name| {
        let ours = settings.cluster.as_str().into();
        Identity::Mismatch(IdentityMismatch::OtherName { service: parsed.key.clone(), what, other, ours })
    };
    let with_rules = azure.load_balancers().iter().find(|index| index.has_rules_of(&parsed.name_prefix));

    // An address that a Service pins may well be another cluster's, as when a cluster replaces an older one.
    for public_ip in azure.public_ips.tagged_with(&parsed.key) {
        let is_in_use = with_rules.is_none() || parsed.has_published(address_of(public_ip));
        let is_pinned = inputs.services.pinning(public_ip).any(|pinning| pinning.parsed.uid() == parsed.uid());
        if is_in_use
            && !is_pinned
            && let Some(other) = made_under_other_name(inputs, record, public_ip)
        {
            return mismatch(format!("public IP {}", public_ip.name), other);
        }
    }
    if let Some(index) = with_rules {
        // With `loadBalancerName`, only the pool has the cluster's name. A rule that someone has repointed is mere drift.
        let has_cluster_pool = index.pools().iter().any(|pool| is_cluster_pool(settings, &pool.name));
        let mut pools = index.rules_of(&parsed.name_prefix).flat_map(pools_of);
        return match pools.find(|pool| parsed.local_pool_names().all(|own| own != *pool)) {
            Some(pool) if !has_cluster_pool => mismatch(format!("rules on load balancer {}", index.name()), pool),
            _ => Identity::Matches,
        };
    }
    let Some(others) = &azure.other_load_balancers else { return Identity::Unread(Query::OtherLoadBalancers) };
    let mut serving = others.iter().filter(|other| other.name_prefixes.contains(&parsed.name_prefix));
    let has_cluster_pool = |other: &&OtherLoadBalancer| other.pools.iter().any(|pool| is_cluster_pool(settings, pool));
    let Some(other) = serving.find(|other| !has_cluster_pool(other)) else {
        let unread = azure.uncertain_load_balancer().map(Query::LoadBalancer).or(unread_public_ips(inputs, record));
        return match unread {
            Some(query) if parsed.is_published() => Identity::Unread(query),
            _ => Identity::Matches,
        };
    };
    let has_own_pool = settings.is_multiple() && parsed.local_pool_names().any(|own| other.pools.contains(&own));
    if !has_own_pool {
        let pool = other.pools.first().unwrap_or(&other.name);
        return mismatch(format!("rules on load balancer {}", other.name), pool.clone());
    }
    // A Local Service's own pool has no cluster name, so its load balancer may merely have been taken out of the config.
    if is_name_in_use(inputs) {
        return Identity::Matches;
    }
    match azure.uncertain_load_balancer() {
        Some(lb) => Identity::Unread(Query::LoadBalancer(lb)),
        None => Identity::Mismatch(IdentityMismatch::UnknownName {
            service: parsed.key.clone(),
            load_balancer: other.name.clone(),
            ours: settings.cluster.as_str().into(),
        }),
    }
}

/// The list of the resource group that a Service names, if that is still to be read. The Service itself waits for it, while
/// the others need not: its rules show the cluster's name as well.
fn unread_public_ips(inputs: &Inputs<'_>, record: &ServiceRecord) -> Option<Query> {
    let group = &record.parsed.refs.public_ip_group;
    let is_unread = inputs.azure.public_ips.collection().listing(group).is_none() && record.parsed.spec.is_ok();
    is_unread.then(|| Query::PublicIps(group.clone()))
}

fn is_cluster_pool(settings: &Settings, pool: &Name) -> bool {
    settings.cluster_pool_family(pool).is_some()
}

/// Whether a load balancer, a pool or a public IP has this cluster's name.
fn is_name_in_use(inputs: &Inputs<'_>) -> bool {
    let Inputs { settings, azure, .. } = inputs;
    let has_name = |index: &LoadBalancerIndex| {
        index.name() == names::load_balancer(&settings.cluster, index.lb.internal)
            || index.pools().iter().any(|pool| is_cluster_pool(settings, &pool.name))
    };
    let mut public_ips = azure.public_ips.collection().all();
    azure.load_balancers().iter().any(|index| index.exists() && has_name(index))
        || public_ips.any(|public_ip| tags::names_cluster(public_ip, &settings.cluster) == Some(true))
}

/// The cluster name under which a public IP was made for this very Service, unless that is ours.
fn made_under_other_name(inputs: &Inputs<'_>, record: &ServiceRecord, public_ip: &PublicIp) -> Option<Name> {
    let prefix = &record.parsed.name_prefix;
    let other = tags::CLUSTER.read(public_ip)?;
    if other.eq_ignore_ascii_case(&inputs.settings.cluster) || is_named_after(inputs.settings, &public_ip.name, prefix)
    {
        return None;
    }
    let made_for = names::prefix_in_public_ip(&public_ip.name, other)?;
    // A restored Service has a public IP that is named after its predecessor, so only its status shows the tie.
    let is_published = record.parsed.published_frontend_addresses().any(|own| Some(own) == address_of(public_ip));
    (prefix.starts_with(made_for.as_str()) || is_published).then(|| other.into())
}

fn check_load_balancer(inputs: &Inputs<'_>, index: &LoadBalancerIndex) -> Identity {
    let Inputs { settings, azure, services, nodes, .. } = inputs;
    let mut prefixes = index.name_prefixes().peekable();
    if prefixes.peek().is_none() || prefixes.any(|prefix| services.with_prefix(prefix).is_some()) {
        return Identity::Matches;
    }
    let pools = service_pools(settings, index.document());
    let mut addresses = pools.iter().flat_map(|pool| ip_members(pool)).map(|(address, _)| address).peekable();
    let nics = pools.iter().flat_map(|pool| &pool.properties.ip_configurations);
    let listed: BTreeSet<_> = nics.filter_map(|member| PoolTarget::owning(&member.id)).collect();
    if listed.is_empty() && addresses.peek().is_none() {
        return Identity::Matches;
    }
    let mut machines = nodes.all().filter_map(|node| node.machine.found());
    if addresses.any(|address| nodes.has_address(address))
        || machines.any(|machine| listed.contains(&PoolTarget::Machine(machine.clone())))
    {
        return Identity::Matches;
    }
    let Some(vms) = azure.member_vms.get(&index.lb) else { return Identity::Unread(Query::MemberVms(index.lb)) };
    let is_known = nodes.all().any(|node| {
        node.machine.found().is_some_and(|machine| vms.ids.contains(machine.vm()))
            || node.addresses.iter().any(|address| vms.addresses.contains(address))
    });
    if is_known || !vms.is_any_running {
        return Identity::Matches;
    }
    Identity::Mismatch(IdentityMismatch::OtherCluster(index.name()))
}

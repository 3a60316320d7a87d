//! The tags that say whose a public IP, a private link service or an emptied load balancer is.

use azure_ccm_arm::{
    Name, Resource, Tagging, Tags,
    network::{LoadBalancer, PublicIp},
};

use crate::Settings;

/// A tag's key, and the one that older versions of upstream used.
pub(super) type Key = (&'static str, Option<&'static str>);

pub(super) const USERS: Key = ("k8s-azure-service", Some("service"));
pub(super) const CLUSTER: Key = ("k8s-azure-cluster-name", Some("kubernetes-cluster-name"));
pub(super) const LABELLER: Key = ("k8s-azure-dns-label-service", Some("kubernetes-dns-label-service"));
pub(super) const LINK_OWNER: Key = ("k8s-azure-owner-service", None);
const HEIR: Key = (USERS.0, None);

/// Azure refuses a resource with more.
const MAX_TAGS: usize = 50;

pub(super) fn read<P>(resource: &Resource<P>, (key, older): Key) -> Option<&str> {
    resource.tag(key).or_else(|| resource.tag(older?)).map(str::trim).filter(|value| !value.is_empty())
}

/// An older key stays as it is until its value changes, so that a takeover writes nothing.
pub(super) fn write<P>(resource: &mut Resource<P>, key: Key, value: Option<&str>) {
    if read(resource, key).map(Name::from) == value.map(Name::from) {
        return;
    }
    if let Some(older) = key.1 {
        resource.tags.remove(&older.into());
    }
    match value {
        Some(value) => resource.tags.insert(key.0.into(), Some(value.into())),
        None => resource.tags.remove(&key.0.into()),
    };
}

/// Applies the user's tags, which can neither change nor prune those of ownership.
pub(super) fn retag(tags: &mut Tags, tagging: &Tagging) {
    let before = tags.clone();
    if !tagging.apply(tags) {
        return;
    }
    for (key, older) in [USERS, CLUSTER, LABELLER, LINK_OWNER] {
        // An older key is an ordinary tag once the newer is there.
        for key in [key].into_iter().chain(older.filter(|_| !before.contains_key(&key.into()))) {
            match before.get_key_value(&key.into()) {
                Some((key, value)) => tags.insert(key.clone(), value.clone()),
                None => tags.remove(&key.into()),
            };
        }
    }
}

/// The Services that use a public IP, if this cluster manages it.
pub(super) fn users(settings: &Settings, address: &PublicIp) -> Option<Vec<Name>> {
    if read(address, CLUSTER).is_some_and(|cluster| !cluster.eq_ignore_ascii_case(&settings.cluster)) {
        return None;
    }
    // `service` is a common key of users' own, so a value counts only in the form `namespace/name`.
    let users: Vec<Name> =
        read(address, USERS)?.split(',').map(str::trim).filter(|user| user.contains('/')).map(Into::into).collect();
    (!users.is_empty()).then_some(users)
}

/// The Service that a load balancer was kept for when we took its last frontend.
pub(super) fn heir(balancer: &LoadBalancer) -> Option<&str> {
    read(balancer, HEIR).filter(|_| balancer.properties.frontends.is_empty())
}

/// Applies the user's tags, and names an heir for as long as there is no frontend.
pub(super) fn retag_balancer(balancer: &mut LoadBalancer, tagging: &Tagging, heir: Option<&str>) {
    write(balancer, HEIR, None);
    tagging.apply(&mut balancer.tags);
    if heir.is_some() && balancer.properties.frontends.is_empty() && balancer.tags.len() < MAX_TAGS {
        write(balancer, HEIR, heir);
    }
}

/// Whether the user's tags call for a write of a load balancer.
pub(super) fn needs_retagging(balancer: &LoadBalancer, tagging: &Tagging) -> bool {
    let mut tags = balancer.tags.clone();
    if heir(balancer).is_some() {
        tags.remove(&HEIR.0.into());
    }
    tagging.apply(&mut tags)
}

//! The tags that say whose a public IP or a private link service is. They are upstream's.

use azure_ccm_arm::{Name, Resource, Tagging, Tags};

use crate::limits::{MAX_TAG_KEY_LENGTH, MAX_TAG_VALUE_LENGTH, MAX_TAGS};

/// A tag's key, with the one that older releases of upstream used.
#[derive(Clone, Copy, Debug)]
pub struct OwnershipTag {
    key: &'static str,
    older_key: Option<&'static str>,
}

/// The Services that use a managed public IP, as `namespace/name` with commas. The one that it was made for comes first.
pub const SERVICES: OwnershipTag = OwnershipTag { key: "k8s-azure-service", older_key: Some("service") };
/// The cluster that made the resource.
pub const CLUSTER: OwnershipTag =
    OwnershipTag { key: "k8s-azure-cluster-name", older_key: Some("kubernetes-cluster-name") };
/// The Service that set a public IP's DNS label.
pub const DNS_LABEL_OWNER: OwnershipTag =
    OwnershipTag { key: "k8s-azure-dns-label-service", older_key: Some("kubernetes-dns-label-service") };
/// The Service whose annotations set up a private link service.
pub const PRIVATE_LINK_OWNER: OwnershipTag = OwnershipTag { key: "k8s-azure-owner-service", older_key: None };

/// The Service that had a public IP until `azure-pip-retain` made it the user's.
pub(crate) const RETAINED_FROM: OwnershipTag = OwnershipTag { key: "k8s-azure-retained-from", older_key: None };

/// A Service with `azure-pip-retain` that left a managed public IP while another still needed it as such.
pub(crate) const RETAIN_FOR: OwnershipTag = OwnershipTag { key: "k8s-azure-retain-for", older_key: None };

const ALL: [OwnershipTag; 5] = [SERVICES, CLUSTER, DNS_LABEL_OWNER, PRIVATE_LINK_OWNER, RETAIN_FOR];

impl OwnershipTag {
    /// The tag's value, unless it is absent or empty.
    pub fn read<P>(self, resource: &Resource<P>) -> Option<&str> {
        let value = resource.tag(self.key).or_else(|| resource.tag(self.older_key?))?;
        Some(value.trim()).filter(|value| !value.is_empty())
    }

    /// An older key stays as it is until its value changes, so that a takeover writes nothing.
    pub(crate) fn write<P>(self, resource: &mut Resource<P>, value: Option<&str>) {
        let value = value.map(|value| crate::names::truncate(value, MAX_TAG_VALUE_LENGTH));
        if self.read(resource).map(Name::from) == value.map(Name::from) {
            return;
        }
        if let Some(older_key) = self.older_key {
            resource.tags.remove(&older_key.into());
        }
        match value {
            Some(value) => resource.tags.insert(self.key.into(), Some(value.into())),
            None => resource.tags.remove(&self.key.into()),
        };
    }
}

/// Makes a managed public IP the user's own, for upstream too.
pub(crate) fn disown<P>(public_ip: &mut Resource<P>, service: &Name) {
    for tag in [SERVICES, CLUSTER, DNS_LABEL_OWNER, RETAIN_FOR] {
        tag.write(public_ip, None);
    }
    RETAINED_FROM.write(public_ip, Some(service.as_str()));
}

/// Whether the resource's cluster tag names `cluster`. `None` if it has no such tag.
pub(crate) fn names_cluster<P>(resource: &Resource<P>, cluster: &str) -> Option<bool> {
    let cluster = crate::names::truncate(cluster, MAX_TAG_VALUE_LENGTH);
    CLUSTER.read(resource).map(|tagged| tagged.eq_ignore_ascii_case(cluster))
}

/// The Services that [`SERVICES`] names. Users have a key `service` of their own, so only `namespace/name` counts.
pub(crate) fn services<P>(resource: &Resource<P>) -> Vec<Name> {
    let items = SERVICES.read(resource).unwrap_or_default().split(',').map(str::trim);
    items.filter(|item| item.contains('/')).map(Into::into).collect()
}

/// The value of [`SERVICES`], with as many Services as a tag has room for. The rules of the others show that they use the
/// address, and they move up when a tagged one goes.
pub(crate) fn join_services(services: &[Name]) -> String {
    let mut value = String::new();
    for service in services {
        let separator = if value.is_empty() { "" } else { "," };
        if value.len() + separator.len() + service.as_str().len() <= MAX_TAG_VALUE_LENGTH {
            value.push_str(separator);
            value.push_str(service.as_str());
        }
    }
    value
}

/// Whether Azure takes this tag.
pub(crate) fn is_valid(key: &str, value: &str) -> bool {
    (1..=MAX_TAG_KEY_LENGTH).contains(&key.chars().count())
        && value.chars().count() <= MAX_TAG_VALUE_LENGTH
        && !value.eq_ignore_ascii_case("null")
        && !key.contains(|c: char| c.is_control() || "<>%&\\?/".contains(c))
}

/// Applies the user's tags. They can neither change nor prune ownership tags, and new ones are left out once Azure would
/// refuse the resource for their number.
pub(crate) fn apply_user_tags(tags: &mut Tags, tagging: &Tagging) {
    let before = tags.clone();
    if !tagging.apply(tags) {
        return;
    }
    for tag in ALL {
        // An older key is an ordinary tag once the newer is there.
        let older_key = if before.contains_key(&tag.key.into()) { None } else { tag.older_key };
        for key in [Some(tag.key), older_key].into_iter().flatten().map(Name::from) {
            match before.get_key_value(&key) {
                Some((key, value)) => tags.insert(key.clone(), value.clone()),
                None => tags.remove(&key),
            };
        }
    }
    // One place is kept for DNS_LABEL_OWNER, which may come later.
    let is_label_tagged = tags.contains_key(&DNS_LABEL_OWNER.key.into());
    let room = if is_label_tagged { MAX_TAGS } else { MAX_TAGS - 1 };
    let mut new_keys: Vec<_> = tags.keys().filter(|key| !before.contains_key(key)).cloned().collect();
    while tags.len() > room
        && let Some(key) = new_keys.pop()
    {
        tags.remove(&key);
    }
}

#[cfg(test)]
mod tests {
    use azure_ccm_arm::network::PublicIp;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(128))]

        #[test]
        fn generated_tags_are_valid_for_any_number_of_services_and_user_tags(
            names in proptest::collection::vec("[a-z]{1,63}/[a-z]{1,63}", 1..30),
            cluster in "[a-z]{1,300}",
            user_tags in proptest::collection::vec(("[a-z]{1,8}", "[a-z]{0,8}"), 0..80),
        ) {
            let names: Vec<Name> = names.into_iter().map(Into::into).collect();
            let mut public_ip = PublicIp::default();
            CLUSTER.write(&mut public_ip, Some(&cluster));
            SERVICES.write(&mut public_ip, Some(&join_services(&names)));
            apply_user_tags(&mut public_ip.tags, &Tagging::new(user_tags, Vec::new()));
            DNS_LABEL_OWNER.write(&mut public_ip, Some(names[0].as_str()));

            prop_assert!(public_ip.tags.len() <= 50);
            prop_assert!(public_ip.tags.values().flatten().all(|value| value.len() <= 256));
            prop_assert_eq!(names_cluster(&public_ip, &cluster), Some(true));
            let tagged = services(&public_ip);
            prop_assert_eq!(&tagged[0], &names[0]);
            prop_assert!(tagged.iter().all(|name| names.contains(name)));
        }
    }
}

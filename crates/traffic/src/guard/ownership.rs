//! The names and tags that say whose an Azure resource is. They are upstream's, and are stated here a second time on
//! purpose: the guard shares no code with the planner.

use azure_ccm_arm::{Name, Resource, network::PublicIp};

use super::Service;

const PREFIX_LENGTH: usize = 32;
const MAX_NAME_LENGTH: usize = 80;
const MAX_TAG_LENGTH: usize = 256;
/// Generated names are cut here, to leave room for `-IPv6`.
const MAX_BASE_LENGTH: usize = 75;
const SHARED_PROBE: &str = "cluster-service-shared-health-probe";
const NSG_RULE_PREFIX: &str = "k8s-azure-lb";

/// Each tag's key comes before the one that older releases of upstream wrote.
const SERVICES_TAG: [&str; 2] = ["k8s-azure-service", "service"];
const RETAINED_FROM_TAG: [&str; 1] = ["k8s-azure-retained-from"];
pub(super) const RETAIN_FOR_TAG: [&str; 1] = ["k8s-azure-retain-for"];
const CLUSTER_TAG: [&str; 2] = ["k8s-azure-cluster-name", "kubernetes-cluster-name"];
pub(super) const DNS_LABEL_TAG: [&str; 2] = ["k8s-azure-dns-label-service", "kubernetes-dns-label-service"];
pub(super) const LINK_OWNER_TAG: [&str; 1] = ["k8s-azure-owner-service"];

/// What the names of a Service's frontends, rules and probes begin with.
pub(crate) fn name_prefix(uid: &str) -> Name {
    let digits = uid.chars().filter(|character| *character != '-');
    std::iter::once('a').chain(digits).take(PREFIX_LENGTH).collect::<String>().into()
}

/// The prefix of a name that was generated for a Service, of this cluster or not.
pub(crate) fn prefix_in(name: &Name) -> Option<Name> {
    let head = name.as_str().get(..PREFIX_LENGTH)?;
    looks_like_prefix(head).then(|| head.into())
}

fn looks_like_prefix(text: &str) -> bool {
    text.starts_with(['a', 'A']) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub(super) fn is_named_after(name: &Name, service: &Service) -> bool {
    name.starts_with(name_prefix(&service.uid).as_str())
}

pub(super) fn is_generated_probe(name: &Name) -> bool {
    *name == SHARED_PROBE || prefix_in(name).is_some()
}

/// The rules that Services share, and those that upstream named after one Service until 2024.
pub(super) fn is_generated_nsg_rule(name: &Name) -> bool {
    name.starts_with(NSG_RULE_PREFIX) || prefix_in(name).is_some()
}

pub(super) fn is_cluster_pool(name: &Name, cluster: &Name) -> bool {
    let ipv4 = as_azure_name(cut(cluster.as_str(), MAX_NAME_LENGTH));
    let ipv6 = as_azure_name(&format!("{}-IPv6", cut(cluster.as_str(), MAX_BASE_LENGTH)));
    *name == *ipv4 || *name == *ipv6
}

fn cut(text: &str, length: usize) -> &str {
    &text[..text.floor_char_boundary(length)]
}

/// Azure takes only a letter or a digit first in a name, and no `.` or `-` last. A cluster's name may have either.
fn as_azure_name(text: &str) -> String {
    let mut name = text.to_owned();
    if name.starts_with(['.', '-', '_']) {
        name.replace_range(..1, "a");
    }
    if name.ends_with(['.', '-']) {
        name.pop();
        name.push('_');
    }
    name
}

/// Whether this is the name of the pool that a Service has to itself while its traffic policy is `Local`.
pub(super) fn is_local_pool(name: &Name, service: &Service) -> bool {
    let Some((namespace, _)) = service.name.as_str().split_once('/') else { return false };
    if !name.starts_with(namespace) {
        return false;
    }
    let base = service.name.as_str().replace('/', "-");
    *name == *base || *name == *format!("{base}-ipv6")
}

/// The Service's prefix in the name of a generated public IP. With a long cluster name, upstream keeps only the start of the
/// prefix, while we shorten the cluster's name.
fn prefix_in_public_ip<'p>(public_ip: &'p PublicIp, cluster: &Name) -> Option<&'p str> {
    let after = |cluster: &str| {
        let start = as_azure_name(&format!("{cluster}-a"));
        let head = cut(&start[..start.len() - 1], MAX_BASE_LENGTH);
        let end = MAX_BASE_LENGTH.min(head.len() + PREFIX_LENGTH);
        let prefix = public_ip.name.as_str().get(head.len()..end)?;
        (public_ip.name.starts_with(head) && (prefix.is_empty() || looks_like_prefix(prefix))).then_some(prefix)
    };
    let shortened = cut(cluster.as_str(), MAX_BASE_LENGTH - PREFIX_LENGTH - 1);
    after(cluster.as_str()).or_else(|| after(shortened))
}

pub(super) fn has_generated_name(public_ip: &PublicIp, cluster: &Name) -> bool {
    prefix_in_public_ip(public_ip, cluster).is_some()
}

/// Azure cannot rename a public IP, so one is replaced by way of another that stands in until the name is free.
/// Upstream never makes one, so its name is evidence enough once the Service does not need it.
pub(super) fn is_temporary(public_ip: &PublicIp) -> bool {
    ["-alt4", "-alt6"].iter().any(|suffix| public_ip.name.as_str().ends_with(suffix))
}

/// Whether a public IP and a rule were made for the same Service.
pub(super) fn shares_prefix(public_ip: &PublicIp, cluster: &Name, rule: &Name) -> bool {
    prefix_in_public_ip(public_ip, cluster).is_some_and(|prefix| !prefix.is_empty() && rule.starts_with(prefix))
}

pub(super) fn was_made_for(public_ip: &PublicIp, cluster: &Name, service: &Service) -> bool {
    prefix_in_public_ip(public_ip, cluster).is_some_and(|prefix| name_prefix(&service.uid).starts_with(prefix))
}

pub(super) fn tag<'r, P>(resource: &'r Resource<P>, keys: &[&str]) -> Option<&'r str> {
    keys.iter().filter_map(|key| resource.tag(key)).map(str::trim).find(|value| !value.is_empty())
}

pub(super) fn cluster_tag<P>(resource: &Resource<P>) -> Option<&str> {
    tag(resource, &CLUSTER_TAG)
}

pub(super) fn is_cluster_in_tag(tagged: &str, cluster: &Name) -> bool {
    tagged.eq_ignore_ascii_case(cut(cluster.as_str(), MAX_TAG_LENGTH))
}

/// The Services that a public IP's tags name, unless its tags name another cluster.
pub(super) fn tagged_services<'p>(public_ip: &'p PublicIp, cluster: &Name) -> impl Iterator<Item = &'p str> + use<'p> {
    let is_foreign = cluster_tag(public_ip).is_some_and(|tagged| !is_cluster_in_tag(tagged, cluster));
    let list = if is_foreign { None } else { tag(public_ip, &SERVICES_TAG) };
    // `service` is a common key among users' own tags, so only `namespace/name` counts.
    list.unwrap_or_default().split(',').map(str::trim).filter(|name| name.contains('/'))
}

pub(super) fn is_tagged_for(public_ip: &PublicIp, cluster: &Name, service: &Service) -> bool {
    tagged_services(public_ip, cluster).any(|name| service.name == *name)
}

/// The name of the Service that has retained a public IP.
pub(super) fn retained_from(public_ip: &PublicIp) -> Option<&str> {
    tag(public_ip, &RETAINED_FROM_TAG)
}

/// Whether a Service of this name has retained a public IP that was made for this cluster.
pub(super) fn was_retained_from(public_ip: &PublicIp, cluster: &Name, service: &Service) -> bool {
    prefix_in_public_ip(public_ip, cluster).is_some()
        && retained_from(public_ip).is_some_and(|name| service.name == *name)
}

//! The names of Azure resources. They are upstream's, so that either program finds what the other made.
//!
//! Where upstream's name would be one that Azure refuses, upstream cannot have made the resource, and the name is mended.

use std::net::IpAddr;

use azure_ccm_arm::{Name, network::Family};

use crate::{Protocol, Service, Uid, limits::MAX_NAME_LENGTH};

pub(crate) const SHARED_PROBE: &str = "cluster-service-shared-health-probe";
const IPV4_SUFFIX: &str = "-IPv4";
const IPV6_SUFFIX: &str = "-IPv6";
const INTERNAL_SUFFIX: &str = "-internal";
/// Leaves room for a family's suffix.
const MAX_BASE_LENGTH: usize = MAX_NAME_LENGTH - IPV6_SUFFIX.len();
const PREFIX_LENGTH: usize = 32;
/// A public IP's name is cut at its end, where the Service's UID is. With fewer characters of that, Services would collide.
const MIN_PREFIX_IN_PUBLIC_IP: usize = 12;

pub(crate) fn truncate(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}

/// Azure takes up to 80 letters, digits, `_`, `.` and `-`, with a letter or digit first, and no `.` or `-` last.
fn valid(name: &str) -> Name {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    let mut name: String = name.chars().take(MAX_NAME_LENGTH).map(|c| if is_allowed(c) { c } else { '_' }).collect();
    if !name.starts_with(|first: char| first.is_ascii_alphanumeric()) {
        name.replace_range(..name.len().min(1), "a");
    }
    if name.ends_with(['.', '-']) {
        name.pop();
        name.push('_');
    }
    name.into()
}

fn with_suffix(base: &str, suffix: &str) -> Name {
    valid(&format!("{}{suffix}", truncate(base, MAX_NAME_LENGTH - suffix.len())))
}

/// What the names of a Service's frontends, rules and probes begin with: `a`, and the UID without its last digit.
pub(crate) fn name_prefix(uid: &Uid) -> Name {
    truncate(&format!("a{}", uid.as_str().replace('-', "")), PREFIX_LENGTH).into()
}

fn looks_like_prefix(text: &str) -> bool {
    text.starts_with(['a', 'A']) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The prefix that a name begins with, if the name was made for some Service.
pub(crate) fn prefix_in(name: &Name) -> Option<Name> {
    name.as_str().get(..PREFIX_LENGTH).filter(|prefix| looks_like_prefix(prefix)).map(Into::into)
}

pub(crate) fn load_balancer(base: &str, internal: bool) -> Name {
    with_suffix(base, if internal { INTERNAL_SUFFIX } else { "" })
}

/// The pool of all Nodes.
pub(crate) fn cluster_pool(cluster: &str, family: Family) -> Name {
    with_suffix(cluster, if family == Family::V6 { IPV6_SUFFIX } else { "" })
}

/// The pool that a Local Service has to itself among several load balancers. `None` if the name would be too long.
pub(crate) fn local_pool(service: &Service, family: Family) -> Option<Name> {
    let suffix = if family == Family::V6 { "-ipv6" } else { "" };
    let name = format!("{}-{}{suffix}", service.namespace, service.name).to_lowercase();
    (name.len() <= MAX_NAME_LENGTH).then(|| valid(&name))
}

/// The name of a Node's entry in an IP-based pool.
pub(crate) fn pool_member(node: &str, address: IpAddr) -> Name {
    if node.len() <= MAX_NAME_LENGTH { valid(node) } else { valid(&address.to_string()) }
}

pub(crate) fn private_link(frontend: &Name) -> Name {
    valid(&format!("pls-{frontend}"))
}

/// The name of a private link service's NAT address. `tail` is `static-<ip>` or `dynamic-<n>`.
pub(crate) fn nat_address(subnet: &Name, private_link: &Name, tail: &str) -> Name {
    with_suffix(&format!("{subnet}-{private_link}"), &format!("-{tail}"))
}

/// `wanted`, or else the first numbered form of it that is free.
pub(crate) fn first_free(wanted: &Name, is_taken: impl Fn(&Name) -> bool) -> Name {
    let base = truncate(wanted.as_str(), MAX_BASE_LENGTH);
    let numbered = (2_u32..).map(|number| valid(&format!("{base}-{number}")));
    std::iter::once(wanted.clone()).chain(numbered).find(|name| !is_taken(name)).unwrap_or_default()
}

/// The cluster's name as the names of its public IPs have it.
fn cluster_in_public_ip(cluster: &str) -> &str {
    if cluster.len() < MAX_BASE_LENGTH - MIN_PREFIX_IN_PUBLIC_IP {
        cluster
    } else {
        truncate(cluster, MAX_BASE_LENGTH - PREFIX_LENGTH - 1)
    }
}

/// If a public IP has a name that is generated for `cluster`: as much of its Service's prefix as the name has room for.
pub(crate) fn prefix_in_public_ip(name: &Name, cluster: &str) -> Option<Name> {
    let after = |cluster: &str| {
        let head = valid(&format!("{cluster}-a"));
        let start = head.as_str().len() - 1;
        let length = PREFIX_LENGTH.min(MAX_BASE_LENGTH.checked_sub(start)?);
        let prefix = name.as_str().get(start..start + length)?;
        (name.starts_with(head.as_str()) && looks_like_prefix(prefix)).then(|| prefix.into())
    };
    after(cluster_in_public_ip(cluster)).or_else(|| after(cluster))
}

/// The names that a Service's managed public IP may have.
#[derive(Debug)]
pub(crate) struct PublicIpNames {
    /// The name for a new public IP, then the one to take if the other family has that.
    pub(crate) to_create: [Name; 2],
    /// Names that an existing public IP may have besides, from before a change of families.
    pub(crate) former: Vec<Name>,
    /// The name of the public IP that stands in while one is replaced.
    pub(crate) alternate: Name,
}

/// Names for one address family of one Service.
#[derive(Clone, Debug)]
pub(crate) struct Namer {
    prefix: Name,
    family: Family,
    subnet: Option<String>,
    /// Only the IPv6 half of a dual-stack Service has one.
    suffix: &'static str,
}

impl Namer {
    pub(crate) fn new(service: &Service, family: Family, annotated_subnet: Option<&str>) -> Self {
        let suffix = if family == Family::V6 && service.families.len() > 1 { IPV6_SUFFIX } else { "" };
        Self { prefix: name_prefix(&service.uid), family, subnet: annotated_subnet.map(Into::into), suffix }
    }

    pub(crate) fn frontend(&self) -> Name {
        let mut name = match &self.subnet {
            Some(subnet) => format!("{}-{subnet}", self.prefix),
            None => self.prefix.to_string(),
        };
        if name.len() > MAX_BASE_LENGTH {
            name = truncate(&name, MAX_BASE_LENGTH).to_owned();
            if !name.ends_with(|last: char| last.is_alphabetic() || last == '_') {
                name.pop();
                name.push('_');
            }
        }
        with_suffix(&name, self.suffix)
    }

    /// Also the name of the rule's probe.
    pub(crate) fn rule(&self, protocol: Protocol, port: u16) -> Name {
        let Self { prefix, suffix, .. } = self;
        let tail = format!("{protocol}-{port}");
        valid(&match &self.subnet {
            None => format!("{prefix}-{tail}{suffix}"),
            Some(subnet) => {
                let subnet = truncate(subnet, MAX_BASE_LENGTH - PREFIX_LENGTH - tail.len() - 2);
                format!("{prefix}-{subnet}-{tail}{suffix}")
            }
        })
    }

    /// `ip_prefix` is the name of the public IP prefix that the address is drawn from.
    pub(crate) fn public_ip(&self, cluster: &str, ip_prefix: Option<&Name>) -> PublicIpNames {
        let tail = ip_prefix.map(|ip_prefix| format!("-{ip_prefix}")).unwrap_or_default();
        let named = |cluster: &str, suffix: &str| {
            let base: String = format!("{cluster}-{}{tail}", self.prefix).chars().take(MAX_BASE_LENGTH).collect();
            valid(&format!("{base}{suffix}"))
        };
        let (own_suffix, alternate_suffix) = match self.family {
            Family::V4 => (IPV4_SUFFIX, "-alt4"),
            Family::V6 => (IPV6_SUFFIX, "-alt6"),
        };
        let short_cluster = cluster_in_public_ip(cluster);
        let second_suffix = if self.suffix.is_empty() { own_suffix } else { "" };
        let to_create = [named(short_cluster, self.suffix), named(short_cluster, second_suffix)];
        let mut former = vec![named(short_cluster, IPV4_SUFFIX), named(short_cluster, IPV6_SUFFIX)];
        if short_cluster != cluster {
            former.push(named(cluster, self.suffix));
        }
        former.retain(|name| !to_create.contains(name));
        PublicIpNames { to_create, former, alternate: named(short_cluster, alternate_suffix) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn service(uid: &str, families: &[Family]) -> Service {
        Service { uid: uid.into(), families: families.to_vec(), ..Service::default() }
    }

    fn namer(family: Family, subnet: Option<&str>) -> Namer {
        Namer::new(&service("01234567-89ab-cdef-0123-456789abcdef", &[Family::V4, Family::V6]), family, subnet)
    }

    fn is_valid(name: &Name) -> bool {
        let name = name.as_str().as_bytes();
        let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
        name.len() <= 80
            && name.first().is_some_and(u8::is_ascii_alphanumeric)
            && name.last().is_some_and(is_word)
            && name.iter().all(|byte| is_word(byte) || b".-".contains(byte))
    }

    #[test]
    fn the_last_digit_of_the_uid_is_lost() {
        assert_eq!(namer(Family::V4, None).rule(Protocol::Udp, 53).as_str(), "a0123456789abcdef0123456789abcde-UDP-53");
    }

    #[test]
    fn long_names_are_cut_before_the_suffix_is_added() {
        let namer = namer(Family::V6, Some(&"7".repeat(60)));
        let frontend = namer.frontend();
        let rule = namer.rule(Protocol::Tcp, 8080);
        assert!(frontend.as_str().ends_with("77_-IPv6") && rule.as_str().ends_with("77-TCP-8080-IPv6"));
        let [public_ip, _] = namer.public_ip("cluster", Some(&"p".repeat(60).into())).to_create;
        assert_eq!([frontend, rule, public_ip].map(|name| name.as_str().len()), [80; 3]);
    }

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn every_generated_name_is_valid_at_any_length_of_input(
            cluster in "[a-zA-Z0-9_.é(-]{1,120}",
            subnet in proptest::option::of("[a-z0-9_.é()-]{1,90}"),
            ip_prefix in proptest::option::of("[a-z0-9_.-]{1,80}"),
            node in "[a-z0-9]([a-z0-9.-]{0,250}[a-z0-9])?",
            uid in "[0-9a-f]{32}",
            family in prop_oneof![Just(Family::V4), Just(Family::V6)],
            is_dual_stack: bool,
            port: u16,
            address: IpAddr,
        ) {
            let families = if is_dual_stack { vec![Family::V4, Family::V6] } else { vec![family] };
            let mut service = service(&uid, &families);
            service.namespace = truncate(&node, 63).into();
            service.name = truncate(&node, 20).into();
            let namer = Namer::new(&service, family, subnet.as_deref());
            let public_ips = namer.public_ip(&cluster, ip_prefix.map(Name::from).as_ref());
            let frontend = namer.frontend();
            let mut names = vec![
                load_balancer(&cluster, false),
                load_balancer(&cluster, true),
                cluster_pool(&cluster, family),
                pool_member(&node, address),
                namer.rule(Protocol::Sctp, port),
                first_free(&frontend, |name| *name == frontend),
                private_link(&frontend),
                nat_address(&subnet.unwrap_or_default().into(), &private_link(&frontend), "static-10.100.100.100"),
                frontend,
            ];
            names.extend(local_pool(&service, family));
            for public_ip in public_ips.to_create.into_iter().chain([public_ips.alternate]) {
                let found = prefix_in_public_ip(&public_ip, &cluster).unwrap_or_default();
                prop_assert!(found.as_str().len() >= MIN_PREFIX_IN_PUBLIC_IP, "{public_ip} does not tell Services apart");
                prop_assert!(service.name_prefix().starts_with(found.as_str()));
                names.push(public_ip);
            }
            for name in names {
                prop_assert!(is_valid(&name), "{name}");
            }
        }
    }
}

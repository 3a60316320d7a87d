//! The names of Azure resources. They are upstream's, so that either program finds what the other made.

use azure_ccm_arm::{Name, network::Family};

use crate::{Protocol, Service};

pub(crate) const SHARED_PROBE: &str = "cluster-service-shared-health-probe";
pub(crate) const MAX_LENGTH: usize = 80;
const V6_SUFFIX: &str = "-IPv6";
/// Leaves room for the suffix.
const MAX_BASE: usize = MAX_LENGTH - V6_SUFFIX.len();
const STEM: usize = 32;

pub(crate) fn cut(text: &str, most: usize) -> &str {
    &text[..text.floor_char_boundary(most)]
}

/// What the names of a Service's frontends, rules and probes begin with.
pub(crate) fn stem(uid: &str) -> Name {
    cut(&format!("a{}", uid.replace('-', "")), STEM).into()
}

/// The stem that a name begins with, if it was made for some Service.
pub(crate) fn stem_in(name: &Name) -> Option<Name> {
    let stem = name.as_str().get(..STEM)?;
    (stem.starts_with(['a', 'A']) && stem.bytes().all(|byte| byte.is_ascii_hexdigit())).then(|| stem.into())
}

/// Names for one address family of one Service.
#[derive(Clone, Debug)]
pub(crate) struct Namer {
    stem: Name,
    subnet: Option<String>,
    suffix: &'static str,
}

impl Namer {
    pub(crate) fn new(service: &Service, family: Family, annotated_subnet: Option<&str>) -> Self {
        let suffix = if family == Family::V6 && service.families.len() > 1 { V6_SUFFIX } else { "" };
        Self { stem: stem(&service.uid), subnet: annotated_subnet.map(Into::into), suffix }
    }

    pub(crate) fn frontend(&self) -> Name {
        let mut name =
            self.subnet.as_ref().map_or_else(|| self.stem.to_string(), |subnet| format!("{}-{subnet}", self.stem));
        if name.len() > MAX_BASE {
            name = cut(&name, MAX_BASE).to_owned();
            if !name.ends_with(|last: char| last.is_alphabetic() || last == '_') {
                name.pop();
                name.push('_');
            }
        }
        (name + self.suffix).into()
    }

    /// Also the name of the rule's probe.
    pub(crate) fn rule(&self, protocol: Protocol, port: u16) -> Name {
        let (stem, suffix, tail) = (&self.stem, self.suffix, format!("{protocol}-{port}"));
        match &self.subnet {
            None => format!("{stem}-{tail}{suffix}"),
            Some(subnet) => format!("{stem}-{}-{tail}{suffix}", cut(subnet, MAX_BASE - STEM - tail.len() - 2)),
        }
        .into()
    }

    /// The names that a managed address may have: the proper one, then those from before or after a change of families.
    pub(crate) fn addresses(&self, cluster: &str, prefix: Option<&Name>) -> Vec<Name> {
        let base = format!("{cluster}-{}{}", self.stem, prefix.map(|prefix| format!("-{prefix}")).unwrap_or_default());
        let others = ["", V6_SUFFIX, "-IPv4"].into_iter().filter(|suffix| *suffix != self.suffix);
        [self.suffix]
            .into_iter()
            .chain(others)
            .map(|suffix| format!("{}{suffix}", cut(&base, MAX_BASE)).into())
            .collect()
    }
}

/// Whether an address was named for the Service with this stem.
pub(crate) fn is_address_of(name: &Name, cluster: &str, stem: &Name) -> bool {
    name.starts_with(cut(&format!("{cluster}-{stem}"), MAX_BASE))
}

/// The pool of a Local Service, among several load balancers.
pub(crate) fn local_pool(service: &Service, family: Family) -> Name {
    let suffix = if family == Family::V6 { "-ipv6" } else { "" };
    format!("{}-{}{suffix}", service.namespace, service.name).to_lowercase().into()
}

/// `wanted`, or else the first numbered form of it that is free.
pub(crate) fn free(wanted: &Name, is_taken: impl Fn(&Name) -> bool) -> Name {
    let numbered = (2_u32..).map(|number| format!("{}-{number}", cut(wanted.as_str(), MAX_BASE)).into());
    std::iter::once(wanted.clone()).chain(numbered).find(|name| !is_taken(name)).unwrap_or_default()
}

/// The name of a private link service's NAT address. `tail` is `static-<ip>` or `dynamic-<n>`.
pub(crate) fn nat_address(subnet: &Name, link: &Name, tail: &str) -> Name {
    format!("{}-{tail}", cut(&format!("{subnet}-{link}"), MAX_LENGTH - tail.len() - 1)).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn namer(family: Family, subnet: Option<&str>) -> Namer {
        let service = Service {
            uid: "01234567-89ab-cdef-0123-456789abcdef".into(),
            families: vec![Family::V4, Family::V6],
            ..Service::default()
        };
        Namer::new(&service, family, subnet)
    }

    #[test]
    fn the_last_digit_of_the_uid_is_lost() {
        assert_eq!(namer(Family::V4, None).rule(Protocol::Udp, 53).as_str(), "a0123456789abcdef0123456789abcde-UDP-53");
    }

    #[test]
    fn long_names_are_cut_before_the_suffix_is_added() {
        let namer = namer(Family::V6, Some(&"7".repeat(60)));
        let (frontend, rule) = (namer.frontend(), namer.rule(Protocol::Tcp, 8080));
        assert!(frontend.as_str().ends_with("77_-IPv6") && rule.as_str().ends_with("77-TCP-8080-IPv6"));
        let address = &namer.addresses("cluster", Some(&"p".repeat(60).into()))[0];
        assert_eq!([&frontend, &rule, address].map(|name| name.as_str().len()), [80; 3]);
    }
}

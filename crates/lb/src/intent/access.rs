//! Who may reach a Service.

use std::collections::{BTreeMap, BTreeSet};

use azure_ccm_arm::{Name, network::Family};
use ipnet::IpNet;
use md5::{Digest, Md5};

use super::rules::node_port;
use crate::{
    Service,
    annotations::{Annotation, Annotations},
    problem::{Notice, Problem},
};

/// What a Service wants of the NSG.
#[derive(Debug, Default)]
pub(crate) struct Access {
    allowed: Vec<Grant>,
    /// What it would get from the NSG's default rules, and loses if a Service on the same address turns the deny rule on.
    by_default: Vec<Grant>,
    pub(crate) denies_others: bool,
}

/// An NSG rule without its destinations. Services that want the same one share it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Grant {
    pub(crate) family: Family,
    pub(crate) allows: bool,
    pub(crate) protocol: Name,
    pub(crate) sources: BTreeSet<String>,
    pub(crate) ports: BTreeSet<String>,
}

impl Access {
    pub(super) fn read(service: &Service, internal: bool, notices: &mut Vec<Notice>) -> Result<Self, Problem> {
        let annotations = Annotations(&service.annotations);
        if annotations.is_on(Annotation::NoSecurityRules) {
            return Ok(Self::default());
        }
        let (ranges, is_mistyped) = ranges(service, notices)?;
        let tags: BTreeSet<_> = annotations.list(Annotation::AllowedTags).collect();
        let to_nodes = annotations.is_on(Annotation::NoFloatingIp);
        let mut ports = BTreeMap::<_, BTreeSet<_>>::new();
        for port in &service.ports {
            ports
                .entry(port.protocol)
                .or_default()
                .insert(if to_nodes { node_port(port)? } else { port.port }.to_string());
        }
        let grants = |family: Family, sources: BTreeSet<String>| {
            ports.iter().map(move |(protocol, ports)| Grant {
                family,
                allows: true,
                protocol: protocol.in_security_rule().into(),
                sources: sources.clone(),
                ports: ports.clone(),
            })
        };
        let is_open = !internal && ranges.is_empty() && tags.is_empty() && !is_mistyped;
        // The deny rule covers every port. On the nodes' own addresses, a slip of the keyboard would cut off the cluster.
        let denies_others =
            (is_mistyped && !to_nodes) || (!ranges.is_empty() && annotations.is_on(Annotation::DenyOthers));
        let mut access = Self { denies_others, ..Self::default() };
        for family in [Family::V4, Family::V6] {
            for tag in tags.iter().copied().chain(is_open.then_some("Internet")) {
                access.allowed.extend(grants(family, [tag.to_owned()].into()));
            }
            let own: BTreeSet<_> =
                ranges.iter().filter(|range| Family::of(range.addr()) == family).map(IpNet::to_string).collect();
            if !own.is_empty() {
                access.allowed.extend(grants(family, own));
            }
            if internal && !denies_others {
                access.by_default.extend(grants(family, ["VirtualNetwork".to_owned()].into()));
            }
        }
        Ok(access)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.allowed.is_empty() && !self.denies_others
    }

    /// What it wants on one address, which the deny rule may cover.
    pub(crate) fn grants(&self, family: Family, is_denied: bool) -> impl Iterator<Item = &Grant> {
        self.allowed
            .iter()
            .chain(self.by_default.iter().filter(move |_| is_denied))
            .filter(move |grant| grant.family == family)
    }
}

/// The valid ranges, merged as Azure needs them, and whether there were others.
fn ranges(service: &Service, notices: &mut Vec<Notice>) -> Result<(Vec<IpNet>, bool), Problem> {
    let annotations = Annotations(&service.annotations);
    let annotated = [Annotation::AllowedRanges, Annotation::SourceRanges].map(|key| annotations.given(key));
    let annotated: Vec<_> = annotated.into_iter().flatten().flat_map(|list| list.split(',')).collect();
    let (texts, notice): (_, fn(String) -> Notice) = match (&annotated[..], &service.source_ranges[..]) {
        (_, []) => (annotated, Notice::InvalidAllowedRange),
        ([] | [""], in_spec) => (in_spec.iter().map(String::as_str).collect(), Notice::InvalidSourceRange),
        _ => {
            return Err(Problem::Contradiction(
                "spec.loadBalancerSourceRanges".into(),
                "the annotation of allowed ranges".into(),
            ));
        }
    };
    let parse = |text: &str| text.trim().parse::<IpNet>().ok().filter(|range| *range == range.trunc());
    let mistyped = texts.iter().find(|text| parse(text).is_none());
    notices.extend(mistyped.map(|text| notice(crate::names::cut(text, 100).to_owned())));
    Ok((IpNet::aggregate(&texts.iter().filter_map(|text| parse(text)).collect()), mistyped.is_some()))
}

impl Grant {
    pub(crate) fn deny(family: Family) -> Self {
        let any = || BTreeSet::from(["*".to_owned()]);
        Self { family, allows: false, protocol: "*".into(), sources: any(), ports: any() }
    }

    pub(crate) fn rule_name(&self) -> Name {
        let family = self.family.as_str();
        if !self.allows {
            return format!("k8s-azure-lb_deny-all_{family}").into();
        }
        let join = |items: &BTreeSet<String>| items.iter().map(String::as_str).collect::<Vec<_>>().join(",");
        let digest = Md5::digest(format!("{}_{}_{}", self.protocol, join(&self.sources), join(&self.ports)));
        format!("k8s-azure-lb_allow_{family}_{:032x}", u128::from_be_bytes(digest.into())).into()
    }
}

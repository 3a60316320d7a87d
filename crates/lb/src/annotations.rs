//! The annotations of a Service. Each is declared once, here, and the user reference is made from the declaration.

use std::{collections::BTreeMap, fmt, ops::RangeInclusive};

use crate::problem::{Notice, Problem};

const PREFIX: &str = "service.beta.kubernetes.io/";
const ANY_PORT: &str = "<port>";

/// One row of the user reference.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AnnotationReference {
    /// The key, without `service.beta.kubernetes.io/`. `<port>` stands for one of the Service's ports.
    pub key: &'static str,
    /// The form of its value.
    pub value: &'static str,
    /// What it does, in Markdown.
    pub effect: &'static str,
}

/// Every annotation that is understood.
pub fn annotation_reference() -> &'static [AnnotationReference] {
    REFERENCE
}

macro_rules! declare {
    ($($(#[$meta:meta])* $name:ident $key:literal $value:literal $effect:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Annotation { $($(#[$meta])* $name,)* }

        const REFERENCE: &[AnnotationReference] = &[$(AnnotationReference { key: $key, value: $value, effect: $effect },)*];
    };
}

declare! {
    Internal "azure-load-balancer-internal" "`true`" "Serves it on the internal load balancer.";
    InternalSubnet "azure-load-balancer-internal-subnet" "name" "The subnet of an internal address. The default is `subnetName`.";
    Ipv4 "azure-load-balancer-ipv4" "address" "Internal: the address to take. Public: the address of an existing public IP. It overrides `spec.loadBalancerIP`.";
    Ipv6 "azure-load-balancer-ipv6" "address" "The same, for IPv6.";
    AddressName "azure-pip-name" "name" "An existing public IP. It overrides a prefix and an address.";
    AddressNameV6 "azure-pip-name-ipv6" "name" "The same, for IPv6. A Service with IPv6 alone may use either key.";
    Prefix "azure-pip-prefix-id" "resource id" "The public IP prefix that the address is drawn from. It overrides an address.";
    PrefixV6 "azure-pip-prefix-id-ipv6" "resource id" "The same, for IPv6. A Service with IPv6 alone may use either key.";
    AddressGroup "azure-load-balancer-resource-group" "name" "The resource group of the public IP, not of the load balancer.";
    DnsLabel "azure-dns-label-name" "label" "The public IP's DNS label. An empty value removes the label; removing the annotation leaves it.";
    AddressTags "azure-pip-tags" "`key=value,…`" "More tags for a managed public IP. They override the config's.";
    IpTags "azure-pip-ip-tags" "`type=tag,…`" "A managed public IP's IP tags. **A change replaces the address**, unless `enableIPTagMutationForExistingPublicIP` is set.";
    AdditionalAddresses "azure-additional-public-ips" "addresses, with commas" "Addresses that are added to the status and opened in the NSG, and nothing else.";
    #[expect(dead_code, reason = "it is declared so that it is known")]
    Mode "azure-load-balancer-mode" "name" "Nothing: it chooses among Basic load balancers.";
    Configurations "azure-load-balancer-configurations" "names, with commas" "The load balancers that may take it, if the config has several.";
    IdleTimeout "azure-load-balancer-tcp-idle-timeout" "4 to 100" "Minutes after which an idle connection is dropped. The default is 4.";
    NoTcpReset "azure-load-balancer-disable-tcp-reset" "`true`" "Drops idle connections without a TCP reset.";
    HaPorts "azure-load-balancer-enable-high-availability-ports" "`true`" "Internal only: one rule forwards every port and protocol.";
    NoFloatingIp "azure-disable-load-balancer-floating-ip" "`true`" "Sends traffic to the nodes' own addresses and node ports, and opens those in the NSG.";
    AllowedRanges "azure-allowed-ip-ranges" "CIDRs, with commas" "The sources to admit. Use it or `spec.loadBalancerSourceRanges`, not both. A mistyped range admits nobody, and turns the deny rule on.";
    SourceRanges "load-balancer-source-ranges" "CIDRs, with commas" "The same; the two are joined.";
    AllowedTags "azure-allowed-service-tags" "tags, with commas" "Azure service tags to admit.";
    DenyOthers "azure-deny-all-except-load-balancer-source-ranges" "`true`" "With source ranges, also denies the rest of the virtual network.";
    NoSecurityRules "azure-disable-load-balancer-nsg-rule" "`true`" "Keeps it out of the NSG.";
    ProbeProtocol "azure-load-balancer-health-probe-protocol" "`tcp`, `http`, `https`" "The protocol of its probes. A port's `appProtocol` overrides it. The default is `tcp`.";
    ProbePath "azure-load-balancer-health-probe-request-path" "path" "The path of HTTP and HTTPS probes. The default is `/`, with a Warning.";
    ProbeInterval "azure-load-balancer-health-probe-interval" "5 or more" "Seconds between probes. The default is 5.";
    ProbeCount "azure-load-balancer-health-probe-num-of-probe" "2 or more" "Failed probes that take a node out. The default is 2. Interval times count must be under 120.";
    PortProbeProtocol "port_<port>_health-probe_protocol" "`tcp`, `http`, `https`" "The probe protocol of one port. It overrides `appProtocol`.";
    PortProbePath "port_<port>_health-probe_request-path" "path" "The probe path of one port.";
    PortProbeInterval "port_<port>_health-probe_interval" "5 or more" "The probe interval of one port. For a Local Service, `<port>` is its `healthCheckNodePort`.";
    PortProbeCount "port_<port>_health-probe_num-of-probe" "2 or more" "The probe count of one port, keyed likewise.";
    PortProbePort "port_<port>_health-probe_port" "name or number" "What to probe instead: the node port of another of its ports, or any other port of the node.";
    PortNoRule "port_<port>_no_lb_rule" "`true`" "Makes no rule or probe for the port. The NSG still opens it.";
    PortNoProbe "port_<port>_no_probe_rule" "`true`" "Makes the port's rule without a probe.";
    LinkCreate "azure-pls-create" "`true`" "Makes a private link service. It needs NIC-based pools, IPv4, and an internal load balancer or floating IP off. Removing the annotation leaves the link.";
    LinkName "azure-pls-name" "name" "The link's name, which cannot change. The default is `pls-<frontend>`.";
    LinkGroup "azure-pls-resource-group" "name" "The link's resource group. The default is `privateLinkServiceResourceGroup`.";
    LinkSubnet "azure-pls-ip-configuration-subnet" "name" "The subnet of its NAT addresses. The default is the frontend's.";
    LinkAddressCount "azure-pls-ip-configuration-ip-address-count" "1 to 8" "How many NAT addresses it has. The default is 1.";
    LinkAddresses "azure-pls-ip-configuration-ip-address" "IPv4 addresses, with spaces" "Static NAT addresses. The first is the primary.";
    LinkFqdns "azure-pls-fqdns" "names, with spaces" "The link's domain names.";
    LinkVisibility "azure-pls-visibility" "subscriptions, with spaces" "Who may see the link; `*` is everyone.";
    LinkAutoApproval "azure-pls-auto-approval" "subscriptions, with spaces" "Whose connections need no approval.";
    LinkProxyProtocol "azure-pls-proxy-protocol" "`true`" "Turns on the PROXY protocol. A Local Service is then probed on its node ports.";
}

/// An annotation's key, for one port if it is keyed by port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key(Annotation, Option<u16>);

impl Annotation {
    pub(crate) fn of(self, port: u16) -> Key {
        Key(self, Some(port))
    }
}

impl From<Annotation> for Key {
    fn from(annotation: Annotation) -> Self {
        Self(annotation, None)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = REFERENCE[self.0 as usize].key;
        match self.1 {
            Some(port) => write!(f, "{PREFIX}{}", key.replace(ANY_PORT, &port.to_string())),
            None => write!(f, "{PREFIX}{key}"),
        }
    }
}

/// Reads one Service's annotations.
#[derive(Clone, Copy)]
pub(crate) struct Annotations<'a>(pub(crate) &'a BTreeMap<String, String>);

impl<'a> Annotations<'a> {
    /// The trimmed value, even if that is empty.
    pub(crate) fn given(self, key: impl Into<Key>) -> Option<&'a str> {
        self.0.get(&key.into().to_string()).map(|value| value.trim())
    }

    pub(crate) fn text(self, key: impl Into<Key>) -> Option<&'a str> {
        self.given(key).filter(|value| !value.is_empty())
    }

    pub(crate) fn is_on(self, key: impl Into<Key>) -> bool {
        self.given(key).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    pub(crate) fn list(self, key: impl Into<Key>) -> impl Iterator<Item = &'a str> {
        self.given(key)
            .unwrap_or_default()
            .split(|c: char| c == ',' || c.is_whitespace())
            .filter(|item| !item.is_empty())
    }

    /// Items that are not `key=value` are left out.
    pub(crate) fn pairs(self, key: impl Into<Key>) -> Vec<(String, String)> {
        let items = self.given(key).unwrap_or_default().split(',').filter_map(|item| item.split_once('='));
        let sound = items.filter(|(key, value)| !key.trim().is_empty() && !value.contains('='));
        sound.map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned())).collect()
    }

    pub(crate) fn number(self, key: impl Into<Key>, range: RangeInclusive<u16>) -> Result<Option<u16>, Problem> {
        let key = key.into();
        let parse = |text: &str| {
            let number = text.parse().ok().filter(|number| range.contains(number));
            number.ok_or_else(|| self.invalid(key, format!("a whole number from {} to {}", range.start(), range.end())))
        };
        self.given(key).map(parse).transpose()
    }

    pub(crate) fn invalid(self, key: impl Into<Key>, expected: impl Into<String>) -> Problem {
        let key = key.into();
        let value = crate::names::cut(self.given(key).unwrap_or_default(), 200).to_owned();
        Problem::Value { key: key.to_string(), value, expected: expected.into() }
    }

    /// A notice for each key that looks like ours and is not.
    pub(crate) fn unknown(self) -> impl Iterator<Item = Notice> {
        self.0.keys().filter_map(|full| {
            let key = full.strip_prefix(PREFIX).filter(|key| key.starts_with("azure-") || key.starts_with("port_"))?;
            let port = key.strip_prefix("port_").and_then(|rest| rest.split_once('_')).map_or("", |(port, _)| port);
            let port = if port.parse::<u16>().is_ok() { port } else { ANY_PORT };
            let known = REFERENCE.iter().map(|row| row.key.replace(ANY_PORT, port));
            if known.clone().any(|known| known == key) {
                return None;
            }
            let nearest = known.min_by_key(|known| strsim::damerau_levenshtein(known, key))?;
            Some(Notice::UnknownAnnotation { key: full.clone(), nearest: format!("{PREFIX}{nearest}") })
        })
    }
}

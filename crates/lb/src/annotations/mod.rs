//! The annotations of a Service. Each is declared once, here, and the user reference is made from the declaration.
//!
//! `docs/architecture.md` has the steps for adding one.

mod admission;
mod reader;

use std::fmt;

pub use self::admission::{AdmissionRules, admission_rules, validate};
pub(crate) use self::reader::Annotations;
pub use self::reader::may_be_meant_for_us;

const PREFIX: &str = "service.beta.kubernetes.io/";
const ANY_PORT: &str = "<port>";
/// The form of an annotation that is on or off. Each that is declared with exactly this form is checked for every Service.
const SWITCH: &str = "`true`";

/// One row of the user reference.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AnnotationReference {
    /// The key, without `service.beta.kubernetes.io/`. `<port>` stands for one of the Service's ports.
    pub key: &'static str,
    /// The form of the value.
    pub value: &'static str,
    /// What the annotation does, in Markdown.
    pub effect: &'static str,
}

/// Every annotation that is understood.
pub fn annotation_reference() -> &'static [AnnotationReference] {
    REFERENCE
}

macro_rules! declare {
    ($($name:ident $key:literal $value:literal $effect:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Annotation { $($name,)* }

        const ALL: &[Annotation] = &[$(Annotation::$name,)*];
        const REFERENCE: &[AnnotationReference] = &[$(AnnotationReference { key: $key, value: $value, effect: $effect },)*];
    };
}

declare! {
    Internal "azure-load-balancer-internal" "`true`" "Serves it on the internal load balancer.";
    InternalSubnet "azure-load-balancer-internal-subnet" "name" "The subnet of an internal address. The default is `subnetName`.";
    Ipv4 "azure-load-balancer-ipv4" "address" "Internal: the address to take. Public: the address of an existing public IP. It overrides `spec.loadBalancerIP`.";
    Ipv6 "azure-load-balancer-ipv6" "address" "The same, for IPv6.";
    PublicIpName "azure-pip-name" "name" "An existing public IP. It overrides a prefix and an address.";
    PublicIpNameV6 "azure-pip-name-ipv6" "name" "The same, for IPv6. A Service with IPv6 alone may use either key.";
    PublicIpPrefix "azure-pip-prefix-id" "resource id" "The public IP prefix that the address is drawn from. It overrides an address.";
    PublicIpPrefixV6 "azure-pip-prefix-id-ipv6" "resource id" "The same, for IPv6. A Service with IPv6 alone may use either key.";
    PublicIpGroup "azure-load-balancer-resource-group" "name" "The resource group of the public IP, not of the load balancer.";
    RetainPublicIp "azure-pip-retain" "`true`" "Keeps a managed public IP when the Service goes or moves, by making it yours. See [Keeping an address](#keeping-an-address).";
    DnsLabel "azure-dns-label-name" "label" "The public IP's DNS label. An empty value removes the label; removing the annotation leaves it.";
    PublicIpTags "azure-pip-tags" "`key=value,…`" "More tags for a managed public IP. They override the config's.";
    IpTags "azure-pip-ip-tags" "`type=tag,…`" "A managed public IP's IP tags. **A change replaces the address**, once Azure has accepted a new one with these tags, unless `enableIPTagMutationForExistingPublicIP` is set.";
    AdditionalAddresses "azure-additional-public-ips" "addresses, with commas" "Addresses that are added to the status and opened in the NSG, and nothing else. A Node's address freezes the Service, and so does one on which another Service has the same port. A new private address does too, unless the Service writes no NSG rules.";
    Gateway "azure-load-balancer-gateway" "resource id" "Public only: the frontend IP configuration of a Gateway Load Balancer that all its traffic passes first. An empty value removes the chain; removing the annotation leaves it. See [Gateways](#gateways).";
    Mode "azure-load-balancer-mode" "name" "No effect: it applies to Basic load balancers.";
    Configurations "azure-load-balancer-configurations" "names, with commas" "The load balancers that may take it, if the config has several.";
    IdleTimeout "azure-load-balancer-tcp-idle-timeout" "4 to 100" "Minutes after which an idle connection is dropped. The default is 4.";
    NoTcpReset "azure-load-balancer-disable-tcp-reset" "`true`" "Drops idle connections without a TCP reset.";
    HaPorts "azure-load-balancer-enable-high-availability-ports" "`true`" "Internal only: one rule forwards every port and protocol.";
    NoFloatingIp "azure-disable-load-balancer-floating-ip" "`true`" "Sends traffic to the nodes' own addresses and node ports, and opens those in the NSG.";
    AllowedRanges "azure-allowed-ip-ranges" "CIDRs, with commas" "The sources to admit. Use it or `spec.loadBalancerSourceRanges`, not both. A mistyped range is left out, and turns the deny rule on.";
    SourceRanges "load-balancer-source-ranges" "CIDRs, with commas" "The same; the two are joined.";
    AllowedTags "azure-allowed-service-tags" "tags, with commas" "Azure service tags to admit.";
    DenyOthers "azure-deny-all-except-load-balancer-source-ranges" "`true`" "With source ranges, also denies the rest of the virtual network. With floating IP off, it covers the Service's node ports alone.";
    NoNsgRules "azure-disable-load-balancer-nsg-rule" "`true`" "Writes no NSG rules for the Service.";
    ProbeProtocol "azure-load-balancer-health-probe-protocol" "`tcp`, `http`, `https`" "The protocol of its probes. A port's `appProtocol` overrides it. The default is `tcp`.";
    ProbePath "azure-load-balancer-health-probe-request-path" "path" "The path of HTTP and HTTPS probes. The default is `/`, with a Warning.";
    ProbeInterval "azure-load-balancer-health-probe-interval" "5 or more" "Seconds between probes. The default is 5.";
    ProbeCount "azure-load-balancer-health-probe-num-of-probe" "2 or more" "Failed probes that take a node out. The default is 2. Interval times count must be under 120.";
    PortProbeProtocol "port_<port>_health-probe_protocol" "`tcp`, `http`, `https`" "The probe protocol of one port. It overrides `appProtocol`.";
    PortProbePath "port_<port>_health-probe_request-path" "path" "The probe path of one port.";
    PortProbeInterval "port_<port>_health-probe_interval" "5 or more" "The probe interval of one port. For a Local Service, `<port>` is its `healthCheckNodePort`.";
    PortProbeCount "port_<port>_health-probe_num-of-probe" "2 or more" "The probe count of one port. For a Local Service, `<port>` is its `healthCheckNodePort`.";
    PortProbePort "port_<port>_health-probe_port" "name or number" "What to probe instead: the node port of another of its ports, or any other port of the node. For a Local Service, only this port stops using kube-proxy's probe.";
    PortNoRule "port_<port>_no_lb_rule" "`true`" "Makes no rule or probe for the port. The NSG still opens it.";
    PortNoProbe "port_<port>_no_probe_rule" "`true`" "Makes the port's rule without a probe.";
    PrivateLinkCreate "azure-pls-create" "`true`" "Makes a private link service. It needs NIC-based pools, IPv4, and an internal load balancer or floating IP off. Removing the annotation leaves the private link service.";
    PrivateLinkName "azure-pls-name" "name" "The private link service's name, which cannot change. The default is `pls-<frontend>`.";
    PrivateLinkGroup "azure-pls-resource-group" "name" "The private link service's resource group. The default is `privateLinkServiceResourceGroup`.";
    PrivateLinkSubnet "azure-pls-ip-configuration-subnet" "name" "The subnet of its NAT addresses. The default is the frontend's.";
    PrivateLinkAddressCount "azure-pls-ip-configuration-ip-address-count" "1 to 8" "How many NAT addresses it has. The default is 1.";
    PrivateLinkAddresses "azure-pls-ip-configuration-ip-address" "IPv4 addresses, with spaces" "Static NAT addresses. The first is the primary.";
    PrivateLinkFqdns "azure-pls-fqdns" "names, with spaces" "The private link service's domain names.";
    PrivateLinkVisibility "azure-pls-visibility" "subscriptions, with spaces" "Who may see the private link service; `*` is everyone.";
    PrivateLinkAutoApproval "azure-pls-auto-approval" "subscriptions, with spaces" "Whose connections need no approval.";
    PrivateLinkProxyProtocol "azure-pls-proxy-protocol" "`true`" "Turns on the PROXY protocol. A Local Service is then probed on its node ports.";
}

/// An annotation's full key, for one port if it is keyed by port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AnnotationKey {
    annotation: Annotation,
    port: Option<u16>,
}

impl Annotation {
    pub(crate) fn for_port(self, port: u16) -> AnnotationKey {
        AnnotationKey { annotation: self, port: Some(port) }
    }

    fn reference(self) -> &'static AnnotationReference {
        &REFERENCE[self as usize]
    }
}

impl From<Annotation> for AnnotationKey {
    fn from(annotation: Annotation) -> Self {
        Self { annotation, port: None }
    }
}

impl fmt::Display for AnnotationKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = self.annotation.reference().key;
        match self.port {
            Some(port) => write!(f, "{PREFIX}{}", key.replace(ANY_PORT, &port.to_string())),
            None => write!(f, "{PREFIX}{key}"),
        }
    }
}

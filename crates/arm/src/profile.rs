//! The API profiles, and what each can do.

/// The API versions to ask for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ApiProfile {
    /// Those of Azure.
    #[default]
    Current,
    /// The older ones of Azure Stack Hub.
    Stack,
}

/// The network features that an [`ApiProfile`] has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Availability zones, for public IPs and frontends.
    pub zones: bool,
    /// A health probe's `probeThreshold`. Without it, `numberOfProbes` has that meaning.
    pub probe_threshold: bool,
    /// Backend pools whose members are addresses.
    pub ip_based_pools: bool,
    /// Private link services.
    pub private_link: bool,
    /// IPv6 frontends.
    pub ipv6: bool,
}

impl ApiProfile {
    /// What the profile's API versions can do.
    pub fn capabilities(self) -> Capabilities {
        let is_current = self == Self::Current;
        Capabilities {
            zones: is_current,
            probe_threshold: is_current,
            ip_based_pools: is_current,
            private_link: is_current,
            ipv6: is_current,
        }
    }
}

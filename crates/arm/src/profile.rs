//! The one table of API versions, and of the features that come with them.

/// Which generation of Azure's APIs a cloud has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ApiProfile {
    /// That of Azure, its national clouds included.
    #[default]
    Current,
    /// The older one of Azure Stack Hub.
    Stack,
}

/// The `api-version` to ask for, by kind of resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ApiVersions {
    /// ARM's own resources: providers, resource groups and deployments.
    pub resource_manager: &'static str,
    /// The list of the caller's permissions.
    pub permissions: &'static str,
    /// Everything of `Microsoft.Network`.
    pub network: &'static str,
    /// The NICs and public IPs of a Uniform scale set, which Network serves under a path of Compute.
    pub scale_set_network: &'static str,
    /// VMs, other than the instances of a Uniform scale set.
    pub virtual_machines: &'static str,
    /// Managed disks.
    pub disks: &'static str,
    /// The list of VM sizes.
    pub resource_skus: &'static str,
    /// The rest of `Microsoft.Compute`: scale sets, their instances, and availability sets.
    pub compute: &'static str,
    /// File shares.
    pub storage: &'static str,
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

struct Profile {
    versions: ApiVersions,
    capabilities: Capabilities,
}

const CURRENT: Profile = Profile {
    versions: ApiVersions {
        resource_manager: "2021-04-01",
        permissions: "2022-04-01",
        network: "2025-05-01",
        scale_set_network: "2018-10-01",
        virtual_machines: "2025-04-01",
        disks: "2025-01-02",
        resource_skus: "2021-07-01",
        compute: "2025-04-01",
        // The newest version that Storage has in every national cloud.
        storage: "2023-05-01",
    },
    capabilities: Capabilities {
        zones: true,
        probe_threshold: true,
        ip_based_pools: true,
        private_link: true,
        ipv6: true,
    },
};

/// No version is newer than that of the hybrid profile 2020-09-01. Those for load balancers, VMs and scale sets are upstream's.
const STACK: Profile = Profile {
    versions: ApiVersions {
        resource_manager: "2018-05-01",
        permissions: "2015-07-01",
        network: "2018-11-01",
        scale_set_network: "2017-03-30",
        virtual_machines: "2017-12-01",
        disks: "2019-07-01",
        resource_skus: "2017-09-01",
        compute: "2019-07-01",
        storage: "2019-06-01",
    },
    capabilities: Capabilities {
        zones: false,
        probe_threshold: false,
        ip_based_pools: false,
        private_link: false,
        ipv6: false,
    },
};

impl ApiProfile {
    /// The API versions to ask for.
    pub fn versions(self) -> ApiVersions {
        self.profile().versions
    }

    /// What those API versions can do.
    pub fn capabilities(self) -> Capabilities {
        self.profile().capabilities
    }

    fn profile(self) -> Profile {
        match self {
            Self::Current => CURRENT,
            Self::Stack => STACK,
        }
    }
}

//! Resource ids.

use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{Name, name::compare, sharing::Share};

macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident = $provider:literal, $types:literal;)*) => {
        /// A type of resource.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum Kind {
            $(#[doc = concat!("`", $provider, "/", $types, "`")] $kind,)*
        }

        impl Kind {
            const ALL: &[Self] = &[$(Self::$kind,)*];

            /// The provider, and the type with those of its parents.
            fn provider_and_types(self) -> (&'static str, &'static str) {
                match self {
                    $(Self::$kind => ($provider, $types),)*
                }
            }

            /// The kind's name in logs and metrics.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$kind => stringify!($kind),)*
                }
            }
        }
    };
}

kinds! {
    AvailabilitySet = "Microsoft.Compute", "availabilitySets";
    Disk = "Microsoft.Compute", "disks";
    VirtualMachine = "Microsoft.Compute", "virtualMachines";
    VirtualMachineScaleSet = "Microsoft.Compute", "virtualMachineScaleSets";
    VirtualMachineScaleSetVM = "Microsoft.Compute", "virtualMachineScaleSets/virtualMachines";
    Interface = "Microsoft.Network", "networkInterfaces";
    LoadBalancer = "Microsoft.Network", "loadBalancers";
    BackendAddressPool = "Microsoft.Network", "loadBalancers/backendAddressPools";
    PrivateLinkService = "Microsoft.Network", "privateLinkServices";
    PublicIPAddress = "Microsoft.Network", "publicIPAddresses";
    PublicIPPrefix = "Microsoft.Network", "publicIPPrefixes";
    RouteTable = "Microsoft.Network", "routeTables";
    SecurityGroup = "Microsoft.Network", "networkSecurityGroups";
    VirtualNetwork = "Microsoft.Network", "virtualNetworks";
    Subnet = "Microsoft.Network", "virtualNetworks/subnets";
    Permission = "Microsoft.Authorization", "permissions";
    Deployment = "Microsoft.Resources", "deployments";
    FileShare = "Microsoft.Storage", "storageAccounts/fileServices/shares";
}

/// A resource group in a subscription.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct GroupId {
    /// The ID of the subscription that has the group.
    pub subscription: Name,
    /// The group's name.
    pub name: Name,
}

impl GroupId {
    /// The group `name` of `subscription`.
    pub fn new(subscription: impl Into<Name>, name: impl Into<Name>) -> Self {
        Self { subscription: subscription.into(), name: name.into() }
    }

    /// The collection of the group's top-level resources of a kind.
    pub fn collection(&self, kind: Kind) -> ResourceId {
        let (provider, types) = kind.provider_and_types();
        ResourceId::unchecked(format!("{self}/providers/{provider}/{types}"))
    }

    /// One of the group's top-level resources.
    pub fn resource(&self, kind: Kind, name: impl fmt::Display) -> ResourceId {
        self.collection(kind).join(name)
    }
}

impl fmt::Display for GroupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "/subscriptions/{}/resourceGroups/{}", self.subscription, self.name)
    }
}

/// The path of a resource or a collection. It keeps its spelling, and compares without case.
///
/// An id that Azure sent is kept as it came, well-formed or not, so that it can be written back; the client checks each
/// before it makes a URL of it.
#[derive(Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(transparent)]
pub struct ResourceId(Name);

/// Text that is not a resource id.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0:?} is not of the form /subscriptions/ID/resourceGroups/GROUP/providers/PROVIDER/TYPE/NAME")]
pub struct InvalidId(String);

impl ResourceId {
    pub(crate) fn unchecked(path: String) -> Self {
        Self(path.into())
    }

    /// A provider in a subscription. [`ResourceId::join`] leads on to its subscription-wide lists.
    pub fn provider(subscription: &Name, provider: &str) -> Self {
        Self::unchecked(format!("/subscriptions/{subscription}/providers/{provider}"))
    }

    /// The path as it was spelt.
    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }

    /// One segment further down. A `/` in `segment` is escaped, so a name cannot lead to another resource.
    #[must_use]
    pub fn join(&self, segment: impl fmt::Display) -> Self {
        Self::unchecked(format!("{self}/{}", segment.to_string().replace('/', "%2F")))
    }

    /// The child `name` in this resource's `collection`.
    #[must_use]
    pub fn child(&self, collection: &str, name: impl fmt::Display) -> Self {
        self.join(collection).join(name)
    }

    /// The last segment.
    pub fn name(&self) -> Name {
        self.segments().next_back().unwrap_or_default().into()
    }

    /// The resource that this one is a child of.
    pub fn parent(&self) -> Option<Self> {
        let path = self.as_str().rsplitn(3, '/').nth(2)?;
        (self.segments().count() >= 10).then(|| Self(path.into()))
    }

    /// Whether this is `ancestor` or lies beneath it.
    pub fn is_within(&self, ancestor: &Self) -> bool {
        let rest = self.as_str().get(ancestor.as_str().len()..);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/')) && self.0.starts_with(ancestor.as_str())
    }

    /// The subscription in the path, if it has one.
    pub fn subscription(&self) -> Option<Name> {
        self.value_at(0, "subscriptions").map(Name::from)
    }

    /// The resource group in the path, if it has one.
    pub fn group(&self) -> Option<GroupId> {
        Some(GroupId::new(self.subscription()?, self.value_at(2, "resourceGroups")?))
    }

    /// The kind of the resource or of the collection's members.
    pub fn kind(&self) -> Option<Kind> {
        let (provider, rest) = self.split_at_provider()?;
        let types = rest.iter().step_by(2).copied().collect::<Vec<_>>().join("/");
        Kind::ALL.iter().copied().find(|kind| {
            let (its_provider, its_types) = kind.provider_and_types();
            its_provider.eq_ignore_ascii_case(provider) && its_types.eq_ignore_ascii_case(&types)
        })
    }

    /// The provider, and the types and names after it.
    pub(crate) fn split_at_provider(&self) -> Option<(&str, Vec<&str>)> {
        let at = if self.value_at(2, "resourceGroups").is_some() { 4 } else { 2 };
        Some((self.value_at(at, "providers")?, self.segments().skip(at + 2).collect()))
    }

    pub(crate) fn segments(&self) -> std::str::Split<'_, char> {
        self.as_str().strip_prefix('/').unwrap_or_default().split('/')
    }

    /// Whether a URL made of this id reaches this path and no other.
    pub(crate) fn is_addressable(&self) -> bool {
        let plain = |segment: &str| !matches!(segment, "" | "." | "..") && !segment.contains(char::is_control);
        self.subscription().is_some() && self.segments().all(plain)
    }

    fn value_at(&self, index: usize, key: &str) -> Option<&str> {
        let mut segments = self.segments().skip(index);
        segments.next().filter(|found| compare(found, key).is_eq()).and(segments.next())
    }
}

impl FromStr for ResourceId {
    type Err = InvalidId;

    /// Accepts the id of one resource in a group.
    fn from_str(text: &str) -> Result<Self, InvalidId> {
        let id = Self(text.into());
        let is_resource = id.split_at_provider().is_some_and(|(_, rest)| !rest.is_empty() && rest.len() % 2 == 0);
        let is_plain = !text.contains(['?', '#', '%', '\\']) && text.trim() == text;
        if is_resource && is_plain && id.group().is_some() && id.is_addressable() {
            Ok(id)
        } else {
            Err(InvalidId(text.chars().take(300).collect()))
        }
    }
}

impl Share for ResourceId {
    fn share_with(&mut self, earlier: &Self) {
        self.0.share_with(&earlier.0);
    }
}

impl fmt::Display for ResourceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for ResourceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

/// The version of a resource as it was read.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(transparent)]
pub struct Etag(pub(crate) Arc<str>);

impl Share for Etag {
    fn share_with(&mut self, earlier: &Self) {
        if self == earlier {
            self.clone_from(earlier);
        }
    }
}

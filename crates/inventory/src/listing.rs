//! Names for Azure's lists of VMs, and when a list costs less than GETs.

use azure_ccm_arm::{GroupId, Kind, Name, ResourceId, Target};

/// One of Azure's lists of VMs. Equal listings share one cached answer.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Listing {
    /// The VMs of a resource group, without their power state.
    Group(GroupId),
    /// The power state alone of a subscription's VMs. It adds to VMs that are already known.
    Statuses(Name),
    /// A list that only one kind of VM has.
    Custom(ListRequest),
}

/// The path and query of a list whose items are VM documents.
///
/// An item with an instance view and no network profile only updates the state of a VM that is already known.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ListRequest {
    path: ResourceId,
    query: Vec<(&'static str, Name)>,
}

impl ListRequest {
    /// The list of a collection, such as `.../virtualMachineScaleSets/NAME/virtualMachines`.
    pub fn new(collection: ResourceId) -> Self {
        Self { path: collection, query: Vec::new() }
    }

    /// Adds a query parameter.
    #[must_use]
    pub fn query(mut self, key: &'static str, value: impl Into<Name>) -> Self {
        self.query.push((key, value.into()));
        self
    }

    /// Asks for each VM's instance view, which has its power state and fault domain.
    #[must_use]
    pub fn with_instance_view(self) -> Self {
        self.query("$expand", "instanceView")
    }

    pub(crate) fn item_kind(&self) -> Option<Kind> {
        self.path.kind()
    }
}

impl From<ListRequest> for Listing {
    fn from(request: ListRequest) -> Self {
        Self::Custom(request)
    }
}

impl From<ListRequest> for Target {
    fn from(request: ListRequest) -> Self {
        let add = |target: Self, (key, value): (&'static str, Name)| target.query(key, value.as_str());
        request.query.into_iter().fold(request.path.into(), add)
    }
}

impl Listing {
    pub(crate) fn request(&self) -> ListRequest {
        match self {
            Self::Group(group) => ListRequest::new(group.collection(Kind::VirtualMachine)),
            Self::Statuses(subscription) => {
                let vms = ResourceId::provider(subscription, "Microsoft.Compute").join("virtualMachines");
                ListRequest::new(vms).query("statusOnly", "true")
            }
            Self::Custom(request) => request.clone(),
        }
    }

    /// The length to assume for a list that has never been read.
    pub(crate) fn assumed_length(&self) -> usize {
        match self {
            // A subscription may hold thousands of VMs that are not the cluster's.
            Self::Statuses(_) => 1000,
            Self::Group(_) | Self::Custom(_) => 0,
        }
    }
}

/// Whether one list costs less than a GET for each of `wanted` resources, given the list's length when last read.
pub(crate) fn is_worth_listing(wanted: usize, last_length: usize) -> bool {
    const MIN_PAGE_SIZE: usize = 50;
    const MIN_WANTED: usize = 3;
    let pages = 1 + last_length / MIN_PAGE_SIZE;
    wanted >= pages.max(MIN_WANTED)
}

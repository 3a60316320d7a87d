//! Provider IDs, in every form that has been issued.

use std::{fmt, str::FromStr};

use azure_ccm_arm::{Kind, Name, ResourceId};

const SCHEME: &str = "azure://";
/// The place of the resource group's name in an id that is split at `/`.
const GROUP_SEGMENT: usize = 4;

/// Names the VM of a Node. IDs compare without case.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ProviderId(ResourceId);

/// Why text is not a [`ProviderId`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidProviderId {
    /// The ID belongs to another provider.
    #[error("it does not begin with azure://")]
    Foreign,
    /// The ID is meant for Azure, but names no machine.
    #[error("expected azure:///subscriptions/ID/resourceGroups/GROUP/providers/PROVIDER/TYPE/NAME")]
    Malformed,
}

impl ProviderId {
    /// The ID for a new Node of this VM. Other controllers match it exactly, so the group is put in lower case, as
    /// upstream does, and nothing else is.
    pub fn of(vm: &ResourceId) -> Result<Self, InvalidProviderId> {
        let mut segments: Vec<_> = vm.as_str().split('/').map(str::to_owned).collect();
        if let Some(group) = segments.get_mut(GROUP_SEGMENT) {
            *group = group.to_lowercase();
        }
        format!("{SCHEME}{}", segments.join("/")).parse()
    }

    /// The VM's resource id.
    pub fn vm(&self) -> &ResourceId {
        &self.0
    }
}

impl FromStr for ProviderId {
    type Err = InvalidProviderId;

    /// Strict about characters, since a 404 for a garbled name would count as proof that the VM is gone.
    fn from_str(text: &str) -> Result<Self, InvalidProviderId> {
        let (scheme, path) = text.split_at_checked(SCHEME.len()).ok_or(InvalidProviderId::Foreign)?;
        if !scheme.eq_ignore_ascii_case(SCHEME) {
            return Err(InvalidProviderId::Foreign);
        }
        if !path.chars().all(|c| c.is_alphanumeric() || "/-_.()".contains(c)) {
            return Err(InvalidProviderId::Malformed);
        }
        let id: ResourceId = path.parse().map_err(|_| InvalidProviderId::Malformed)?;
        match (id.kind(), id.parent()) {
            (Some(Kind::VirtualMachineScaleSetVM), Some(set)) => {
                let number = instance_number(&id.name(), &set.name()).ok_or(InvalidProviderId::Malformed)?;
                let collection = path.rsplit('/').nth(1).unwrap_or_default();
                Ok(Self(set.child(collection, number)))
            }
            // An unknown type may be a kind of VM that someone has added.
            (Some(Kind::VirtualMachine) | None, _) => Ok(Self(id)),
            _ => Err(InvalidProviderId::Malformed),
        }
    }
}

/// The number of an instance that is named `7` or `SET_7`. Azure would answer 404 for another spelling, such as `007`.
fn instance_number(instance: &Name, set: &Name) -> Option<u64> {
    let prefix = format!("{set}_");
    let digits = if instance.starts_with(&prefix) { instance.as_str().get(prefix.len()..)? } else { instance.as_str() };
    let number: u64 = digits.parse().ok()?;
    (number.to_string() == digits).then_some(number)
}

impl fmt::Display for ProviderId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{SCHEME}{}", self.0)
    }
}

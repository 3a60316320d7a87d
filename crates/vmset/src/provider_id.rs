//! Provider IDs, in every form that has been issued.

use std::{fmt, str::FromStr};

use azure_ccm_arm::{Kind, ResourceId};

const SCHEME: &str = "azure://";

/// Names the VM of a Node. It compares without case.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ProviderId(ResourceId);

/// Why text is not a [`ProviderId`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidProviderId {
    /// It belongs to another provider.
    #[error("it does not begin with azure://")]
    Foreign,
    /// It is meant for Azure, but names no machine.
    #[error("expected azure:///subscriptions/ID/resourceGroups/GROUP/providers/PROVIDER/TYPE/NAME")]
    Malformed,
}

impl ProviderId {
    /// The ID for a new Node of this VM. Other controllers match it exactly, so the group is put in lower case, as
    /// upstream does, and nothing else is.
    pub fn of(vm: &ResourceId) -> Result<Self, InvalidProviderId> {
        let lower_group = |(at, part): (usize, &str)| if at == 4 { part.to_lowercase() } else { part.to_owned() };
        format!("{SCHEME}{}", vm.as_str().split('/').enumerate().map(lower_group).collect::<Vec<_>>().join("/")).parse()
    }

    /// The VM.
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
        let is_plain = path.chars().all(|c| c.is_alphanumeric() || "/-_.()".contains(c));
        let id: ResourceId = path.parse().ok().filter(|_| is_plain).ok_or(InvalidProviderId::Malformed)?;
        match (id.kind(), id.parent()) {
            (Some(Kind::VirtualMachineScaleSetVM), Some(set)) => {
                let (name, prefix) = (id.name(), format!("{}_", set.name()));
                let instance = name.as_str().get(if name.starts_with(&prefix) { prefix.len() } else { 0 }..);
                let number =
                    instance.and_then(|text| text.parse::<u64>().ok().filter(|number| number.to_string() == text));
                let collection = path.rsplit('/').nth(1).unwrap_or_default();
                Ok(Self(set.child(collection, number.ok_or(InvalidProviderId::Malformed)?)))
            }
            // A type that we do not know may be a kind of VM that someone has added.
            (Some(Kind::VirtualMachine) | None, _) => Ok(Self(id)),
            _ => Err(InvalidProviderId::Malformed),
        }
    }
}

impl fmt::Display for ProviderId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{SCHEME}{}", self.0)
    }
}

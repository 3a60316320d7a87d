//! Decides when the lists of NICs are believed that no VM has an address.
//!
//! Azure can leave many VMs out of its lists at once. The Nodes are the witness: lists that lack most of them prove nothing.

use std::{collections::HashMap, net::IpAddr, time::Duration};

use azure_ccm_arm::ResourceId;
use tokio::time::Instant;

use crate::{
    actual::{AddressUse, PoolMembers, ip_members, service_pools},
    inputs::Inputs,
};

/// Between the two lists that show that no VM has an address.
const VACANCY_INTERVAL: Duration = Duration::from_secs(10);
/// Between a list that proves nothing and the next.
const DOUBT_INTERVAL: Duration = Duration::from_mins(1);
/// How long a better list is waited for. Lists also lack most Nodes when their VMs have just been deleted, until the Nodes are.
/// After this time an address counts as in use, so that a Service's finalizer is not held for ever.
const MAX_DOUBT: Duration = Duration::from_mins(10);

#[derive(Debug, Default)]
pub(super) struct Vacancy {
    /// Since when every list has lacked most Nodes.
    doubted_since: Option<Instant>,
}

impl Vacancy {
    /// Says for each address in a pool or the NSG that no Node shows whether a VM has it, and how long the next list has to wait.
    /// An address that is still in doubt is left out.
    pub(super) fn judge(
        &mut self,
        inputs: &Inputs<'_>,
        nics: &HashMap<IpAddr, ResourceId>,
    ) -> (HashMap<IpAddr, AddressUse>, Duration) {
        if shows_most_nodes(inputs, nics) {
            self.doubted_since = None;
            return (address_use(inputs, nics, |address| nics.contains_key(address)), VACANCY_INTERVAL);
        }
        let mut verdicts = address_use(inputs, nics, |_| true);
        if self.doubted_since.get_or_insert_with(Instant::now).elapsed() < MAX_DOUBT {
            verdicts.retain(|address, verdict| *verdict == AddressUse::OfMember || nics.contains_key(address));
        }
        (verdicts, DOUBT_INTERVAL)
    }
}

fn shows_most_nodes(inputs: &Inputs<'_>, nics: &HashMap<IpAddr, ResourceId>) -> bool {
    let of_nodes: Vec<_> = inputs.nodes.members().filter_map(|node| node.addresses.first()).collect();
    let shown = of_nodes.iter().filter(|address| nics.contains_key(address)).count();
    !nics.is_empty() && 2 * shown >= of_nodes.len()
}

fn address_use(
    inputs: &Inputs<'_>,
    nics: &HashMap<IpAddr, ResourceId>,
    is_in_use: impl Fn(&IpAddr) -> bool,
) -> HashMap<IpAddr, AddressUse> {
    let Inputs { settings, azure, nodes, .. } = inputs;
    let ours = azure.load_balancers().iter().flat_map(|index| service_pools(settings, index.document()));
    let ours = PoolMembers::of(&ours.collect::<Vec<_>>());
    let pools = azure.load_balancers().iter().flat_map(|index| index.pools());
    let members = pools.flat_map(ip_members).map(|(address, _)| address);
    let unknown = members.chain(azure.nsg().into_iter().flat_map(|nsg| nsg.destinations()));
    let verdict = |address: IpAddr| match azure.address_use.get(&address) {
        _ if ours.has(address, nics.get(&address)) && is_in_use(&address) => AddressUse::OfMember,
        Some(AddressUse::OfMember) if is_in_use(&address) => AddressUse::OfMember,
        _ if is_in_use(&address) => AddressUse::InUse,
        Some(AddressUse::SeemsVacant | AddressUse::Vacant) => AddressUse::Vacant,
        Some(AddressUse::InUse | AddressUse::OfMember) | None => AddressUse::SeemsVacant,
    };
    unknown.filter(|address| !nodes.has_address(*address)).map(|address| (address, verdict(address))).collect()
}

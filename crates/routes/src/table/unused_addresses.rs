//! Finds out that no VM has an address any more. Only this module can make an [`UnusedAddress`].
//!
//! Azure has no lookup by private address that upstream's role allows, so NICs are listed. A table serves only subnets of
//! its own subscription and region, which bounds the search. But a list can be falsely short, and silently leaves out what
//! the identity may not read. So an address counts as unused only if:
//!
//! - the lists showed every NIC that the address's subnet says it has;
//! - two searches some seconds apart both missed the address, and both showed the address of every Node;
//! - or, with no Nodes to check the lists against, every search in two minutes missed it.

use std::{
    collections::{BTreeSet, HashSet},
    net::IpAddr,
    time::Duration,
};

use azure_ccm_arm::{Call, Client, Error, GroupId, Kind, Priority, ResourceId, SubResource, compute::ScaleSet};
use ipnet::IpNet;
use serde::Deserialize;
use tokio::time::{Instant, sleep};

use super::{Nodes, Table};

const SECOND_SEARCH_DELAY: Duration = Duration::from_secs(5);
const UNWITNESSED_INTERVAL: Duration = Duration::from_secs(30);
const UNWITNESSED_SPAN: Duration = Duration::from_mins(2);
/// Azure soon gives a free address to a new VM.
const VALIDITY: Duration = Duration::from_mins(1);

/// Evidence that no VM has a private address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnusedAddress {
    address: IpAddr,
    expires: Instant,
}

impl UnusedAddress {
    /// The next hop that no VM has.
    pub fn address(&self) -> IpAddr {
        self.address
    }

    /// Whether the evidence is too old to act on.
    pub fn has_expired(&self) -> bool {
        self.expires <= Instant::now()
    }
}

/// A search for the VMs that have the next hops of some routes.
#[derive(Debug)]
pub struct AddressSearch {
    client: Client,
    table: Table,
    groups: BTreeSet<GroupId>,
    /// The addresses of the Nodes' VMs. A search that misses one of them is not to be trusted.
    witnesses: HashSet<IpAddr>,
    may_wait: bool,
}

impl AddressSearch {
    /// A search that starts in `groups`, the resource groups of the cluster's VMs, and goes on to the whole subscription.
    pub fn new(client: Client, table: Table, groups: BTreeSet<GroupId>, nodes: &Nodes) -> Self {
        let witnesses = nodes.values().flat_map(|node| node.addresses.iter().flatten().copied()).collect();
        Self { client, table, groups, witnesses, may_wait: true }
    }

    /// Finds nothing where the evidence would take minutes, for a command that someone is waiting for.
    #[must_use]
    pub fn without_waiting(self) -> Self {
        Self { may_wait: false, ..self }
    }

    /// Those of `addresses` that no VM has. This takes from seconds to minutes.
    pub async fn find_unused(&self, mut addresses: BTreeSet<IpAddr>) -> Result<Vec<UnusedAddress>, Error> {
        let mut first_search_ended = None;
        let mut is_witnessed = true;
        loop {
            let searched_after = first_search_ended.map(|ended: Instant| ended.elapsed());
            let survey = self.survey(&addresses).await?;
            first_search_ended.get_or_insert_with(Instant::now);
            addresses.retain(|address| survey.rules_out(*address));
            is_witnessed &= survey.shows_all(&self.witnesses);
            if addresses.is_empty() || !(is_witnessed || self.may_wait) {
                return Ok(Vec::new());
            }
            if searched_after.is_some_and(|span| is_witnessed || span >= UNWITNESSED_SPAN) {
                let expires = Instant::now() + VALIDITY;
                return Ok(addresses.into_iter().map(|address| UnusedAddress { address, expires }).collect());
            }
            sleep(if is_witnessed { SECOND_SEARCH_DELAY } else { UNWITNESSED_INTERVAL }).await;
        }
    }

    async fn survey(&self, sought: &BTreeSet<IpAddr>) -> Result<Survey, Error> {
        // Subnets come first, so that a NIC which is made during the search does not look hidden.
        let mut survey = self.read_subnets().await?;
        let mut listed_sets = HashSet::new();
        for group in &self.groups {
            let nics = group.collection(Kind::Interface);
            let sets = group.collection(Kind::VirtualMachineScaleSet);
            match self.list_scope(nics, sets, &mut listed_sets, &mut survey).await {
                Err(Error::NotFound { .. }) => survey.had_404 = true,
                outcome => outcome?,
            }
        }
        let all_found = sought.iter().all(|address| survey.addresses.contains(address));
        if !all_found && let Some(subscription) = self.table.id.subscription() {
            let nics = ResourceId::provider(&subscription, "Microsoft.Network").join("networkInterfaces");
            let sets = ResourceId::provider(&subscription, "Microsoft.Compute").join("virtualMachineScaleSets");
            match self.list_scope(nics, sets, &mut listed_sets, &mut survey).await {
                // The identity has roles on groups alone. The subnets show whether that hides a NIC.
                Err(Error::Forbidden(_)) => {}
                outcome => outcome?,
            }
        }
        Ok(survey)
    }

    async fn read_subnets(&self) -> Result<Survey, Error> {
        let table: Document<TableProperties> = self.client.get(&self.table.id, &call()).await?;
        let attached: BTreeSet<_> = table.properties.subnets.into_iter().flatten().map(|subnet| subnet.id).collect();
        let ids: BTreeSet<_> = attached.iter().chain(&self.table.subnet).collect();
        let mut survey = Survey::default();
        if !attached.is_empty() {
            survey.networks = Some(ids.iter().filter_map(|subnet| subnet.parent()).collect());
        }
        for id in ids {
            match self.client.get::<Document<SubnetProperties>>(id, &call()).await {
                Ok(subnet) => survey.subnets.push(subnet.properties.into()),
                Err(Error::NotFound { .. } | Error::Forbidden(_)) => survey.has_unread_subnet |= attached.contains(id),
                Err(error) => return Err(error),
            }
        }
        Ok(survey)
    }

    /// Lists the NICs of a group or a subscription. Those of a Uniform scale set are only in a list of that set's own.
    async fn list_scope(
        &self,
        nics: ResourceId,
        sets: ResourceId,
        listed_sets: &mut HashSet<ResourceId>,
        survey: &mut Survey,
    ) -> Result<(), Error> {
        self.list_nics(nics, survey).await?;
        let relevant = |set: ScaleSet| self.may_use_table(&set, survey).then_some(set.id);
        for set in self.client.list(sets, &call(), relevant).await? {
            if !listed_sets.insert(set.clone()) {
                continue;
            }
            match self.list_nics(set.join("networkInterfaces"), survey).await {
                Err(Error::NotFound { .. }) => survey.had_404 = true,
                outcome => outcome?,
            }
        }
        Ok(())
    }

    async fn list_nics(&self, collection: ResourceId, survey: &mut Survey) -> Result<(), Error> {
        let add = |nic| {
            survey.add(nic);
            None::<()>
        };
        self.client.list(collection, &call(), add).await?;
        Ok(())
    }

    /// Whether a set is Uniform, and may have instances in a network that the table serves.
    fn may_use_table(&self, set: &ScaleSet, survey: &Survey) -> bool {
        let region = self.table.location.as_str().replace(' ', "");
        let is_elsewhere = set.location != "" && set.location != region.as_str();
        if is_elsewhere || set.properties.orchestration_mode.as_str().eq_ignore_ascii_case("Flexible") {
            return false;
        }
        let nics = &set.properties.profile.network_profile.interfaces;
        let mut configurations = nics.iter().flat_map(|nic| &nic.properties.ip_configurations);
        nics.is_empty() || configurations.any(|one| survey.is_relevant(one.properties.subnet.as_ref()))
    }
}

fn call() -> Call {
    Call::new(Priority::Background)
}

/// What one pass over Azure's lists showed.
#[derive(Default)]
struct Survey {
    /// The virtual networks that the table serves, if the table names them. Other networks may use the same addresses.
    networks: Option<HashSet<ResourceId>>,
    subnets: Vec<Subnet>,
    has_unread_subnet: bool,
    /// A group or a scale set that should exist did not answer.
    had_404: bool,
    nics: HashSet<ResourceId>,
    /// The private addresses of the NICs that belong to a VM.
    addresses: HashSet<IpAddr>,
}

struct Subnet {
    prefixes: Vec<IpNet>,
    /// Azure names these whether or not the identity may read them.
    nics: Vec<ResourceId>,
}

impl Survey {
    fn add(&mut self, nic: Document<NicProperties>) {
        // The NIC of a deleted VM often stays behind with its address. A NIC with a parent is part of a scale set.
        let has_vm = nic.properties.virtual_machine.is_some() || nic.id.parent().is_some();
        for configuration in nic.properties.ip_configurations.iter().flatten().map(|one| &one.properties) {
            if has_vm && self.is_relevant(configuration.subnet.as_ref()) {
                self.addresses.extend(configuration.private_ip.as_ref().and_then(|text| text.parse::<IpAddr>().ok()));
            }
        }
        self.nics.insert(nic.id);
    }

    fn is_relevant(&self, subnet: Option<&SubResource>) -> bool {
        match (&self.networks, subnet.and_then(|subnet| subnet.id.parent())) {
            (Some(networks), Some(network)) => networks.contains(&network),
            _ => true,
        }
    }

    /// Whether no VM that was listed has the address, and no NIC that could have it was hidden.
    fn rules_out(&self, address: IpAddr) -> bool {
        if self.addresses.contains(&address) {
            return false;
        }
        let contains_address = |subnet: &&Subnet| subnet.prefixes.iter().any(|prefix| prefix.contains(&address));
        let subnets: Vec<_> = self.subnets.iter().filter(contains_address).collect();
        if subnets.is_empty() {
            return !self.has_unread_subnet;
        }
        subnets.iter().flat_map(|subnet| &subnet.nics).all(|nic| self.nics.contains(nic))
    }

    fn shows_all(&self, witnesses: &HashSet<IpAddr>) -> bool {
        !self.had_404 && !witnesses.is_empty() && witnesses.is_subset(&self.addresses)
    }
}

/// A resource that is only read. Lists of NICs are long, so each is parsed for just the fields below.
#[derive(Deserialize)]
struct Document<P: Default> {
    #[serde(default)]
    id: ResourceId,
    #[serde(default)]
    properties: P,
}

#[derive(Default, Deserialize)]
struct TableProperties {
    subnets: Option<Vec<SubResource>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SubnetProperties {
    address_prefix: Option<String>,
    address_prefixes: Option<Vec<String>>,
    ip_configurations: Option<Vec<SubResource>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct NicProperties {
    virtual_machine: Option<SubResource>,
    ip_configurations: Option<Vec<Document<IpConfigurationProperties>>>,
}

#[derive(Default, Deserialize)]
struct IpConfigurationProperties {
    #[serde(rename = "privateIPAddress")]
    private_ip: Option<String>,
    subnet: Option<SubResource>,
}

impl From<SubnetProperties> for Subnet {
    fn from(subnet: SubnetProperties) -> Self {
        let prefixes = subnet.address_prefix.into_iter().chain(subnet.address_prefixes.into_iter().flatten());
        // The frontends of internal load balancers are among a subnet's IP configurations too.
        let is_nic = |id: &ResourceId| {
            id.as_str()
                .rsplit('/')
                .nth(1)
                .is_some_and(|collection| collection.eq_ignore_ascii_case("networkInterfaces"))
        };
        let owners =
            subnet.ip_configurations.into_iter().flatten().filter_map(|configuration| configuration.id.parent());
        Self {
            prefixes: prefixes.filter_map(|text| text.parse().ok()).collect(),
            nics: owners.filter(is_nic).collect(),
        }
    }
}

//! VMs: the GET of one, and the lists that answer for many.

use std::{sync::Arc, time::Duration};

use azure_ccm_arm::{GroupId, Kind, Missing, Name, ResourceId, Target, compute::VirtualMachine};
use tokio::time::Instant;

use crate::{Error, Freshness, Inventory, ProvisioningState, Read, Result, Vm, evidence::Miss, is_worth_listing};

/// One of Azure's lists of VMs.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Listing {
    /// A group's VMs outside Uniform sets, without their power state.
    Group(GroupId),
    /// The VMs of a Flexible set, with their power state.
    FlexibleSet(ResourceId),
    /// The instances of a Uniform set, with their power state.
    UniformSet(ResourceId),
    /// The power state alone of a subscription's VMs outside Uniform sets. It adds to VMs that are already known.
    Statuses(Name),
}

impl Inventory {
    /// A VM. If it comes from a list and is not `enough`, a GET is made.
    pub async fn vm(&self, id: &ResourceId, read: Read, enough: fn(&Vm) -> bool) -> Result<Arc<Vm>> {
        self.find_vm(id, read, enough).await?.ok_or_else(|| Error::NotShown(id.clone()))
    }

    /// As [`Inventory::vm`], with `None` for a 404. That alone proves nothing.
    pub async fn find_vm(&self, id: &ResourceId, read: Read, enough: fn(&Vm) -> bool) -> Result<Option<Arc<Vm>>> {
        let known = self.vms.get(id, read.freshness, || self.fetch_vm(id, read)).await?;
        if known.value.as_ref().is_none_or(|vm| vm.got_at.is_some() || enough(vm)) {
            return Ok(known.value);
        }
        let newer = Freshness::Since(known.read_at + Duration::from_nanos(1));
        Ok(self.vms.get(id, newer, || self.fetch_vm(id, read)).await?.value)
    }

    /// A VM, for a caller that asks after many, one at a time. A miss reads the list that the VM is in.
    pub async fn vm_among_many(&self, id: &ResourceId, read: Read) -> Result<Arc<Vm>> {
        let set = id.parent().filter(|_| id.kind() == Some(Kind::VirtualMachineScaleSetVM));
        let listing = set.map(Listing::UniformSet).or_else(|| id.group().map(Listing::Group));
        if let Some(listing) = listing.filter(|_| self.vms.peek(id, read.freshness).is_none())
            && let Err(error) = self.list_vms(&listing, read).await
        {
            tracing::debug!(?listing, %error, "A list failed; a single read stands in");
        }
        self.vm(id, read, |_| true).await
    }

    /// What is held about a VM, if it is fresh enough. Makes no request.
    pub fn known_vm(&self, id: &ResourceId, freshness: Freshness) -> Option<Arc<Vm>> {
        self.vms.peek(id, freshness)?.value
    }

    async fn fetch_vm(&self, id: &ResourceId, read: Read) -> Result<Option<Vm>> {
        // A retry would hide an error that breaks a run of 404s.
        let call = if self.misses.of(id).is_empty() { read.call() } else { read.call().once() };
        let asked = Instant::now();
        let answer = self.client.get::<VirtualMachine>(Target::from(id).query("$expand", "instanceView"), &call).await;
        let answered = Instant::now();
        if let Err(azure_ccm_arm::Error::NotFound { missing, fault }) = &answer {
            let in_other_group = id.group().is_some_and(|group| group.name != self.options.own_group.name);
            if *missing == Missing::Resource || (*missing == Missing::Group && in_other_group) {
                self.misses.add(id, Miss { asked, answered, missing: *missing, fault: Arc::clone(fault) });
                return Ok(None);
            }
        }
        self.misses.clear(id);
        let mut document = answer?;
        if document.id != *id {
            document.id = id.clone();
        }
        Ok(Some(Vm::new(document, Some(answered))))
    }

    /// Whether the options allow a list.
    pub fn may_list(&self, listing: &Listing) -> bool {
        self.options.list_vms || matches!(listing, Listing::UniformSet(_))
    }

    /// The VMs that a list shows, each of which is then known by its id. Empty if the options forbid the list.
    pub async fn list_vms(&self, listing: &Listing, read: Read) -> Result<Arc<Vec<Arc<Vm>>>> {
        if !self.may_list(listing) {
            return Ok(Arc::default());
        }
        Ok(self
            .vm_lists
            .get(listing, read.freshness, || self.fetch_list(listing, read))
            .await?
            .value
            .unwrap_or_default())
    }

    /// Reads a list if that costs less than a GET for each of `ids` of which not `enough` is known. A failure is not
    /// reported, since the GETs will stand in.
    pub async fn screen(&self, listing: &Listing, ids: &[&ResourceId], read: Read, enough: fn(&Vm) -> bool) {
        let is_known =
            |id| self.vms.peek(id, read.freshness).is_some_and(|held| held.value.is_none_or(|vm| enough(&vm)));
        let wanted = ids.iter().filter(|id| !is_known(id)).count();
        let last_length = self.vm_lists.latest(listing).and_then(|held| held.value).map(|vms| vms.len());
        // A subscription may hold thousands of VMs that are not ours.
        let last_length = last_length.unwrap_or(if matches!(listing, Listing::Statuses(_)) { 1000 } else { 0 });
        if self.vms.policy().retains_for(read.freshness)
            && is_worth_listing(wanted, last_length)
            && let Err(error) = self.list_vms(listing, read).await
        {
            tracing::debug!(?listing, %error, "A list failed; single reads stand in");
        }
    }

    async fn fetch_list(&self, listing: &Listing, read: Read) -> Result<Option<Vec<Arc<Vm>>>> {
        let with_view = |target: Target| target.query("$expand", "instanceView");
        let target = match listing {
            Listing::Group(group) => group.collection(Kind::VirtualMachine).into(),
            Listing::FlexibleSet(set) => {
                let group = set.group().ok_or_else(|| Error::Unclaimed(set.clone()))?;
                let filter = format!("'virtualMachineScaleSet/id' eq '{set}'");
                with_view(Target::from(group.collection(Kind::VirtualMachine)).query("$filter", filter))
            }
            Listing::UniformSet(set) if self.options.list_instance_views => {
                with_view(set.join("virtualMachines").into())
            }
            Listing::UniformSet(set) => set.join("virtualMachines").into(),
            Listing::Statuses(subscription) => {
                Target::from(ResourceId::provider(subscription, "Microsoft.Compute").join("virtualMachines"))
                    .query("statusOnly", "true")
            }
        };
        let mark = self.vms.mark();
        let keep = |document: VirtualMachine| {
            self.misses.clear(&document.id);
            let known = self.vms.latest(&document.id).and_then(|held| held.value);
            let has_model = document.properties.network_profile.primary().is_some();
            let vm = match (known, &document.properties.instance_view) {
                (Some(known), Some(view)) if !has_model => {
                    Vm { got_at: None, provisioning: ProvisioningState::Unknown, ..Vm::clone(&known) }.with_view(view)
                }
                _ => Vm::new(document, None),
            };
            let vm = Arc::new(vm);
            if vm.nic.is_some() {
                self.vms.fill(&vm.id, Arc::clone(&vm), mark);
            }
            vm.id.group().is_some().then_some(vm)
        };
        Ok(Some(self.client.list(target, &read.list_call(), keep).await?))
    }
}

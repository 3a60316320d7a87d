//! VMs: the GET of one, and the lists that answer for many.

use std::{sync::Arc, time::Duration};

use azure_ccm_arm::{Kind, Missing, ResourceId, Target, compute::VirtualMachine};
use tokio::time::Instant;

use crate::{Error, Freshness, Inventory, Listing, Read, Result, Vm, listing::is_worth_listing, not_found::NotFound};

impl Inventory {
    /// A VM. If the cached record comes from a list and `is_enough` rejects it, a GET is made.
    pub async fn vm(&self, id: &ResourceId, read: Read, is_enough: fn(&Vm) -> bool) -> Result<Arc<Vm>> {
        self.find_vm(id, read, is_enough).await?.ok_or_else(|| Error::NotShown(id.clone()))
    }

    /// As [`Inventory::vm`], with `None` for a 404. One 404 proves nothing.
    pub async fn find_vm(&self, id: &ResourceId, read: Read, is_enough: fn(&Vm) -> bool) -> Result<Option<Arc<Vm>>> {
        let cached = self.vms.get(id, read.freshness, || self.fetch_vm(id, read)).await?;
        if cached.value.as_ref().is_none_or(|vm| vm.is_from_get() || is_enough(vm)) {
            return Ok(cached.value);
        }
        let newer = Freshness::Since(cached.read_at + Duration::from_nanos(1));
        Ok(self.vms.get(id, newer, || self.fetch_vm(id, read)).await?.value)
    }

    /// A VM, for a caller that asks about many, one at a time. A cache miss reads `listing`, which should show the VM.
    pub async fn vm_by_list(&self, id: &ResourceId, listing: &Listing, read: Read) -> Result<Arc<Vm>> {
        if self.vms.peek(id, read.freshness).is_none() {
            self.try_list(listing, read).await;
        }
        self.vm(id, read, |_| true).await
    }

    /// The cached record of a VM, if it is fresh enough. Makes no request.
    pub fn known_vm(&self, id: &ResourceId, freshness: Freshness) -> Option<Arc<Vm>> {
        self.vms.peek(id, freshness)?.value
    }

    /// Whether [`Options::list_vms`](crate::Options::list_vms) allows a list.
    pub fn may_list(&self, listing: &Listing) -> bool {
        self.options.list_vms || listing.request().item_kind() != Some(Kind::VirtualMachine)
    }

    /// The VMs that a list shows, each of which is then cached by its id. Empty if the options forbid the list.
    pub async fn list_vms(&self, listing: &Listing, read: Read) -> Result<Arc<Vec<Arc<Vm>>>> {
        if !self.may_list(listing) {
            return Ok(Arc::default());
        }
        let cached = self.vm_lists.get(listing, read.freshness, || self.fetch_list(listing, read)).await?;
        Ok(cached.value.unwrap_or_default())
    }

    /// Prefetches `ids` by a list, if the list costs less than a GET for each VM whose cached record is missing or is
    /// rejected by `is_enough`. A failure is not reported, since later GETs replace the list.
    pub async fn screen(&self, listing: &Listing, ids: &[&ResourceId], read: Read, is_enough: fn(&Vm) -> bool) {
        if !self.vms.policy().retains_for(read.freshness) {
            return;
        }
        let read = read.with(self.vms.policy().for_prefetch(read.freshness));
        let is_cached = |id: &ResourceId| {
            self.vms.peek(id, read.freshness).is_some_and(|cached| cached.value.is_none_or(|vm| is_enough(&vm)))
        };
        let wanted = ids.iter().filter(|id| !is_cached(id)).count();
        let last_list = self.vm_lists.latest(listing).and_then(|cached| cached.value);
        let last_length = last_list.map_or(listing.assumed_length(), |vms| vms.len());
        if is_worth_listing(wanted, last_length) {
            self.try_list(listing, read).await;
        }
    }

    async fn try_list(&self, listing: &Listing, read: Read) {
        if let Err(error) = self.list_vms(listing, read).await {
            tracing::debug!(?listing, %error, "A list failed, so each VM will be read by itself");
        }
    }

    /// The one GET from which a proof can come. Each 404 goes into the VM's log, and any other outcome clears that log.
    async fn fetch_vm(&self, id: &ResourceId, read: Read) -> Result<Option<Vm>> {
        // A retry would hide an error that breaks a run of 404s.
        let call = if self.not_found.latest(id).is_some() { read.call().once() } else { read.call() };
        let witness = self.witnesses.latest_for(id);
        let asked = Instant::now();
        let answer = self.client.get::<VirtualMachine>(Target::from(id).query("$expand", "instanceView"), &call).await;
        let answered = Instant::now();

        if let Err(azure_ccm_arm::Error::NotFound { missing, fault }) = &answer
            && self.could_mean_deleted(id, *missing)
        {
            self.not_found.add(id, NotFound { asked, answered, missing: *missing, fault: Arc::clone(fault), witness });
            return Ok(None);
        }
        self.not_found.clear(id);
        let mut document = answer?;
        if document.id == *id {
            self.witnesses.note_answer(id, asked);
        } else {
            document.id = id.clone();
        }
        Ok(Some(Vm::new(document, Some(answered))))
    }

    /// The cluster's own group cannot have gone, so a 404 for that group means a wrong config or lost access.
    fn could_mean_deleted(&self, id: &ResourceId, missing: Missing) -> bool {
        match missing {
            Missing::Resource => true,
            Missing::Group => id.group().is_some_and(|group| group.name != self.options.own_group.name),
            _ => false,
        }
    }

    async fn fetch_list(&self, listing: &Listing, read: Read) -> Result<Option<Vec<Arc<Vm>>>> {
        let mark = self.vms.mark();
        let keep = |document: VirtualMachine| {
            document.id.group()?;
            self.not_found.clear(&document.id);
            let vm = Arc::new(self.record_from_list(document));
            // A record without a NIC is a stub, which must not answer for the VM.
            if vm.nic.is_some() {
                self.vms.fill(&vm.id, Arc::clone(&vm), mark);
            }
            Some(vm)
        };
        let vms = self.client.list(listing.request(), &read.list_call(), keep).await?;
        if let Some(vm) = vms.first() {
            self.witnesses.note_listed(&vm.id);
        }
        Ok(Some(vms))
    }

    /// Some lists give a VM's state without its model. The model then comes from the cache.
    fn record_from_list(&self, document: VirtualMachine) -> Vm {
        let has_model = document.properties.network_profile.primary().is_some();
        let cached = self.vms.latest(&document.id).and_then(|cached| cached.value);
        match (cached, &document.properties.instance_view) {
            (Some(cached), Some(view)) if !has_model => cached.with_listed_state(view),
            _ => Vm::new(document, None),
        }
    }
}

//! A kind of VM that the project does not know, made of public items alone: VMs whose names begin with `rack-`, and whose
//! set is their rack.

use std::sync::Arc;

use async_trait::async_trait;
use azure_ccm_arm::{GroupId, Name, Priority, ResourceId};
use azure_ccm_arm_sim::Sim;
use azure_ccm_inventory::{Inventory, Listing, Vm};
use azure_ccm_vmset::{
    Detail, Existence, Freshness, Machine, ParentSet, PoolChange, PoolOutcome, PowerStatus, ProviderId,
    ProvisioningState, Read, Registry, Result, Search, VmSet, Write, conformance, toolkit,
};

struct Racks(Inventory);

fn is_racked(vm: &ResourceId) -> bool {
    vm.name().starts_with("rack-")
}

#[async_trait]
impl VmSet for Racks {
    async fn claims(&self, id: &ProviderId, _: Read) -> Result<bool> {
        Ok(is_racked(id.vm()))
    }

    async fn node_exists_by_provider_id(&self, id: &ProviderId, read: Read) -> Result<Existence> {
        self.0.existence(id.vm(), read).await
    }

    async fn power_status(&self, id: &ProviderId, read: Read) -> Result<PowerStatus> {
        Ok(self.0.vm(id.vm(), read, Vm::tells_state).await?.power)
    }

    async fn provisioning_state(&self, id: &ProviderId, read: Read) -> Result<ProvisioningState> {
        Ok(self.0.vm(id.vm(), read, Vm::tells_state).await?.provisioning)
    }

    async fn machine(&self, id: &ProviderId, read: Read) -> Result<Arc<Machine>> {
        toolkit::machine(&self.0, id, read).await.map(Arc::new)
    }

    async fn parent(&self, id: &ProviderId, _: Read) -> Result<Option<ParentSet>> {
        Ok(Some(ParentSet { id: id.vm().child("racks", "rack"), tags: Default::default(), has_model: false }))
    }

    async fn find_by_node_names(
        &self,
        names: &[Name],
        group: &GroupId,
        _: Search,
        read: Read,
    ) -> Vec<Result<Option<ProviderId>>> {
        let listed = self.0.list_vms(&Listing::Group(group.clone()), read).await;
        names
            .iter()
            .map(|name| toolkit::by_computer_name(listed.clone()?.iter().filter(|vm| is_racked(&vm.id)), name))
            .collect()
    }

    async fn prefetch(&self, ids: &[ProviderId], detail: Detail, read: Read) {
        let mut vms = toolkit::prefetch_groups(&self.0, ids, detail, read).await;
        vms.retain(|vm| is_racked(vm));
        for (listing, vms) in
            toolkit::grouped(vms.iter().filter_map(|vm| Some((Listing::Statuses(vm.subscription()?), *vm))))
        {
            self.0.screen(&listing, &vms, read, toolkit::enough_for(detail)).await;
        }
        if detail == Detail::Machine {
            self.0.screen_nics(&vms, read).await;
        }
    }

    async fn models_in_pool(&self, _: &ResourceId, _: &GroupId, _: Read) -> Result<Vec<ResourceId>> {
        Ok(Vec::new())
    }

    async fn claims_model(&self, _: &ResourceId, _: Read) -> Result<bool> {
        Ok(false)
    }

    async fn set_pools(&self, changes: &[PoolChange], write: &Write) -> Vec<Result<PoolOutcome>> {
        toolkit::set_interface_pools(&self.0, changes, write.fresh_read(), write).await
    }
}

#[tokio::test(start_paused = true)]
async fn it_conforms() {
    let add_machines =
        |sim: &Sim, count| (0..count).map(|at| sim.add_vm(&format!("rack-{at}"), &format!("rack-{at}"))).collect();
    conformance::run(conformance::Subject { build: |inventory| Arc::new(Racks(inventory)), add_machines }).await;
}

#[tokio::test(start_paused = true)]
async fn it_takes_its_own_machines_and_leaves_the_rest_to_the_built_in_kinds() {
    let sim = Sim::new();
    let inventory = conformance::inventory(&sim);
    let mut kinds = azure_ccm_connect::built_in_kinds(&Default::default(), &inventory);
    kinds.insert(0, Arc::new(Racks(inventory.clone())));
    let registry = Registry::new(inventory, kinds);
    for (name, is_in_a_rack) in [("rack-1", true), ("solo", false)] {
        let id = sim.add_vm(name, name).provider_id().parse().unwrap();
        assert_eq!(
            registry.parent(&id, Read::new(Freshness::Ttl, Priority::Normal)).await.unwrap().is_some(),
            is_in_a_rack
        );
    }
}

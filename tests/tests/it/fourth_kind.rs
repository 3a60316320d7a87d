//! A kind of VM that the project does not know, made of public items alone: VMs whose names begin with `rack-`. Racks
//! span resource groups, so this kind reads a list that no other kind does: that of the whole subscription.

use std::sync::Arc;

use async_trait::async_trait;
use azure_ccm_arm::{GroupId, Name, Priority, ResourceId};
use azure_ccm_arm_sim::{GROUP, SUBSCRIPTION, Sim};
use azure_ccm_inventory::{Inventory, ListRequest, Listing};
use azure_ccm_vmset::{
    Detail, Freshness, ParentSet, PoolChange, PoolOutcome, ProviderId, Read, Registry, Result, Search, VmSet, Write,
    conformance, toolkit,
};

struct Racks(Inventory);

fn is_racked(vm: &ResourceId) -> bool {
    vm.name().starts_with("rack-")
}

fn all_vms_of(subscription: &Name) -> Listing {
    ListRequest::new(ResourceId::provider(subscription, "Microsoft.Compute").join("virtualMachines")).into()
}

#[async_trait]
impl VmSet for Racks {
    fn inventory(&self) -> Option<&Inventory> {
        Some(&self.0)
    }

    async fn claims(&self, id: &ProviderId, _: Read) -> Result<bool> {
        Ok(is_racked(id.vm()))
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
        let listed = self.0.list_vms(&all_vms_of(&group.subscription), read).await;
        let find = |name| toolkit::by_computer_name(listed.clone()?.iter().filter(|vm| is_racked(&vm.id)), name);
        names.iter().map(find).collect()
    }

    async fn prefetch(&self, ids: &[ProviderId], detail: Detail, read: Read) {
        let racked = ids.iter().map(ProviderId::vm).filter(|vm| is_racked(vm));
        for (subscription, vms) in toolkit::grouped(racked.filter_map(|vm| Some((vm.subscription()?, vm)))) {
            // The first list has the models, which seldom change, and the second the power states.
            self.0.screen(&all_vms_of(&subscription), &vms, read.with(Freshness::Ttl), |_| true).await;
            self.0.screen(&Listing::Statuses(subscription), &vms, read, toolkit::enough_for(detail)).await;
            if detail == Detail::Machine {
                self.0.screen_nics(&vms, read).await;
            }
        }
    }

    async fn set_pools(&self, changes: &[PoolChange], write: &Write) -> Vec<Result<PoolOutcome>> {
        toolkit::set_interface_pools(&self.0, changes, write.fresh_read(), write).await
    }
}

fn registry_with_racks(sim: &Sim) -> Registry {
    let inventory = conformance::inventory(sim);
    let mut kinds = azure_ccm_connect::built_in_kinds(&Default::default(), &inventory);
    kinds.insert(0, Arc::new(Racks(inventory.clone())));
    Registry::new(inventory, kinds)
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
    let registry = registry_with_racks(&sim);
    for (name, is_in_a_rack) in [("rack-1", true), ("solo", false)] {
        let id = sim.add_vm(name, name).provider_id().parse().unwrap();
        assert_eq!(
            registry.parent(&id, Read::new(Freshness::Ttl, Priority::Normal)).await.unwrap().is_some(),
            is_in_a_rack
        );
    }
}

#[tokio::test(start_paused = true)]
async fn its_own_list_finds_a_machine_in_another_resource_group() {
    let sim = Sim::new();
    sim.add_group(SUBSCRIPTION, "elsewhere");
    let vm = sim.add_vm("elsewhere/rack-1", "host");
    let read = Read::new(Freshness::Ttl, Priority::Normal);
    let own_group = GroupId::new(SUBSCRIPTION, GROUP);
    let found = registry_with_racks(&sim).find_by_node_names(&["host".into()], &own_group, read).await;
    assert_eq!(found[0].clone().unwrap().unwrap().to_string(), vm.provider_id());
    assert_eq!(sim.calls().len(), 1);
}

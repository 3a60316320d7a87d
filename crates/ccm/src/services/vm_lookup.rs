//! Looks up the set of a Node's VM, and tells "there is none" from "Azure has not said".

use azure_ccm_lb::{Lookup, VmSetRef};
use azure_ccm_node_identity::Unidentified;
use azure_ccm_vmset::{Error, ProviderId, Read, Registry};

pub(super) struct VmAndSet {
    pub(super) machine: Lookup<ProviderId>,
    pub(super) set: Lookup<VmSetRef>,
    /// Asking again may bring another answer.
    pub(super) error: Option<Unidentified>,
}

pub(super) async fn vm_and_set(
    registry: &Registry,
    id: Result<ProviderId, Unidentified>,
    needs_set: bool,
    read: Read,
) -> VmAndSet {
    let id = match id {
        Ok(id) => id,
        Err(error) => return VmAndSet { machine: after(&error), set: after(&error), error: Some(error) },
    };
    if !needs_set {
        return VmAndSet { machine: Lookup::Found(id), set: Lookup::Pending, error: None };
    }
    let (set, error) = match registry.parent(&id, read).await.map_err(Unidentified::from) {
        Ok(Some(set)) => (Lookup::Found(VmSetRef::new(set.id, set.has_model)), None),
        Ok(None) => (Lookup::Nothing, None),
        Err(error) => (after(&error), Some(error)),
    };
    VmAndSet { machine: Lookup::Found(id), set, error }
}

/// What is known after a lookup has failed. A 404 may be false, and a Node that counts as in no set may leave its pools.
fn after<T>(error: &Unidentified) -> Lookup<T> {
    match error {
        Unidentified::Unknown(Error::Azure(_) | Error::NotShown(_)) => Lookup::Pending,
        _ => Lookup::Nothing,
    }
}

#[cfg(test)]
mod tests {
    use azure_ccm_arm::Priority;
    use azure_ccm_arm_sim::{Fault, Mode, Sim};
    use azure_ccm_config::Config;
    use azure_ccm_vmset::{Freshness, conformance};

    use super::*;

    /// What is learnt of a Flexible set's VM while the first requests that it takes get 404.
    async fn set_after_404s(mut count: usize) -> Lookup<VmSetRef> {
        let sim = Sim::new();
        let vm = sim.grow(&sim.add_scale_set("set", Mode::Flexible), 1).remove(0);
        let inventory = conformance::inventory(&sim);
        let kinds = azure_ccm_connect::built_in_kinds(&Config::default(), &inventory);
        sim.inject(move |call| {
            if call.shape != "virtualmachines/*" {
                return None;
            }
            count = count.checked_sub(1)?;
            Some(Fault::code(404, "ResourceNotFound"))
        });
        let read = Read::new(Freshness::Ttl, Priority::Normal);
        vm_and_set(&Registry::new(inventory, kinds), Ok(vm.provider_id().parse().unwrap()), true, read).await.set
    }

    #[tokio::test(start_paused = true)]
    async fn a_404_never_takes_a_vm_out_of_its_set() {
        assert!(set_after_404s(0).await.found().is_some());
        for count in 1..4 {
            assert_ne!(set_after_404s(count).await, Lookup::Nothing, "{count}");
        }
    }
}

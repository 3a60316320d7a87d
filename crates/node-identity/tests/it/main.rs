//! Finding the machines of Nodes, against the simulator.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;

use azure_ccm_arm::{GroupId, Priority};
use azure_ccm_arm_sim::{GROUP, Mode, SUBSCRIPTION, Sim, Vm};
use azure_ccm_component::node::NodeView;
use azure_ccm_node_identity::identify;
use azure_ccm_vmset::{Freshness, Read, Registry, conformance};

#[tokio::test(start_paused = true)]
async fn nodes_of_every_kind_and_group_are_found_by_name() {
    let sim = Sim::new();
    sim.add_group(SUBSCRIPTION, "Other-RG");
    let in_set = |name, mode| sim.grow(&sim.add_scale_set(name, mode), 1).remove(0);
    let vms = [
        in_set("Other-RG/far", Mode::Uniform),
        in_set("uniform", Mode::Uniform),
        in_set("flex", Mode::Flexible),
        sim.add_vm("windows-worker", "WIN01"),
    ];
    let mut nodes = vms.each_ref().map(|vm| NodeView { name: vm.node_name.as_str().into(), ..NodeView::default() });
    nodes[0].labels = BTreeMap::from([("kubernetes.azure.com/resource-group".into(), "other-rg".into())]).into();

    let inventory = conformance::inventory(&sim);
    let registry = Registry::new(inventory.clone(), azure_ccm_connect::built_in_kinds(&Default::default(), &inventory));
    let read = Read::new(Freshness::Ttl, Priority::Normal);
    let found = identify(&registry, &GroupId::new(SUBSCRIPTION, GROUP), &nodes.each_ref(), read).await;
    let found: Vec<_> = found.into_iter().map(|id| id.unwrap().to_string()).collect();
    assert_eq!(found, vms.each_ref().map(Vm::provider_id));
}

//! Routes across restarts, and for Nodes that are out of the ordinary.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::Result;
use azure_ccm_arm_sim::{Fault, Mode, SUBSCRIPTION, Sim, Vm, network_id};
use azure_ccm_tests::{
    Cluster,
    objects::{self, NODES, is_initialised, is_routed, items, text},
    until,
};
use serde_json::json;

const ROUTES: [&str; 3] = ["--allocate-node-cidrs", "--configure-cloud-routes=true", "--cluster-cidr=10.244.0.0/16"];

fn next_hops(sim: &Sim) -> BTreeSet<IpAddr> {
    let table = sim.get(&network_id("routeTables", "routes"));
    let routes = items(&table["properties"]["routes"]).iter();
    routes.map(|route| text(&route["properties"]["nextHopIpAddress"]).parse().unwrap()).collect()
}

fn addresses<'a>(vms: impl IntoIterator<Item = &'a Vm>) -> BTreeSet<IpAddr> {
    vms.into_iter().map(|vm| vm.addresses[0]).collect()
}

#[tokio::test]
async fn a_restart_removes_the_route_of_a_deleted_vm_and_no_other() -> Result<()> {
    let cluster = Cluster::start().await?;
    let Cluster { api, sim, .. } = &cluster;
    sim.add_group(SUBSCRIPTION, "neighbour");
    let theirs = sim.add_vm("neighbour/theirs", "theirs");
    let properties = json!({"addressPrefix": "10.244.200.0/24", "nextHopType": "VirtualAppliance", "nextHopIpAddress": theirs.addresses[0]});
    sim.edit(&network_id("routeTables", "routes"), |table| {
        table["properties"]["routes"] = json!([{"name": "theirs____10244200024", "properties": properties}]);
    });
    let vms = sim.grow(&sim.add_scale_set("workers", Mode::Uniform), 4);
    let [stays, unregistered, deleted_unseen, deleted_seen] = &vms[..] else { unreachable!() };
    api.create_all(NODES, vms.iter().map(objects::settled_node)).await?;
    let manager = cluster.controller_manager(&ROUTES)?;
    until("routed", async || Ok(next_hops(sim) == addresses(vms.iter().chain([&theirs])))).await?;

    drop(manager);
    for vm in [unregistered, deleted_unseen] {
        api.delete(&format!("{NODES}/{}", vm.node_name)).await?;
    }
    sim.delete_vm(deleted_unseen);
    let (_, plan) = cluster.run("plan", &ROUTES).await?;
    assert!(plan.contains(&deleted_unseen.node_name) && !plan.contains(&unregistered.node_name), "{plan}");

    let _manager = cluster.controller_manager(&[&ROUTES[..], &["--cluster-name=renamed"]].concat())?;
    until("the dead route is gone", async || Ok(!next_hops(sim).contains(&deleted_unseen.addresses[0]))).await?;
    assert_eq!(next_hops(sim), addresses([stays, unregistered, deleted_seen, &theirs]));

    api.delete(&format!("{NODES}/{}", deleted_seen.node_name)).await?;
    until("the deleted Node's route is gone", async || Ok(next_hops(sim) == addresses([stays, unregistered, &theirs])))
        .await?;
    Ok(())
}

#[tokio::test]
async fn a_k3s_node_is_routed_by_name_and_never_deleted() -> Result<()> {
    let cluster = Cluster::start().await?;
    let Cluster { api, sim, .. } = &cluster;
    let vm = sim.add_vm("agent", "agent");
    for name in ["agent", "on-premises"] {
        api.create(NODES, &json!({"metadata": {"name": name}, "spec": {"providerID": format!("k3s://{name}")}}))
            .await?;
        api.set_ready(name, "Unknown").await?;
    }
    let _manager = cluster.controller_manager(&ROUTES)?;
    until("routed", async || Ok(is_routed(&api.node("agent").await?))).await?;
    assert_eq!(next_hops(sim), addresses([&vm]));

    until("warned", async || Ok(api.events("on-premises").await?.join("").contains("FailedToCreateRoute"))).await?;
    let node = api.node("on-premises").await?;
    assert!(items(&node["status"]["conditions"]).iter().all(|condition| condition["type"] != "NetworkUnavailable"));
    Ok(())
}

#[tokio::test]
async fn vms_without_a_zone_or_fault_domain_are_initialised_and_routed() -> Result<()> {
    let cluster = Cluster::start().await?;
    let Cluster { api, sim, .. } = &cluster;
    sim.configure(|knobs| {
        knobs.vm_zones = false;
        knobs.flexible_vm_has_fault_domain = false;
    });
    let mut vms = sim.grow(&sim.add_scale_set("flex", Mode::Flexible), 1);
    vms.push(sim.add_vm("alone", "alone"));
    api.create_all(NODES, vms.iter().map(|vm| objects::new_node(&vm.node_name))).await?;
    let _manager = cluster.controller_manager(&ROUTES)?;
    until("initialised and routed", async || {
        Ok(api.list(NODES).await?.iter().all(|node| is_initialised(node) && is_routed(node)))
    })
    .await?;
    assert_eq!(next_hops(sim), addresses(&vms));
    Ok(())
}

#[tokio::test]
async fn a_node_whose_route_cannot_be_written_is_marked_until_it_has_one() -> Result<()> {
    let cluster = Cluster::start().await?;
    let Cluster { api, sim, .. } = &cluster;
    sim.inject(|call| call.is_write().then(|| Fault::code(409, "ScopeLocked")));
    api.create(NODES, &objects::settled_node(&sim.add_vm("worker", "worker"))).await?;
    let _manager = cluster.controller_manager(&ROUTES)?;
    let is_marked =
        async || Ok(api.node("worker").await?["status"]["conditions"].to_string().contains("NoRouteCreated"));
    until("marked", is_marked).await?;
    sim.heal();
    until("routed", async || Ok(is_routed(&api.node("worker").await?))).await?;
    Ok(())
}

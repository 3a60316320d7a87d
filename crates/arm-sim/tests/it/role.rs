//! The role that the project ships, against a simulator that enforces it.

use azure_ccm_arm_sim::{
    Mode, Sim,
    json::{items, text},
    network_id,
};
use serde_json::{Value, json};

use crate::{code, get, put};

fn shipped_actions() -> Vec<String> {
    let role: Value = serde_json::from_str(include_str!("../../../../deploy/azure-role.json")).unwrap();
    items(&role["Actions"]).iter().map(|action| text(action).to_owned()).collect()
}

/// Writes that send back what an owner has attached to a resource, each with an action that the write needs for that.
fn writes_with_attachments(sim: &Sim) -> Vec<(String, Value, &'static str)> {
    let one = json!({"id": network_id("others", "other")});
    let many = json!([one]);
    let mut writes = Vec::new();
    let mut add = |id: &str, holder: &str, field: &str, value: &Value, action| {
        let mut document = sim.get(id);
        document.pointer_mut(holder).unwrap()[field] = value.clone();
        writes.push((id.to_owned(), document, action));
    };

    let subnet = network_id("virtualNetworks", "vnet/subnets/ingress");
    add(&subnet, "/properties", "natGateway", &one, "natGateways/join");
    add(&subnet, "/properties", "networkSecurityGroup", &one, "networkSecurityGroups/join");
    add(&subnet, "/properties", "routeTable", &one, "routeTables/join");
    add(&subnet, "/properties", "serviceEndpointPolicies", &many, "serviceEndpointPolicies/join");
    add(&subnet, "/properties", "networkIntentPolicies", &many, "networkIntentPolicies/join");
    let allocations = json!([{"pool": one}]);
    add(&subnet, "/properties", "ipamPoolPrefixAllocations", &allocations, "ipamPools/associateResourcesToPool");

    let nsg = network_id("networkSecurityGroups", "nsg");
    let rule = json!({"priority": 100, "destinationPortRange": "80", "sourceAddressPrefix": "*", "destinationApplicationSecurityGroups": many});
    add(
        &nsg,
        "/properties",
        "securityRules",
        &json!([{"name": "theirs", "properties": rule}]),
        "joinNetworkSecurityRule",
    );

    let ip = network_id("publicIPAddresses", "ip");
    sim.put(&ip, json!({}));
    add(&ip, "/properties/ddosSettings", "ddosProtectionPlan", &one, "ddosProtectionPlans/join");

    let nic = sim.add_vm("vm", "vm").nic;
    let configuration = "/properties/ipConfigurations/0/properties";
    add(&nic, configuration, "applicationSecurityGroups", &many, "joinIpConfiguration");
    add(&nic, configuration, "loadBalancerInboundNatRules", &many, "inboundNatRules/join");
    add(
        &nic,
        configuration,
        "applicationGatewayBackendAddressPools",
        &many,
        "applicationGateways/backendAddressPools/join",
    );

    let set = sim.add_scale_set("workers", Mode::Uniform);
    let profile = "/properties/virtualMachineProfile/networkProfile";
    add(&set, profile, "healthProbe", &one, "probes/join");
    let template = format!("{profile}/networkInterfaceConfigurations/0{configuration}");
    add(&set, &template, "loadBalancerInboundNatPools", &many, "inboundNatPools/join");
    writes
}

#[tokio::test(start_paused = true)]
async fn the_shipped_role_may_send_back_what_owners_attach_and_needs_each_join_for_that() {
    let sim = Sim::new();
    for (id, document, action) in writes_with_attachments(&sim) {
        let mut lacking = shipped_actions();
        lacking.retain(|held| !held.ends_with(&format!("/{action}/action")));
        sim.configure(|knobs| knobs.role = Some(lacking));
        assert_eq!(code(&put(&sim, &id, &document).await), "LinkedAuthorizationFailed", "{action}");
        sim.configure(|knobs| knobs.role = Some(shipped_actions()));
        assert_eq!(code(&put(&sim, &id, &document).await), "", "{action}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_needs_its_own_action() {
    let sim = Sim::new();
    sim.configure(|knobs| knobs.role = Some(vec!["Microsoft.Network/*/read".into()]));
    let id = network_id("routeTables", "routes");
    let table = get(&sim, &id).await;
    assert_eq!(table.status(), 200);
    assert_eq!(code(&put(&sim, &id, table.body()).await), "AuthorizationFailed");
}

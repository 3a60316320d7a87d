use azure_ccm_arm_sim::{Sim, json::children, network_id};
use serde_json::{Value, json};

use crate::{bare, code, get, internal_load_balancer, pool_id, public_load_balancer, put, send};

fn public_ip(properties: Value) -> Value {
    json!({"location": "eastus", "sku": {"name": "Standard"}, "properties": properties})
}

#[tokio::test(start_paused = true)]
async fn an_address_in_use_cannot_be_deleted_or_used_twice() {
    let sim = Sim::new();
    let body = public_load_balancer(&sim, "ip");
    assert_eq!(put(&sim, &network_id("loadBalancers", "a"), &body).await.status(), 201);
    let second = put(&sim, &network_id("loadBalancers", "b"), &body).await;
    assert_eq!(code(&second), "PublicIPReferencedByMultipleIPConfigs");
    let deletion = send(&sim, "DELETE", &network_id("publicIPAddresses", "ip"), &Value::Null).await;
    assert_eq!(code(&deletion), "PublicIPAddressCannotBeDeleted");
}

#[tokio::test(start_paused = true)]
async fn one_write_cannot_give_a_private_address_twice() {
    let subnet = json!({"id": network_id("virtualNetworks", "vnet/subnets/nodes")});
    let pinned = json!({"subnet": subnet, "privateIPAllocationMethod": "Static", "privateIPAddress": "10.0.100.1"});
    let mut body = internal_load_balancer();
    body["properties"]["frontendIPConfigurations"] =
        json!(["a", "b"].map(|name| json!({"name": name, "properties": pinned})));
    assert_eq!(code(&put(&Sim::new(), &network_id("loadBalancers", "a"), &body).await), "PrivateIPAddressInUse");
}

#[tokio::test(start_paused = true)]
async fn a_load_balancer_may_begin_without_a_frontend_but_cannot_lose_its_last() {
    let sim = Sim::new();
    let id = network_id("loadBalancers", "lb");
    let empty = json!({"location": "eastus", "sku": {"name": "Standard"}});
    assert_eq!(put(&sim, &id, &empty).await.status(), 201);
    assert_eq!(put(&sim, &id, &internal_load_balancer()).await.status(), 200);
    assert_eq!(code(&put(&sim, &id, &empty).await), "DeletingAllIpConfigsInLoadbalancerNotSupported");
    assert_eq!(children(&sim.get(&id), "frontendIPConfigurations").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn names_of_resources_and_of_their_children_are_checked() {
    let sim = Sim::new();
    let (longest, too_long) = ("n".repeat(80), "n".repeat(81));
    let cases = [("a_", ""), (&longest, ""), ("a-", "InvalidResourceName"), ("a.", "InvalidResourceName")];
    for (name, refusal) in cases.into_iter().chain([&too_long, "-a", "a+b"].map(|name| (name, "InvalidResourceName"))) {
        assert_eq!(code(&put(&sim, &network_id("routeTables", name), &bare()).await), refusal, "{name}");
        let table = json!({"location": "eastus", "properties": {"routes": [{"name": name}]}});
        assert_eq!(code(&put(&sim, &network_id("routeTables", "routes"), &table).await), refusal, "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn tags_are_checked() {
    let sim = Sim::new();
    let too_many: serde_json::Map<_, _> = (0..51).map(|number| (number.to_string(), json!("v"))).collect();
    for (tags, refusal) in [
        (json!({"a": "v".repeat(256), "b": " null "}), ""),
        (json!({"a": "v".repeat(257)}), "InvalidTagValueLength"),
        (json!({"a": "Null"}), "InvalidTagValue"),
        (json!({"a/b": "v"}), "InvalidTagNameCharacters"),
        (json!({"a": "v", "A": "w"}), "DuplicateTagKey"),
        (too_many.into(), "TooManyTags"),
    ] {
        let answer =
            put(&sim, &network_id("routeTables", "routes"), &json!({"location": "eastus", "tags": tags})).await;
        assert_eq!(code(&answer), refusal);
    }
}

#[tokio::test(start_paused = true)]
async fn ip_tags_and_dns_labels_are_checked() {
    let sim = Sim::new();
    sim.take_dns_label("theirs");
    let label = |label: &str, version: &str| json!({"dnsSettings": {"domainNameLabel": label}, "publicIPAddressVersion": version});
    let cases = [
        (json!({"ipTags": [{"ipTagType": "RoutingPreference", "tag": "Internet"}]}), ""),
        (json!({"ipTags": [{"ipTagType": "RoutingPreference", "tag": "Elsewhere"}]}), "InvalidIpTag"),
        (json!({"ipTags": [{"ipTagType": "Routing", "tag": "Internet"}]}), "InvalidIpTagType"),
        (label("shop", "IPv4"), ""),
        (label("shop", "IPv6"), ""),
        (label("shop", "IPv4"), "DnsRecordInUse"),
        (label("theirs", "IPv4"), "DnsRecordInUse"),
        (label("no_good", "IPv4"), "InvalidDomainNameLabel"),
    ];
    for (index, (properties, refusal)) in cases.into_iter().enumerate() {
        let answer = put(&sim, &network_id("publicIPAddresses", &format!("ip{index}")), &public_ip(properties)).await;
        assert_eq!(code(&answer), refusal, "case {index}");
    }
}

#[tokio::test(start_paused = true)]
async fn answers_have_defaults_other_letter_case_and_wider_zones() {
    let sim = Sim::new();
    let mut ip = public_ip(json!({"publicIPAllocationMethod": "static"}));
    ip["zones"] = json!(["1", "3"]);
    let stored = put(&sim, &network_id("publicIPAddresses", "ip"), &ip).await.into_body();
    assert_eq!(stored["zones"], json!(["1", "3", "2"]));
    assert_eq!(stored["sku"]["tier"], "Regional");
    assert_eq!(stored["properties"]["publicIPAllocationMethod"], "Static");
    assert_eq!(stored["properties"]["ipTags"], json!([]));
    assert_eq!(put(&sim, &network_id("publicIPAddresses", "ip"), &ip).await.status(), 200);

    let nsg = put(&sim, &network_id("networkSecurityGroups", "new"), &bare()).await.into_body();
    assert_eq!(children(&nsg, "defaultSecurityRules").len(), 6);
}

#[tokio::test(start_paused = true)]
async fn a_pools_put_answers_with_the_pool_under_the_parents_etag() {
    let sim = Sim::new();
    let id = network_id("loadBalancers", "lb");
    put(&sim, &id, &internal_load_balancer()).await;
    let member = json!({"name": "m", "properties": {"ipAddress": "10.0.0.9", "adminState": "None"}});
    let properties = json!({"virtualNetwork": {"id": network_id("virtualNetworks", "vnet")}, "loadBalancerBackendAddresses": [member]});
    let answer = send(&sim, "PUT", &format!("{id}/backendAddressPools/new"), &json!({"properties": properties})).await;
    assert_eq!(answer.status(), 201);
    assert_eq!(answer.body()["name"], "new");
    assert_eq!(answer.body()["etag"], sim.get(&id)["etag"]);
    assert_eq!(children(answer.body(), "loadBalancerBackendAddresses")[0]["properties"].get("adminState"), None);
}

#[tokio::test(start_paused = true)]
async fn a_nic_may_be_in_one_public_and_one_internal_load_balancer() {
    let sim = Sim::new();
    put(&sim, &network_id("loadBalancers", "internal"), &internal_load_balancer()).await;
    for name in ["public", "other"] {
        put(&sim, &network_id("loadBalancers", name), &public_load_balancer(&sim, name)).await;
    }
    let nic_id = sim.add_vm("vm", "vm").nic;
    for (second, refusal) in [("other", "NetworkInterfaceUsesMultipleLoadBalancersOfSameType"), ("internal", "")] {
        let mut nic = sim.get(&nic_id);
        nic["properties"]["ipConfigurations"][0]["properties"]["loadBalancerBackendAddressPools"] =
            json!([{"id": pool_id("public")}, {"id": pool_id(second)}]);
        assert_eq!(code(&put(&sim, &nic_id, &nic).await), refusal);
    }
}

#[tokio::test(start_paused = true)]
async fn a_load_balancer_with_five_thousand_nics_can_be_written_only_without_their_lists() {
    let sim = Sim::new();
    let id = network_id("loadBalancers", "lb");
    put(&sim, &id, &internal_load_balancer()).await;
    for number in 0..5000 {
        let properties = json!({"loadBalancerBackendAddressPools": [{"id": pool_id("lb")}]});
        let nic = json!({"properties": {"ipConfigurations": [{"name": "ipconfig1", "properties": properties}]}});
        sim.put(
            &network_id(
                "networkInterfaces",
                &format!("production-westeurope-general-purpose-workers-zone-redundant-{number}-nic"),
            ),
            nic,
        );
    }
    assert_eq!(put(&sim, &id, &sim.get(&id)).await.status(), 413);
    let answer = put(&sim, &id, &internal_load_balancer()).await;
    assert_eq!(children(&children(answer.body(), "backendAddressPools")[0], "backendIPConfigurations").len(), 5000);
}

#[tokio::test(start_paused = true)]
async fn a_subnet_shows_its_nics_and_may_be_sent_back_with_them() {
    let sim = Sim::new();
    let id = network_id("virtualNetworks", "vnet/subnets/nodes");
    let vms = ["a", "b"].map(|name| sim.add_vm(name, name));
    let subnet = get(&sim, &id).await.into_body();
    assert_eq!(children(&subnet, "ipConfigurations").len(), 2);
    assert_eq!(put(&sim, &id, &subnet).await.status(), 200);
    sim.delete_vm(&vms[0]);
    assert_eq!(children(get(&sim, &id).await.body(), "ipConfigurations").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_missing_parent_and_a_missing_child_have_different_codes() {
    let sim = Sim::new();
    assert_eq!(code(&get(&sim, &network_id("virtualNetworks", "none/subnets/nodes")).await), "ResourceNotFound");
    assert_eq!(code(&get(&sim, &network_id("virtualNetworks", "vnet/subnets/none")).await), "NotFound");
    assert_eq!(code(&get(&sim, &network_id("routeTables", "routes/routes/none")).await), "NotFound");
}

#[tokio::test(start_paused = true)]
async fn a_body_of_the_wrong_structure_is_refused() {
    let sim = Sim::new();
    for properties in [json!("text"), json!({"probes": [1]}), json!({"backendAddressPools": [{"properties": []}]})] {
        let body = json!({"location": "eastus", "properties": properties});
        assert_eq!(code(&put(&sim, &network_id("loadBalancers", "lb"), &body).await), "InvalidRequestFormat");
    }
}

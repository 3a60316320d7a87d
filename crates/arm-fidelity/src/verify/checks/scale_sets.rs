//! Scale sets and their VMs.

use anyhow::{Context, Result, bail};
use azure_ccm_arm_sim::{
    json::{children, items, text},
    path::parent_id,
};
use http::Method;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{Check, LOAD_BALANCER, VM, either, outcome};
use crate::verify::{
    lab::{Lab, POLL_INTERVAL},
    request::Request,
    resources::ip_configuration,
};

pub(super) const SCALE_SETS: &str = "Compute/virtualMachineScaleSets";
const MODEL: &str = "/properties/virtualMachineProfile/networkProfile";
const INSTANCE: &str = "/properties/networkProfileConfiguration";
/// The properties of the one IP configuration, below [`MODEL`] or [`INSTANCE`].
const IP_CONFIGURATION: &str = "/networkInterfaceConfigurations/0/properties/ipConfigurations/0/properties";
/// How often to look for something that Azure shows only after a while.
pub(super) const MAX_LOOKS: usize = 30;

pub(super) const CHECKS: &[Check] = &[
    Check {
        name: "flexible-list-models",
        assumption: "A Flexible set's expanded list holds the VMs' models",
        expected: "with models",
        paid_resources: &[VM],
        run: |lab| Box::pin(flexible_list_models(lab)),
    },
    Check {
        name: "flexible-fault-domain",
        assumption: "A Flexible VM without a zone shows a fault domain",
        expected: "shown",
        paid_resources: &[VM],
        run: |lab| Box::pin(flexible_fault_domain(lab)),
    },
    Check {
        name: "migrate-to-ip-based",
        assumption: "migrateToIpBased leaves a scale set naming the pool",
        expected: "model and instance",
        paid_resources: &[VM, LOAD_BALANCER],
        run: |lab| Box::pin(migrate_to_ip_based(lab)),
    },
    Check {
        name: "instance-write-set-etag",
        assumption: "A write of an instance changes its scale set's ETag",
        expected: "changed",
        paid_resources: &[VM, LOAD_BALANCER],
        run: |lab| Box::pin(instance_write_changes_set_etag(lab)),
    },
    Check {
        name: "subnet-names-instance-nics",
        assumption: "A subnet names an instance's NIC as the set's list does",
        expected: "same id",
        paid_resources: &[VM],
        run: |lab| Box::pin(subnet_names_instance_nics(lab)),
    },
    Check {
        name: "scale-set-patch",
        assumption: "A set's PATCH keeps ipTags and sku of per-VM public IPs",
        expected: "kept",
        paid_resources: &[],
        run: |lab| Box::pin(write_network_profile(lab, Method::PATCH)),
    },
    Check {
        name: "scale-set-partial-put",
        assumption: "A PUT of location and network profile keeps the rest",
        expected: "kept",
        paid_resources: &[],
        run: |lab| Box::pin(write_network_profile(lab, Method::PUT)),
    },
];

/// The first item of a list, which Azure may be slow to show.
pub(super) async fn first_listed(lab: &Lab<'_>, path: &str) -> Result<Value> {
    for _ in 0..MAX_LOOKS {
        if let Some(first) = items(&lab.get(path).await?["value"]).first() {
            return Ok(first.clone());
        }
        sleep(5 * POLL_INTERVAL).await;
    }
    bail!("the scale set's VM is not listed")
}

/// Makes a Flexible set with one VM, and gives the VM as the expanded list shows it.
async fn listed_flexible_vm(lab: &Lab<'_>) -> Result<Value> {
    let id = lab.id(SCALE_SETS, "");
    lab.put(&id, &lab.scale_set_body("Flexible", 1, ip_configuration(&lab.network().await?, &[]))).await?;
    first_listed(
        lab,
        &format!(
            "{}/virtualMachines?$filter='virtualMachineScaleSet/id' eq '{id}'&$expand=instanceView",
            parent_id(&id)
        ),
    )
    .await
}

async fn flexible_list_models(lab: &Lab<'_>) -> Result<String> {
    let properties = &listed_flexible_vm(lab).await?["properties"];
    let has_model = ["hardwareProfile", "networkProfile", "osProfile"].iter().all(|part| properties[part].is_object());
    either(has_model, "with models", "without models")
}

async fn flexible_fault_domain(lab: &Lab<'_>) -> Result<String> {
    let vm = listed_flexible_vm(lab).await?;
    let view = lab.get(&format!("{}/instanceView", text(&vm["id"]))).await?;
    either(view["platformFaultDomain"].is_number(), "shown", "not shown")
}

async fn migrate_to_ip_based(lab: &Lab<'_>) -> Result<String> {
    let network = lab.network().await?;
    let load_balancer = lab.load_balancer(&network, "").await?;
    let id = lab.id(SCALE_SETS, "");
    lab.put(&id, &lab.scale_set_body("Uniform", 1, ip_configuration(&network, &[&load_balancer.pool_id]))).await?;
    let instance = first_listed(lab, &format!("{id}/virtualMachines")).await?;
    lab.get(&load_balancer.id).await?;
    lab.write(Request::post(&format!("{}/migrateToIpBased", load_balancer.id), &json!({"pools": ["pool"]}))).await?;
    for _ in 0..MAX_LOOKS {
        let pool = lab.get(&load_balancer.pool_id).await?;
        if !children(&pool, "loadBalancerBackendAddresses")
            .iter()
            .any(|member| member["properties"]["ipAddress"].is_string())
        {
            sleep(5 * POLL_INTERVAL).await;
            continue;
        }
        let mut still_naming = Vec::new();
        for (holder, holder_id, profile) in
            [("model", id.as_str(), MODEL), ("instance", text(&instance["id"]), INSTANCE)]
        {
            let pools = format!("{profile}{IP_CONFIGURATION}/loadBalancerBackendAddressPools/0");
            if lab.get(holder_id).await?.pointer(&pools).is_some() {
                still_naming.push(holder);
            }
        }
        return Ok(if still_naming.is_empty() { "neither".into() } else { still_naming.join(" and ") });
    }
    bail!("the pool's member has not become an IP member")
}

async fn instance_write_changes_set_etag(lab: &Lab<'_>) -> Result<String> {
    let network = lab.network().await?;
    let load_balancer = lab.load_balancer(&network, "").await?;
    let id = lab.id(SCALE_SETS, "");
    lab.put(&id, &lab.scale_set_body("Uniform", 1, ip_configuration(&network, &[]))).await?;
    let instance = first_listed(lab, &format!("{id}/virtualMachines")).await?;
    let before = lab.get(&id).await?;

    let mut profile = instance.pointer(INSTANCE).context("the instance has no network profile")?.clone();
    let configuration = profile.pointer_mut(IP_CONFIGURATION).context("the instance has no IP configuration")?;
    configuration["loadBalancerBackendAddressPools"] = json!([{"id": load_balancer.pool_id}]);
    let body = json!({"location": lab.place.location, "properties": {"networkProfileConfiguration": profile}});
    lab.put(text(&instance["id"]), &body).await?;
    for _ in 0..MAX_LOOKS {
        if lab.get(&id).await?["etag"] != before["etag"] {
            return Ok("changed".into());
        }
        sleep(2 * POLL_INTERVAL).await;
    }
    Ok("unchanged for two minutes".into())
}

async fn subnet_names_instance_nics(lab: &Lab<'_>) -> Result<String> {
    let network = lab.network().await?;
    let id = lab.id(SCALE_SETS, "");
    lab.put(&id, &lab.scale_set_body("Uniform", 1, ip_configuration(&network, &[]))).await?;
    let nic = first_listed(lab, &format!("{id}/networkInterfaces")).await?;
    let subnet = lab.get(&network.subnet_id).await?;
    let names_nic = |user: &Value| parent_id(text(&user["id"])).eq_ignore_ascii_case(text(&nic["id"]));
    either(children(&subnet, "ipConfigurations").iter().any(names_nic), "same id", "not named")
}

/// Writes only the network profile of an empty scale set whose VMs would have public IPs, and sees what stays.
async fn write_network_profile(lab: &Lab<'_>, method: Method) -> Result<String> {
    let mut configuration = ip_configuration(&lab.network().await?, &[]);
    configuration["properties"]["publicIPAddressConfiguration"] = json!({
        "name": "public",
        "sku": {"name": "Standard"},
        "properties": {"publicIPAddressVersion": "IPv4", "ipTags": [{"ipTagType": "RoutingPreference", "tag": "Internet"}]},
    });
    let id = lab.id(SCALE_SETS, "");
    let mut body = lab.scale_set_body("Uniform", 0, configuration);
    body["tags"] = json!({"owner": "verify"});
    let before = lab.put(&id, &body).await?;

    let mut profile = before.pointer(MODEL).context("the scale set has no network profile")?.clone();
    let nic = profile.pointer_mut("/networkInterfaceConfigurations/0/properties").context("the model has no NIC")?;
    nic["enableIPForwarding"] = true.into();
    let mut change = json!({"properties": {"virtualMachineProfile": {"networkProfile": profile}}});
    if method == Method::PUT {
        change["location"] = before["location"].clone();
    }
    let answer = lab.try_write(Request::new(method, &id, &change)).await?;
    if !answer.is_success() {
        return outcome(&answer);
    }
    let after = lab.get(&id).await?;
    let public_ip = format!("{MODEL}{IP_CONFIGURATION}/publicIPAddressConfiguration");
    let watched = [
        ("ipTags", format!("{public_ip}/properties/ipTags")),
        ("version", format!("{public_ip}/properties/publicIPAddressVersion")),
        ("sku", format!("{public_ip}/sku")),
        ("size", "/sku".into()),
        ("tags", "/tags/owner".into()),
        ("image", "/properties/virtualMachineProfile/storageProfile".into()),
    ];
    let lost = watched.iter().filter(|(_, pointer)| before.pointer(pointer) != after.pointer(pointer));
    let lost: Vec<_> = lost.map(|(name, _)| *name).collect();
    Ok(if lost.is_empty() { "kept".into() } else { format!("loses {}", lost.join(", ")) })
}

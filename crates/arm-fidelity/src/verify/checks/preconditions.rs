//! `If-Match` and `If-None-Match`.

use anyhow::Result;
use azure_ccm_arm_sim::json::text;
use serde_json::{Value, json};

use super::{Check, DISK, LOAD_BALANCER, either, outcome};
use crate::verify::{lab::Lab, request::Request};

const WRONG_ETAG: &str = "W/\"12345678-1234-1234-1234-123456789012\"";

pub(super) const CHECKS: &[Check] = &[
    Check {
        name: "if-none-match-network",
        assumption: "If-None-Match: * makes a Network PUT create-only",
        expected: "create-only",
        paid_resources: &[],
        run: |lab| {
            Box::pin(async { create_twice(lab, &lab.id("Network/networkSecurityGroups", ""), &lab.bare()).await })
        },
    },
    Check {
        name: "if-none-match-disk",
        assumption: "If-None-Match: * makes a disk's PUT create-only",
        expected: "create-only",
        paid_resources: &[DISK],
        run: |lab| Box::pin(create_disk_twice(lab)),
    },
    Check {
        name: "parent-etag-on-new-pool",
        assumption: "The load balancer's ETag serves for a new pool",
        expected: "accepted",
        paid_resources: &[LOAD_BALANCER],
        run: |lab| Box::pin(parent_etag_on_new_pool(lab)),
    },
    Check {
        name: "wrong-etag-on-pool",
        assumption: "A pool's PUT honors If-Match",
        expected: "refused with 412",
        paid_resources: &[LOAD_BALANCER],
        run: |lab| Box::pin(wrong_etag_on_pool(lab)),
    },
    Check {
        name: "wrong-etag-on-nic",
        assumption: "A NIC's PUT honors If-Match",
        expected: "refused with 412",
        paid_resources: &[],
        run: |lab| Box::pin(wrong_etag_on_nic(lab)),
    },
    Check {
        name: "wrong-etag-on-subnet",
        assumption: "A subnet's PUT honors If-Match",
        expected: "refused with 412",
        paid_resources: &[],
        run: |lab| Box::pin(wrong_etag_on_subnet(lab)),
    },
    Check {
        name: "wrong-etag-on-delete",
        assumption: "A load balancer's DELETE honors If-Match",
        expected: "refused with 412",
        paid_resources: &[LOAD_BALANCER],
        run: |lab| Box::pin(wrong_etag_on_delete(lab)),
    },
    Check {
        name: "etag-on-missing-resource",
        assumption: "A PUT with If-Match does not make a missing resource",
        expected: "refused with 412",
        paid_resources: &[],
        run: |lab| {
            Box::pin(async {
                put_with_wrong_etag(lab, &lab.id("Network/networkSecurityGroups", ""), &lab.bare()).await
            })
        },
    },
    Check {
        name: "join-changes-etag",
        assumption: "A NIC that joins a pool changes the load balancer's ETag",
        expected: "changed",
        paid_resources: &[LOAD_BALANCER],
        run: |lab| Box::pin(join_changes_etag(lab)),
    },
];

async fn create_twice(lab: &Lab<'_>, id: &str, body: &Value) -> Result<String> {
    let create = async || lab.try_write(Request::put(id, body).header("If-None-Match", "*")).await;
    let first = create().await?;
    if !first.is_success() {
        // Only if the same PUT passes without the header was the header at fault.
        lab.put(id, body).await?;
        return Ok(format!("header {}", outcome(&first)?));
    }
    let second = create().await?;
    match second.status {
        412 => Ok("create-only".into()),
        _ if second.is_success() => Ok("overwrites".into()),
        _ => outcome(&second),
    }
}

async fn create_disk_twice(lab: &Lab<'_>) -> Result<String> {
    let properties = json!({"creationData": {"createOption": "Empty"}, "diskSizeGB": 4});
    let disk = json!({"location": lab.place.location, "sku": {"name": "Standard_LRS"}, "properties": properties});
    create_twice(lab, &lab.id("Compute/disks", ""), &disk).await
}

async fn parent_etag_on_new_pool(lab: &Lab<'_>) -> Result<String> {
    let load_balancer = lab.load_balancer(&lab.network().await?, "").await?;
    let read = lab.get(&load_balancer.id).await?;
    let pool_id = format!("{}/backendAddressPools/new", load_balancer.id);
    let creation = Request::put(&pool_id, &json!({"properties": {}})).header("If-Match", text(&read["etag"]));
    outcome(&lab.try_write(creation).await?)
}

async fn put_with_wrong_etag(lab: &Lab<'_>, id: &str, body: &Value) -> Result<String> {
    outcome(&lab.try_write(Request::put(id, body).header("If-Match", WRONG_ETAG)).await?)
}

async fn wrong_etag_on_pool(lab: &Lab<'_>) -> Result<String> {
    let load_balancer = lab.load_balancer(&lab.network().await?, "").await?;
    put_with_wrong_etag(lab, &load_balancer.pool_id, &json!({"properties": {}})).await
}

async fn wrong_etag_on_nic(lab: &Lab<'_>) -> Result<String> {
    let id = lab.id("Network/networkInterfaces", "");
    let nic = lab.put(&id, &lab.nic_body(&lab.network().await?, &[])).await?;
    put_with_wrong_etag(lab, &id, &nic).await
}

async fn wrong_etag_on_subnet(lab: &Lab<'_>) -> Result<String> {
    let subnet_id = lab.network().await?.subnet_id;
    put_with_wrong_etag(lab, &subnet_id, &lab.get(&subnet_id).await?).await
}

async fn wrong_etag_on_delete(lab: &Lab<'_>) -> Result<String> {
    let load_balancer = lab.load_balancer(&lab.network().await?, "").await?;
    outcome(&lab.try_write(Request::delete(&load_balancer.id).header("If-Match", WRONG_ETAG)).await?)
}

async fn join_changes_etag(lab: &Lab<'_>) -> Result<String> {
    let network = lab.network().await?;
    let load_balancer = lab.load_balancer(&network, "").await?;
    let before = lab.get(&load_balancer.id).await?;
    lab.put(&lab.id("Network/networkInterfaces", ""), &lab.nic_body(&network, &[&load_balancer.pool_id])).await?;
    either(lab.get(&load_balancer.id).await?["etag"] != before["etag"], "changed", "unchanged")
}

//! What a load balancer's writes keep, change and refuse.

use anyhow::{Result, ensure};
use azure_ccm_arm_sim::json::{children, text};
use serde_json::{Value, json};

use super::{Check, LOAD_BALANCER, either, outcome};
use crate::verify::{
    lab::Lab,
    request::Request,
    resources::{LoadBalancer, pool_with_member, with_rule},
};

pub(super) const CHECKS: &[Check] = &[
    Check {
        name: "inline-ip-members",
        assumption: "Only a pool's own PUT changes its IP members",
        expected: "ignored",
        paid_resources: &[LOAD_BALANCER],
        run: |lab| Box::pin(inline_ip_members(lab)),
    },
    Check {
        name: "omitted-nic-members",
        assumption: "A PUT without the lists of NIC members keeps the members",
        expected: "kept",
        paid_resources: &[LOAD_BALANCER],
        run: |lab| Box::pin(omitted_nic_members(lab)),
    },
    Check {
        name: "admin-state",
        assumption: "adminState Down is stored, and outlasts the parent's PUT",
        expected: "kept",
        paid_resources: &[LOAD_BALANCER],
        run: |lab| Box::pin(admin_state(lab)),
    },
    Check {
        name: "probe-threshold",
        assumption: "A probe's probeThreshold is stored",
        expected: "kept",
        paid_resources: &[LOAD_BALANCER],
        run: |lab| Box::pin(probe_threshold(lab)),
    },
    Check {
        name: "last-frontend",
        assumption: "A PUT cannot remove the last frontend",
        expected: "refused with 400",
        paid_resources: &[LOAD_BALANCER],
        run: |lab| Box::pin(last_frontend(lab)),
    },
    Check {
        name: "two-internal-load-balancers",
        assumption: "A NIC cannot be in two load balancers of one type",
        expected: "refused with 400",
        paid_resources: &[LOAD_BALANCER, LOAD_BALANCER],
        run: |lab| Box::pin(two_internal_load_balancers(lab)),
    },
];

async fn inline_ip_members(lab: &Lab<'_>) -> Result<String> {
    const BY_POOL: &str = "10.0.0.100";
    const INLINE: &str = "10.0.0.101";
    let network = lab.network().await?;
    let LoadBalancer { id, pool_id, mut body } = lab.load_balancer(&network, "").await?;
    lab.put(&pool_id, &json!({"properties": pool_with_member(&network, BY_POOL)})).await?;
    body["properties"]["backendAddressPools"][0]["properties"] = pool_with_member(&network, INLINE);
    lab.put(&id, &body).await?;
    let pool = lab.get(&pool_id).await?;
    let members = children(&pool, "loadBalancerBackendAddresses").iter();
    let addresses: Vec<_> = members.map(|member| text(&member["properties"]["ipAddress"])).collect();
    Ok(match addresses[..] {
        [BY_POOL] => "ignored".into(),
        [INLINE] => "applied".into(),
        [] => "pool emptied".into(),
        _ => addresses.join(" and "),
    })
}

async fn omitted_nic_members(lab: &Lab<'_>) -> Result<String> {
    let network = lab.network().await?;
    let LoadBalancer { id, pool_id, body } = lab.load_balancer(&network, "").await?;
    let nic_id = lab.id("Network/networkInterfaces", "");
    lab.put(&nic_id, &lab.nic_body(&network, &[&pool_id])).await?;
    let has_member = async || anyhow::Ok(!children(&lab.get(&pool_id).await?, "backendIPConfigurations").is_empty());
    ensure!(has_member().await?, "the NIC has not joined the pool");
    lab.put(&id, &with_rule(&id, body)).await?;
    either(has_member().await?, "kept", "members removed")
}

async fn admin_state(lab: &Lab<'_>) -> Result<String> {
    let network = lab.network().await?;
    let LoadBalancer { id, pool_id, body } = lab.load_balancer(&network, "").await?;
    lab.put(&id, &with_rule(&id, body)).await?;
    let mut pool = json!({"properties": pool_with_member(&network, "10.0.0.100")});
    pool["properties"]["loadBalancerBackendAddresses"][0]["properties"]["adminState"] = "Down".into();
    let is_down =
        |pool: Value| pool["properties"]["loadBalancerBackendAddresses"][0]["properties"]["adminState"] == "Down";
    if !is_down(lab.put(&pool_id, &pool).await?) {
        return Ok("dropped".into());
    }
    lab.put(&id, &lab.get(&id).await?).await?;
    either(is_down(lab.get(&pool_id).await?), "kept", "lost by the parent's PUT")
}

async fn probe_threshold(lab: &Lab<'_>) -> Result<String> {
    let LoadBalancer { id, body, .. } = lab.load_balancer(&lab.network().await?, "").await?;
    let mut body = with_rule(&id, body);
    body["properties"]["probes"][0]["properties"]["probeThreshold"] = 3.into();
    let stored = lab.put(&id, &body).await?;
    either(stored["properties"]["probes"][0]["properties"]["probeThreshold"] == 3, "kept", "dropped")
}

async fn last_frontend(lab: &Lab<'_>) -> Result<String> {
    let LoadBalancer { id, mut body, .. } = lab.load_balancer(&lab.network().await?, "").await?;
    body["properties"]["frontendIPConfigurations"] = json!([]);
    outcome(&lab.try_write(Request::put(&id, &body)).await?)
}

async fn two_internal_load_balancers(lab: &Lab<'_>) -> Result<String> {
    let network = lab.network().await?;
    let first = lab.load_balancer(&network, "-1").await?;
    let second = lab.load_balancer(&network, "-2").await?;
    let nic_id = lab.id("Network/networkInterfaces", "");
    lab.put(&nic_id, &lab.nic_body(&network, &[&first.pool_id])).await?;
    outcome(&lab.try_write(Request::put(&nic_id, &lab.nic_body(&network, &[&first.pool_id, &second.pool_id]))).await?)
}

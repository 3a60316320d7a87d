//! What `adminState` does to a member that answers its health probe, by the load balancer's own health report.

use anyhow::{Context, Result, bail, ensure};
use azure_ccm_arm_sim::json::{items, text};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    Check, LOAD_BALANCER, VM, either,
    scale_sets::{MAX_LOOKS, SCALE_SETS, first_listed},
};
use crate::verify::{
    arm::require_success,
    lab::{Lab, POLL_INTERVAL},
    request::Request,
    resources::{LoadBalancer, ip_configuration, pool_with_member, with_rule},
};

pub(super) const CHECKS: &[Check] = &[Check {
    name: "admin-state-effect",
    assumption: "adminState Down overrides a passing probe until it is None",
    expected: "down, then up",
    paid_resources: &[VM, LOAD_BALANCER],
    run: |lab| Box::pin(effect(lab)),
}];

async fn effect(lab: &Lab<'_>) -> Result<String> {
    let network = lab.network().await?;
    let set_id = lab.id(SCALE_SETS, "");
    lab.put(&set_id, &lab.scale_set_body("Uniform", 1, ip_configuration(&network, &[]))).await?;
    let nic = first_listed(lab, &format!("{set_id}/networkInterfaces")).await?;
    let address = text(&nic["properties"]["ipConfigurations"][0]["properties"]["privateIPAddress"]);
    let LoadBalancer { id, pool_id, body } = lab.load_balancer(&network, "").await?;
    lab.put(&id, &with_rule(&id, body)).await?;

    let rule_id = format!("{id}/loadBalancingRules/rule");
    let leads_to = async |admin_state: &str, health: &str| {
        let mut pool = pool_with_member(&network, address);
        pool["loadBalancerBackendAddresses"][0]["properties"]["adminState"] = admin_state.into();
        lab.put(&pool_id, &json!({"properties": pool})).await?;
        member_becomes(lab, &rule_id, health).await
    };
    ensure!(leads_to("None", "Up").await?, "the VM does not answer its health probe");
    if !leads_to("Down", "Down").await? {
        return Ok("stays up".into());
    }
    either(leads_to("None", "Up").await?, "down, then up", "stays down")
}

/// Whether the rule's only member comes to be reported in this state. Azure's report may lag by minutes.
async fn member_becomes(lab: &Lab<'_>, rule_id: &str, state: &str) -> Result<bool> {
    for _ in 0..MAX_LOOKS {
        let report = health_report(lab, rule_id).await?;
        if items(&report["loadBalancerBackendAddresses"]).iter().any(|member| member["state"] == state) {
            return Ok(true);
        }
        sleep(5 * POLL_INTERVAL).await;
    }
    Ok(false)
}

async fn health_report(lab: &Lab<'_>, rule_id: &str) -> Result<Value> {
    let accepted = require_success(lab.begin(Request::post(&format!("{rule_id}/health"), &Value::Null)).await?)?;
    if accepted.status != 202 {
        return Ok(accepted.response);
    }
    let link = accepted.header("location").context("the answer has no link to the health report")?;
    for _ in 0..MAX_LOOKS {
        let answer = require_success(lab.send(Request::get(link)).await?)?;
        if answer.status != 202 {
            return Ok(answer.response);
        }
        sleep(5 * POLL_INTERVAL).await;
    }
    bail!("the health report does not come")
}

//! What Azure refuses in a load balancer's rules and probes.

use std::collections::HashSet;

use serde_json::Value;

use super::{POOLS, defaults::references_of, frontend::FRONTENDS};
use crate::{
    answer::{Outcome, require},
    json::{children, items, lower_id, text},
};

const MAX_RULES: usize = 1500;
/// The misspelling is Azure's.
const POOL_FIELDS_DISAGREE: &str =
    "LoadBalancingRuleBackendAdressPoolAndBackendAddressPoolsCannotBeSetAtTheSameTimeWithDifferentValue";

pub(super) fn check(id: &str, load_balancer: &Value) -> Outcome<()> {
    let rule_count = children(load_balancer, "loadBalancingRules").len();
    require(rule_count <= MAX_RULES, "LoadBalancingRuleCountLimitReached", id)?;
    for probe in children(load_balancer, "probes") {
        let is_tcp = probe["properties"]["protocol"] == "Tcp";
        let has_path = !text(&probe["properties"]["requestPath"]).is_empty();
        require(is_tcp != has_path, "ProbeRequestPathInvalid", text(&probe["name"]))?;
    }

    let mut known_ids = HashSet::new();
    for collection in [FRONTENDS, POOLS, "probes"] {
        for child in children(load_balancer, collection) {
            known_ids.insert(format!("{id}/{collection}/{}", text(&child["name"])).to_lowercase());
        }
    }
    let mut frontend_ports = HashSet::new();
    let mut backend_ports = HashSet::new();
    for collection in ["loadBalancingRules", "inboundNatRules", "outboundRules"] {
        for rule in children(load_balancer, collection) {
            let rule_id = format!("{id}/{collection}/{}", text(&rule["name"]));
            let is_resolved = references_of(rule).all(|reference| known_ids.contains(&lower_id(reference)));
            require(is_resolved, "InvalidResourceReference", &rule_id)?;

            let properties = &rule["properties"];
            let pool = lower_id(&properties["backendAddressPool"]);
            let pools_agree = pool.is_empty() || items(&properties[POOLS]).iter().all(|other| lower_id(other) == pool);
            require(pools_agree, POOL_FIELDS_DISAGREE, &rule_id)?;

            let is_load_balancing = collection == "loadBalancingRules";
            let protocol = text(&properties["protocol"]);
            // A NAT rule for a range of ports shows the frontend port 0.
            if let Some(port) = properties["frontendPort"].as_u64()
                && (port != 0 || is_load_balancing)
            {
                let is_free = frontend_ports.insert((lower_id(&properties["frontendIPConfiguration"]), protocol, port));
                require(is_free, "RulesUseSameFrontendPortAndProtocol", &rule_id)?;
            }
            if is_load_balancing && properties["enableFloatingIP"] == false && !pool.is_empty() {
                let is_free = backend_ports.insert((pool, protocol, properties["backendPort"].as_u64()));
                require(is_free, "RulesUseSameBackendPortProtocolAndPool", &rule_id)?;
            }
        }
    }
    Ok(())
}

//! A Node's VM, its state and its pools, and what would be done about it.

use std::{collections::BTreeSet, sync::Arc};

use azure_ccm_arm::Priority;
use azure_ccm_component::node::NodeView;
use azure_ccm_connect::identity::is_unmanaged;
use azure_ccm_lb::Settings;
use azure_ccm_vmset::{Condition, Detail, Freshness, Read};
use serde_json::Value;

use super::{parts, text, versions};
use crate::cli::{
    Session,
    printer::{Tone, say, short},
    snapshot,
};
use crate::nodes::{Verdict, verdicts};

pub(in crate::cli) async fn node(session: &Session, name: &str) -> Result<u8, String> {
    let context = &session.context;
    let node = snapshot::<NodeView>(&context.clients, None)
        .await?
        .get(name)
        .ok_or_else(|| format!("there is no node {name}"))?;
    let line = |what: &str, value: String| say(Tone::Plain, format!("{what:9}{value}"));
    line("node", format!("{name}, {}", if node.is_ready() { "Ready" } else { "NotReady" }));
    if is_unmanaged(&node) {
        line("VM", "none: the Node is not Azure's, and is left alone".into());
        return Ok(0);
    }
    let (registry, read) = (&context.machines.registry, Read::new(Freshness::Ttl, Priority::Normal));
    let id =
        context.machines.identify(&[&node], Detail::Kind, read).await.remove(0).map_err(|error| error.to_string())?;
    let failed = |error| format!("cannot read {}: {error}", id.vm());
    line("VM", id.vm().to_string());
    line("kind", registry.kind_of(&id, read).await.map_err(failed)?.name().into());
    match registry.examine(&id, read).await.map_err(failed)? {
        Condition::Gone(proof) => line("state", format!("gone: {proof}")),
        Condition::Present { power, provisioning } => {
            line("state", format!("{power:?}, provisioning {provisioning:?}"));
            line(
                "set",
                registry
                    .parent(&id, read)
                    .await
                    .map_err(failed)?
                    .map_or_else(|| "none".into(), |set| short(set.id.as_str())),
            );
            let machine = registry.machine(&id, read).await.map_err(failed)?;
            line(
                "size",
                format!("{} in {}, zone {}", machine.size, machine.location, machine.zone.as_deref().unwrap_or("none")),
            );
            let addresses: Vec<_> = machine.addresses.iter().map(|address| address.private.to_string()).collect();
            line("address", addresses.join(", "));
            let mut pools: BTreeSet<_> = machine.pools.iter().map(|pool| short(pool.as_str())).collect();
            for balancer in Settings::new(&context.config, &context.flags.cluster_name).balancers() {
                let has_it = |pool: &&Value| {
                    parts(pool, "loadBalancerBackendAddresses")
                        .iter()
                        .any(|member| addresses.iter().any(|address| member["properties"]["ipAddress"] == *address))
                };
                pools.extend(
                    parts(&versions(session, balancer).await?[0], "backendAddressPools")
                        .iter()
                        .filter(has_it)
                        .map(|pool| short(text(&pool["id"]))),
                );
            }
            line("pools", if pools.is_empty() { "none".into() } else { Vec::from_iter(pools).join(", ") });
        }
    }
    let (status, verdict) = match verdicts(context, &[Arc::clone(&node)]).await.pop().map(|(_, verdict)| verdict) {
        None => (0, "it stays as it is".into()),
        Some(Verdict::Keep(why)) => (0, format!("it is kept: {why}")),
        Some(Verdict::Delete(_)) => (2, "it would be deleted".into()),
        Some(Verdict::Taint(why)) => (2, format!("it would be tainted: {why}")),
        Some(Verdict::Lift) => (2, "its shutdown taints would be lifted".into()),
        Some(Verdict::Unknown(why)) => return Err(why),
    };
    line("verdict", verdict);
    Ok(status)
}

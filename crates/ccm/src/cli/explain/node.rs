//! `explain node`: a Node's VM, its state and its pools, and what the lifecycle controller would do about it.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use azure_ccm_arm::{Call, Priority, ResourceId};
use azure_ccm_component::{node::NodeView, watch::snapshot};
use azure_ccm_lb::Settings;
use azure_ccm_vmset::{Condition, Detail, Freshness, Read};
use serde::Serialize;
use serde_json::Value;

use crate::{
    cli::{
        printer::{self, Tone, say, short},
        session::{Output, Session},
    },
    context::Context,
    nodes::{LifecycleAction, planned_actions},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Explanation {
    node: String,
    ready: bool,
    /// Why the Node is draining, if it is.
    draining: Option<String>,
    scheduled_event: Option<String>,
    /// `None` for a Node that is not Azure's.
    vm: Option<Vm>,
    action: Action,
    reason: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Action {
    None,
    Delete,
    Taint,
    Untaint,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Vm {
    id: ResourceId,
    kind: String,
    /// The proof that the VM is gone. With one, the fields below are empty.
    gone: Option<String>,
    power_state: Option<String>,
    provisioning_state: Option<String>,
    set: Option<ResourceId>,
    size: Option<String>,
    location: Option<String>,
    zone: Option<String>,
    addresses: Vec<IpAddr>,
    pools: BTreeSet<ResourceId>,
}

pub(in crate::cli) async fn node(session: &Session, name: &str) -> Result<u8, String> {
    let context = &session.context;
    printer::progress("Reading Nodes");
    let nodes = snapshot::<NodeView>(&context.clients, None).await?;
    let node = nodes.get(name).ok_or_else(|| format!("there is no node {name}"))?;
    let mut explanation = Explanation {
        node: name.into(),
        ready: node.is_ready(),
        draining: node.draining().map(|reason| reason.to_string()),
        scheduled_event: node.scheduled_event.as_deref().map(Into::into),
        vm: None,
        action: Action::None,
        reason: None,
    };
    if !node.is_outside_azure() {
        explanation.vm = Some(read_vm(context, &node).await?);
        (explanation.action, explanation.reason) = decide(context, node).await?;
    }
    match session.output {
        Output::Text => explanation.print(),
        Output::Json => printer::json(&explanation),
    }
    Ok(if explanation.action == Action::None { 0 } else { 2 })
}

async fn read_vm(context: &Context, node: &NodeView) -> Result<Vm, String> {
    let registry = &context.machines.registry;
    let read = Read::new(Freshness::Ttl, Priority::Normal);
    let id =
        context.machines.identify(&[node], Detail::Kind, read).await.remove(0).map_err(|error| error.to_string())?;
    let unreadable = |error| format!("cannot read {}: {error}", id.vm());
    let kind = registry.kind_of(&id, read).await.map_err(unreadable)?.name().into();
    let vm = Vm { id: id.vm().clone(), kind, ..Vm::default() };
    let (power, provisioning) = match registry.examine(&id, read).await.map_err(unreadable)? {
        Condition::Gone(proof) => return Ok(Vm { gone: Some(proof.to_string()), ..vm }),
        Condition::Present { power, provisioning } => (power, provisioning),
    };
    let machine = registry.machine(&id, read).await.map_err(unreadable)?;
    let addresses: Vec<_> = machine.addresses.iter().map(|address| address.private).collect();
    let mut pools = ip_based_pools(context, &addresses).await?;
    pools.extend(machine.pools.iter().cloned());
    Ok(Vm {
        power_state: Some(format!("{power:?}")),
        provisioning_state: Some(format!("{provisioning:?}")),
        set: registry.parent(&id, read).await.map_err(unreadable)?.map(|set| set.id.clone()),
        size: Some(machine.size.to_string()),
        location: Some(machine.location.to_string()),
        zone: machine.zone.as_deref().map(Into::into),
        addresses,
        pools,
        ..vm
    })
}

/// A VM's NICs name its NIC-based pools, but only the load balancers know its IP-based ones.
async fn ip_based_pools(context: &Context, addresses: &[IpAddr]) -> Result<BTreeSet<ResourceId>, String> {
    let items = |resource: &Value, list: &str| resource["properties"][list].as_array().cloned().unwrap_or_default();
    let is_this_vm = |member: &Value| {
        let address = member["properties"]["ipAddress"].as_str().and_then(|text| text.parse().ok());
        address.is_some_and(|address| addresses.contains(&address))
    };
    let mut found = BTreeSet::new();
    for id in Settings::new(&context.config, &context.flags.cluster_name).load_balancers() {
        let answer = context.azure.find::<Value>(id, &Call::new(Priority::Normal)).await;
        let Some(load_balancer) = answer.map_err(|error| format!("cannot read {id}: {error}"))? else { continue };
        for pool in items(&load_balancer, "backendAddressPools") {
            if items(&pool, "loadBalancerBackendAddresses").iter().any(is_this_vm) {
                found.insert(id.child("backendAddressPools", pool["name"].as_str().unwrap_or_default()));
            }
        }
    }
    Ok(found)
}

async fn decide(context: &Context, node: Arc<NodeView>) -> Result<(Action, Option<String>), String> {
    let Some((_, action)) = planned_actions(context, &[node]).await.pop() else { return Ok((Action::None, None)) };
    match action {
        LifecycleAction::Nothing => Ok((Action::None, None)),
        LifecycleAction::Keep(why) => Ok((Action::None, Some(why.to_string()))),
        LifecycleAction::Delete(proof) => Ok((Action::Delete, Some(proof.to_string()))),
        LifecycleAction::Taint(why) => Ok((Action::Taint, Some(why.to_string()))),
        LifecycleAction::RemoveTaints => Ok((Action::Untaint, None)),
        LifecycleAction::Unknown(why) => Err(why.to_string()),
    }
}

impl Explanation {
    fn print(&self) {
        row("node", format!("{}, {}", self.node, if self.ready { "Ready" } else { "NotReady" }));
        if let Some(reason) = &self.draining {
            row("draining", reason);
        }
        if let Some(event) = &self.scheduled_event {
            row("event", event);
        }
        let Some(vm) = &self.vm else {
            row("VM", "none: the Node is not Azure's, and is left alone");
            return;
        };
        vm.print();
        let verdict = match (self.action, &self.reason) {
            (Action::None, None) => "it stays as it is".into(),
            (Action::None, Some(why)) => format!("it is kept: {why}"),
            (Action::Delete, _) => "it would be deleted".into(),
            (Action::Taint, why) => format!("it would be tainted: {}", or_none(why.as_deref())),
            (Action::Untaint, _) => "its shutdown taints would be lifted".into(),
        };
        row("verdict", verdict);
    }
}

impl Vm {
    fn print(&self) {
        row("VM", self.id.as_str());
        row("kind", &self.kind);
        if let Some(proof) = &self.gone {
            row("state", format!("gone: {proof}"));
            return;
        }
        let [power, provisioning, size, location, zone] =
            [&self.power_state, &self.provisioning_state, &self.size, &self.location, &self.zone]
                .map(|field| or_none(field.as_deref()));
        row("state", format!("{power}, provisioning {provisioning}"));
        rows("set", self.set.iter().map(|set| short(set.as_str())).collect());
        row("size", format!("{size} in {location}, zone {zone}"));
        rows("address", self.addresses.iter().map(IpAddr::to_string).collect());
        rows("pools", self.pools.iter().map(|pool| short(pool.as_str())).collect());
    }
}

fn or_none(text: Option<&str>) -> &str {
    text.unwrap_or("none")
}

fn row(label: &str, value: impl AsRef<str>) {
    say(Tone::Plain, format!("{label:9}{}", value.as_ref()));
}

/// A list, one item a line.
fn rows(label: &str, items: Vec<String>) {
    row(label, or_none(items.first().map(String::as_str)));
    for item in items.iter().skip(1) {
        row("", item);
    }
}

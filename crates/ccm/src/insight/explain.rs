//! `explain`: one Node or one Service, link by link.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use azure_ccm_arm::{Call, Priority, Rehearsal, ResourceId};
use azure_ccm_component::node::NodeView;
use azure_ccm_connect::identity::is_unmanaged;
use azure_ccm_lb::{Service, Settings};
use azure_ccm_vmset::{Condition, Detail, Freshness, Read};
use serde_json::Value;

use super::{
    Session,
    diff::{self, show},
    printer::{Tone, say, short},
    snapshot,
};
use crate::{
    nodes::{Verdict, verdicts},
    services,
};

fn parts<'a>(resource: &'a Value, collection: &str) -> &'a [Value] {
    resource["properties"][collection].as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn named<'a>(resource: &'a Value, collection: &str, name: &str) -> &'a Value {
    parts(resource, collection)
        .iter()
        .find(|part| text(&part["name"]).eq_ignore_ascii_case(name))
        .unwrap_or(&Value::Null)
}

fn last(link: &Value) -> &str {
    text(&link["id"]).rsplit('/').next().unwrap_or_default()
}

/// A resource as it is, and as the controllers would have it. Null is absent.
async fn versions(session: &Session, id: &ResourceId) -> Result<[Value; 2], String> {
    if let Some(change) = session.rehearsal.changes().remove(id) {
        return Ok([change.before, change.after].map(Option::unwrap_or_default));
    }
    let found = session
        .context
        .azure
        .find::<Value>(id, &Call::new(Priority::Normal))
        .await
        .map_err(|error| format!("cannot read {id}: {error}"))?;
    Ok([found.clone(), found].map(Option::unwrap_or_default))
}

pub(super) async fn node(session: &Session, name: &str) -> Result<u8, String> {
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

/// A link is broken if the controllers would write it.
#[derive(Default)]
struct Path {
    is_broken: bool,
}

impl Path {
    fn link(&mut self, depth: usize, what: &str, detail: &str, fault: Option<String>) {
        self.is_broken |= fault.is_some();
        let (tone, mark) = if fault.is_some() { (Tone::Bad, "BROKEN") } else { (Tone::Good, "ok") };
        say(
            tone,
            format!(
                "{mark:7}{:depth$}{what} {detail}{}",
                "",
                fault.map(|fault| format!(": {fault}")).unwrap_or_default(),
                depth = 2 * depth
            ),
        );
    }
}

fn fault(before: &Value, after: &Value) -> Option<String> {
    let differences: Vec<_> = diff::fields(before, after)
        .iter()
        .map(|field| format!("{} is {}, not {}", field.path, show(&field.before), show(&field.after)))
        .collect();
    if before.is_null() {
        Some("it does not exist".into())
    } else {
        (!differences.is_empty()).then(|| differences.join("; "))
    }
}

pub(super) async fn service(session: &Session, name: &str) -> Result<u8, String> {
    let context = &session.context;
    let selector = azure_ccm_component::flags::given(&context.flags.node_filter_requirements);
    let rehearsed =
        services::rehearse(context, snapshot::<NodeView>(&context.clients, selector).await?, &BTreeSet::new()).await?;
    if let Some((id, error)) = session
        .rehearsal
        .unread()
        .pop_first()
        .filter(|_| !rehearsed.reports.iter().any(|report| report.service.key() == name && report.is_frozen))
    {
        return Err(format!("cannot read {id}: {error}"));
    }
    let report = rehearsed
        .reports
        .iter()
        .find(|report| report.service.key() == name)
        .ok_or_else(|| format!("there is no Service {name} of type LoadBalancer; give it as NAMESPACE/NAME"))?;
    let (service, mut path) = (&report.service, Path::default());
    path.link(0, "service", name, report.failure.as_deref().map(Into::into));
    report.notices.iter().for_each(|notice| say(Tone::Notable, format!("{:7}{notice}", "note")));
    let settings = Settings::new(&context.config, &context.flags.cluster_name);
    let security = match settings.security_group() {
        Some(id) => versions(session, id).await?,
        None => Default::default(),
    };
    for id in settings.balancers() {
        let balancer = versions(session, id).await?;
        let rules: Vec<_> = parts(&balancer[1], "loadBalancingRules")
            .iter()
            .filter(|rule| azure_ccm_arm::Name::from(text(&rule["name"])).starts_with(service.stem().as_str()))
            .collect();
        let frontend_of = |rule: &Value| last(&rule["properties"]["frontendIPConfiguration"]).to_lowercase();
        for frontend in rules.iter().map(|rule| frontend_of(rule)).collect::<BTreeSet<_>>() {
            let [before, after] =
                balancer.each_ref().map(|version| named(version, "frontendIPConfigurations", &frontend));
            let address = trace_address(session, service, after, &mut path).await?;
            path.link(2, "frontend", &format!("{} of {}", text(&after["name"]), id.name()), fault(before, after));
            rules
                .iter()
                .filter(|rule| frontend_of(rule) == frontend)
                .for_each(|rule| trace_rule(&balancer, &security, rule, &address, &mut path));
        }
    }
    Ok(2 * u8::from(path.is_broken))
}

async fn trace_address(
    session: &Session,
    service: &Service,
    frontend: &Value,
    path: &mut Path,
) -> Result<String, String> {
    let (mut address, mut origin) = (
        frontend["properties"]["privateIPAddress"].clone(),
        format!("in subnet {}", last(&frontend["properties"]["subnet"])),
    );
    let mut broken = None;
    if let Ok(id) = text(&frontend["properties"]["publicIPAddress"]["id"]).parse::<ResourceId>() {
        let [before, after] = versions(session, &id).await?;
        broken = if before["properties"]["provisioningState"] == "Failed" {
            Some("it is in state Failed".into())
        } else {
            fault(&before, &after)
        };
        (address, origin) = (after["properties"]["ipAddress"].clone(), format!("of public IP {}", id.name()));
    }
    let known = text(&address).parse::<IpAddr>().ok().filter(|address| !Rehearsal::is_stand_in(*address));
    let unpublished = known
        .is_none_or(|address| !service.published.contains(&address))
        .then(|| "it is not in the Service's status".to_owned());
    path.link(
        1,
        "address",
        &format!("{} {origin}", known.map_or_else(|| "(none yet)".into(), |address| address.to_string())),
        broken.or(unpublished),
    );
    Ok(text(&address).to_owned())
}

fn trace_rule(balancer: &[Value; 2], security: &[Value; 2], rule: &Value, address: &str, path: &mut Path) {
    let both = |collection, name: &str| balancer.each_ref().map(|version| named(version, collection, name));
    let properties = &rule["properties"];
    let detail = format!(
        "{} {} to port {}",
        text(&properties["protocol"]),
        properties["frontendPort"],
        properties["backendPort"]
    );
    path.link(3, "rule", &detail, fault(both("loadBalancingRules", text(&rule["name"]))[0], rule));
    match both("probes", last(&properties["probe"])) {
        [_, Value::Null] => path.link(4, "probe", "none: every member counts as healthy", None),
        [before, after] => path.link(
            4,
            "probe",
            format!(
                "{} on port {} {}",
                text(&after["properties"]["protocol"]),
                after["properties"]["port"],
                text(&after["properties"]["requestPath"])
            )
            .trim_end(),
            fault(before, after),
        ),
    }

    let has = |rule: &Value, one: &str, many: &str, item: &str| {
        parts(rule, many).iter().chain([&rule["properties"][one]]).any(|held| held == item || held == "*")
    };
    let covers = |rule: &Value| {
        let is_addressed = properties["enableFloatingIP"] != true
            || has(rule, "destinationAddressPrefix", "destinationAddressPrefixes", address);
        is_addressed
            && has(rule, "destinationPortRange", "destinationPortRanges", &properties["backendPort"].to_string())
    };
    let entries: Vec<_> = parts(&security[1], "securityRules")
        .iter()
        .filter(|entry| text(&entry["name"]).starts_with("k8s-azure-lb") && covers(entry))
        .collect();
    for entry in &entries {
        let before = named(&security[0], "securityRules", text(&entry["name"]));
        // Other Services' addresses may be coming to the same rule, or going.
        let mut own = (*entry).clone();
        for key in ["destinationAddressPrefix", "destinationAddressPrefixes"] {
            own["properties"][key] = before["properties"][key].clone();
        }
        let sources: Vec<_> = parts(entry, "sourceAddressPrefixes")
            .iter()
            .chain([&entry["properties"]["sourceAddressPrefix"]])
            .filter_map(Value::as_str)
            .collect();
        let broken = fault(before, &own).or_else(|| (!covers(before)).then(|| "it lacks this address".into()));
        path.link(
            4,
            "NSG rule",
            &format!("{} from {}", text(&entry["properties"]["access"]), sources.join(", ")),
            broken,
        );
    }
    if entries.is_empty() {
        path.link(4, "NSG rule", "none of ours: the NSG's other rules decide", None);
    }

    let name = last(&properties["backendAddressPool"]);
    let [before, after] = both("backendAddressPools", name);
    let count =
        |pool| parts(pool, "loadBalancerBackendAddresses").len().max(parts(pool, "backendIPConfigurations").len());
    let broken = if count(before) == 0 {
        Some("it has no member".into())
    } else {
        fault(before, after).map(|_| format!("it should have other members, {} in all", count(after)))
    };
    path.link(4, "pool", &format!("{name}, with {} members", count(before)), broken);
}

//! The path from a Service's addresses to the nodes.

use std::{collections::BTreeSet, net::IpAddr};

use azure_ccm_arm::{DryRun, ResourceId};
use azure_ccm_component::{node::NodeView, watch::snapshot};
use azure_ccm_lb::{Service, Settings};
use serde_json::Value;

use super::{parts, text, versions};
use crate::cli::{
    Session,
    diff::{self, show},
    printer::{Tone, say},
};
use crate::services;

fn named<'a>(resource: &'a Value, collection: &str, name: &str) -> &'a Value {
    parts(resource, collection)
        .iter()
        .find(|part| text(&part["name"]).eq_ignore_ascii_case(name))
        .unwrap_or(&Value::Null)
}

fn last(link: &Value) -> &str {
    text(&link["id"]).rsplit('/').next().unwrap_or_default()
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

pub(in crate::cli) async fn service(session: &Session, name: &str) -> Result<u8, String> {
    if session.output == crate::cli::Output::Json {
        return Err("explain service has no JSON form".into());
    }
    let context = &session.context;
    let selector = azure_ccm_component::flags::given(&context.flags.node_filter_requirements);
    let result =
        services::dry_run(context, snapshot::<NodeView>(&context.clients, selector).await?, &BTreeSet::new()).await?;
    if let Some((id, error)) = session
        .dry_run
        .unread()
        .pop_first()
        .filter(|_| !result.statuses.iter().any(|report| report.service.key() == name && report.is_frozen()))
    {
        return Err(format!("cannot read {id}: {error}"));
    }
    let report = result
        .statuses
        .iter()
        .find(|report| report.service.key() == name)
        .ok_or_else(|| format!("there is no Service {name} of type LoadBalancer; give it as NAMESPACE/NAME"))?;
    let (service, mut path) = (&report.service, Path::default());
    path.link(0, "service", name, report.failure.as_ref().map(ToString::to_string));
    report.warnings.iter().for_each(|notice| say(Tone::Notable, format!("{:7}{notice}", "note")));
    let settings = Settings::new(&context.config, &context.flags.cluster_name);
    let security = match settings.nsg() {
        Some(id) => versions(session, id).await?,
        None => Default::default(),
    };
    for id in settings.load_balancers() {
        let balancer = versions(session, id).await?;
        let rules: Vec<_> = parts(&balancer[1], "loadBalancingRules")
            .iter()
            .filter(|rule| azure_ccm_arm::Name::from(text(&rule["name"])).starts_with(service.name_prefix().as_str()))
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
    let known = text(&address).parse::<IpAddr>().ok().filter(|address| !DryRun::is_stand_in(*address));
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

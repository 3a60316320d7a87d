//! `explain service`: reads what one Service has, and reports what is not as the Service asks. `links` does the comparing.

use std::{collections::BTreeSet, net::IpAddr};

use azure_ccm_arm::{Name, ResourceId};
use azure_ccm_component::{flags::given, node::NodeView, watch::snapshot};
use azure_ccm_lb::{Service, ServiceStatus, Settings, Stage, Warning, model::FrontendAddress};
use azure_ccm_traffic::Path;
use serde::Serialize;
use serde_json::Value;

use super::links::{self, Link, Resources, State};
use crate::{
    cli::{
        Output, Session,
        current::{Versions, written_for},
        printer::{self, Tone, say, short},
    },
    context::Context,
    services::{self, Conditions, DryRunResult, ServicePatch, is_shortfall, ready_endpoints},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Explanation {
    service: String,
    /// No link is broken.
    ok: bool,
    links: Vec<Link>,
    /// As Azure has them now.
    paths: Vec<Path>,
    /// As the controller manager last wrote them.
    conditions: Conditions,
}

pub(in crate::cli) async fn service(session: &Session, name: &str) -> Result<u8, String> {
    let context = &session.context;
    printer::progress("Reading Kubernetes and Azure");
    let nodes = snapshot::<NodeView>(&context.clients, given(&context.flags.node_filter_requirements)).await?;
    let node_addresses: Vec<IpAddr> = nodes.all().iter().flat_map(|node| node.internal_ips()).collect();
    let result = services::dry_run(context, nodes, &BTreeSet::new()).await?;
    let Some(status) = result.statuses.iter().find(|status| status.service.key() == name) else {
        return Err(format!("there is no Service {name} of type LoadBalancer; give it as NAMESPACE/NAME"));
    };
    // What freezes a Service is worth saying even if the rest cannot be read.
    if !status.is_frozen()
        && let Some((id, error)) = session.dry_run.unread().pop_first()
    {
        return Err(format!("cannot read {id}: {error}"));
    }
    let explanation = explain(session, status, &result, &node_addresses).await?;
    match session.output {
        Output::Text => explanation.print(),
        Output::Json => printer::json(&explanation),
    }
    Ok(if explanation.ok { 0 } else { 2 })
}

async fn explain(
    session: &Session,
    status: &ServiceStatus,
    result: &DryRunResult,
    node_addresses: &[IpAddr],
) -> Result<Explanation, String> {
    let service = &status.service;
    let key = service.key();
    let is_new = result.patches.contains(&(key.clone(), ServicePatch::AddFinalizer));
    let mut links = vec![Link::checked(0, "service", &key, problem(status, is_new))];
    // The link of the NSG rule itself shows these two.
    let has_own_link =
        |warning: &Warning| matches!(warning, Warning::ShutByNsgRule { .. } | Warning::OpenedByNsgRule { .. });
    for warning in status.warnings.iter().filter(|warning| !has_own_link(warning)) {
        let state = if is_shortfall(warning) { State::Broken } else { State::Note };
        links.push(Link::new(1, state, "warning", format!("{}: {warning}", warning.reason())));
    }

    let mut paths = Vec::new();
    let mut azure_links = Vec::new();
    match read_resources(session, status).await {
        Ok(resources) => (azure_links, paths) = links::trace(status, &resources, node_addresses)?,
        Err(why) if status.is_frozen() => azure_links.push(Link::new(1, State::Note, "Azure", why)),
        Err(why) => return Err(why),
    }
    // A difference that no link shows is one all the same: a port that has gone, or an address that was given up.
    let changes = session.dry_run.changes();
    if !azure_links.iter().any(Link::is_broken) {
        for (id, change) in written_for(&changes, &key) {
            let verb = if change.after.is_none() { "deleted" } else { "changed, as `plan` shows" };
            azure_links.push(Link::checked(
                1,
                "resource",
                short(id.as_str()),
                Some(format!("it has yet to be {verb}")),
            ));
        }
    }

    let conditions = result.conditions.get(&key).cloned().unwrap_or_default();
    if let Some(reported) = conditions.degraded()
        && !links.iter().any(|link| link.mentions(&reported.message))
        && !status.warnings.iter().any(|warning| warning.reason() == reported.reason)
    {
        // With nothing left to write, the condition is one that no controller manager has cleared yet.
        let state = if azure_links.iter().any(Link::is_broken) { State::Broken } else { State::Note };
        links.push(Link::new(1, state, "last attempt", format!("failed: {}", reported.message)));
    }
    links.extend(azure_links);
    if ready_endpoints::needs_endpoints(service) {
        links.push(endpoints_link(&session.context, service).await?);
    }
    let ok = !links.iter().any(Link::is_broken);
    // The first line must not say "ok" of a Service that is broken further down.
    if !ok
        && let Some(first) = links.first_mut()
        && first.state == State::Ok
    {
        first.state = State::Note;
        first.problem = Some("it is not as it asks".into());
    }
    Ok(Explanation { service: key, ok, links, paths, conditions })
}

fn problem(status: &ServiceStatus, is_new: bool) -> Option<String> {
    if let Some(failure) = &status.failure {
        Some(if status.is_frozen() {
            format!("it is frozen, and keeps what it has: {failure}")
        } else {
            failure.to_string()
        })
    } else if status.service.stage == Stage::Deleting {
        Some("its load balancer is to be removed, and its finalizer stays until that is done".into())
    } else if is_new {
        Some("it has no finalizer, so no controller manager has taken it up; see whether one is running".into())
    } else if status.model.is_none() {
        Some("something that it needs is being written, or cannot be read".into())
    } else {
        None
    }
}

async fn read_resources(session: &Session, status: &ServiceStatus) -> Result<Resources, String> {
    let settings = Settings::new(&session.context.config, &session.context.flags.cluster_name);
    let mut resources = Resources::default();
    if let Some(id) = settings.nsg() {
        resources.nsg = Versions::read(session, id).await?;
    }
    let mut public_ips = BTreeSet::new();
    for id in settings.load_balancers() {
        let load_balancer = Versions::read(session, id).await?;
        public_ips.extend(public_ips_under_rules(&load_balancer, &status.service));
        resources.load_balancers.insert(id.clone(), load_balancer);
    }
    if let Some(model) = &status.model {
        for frontend in &model.frontends {
            match &frontend.source {
                FrontendAddress::Public(public_ip) => {
                    public_ips.insert(public_ip.id.clone());
                }
                FrontendAddress::Private(private) => {
                    resources.subnets.push(Versions::read(session, &private.subnet).await?);
                }
            }
        }
        if let Some(link) = &model.private_link {
            resources.private_link = Versions::read(session, &link.id).await?;
        }
    }
    for id in public_ips {
        let public_ip = Versions::read(session, &id).await?;
        resources.public_ips.insert(id, public_ip);
    }
    Ok(resources)
}

/// The public IPs that the Service's rules are on now.
fn public_ips_under_rules(load_balancer: &Versions, service: &Service) -> Vec<ResourceId> {
    let id_of = |reference: &Value| reference["id"].as_str()?.parse::<ResourceId>().ok();
    let prefix = service.name_prefix();
    let public_ip = |rule: &Value| {
        if !Name::from(rule["name"].as_str()?).starts_with(prefix.as_str()) {
            return None;
        }
        let frontend = id_of(&rule["properties"]["frontendIPConfiguration"])?.name();
        let frontend = load_balancer.child("frontendIPConfigurations", frontend.as_str());
        id_of(&frontend.current["properties"]["publicIPAddress"])
    };
    let rules = load_balancer.current["properties"]["loadBalancingRules"].as_array();
    rules.into_iter().flatten().filter_map(public_ip).collect()
}

async fn endpoints_link(context: &Context, service: &Service) -> Result<Link, String> {
    let nodes = ready_endpoints::ready_nodes(context, &[service]).await?.remove(&service.key()).unwrap_or_default();
    let problem = nodes.is_empty().then(|| ready_endpoints::NONE_READY.to_owned());
    Ok(Link::checked(1, "endpoints", format!("ready on {} Nodes", nodes.len()), problem))
}

impl Explanation {
    fn print(&self) {
        for link in &self.links {
            let (tone, mark) = match link.state {
                State::Ok => (Tone::Good, "ok"),
                State::Note => (Tone::Plain, "note"),
                State::Broken => (Tone::Bad, "BROKEN"),
            };
            say(tone, format!("{mark:7}{}{link}", "  ".repeat(link.depth)));
        }
    }
}

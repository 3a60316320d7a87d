//! The links from a Service's addresses to the Nodes, each compared with the Service's model. Nothing here does I/O.

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
    net::IpAddr,
};

use azure_ccm_arm::{
    DryRun, ResourceId,
    network::{LoadBalancer, PrivateLinkService, PublicIp, SecurityGroup, Subnet},
};
use azure_ccm_lb::{
    ServiceStatus, Warning,
    model::{FrontendAddress, FrontendModel, RuleSpec, ServiceModel},
};
use azure_ccm_traffic::{Decision, Documents, Path, Traffic};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::cli::{
    current::{Versions, typed},
    diff::{self, show},
};

/// One line of an explanation.
#[derive(Serialize)]
pub(super) struct Link {
    /// A link belongs to the nearest one before it that is less deep.
    pub(super) depth: usize,
    pub(super) state: State,
    kind: &'static str,
    detail: String,
    pub(super) problem: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum State {
    Ok,
    /// A fact that is not judged.
    Note,
    Broken,
}

/// The resources that bear on one Service.
#[derive(Default)]
pub(super) struct Resources {
    pub(super) load_balancers: BTreeMap<ResourceId, Versions>,
    pub(super) public_ips: BTreeMap<ResourceId, Versions>,
    pub(super) subnets: Vec<Versions>,
    pub(super) nsg: Versions,
    pub(super) private_link: Versions,
}

/// One version of [`Resources`], in the form that `traffic` reads.
struct Network {
    load_balancers: Vec<LoadBalancer>,
    public_ips: Vec<PublicIp>,
    subnets: Vec<Subnet>,
    nsg: Option<SecurityGroup>,
    private_link: Option<PrivateLinkService>,
}

struct Tracer<'a> {
    status: &'a ServiceStatus,
    model: &'a ServiceModel,
    resources: &'a Resources,
    load_balancer: Versions,
    current_paths: &'a [Path],
    planned_paths: Vec<Path>,
    links: Vec<Link>,
}

impl Link {
    pub(super) fn new(depth: usize, state: State, kind: &'static str, detail: impl ToString) -> Self {
        Self { depth, state, kind, detail: detail.to_string(), problem: None }
    }

    /// A link that is broken if it has a problem.
    pub(super) fn checked(depth: usize, kind: &'static str, detail: impl ToString, problem: Option<String>) -> Self {
        let state = if problem.is_some() { State::Broken } else { State::Ok };
        Self { problem, ..Self::new(depth, state, kind, detail) }
    }

    pub(super) fn is_broken(&self) -> bool {
        self.state == State::Broken
    }

    pub(super) fn mentions(&self, text: &str) -> bool {
        self.to_string().contains(text)
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.detail)?;
        self.problem.iter().try_for_each(|problem| write!(f, ": {problem}"))
    }
}

impl Network {
    fn new(resources: &Resources, version: fn(&Versions) -> &Value) -> Result<Self, String> {
        fn existing<'a, T: DeserializeOwned>(documents: impl Iterator<Item = &'a Value>) -> Result<Vec<T>, String> {
            documents.filter_map(|document| typed(document).transpose()).collect()
        }
        Ok(Self {
            load_balancers: existing(resources.load_balancers.values().map(version))?,
            public_ips: existing(resources.public_ips.values().map(version))?,
            subnets: existing(resources.subnets.iter().map(version))?,
            nsg: typed(version(&resources.nsg))?,
            private_link: typed(version(&resources.private_link))?,
        })
    }

    fn documents(&self) -> Documents<'_> {
        Documents {
            load_balancers: self.load_balancers.iter().collect(),
            public_ips: self.public_ips.iter().collect(),
            nsg: self.nsg.as_ref(),
            private_link_services: self.private_link.iter().collect(),
            subnets: self.subnets.iter().collect(),
        }
    }
}

/// The Service's links, and the paths that it has now.
pub(super) fn trace(
    status: &ServiceStatus,
    resources: &Resources,
    node_addresses: &[IpAddr],
) -> Result<(Vec<Link>, Vec<Path>), String> {
    let uid = status.service.uid.as_str();
    let current = Network::new(resources, |versions| &versions.current)?;
    let planned = Network::new(resources, |versions| &versions.planned)?;
    let backends = match &status.model {
        Some(model) => backend_addresses(model, planned.nsg.as_ref(), node_addresses),
        None => node_addresses.to_vec(),
    };
    let documents = current.documents();
    let traffic = Traffic::new(&documents, &backends);
    let paths = traffic.paths_of(uid);
    let Some(model) = &status.model else { return Ok((remaining_links(&paths), paths)) };

    let planned_documents = planned.documents();
    let mut tracer = Tracer {
        status,
        model,
        resources,
        load_balancer: resources.load_balancers.get(&model.load_balancer).cloned().unwrap_or_default(),
        current_paths: &paths,
        planned_paths: Traffic::new(&planned_documents, &backends).paths_of(uid),
        links: Vec::new(),
    };
    for frontend in &model.frontends {
        tracer.frontend(frontend);
    }
    tracer.additional_addresses();
    tracer.private_link();
    Ok((tracer.links, paths))
}

/// The addresses of the Nodes that get a Service's traffic with floating IP off. A NIC-based pool does not show its members'
/// addresses, but the Service's planned NSG rules list them, and leave out such Nodes as those of the control plane.
fn backend_addresses(
    model: &ServiceModel,
    planned_nsg: Option<&SecurityGroup>,
    node_addresses: &[IpAddr],
) -> Vec<IpAddr> {
    let rules = planned_nsg.iter().flat_map(|nsg| &nsg.properties.rules);
    let own_rules = rules.filter(|rule| model.nsg_rules.allow.iter().any(|own| own.name == rule.name));
    let destinations =
        own_rules.flat_map(|rule| rule.properties.destination.iter().chain(&rule.properties.destinations));
    let listed: HashSet<IpAddr> = destinations.filter_map(|text| text.parse().ok()).collect();
    let backends: Vec<_> = node_addresses.iter().copied().filter(|address| listed.contains(address)).collect();
    if backends.is_empty() { node_addresses.to_vec() } else { backends }
}

/// What a Service without a model still has: one that is frozen, or being deleted.
fn remaining_links(paths: &[Path]) -> Vec<Link> {
    let mut links = Vec::new();
    for path in paths {
        let summary = Path { admissions: Vec::new(), ..path.clone() };
        links.push(Link::new(1, State::Note, "path", summary));
        links.extend(path.gateway.iter().map(|gateway| Link::new(2, State::Note, "gateway", gateway)));
        links.extend(decisions(path).map(|decision| Link::new(2, State::Note, "NSG", in_words(decision))));
    }
    links
}

impl Tracer<'_> {
    fn frontend(&mut self, frontend: &FrontendModel) {
        let address = frontend.address.filter(|address| !DryRun::is_stand_in(*address));
        let shown = address.map_or_else(|| "(none yet)".into(), |address| address.to_string());
        let unpublished = self.unpublished(address);
        match &frontend.source {
            FrontendAddress::Public(model) => {
                let public_ip = self.resources.public_ips.get(&model.id).cloned().unwrap_or_default();
                let properties = &public_ip.current["properties"];
                let failed = (properties["provisioningState"] == "Failed").then(|| "it is in state Failed".into());
                let problem = failed.or_else(|| difference(&public_ip)).or(unpublished);
                self.check(1, "address", format!("{shown} of public IP {}", model.id.name()), problem);
                if let Some(fqdn) = properties["dnsSettings"]["fqdn"].as_str() {
                    self.check(2, "FQDN", fqdn, None);
                }
            }
            FrontendAddress::Private(model) => {
                self.check(1, "address", format!("{shown} in subnet {}", model.subnet.name()), unpublished);
            }
        }
        let versions = self.load_balancer.child("frontendIPConfigurations", frontend.name.as_str());
        let problem = difference(&versions);
        self.check(2, "frontend", format!("{} of {}", frontend.name, self.model.load_balancer.name()), problem);
        self.gateway(frontend, &versions.current);
        for rule in frontend.rules.iter() {
            self.rule(frontend, rule);
        }
    }

    fn gateway(&mut self, frontend: &FrontendModel, current: &Value) {
        let chained: Option<ResourceId> =
            current["properties"]["gatewayLoadBalancer"]["id"].as_str().and_then(|id| id.parse().ok());
        if let Some(wanted) = &frontend.gateway {
            let is_bypassed = chained.as_ref() != Some(wanted);
            self.check(3, "gateway", wanted, is_bypassed.then(|| "the frontend is not chained to it".into()));
        }
        if let Some(chained) = chained.filter(|chained| frontend.gateway.as_ref() != Some(chained)) {
            self.check(3, "gateway", chained, Some("the Service does not ask for it".into()));
        }
    }

    fn rule(&mut self, frontend: &FrontendModel, rule: &RuleSpec) {
        let detail = match rule.frontend_port {
            0 => "for all ports".into(),
            port => format!("{} {port} to port {}", rule.protocol, rule.backend_port),
        };
        let problem = difference(&self.load_balancer.child("loadBalancingRules", rule.name.as_str()));
        self.check(3, "rule", detail, problem);
        // Without the rule, nothing leads to a probe, an NSG rule or a pool.
        let paths = self.current_paths;
        let is_of_rule = |path: &&Path| path.rule == rule.name && path.load_balancer == self.model.load_balancer.name();
        let Some(path) = paths.iter().find(is_of_rule) else { return };

        match &rule.probe {
            None => self.check(4, "probe", "none, so every member counts as healthy", None),
            Some(probe) => {
                let detail =
                    format!("{} on port {} {}", probe.protocol, probe.port, probe.path.as_deref().unwrap_or(""));
                let problem = difference(&self.load_balancer.child("probes", probe.name.as_str()));
                self.check(4, "probe", detail.trim_end(), problem);
            }
        }
        self.nsg(path);
        self.pool(frontend, path);
    }

    fn nsg(&mut self, path: &Path) {
        let planned = self.planned_paths.iter().find(|planned| planned.rule == path.rule);
        let planned: Vec<_> = planned.into_iter().flat_map(decisions).cloned().collect();
        let is_same = |a: &Decision, b: &Decision| a.access == b.access && a.sources == b.sources;
        let missing: Vec<_> =
            planned.iter().filter(|planned| !decisions(path).any(|current| is_same(current, planned))).collect();
        for decision in decisions(path) {
            let problem = if !planned.iter().any(|planned| is_same(planned, decision)) {
                Some("the Service does not ask for that".to_owned())
            } else if missing.is_empty() {
                self.harm_of(decision, path)
            } else {
                None
            };
            self.check(4, "NSG", in_words(decision), problem);
        }
        for decision in missing {
            self.check(4, "NSG", decision, Some("that rule does not apply yet".into()));
        }
        let is_explained = decisions(path).any(|decision| self.harm_of(decision, path).is_some());
        if !is_explained && path.admissions.iter().any(|admission| !admission.admits_clients()) {
            self.check(4, "NSG", "admits no client", Some("add a source, or a rule of your own".into()));
        }
    }

    /// What someone else's NSG rule does to a path against the Service's wishes.
    fn harm_of(&self, decision: &Decision, path: &Path) -> Option<String> {
        let port = path.port?;
        self.status.warnings.iter().find_map(|warning| match warning {
            Warning::ShutByNsgRule { rule, client, ports } if *rule == decision.rule && ports.contains(&port) => {
                Some(format!("that shuts out {client}, which the Service admits"))
            }
            Warning::OpenedByNsgRule { rule, ports } if *rule == decision.rule && ports.contains(&port) => {
                Some("that admits sources which the Service does not".into())
            }
            _ => None,
        })
    }

    fn pool(&mut self, frontend: &FrontendModel, path: &Path) {
        let Some(pool) = &path.pool else {
            self.check(4, "pool", &frontend.pool.name, Some("the rule does not lead to it".into()));
            return;
        };
        let planned = self.planned_paths.iter().find(|planned| planned.rule == path.rule);
        let planned = planned.and_then(|planned| planned.pool.as_ref()).unwrap_or(pool);
        let has_same_members =
            planned.members.len() == pool.members.len() && planned.members.iter().all(|one| pool.members.contains(one));
        let problem = if pool.live_members() == 0 {
            Some("no member takes connections".into())
        } else if !has_same_members {
            Some(format!("it should have other members, {} in all", planned.members.len()))
        } else {
            None
        };
        self.check(4, "pool", format!("{}, with {} members", pool.name, pool.live_members()), problem);
    }

    fn additional_addresses(&mut self) {
        for address in &self.model.additional_addresses {
            let problem = self.unpublished(Some(*address));
            self.check(1, "address", format!("{address}, which is only published and opened in the NSG"), problem);
        }
    }

    fn private_link(&mut self) {
        let Some(model) = &self.model.private_link else { return };
        let link = &self.resources.private_link;
        let detail = match link.current["properties"]["alias"].as_str() {
            Some(alias) => format!("{}, with alias {alias}", model.id.name()),
            None => model.id.name().to_string(),
        };
        self.check(1, "private link service", detail, difference(link));
    }

    fn unpublished(&self, address: Option<IpAddr>) -> Option<String> {
        match address {
            Some(address) if self.status.service.published.contains(&address) => None,
            _ => Some("it is not in the Service's status".into()),
        }
    }

    fn check(&mut self, depth: usize, kind: &'static str, detail: impl ToString, problem: Option<String>) {
        self.links.push(Link::checked(depth, kind, detail, problem));
    }
}

fn decisions(path: &Path) -> impl Iterator<Item = &Decision> {
    path.admissions.iter().flat_map(|admission| &admission.decisions)
}

/// Azure's last default rule has the source `*`, which would read as if nobody were admitted.
fn in_words(decision: &Decision) -> String {
    if decision.rule == "DenyAllInBound" {
        return format!("denies all other sources (NSG rule {}, priority {})", decision.rule, decision.priority);
    }
    decision.to_string()
}

/// How a resource, or a child of one, differs from what the controllers would make of it.
fn difference(versions: &Versions) -> Option<String> {
    if versions.current.is_null() {
        return Some("it does not exist".into());
    }
    let shown = |value: &Value| if value.is_null() { "unset".into() } else { show(value) };
    let describe = |field: &diff::Field| {
        format!("{} is {}, and should be {}", field.path, shown(&field.before), shown(&field.after))
    };
    let differences: Vec<_> = diff::fields(&versions.current, &versions.planned).iter().map(describe).collect();
    if differences.is_empty() { None } else { Some(differences.join("; ")) }
}

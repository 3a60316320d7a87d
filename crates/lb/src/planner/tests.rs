//! The model and the diffs, with no I/O: documents go in, and a model and requests come out.

use std::{collections::HashSet, sync::Arc};

use azure_ccm_arm::{
    diff::changed_fields,
    network::{Family, LoadBalancer, PublicIp, SecurityGroup},
};
use azure_ccm_config::Config;
use azure_ccm_vmset::PoolChange;
use serde_json::{Value, json};

use super::Planner;
use crate::{
    Lookup, Node, NodeFlags, OrphanKind, Pending, Port, Service, Settings, Stage,
    actual::{AddressUse, Listing, Observation, Presence, Query, ip_members},
    diff::prune,
    operation::{Action, Operation, OperationKind, Request},
    settings::LbId,
    spec::sorted_texts,
};

const UID: &str = "11111111-2222-3333-4444-555555555555";

/// A planner that has read an empty resource group, and knows one Node.
struct Fixture {
    settings: Arc<Settings>,
    planner: Planner,
}

fn service(annotations: &[(&str, &str)]) -> Service {
    let annotations =
        annotations.iter().map(|(key, value)| (format!("service.beta.kubernetes.io/{key}"), (*value).to_owned()));
    Service {
        namespace: "shop".into(),
        name: "web".into(),
        uid: UID.into(),
        stage: Stage::Active,
        annotations: annotations.collect(),
        ports: vec![Port { name: "http".into(), port: 80, node_port: Some(30080), ..Port::default() }],
        ..Service::default()
    }
}

fn request(operation: &Operation) -> Request {
    let all: HashSet<_> = operation.services.iter().map(|service| &service.uid).collect();
    match &operation.action {
        Action::Send(request) => request.clone(),
        Action::LoadBalancerBatch(batch) => batch.request(&all),
        Action::NsgBatch(batch) => batch.request(&all).unwrap(),
    }
}

impl Fixture {
    fn new(service: Service) -> Self {
        Self::with_pools("nodeIP", service)
    }

    fn with_pools(pool_type: &str, service: Service) -> Self {
        let config = json!({
            "subscriptionId": "s", "resourceGroup": "g", "location": "eastus", "useManagedIdentityExtension": true,
            "vnetName": "vnet", "subnetName": "nodes", "securityGroupName": "nsg", "loadBalancerBackendPoolConfigurationType": pool_type,
        });
        let config = Config::parse("test", config.to_string().as_bytes(), &|_| None).unwrap().config;
        let settings = Arc::new(Settings::new(&config, "kubernetes"));
        let mut planner = Planner::new(Arc::clone(&settings));
        for reference in settings.load_balancer_refs() {
            planner.observe(load_balancer_read(reference.lb, Presence::Absent));
        }
        let nsg: SecurityGroup = settings.new_resource(settings.nsg().unwrap());
        let subnet = settings.virtual_network.as_ref().unwrap().child("subnets", "nodes");
        let prefixes = json!({"properties": {"addressPrefixes": ["10.0.0.0/16", "fd00::/64"]}});
        planner.observe(Observation::Nsg(Some(Arc::new(nsg))));
        planner.observe(Observation::Subnet(
            subnet,
            Some(serde_json::from_value::<azure_ccm_arm::network::Subnet>(prefixes).unwrap().into()),
        ));
        planner.observe(Observation::PublicIps(settings.public_ip_group.clone(), Some(Listing::Listed)));
        planner.observe(Observation::PrivateLinks(settings.private_link_group.clone(), Some(Listing::Listed)));
        planner.observe(Observation::OtherLoadBalancers(Some(Vec::new())));
        planner.observe(Observation::Zones(vec!["1".into(), "2".into()]));
        let mut node = Node::new(&settings, "node".into(), "uid".into(), NodeFlags::default(), |_| None);
        node.addresses = vec![[10, 0, 0, 4].into()];
        planner.apply_node(node);
        planner.apply_service(Arc::new(service));
        Self { settings, planner }
    }

    /// Plans, and has Azure keep each write as it is sent. Gives the kinds of write, each with the fields that it changes.
    fn step(&mut self) -> Vec<(OperationKind, String)> {
        let plan = self.planner.plan();
        for query in plan.reads.keys() {
            let Query::PublicIp(id) = query else { continue };
            self.planner.observe(Observation::PublicIp(id.clone(), Some(Presence::Absent)));
        }
        let mut writes = Vec::new();
        for operation in &plan.operations {
            writes.push((operation.kind, self.apply(&operation.resource, request(operation))));
        }
        writes.sort();
        writes
    }

    fn apply(&mut self, resource: &Query, request: Request) -> String {
        let azure = self.planner.inputs().azure;
        let (before, after, observation) = match (resource, request) {
            (_, Request::PutPublicIp(body)) => {
                let mut kept = PublicIp::clone(&body);
                kept.properties.address = Some("198.51.100.1".into());
                let observation = Observation::PublicIp(body.id.clone(), Some(Presence::Present(kept.into())));
                (json!(azure.public_ips.get(&body.id)), json!(*body), observation)
            }
            (_, Request::PutNsg(body)) => {
                (json!(**azure.nsg().unwrap().document()), json!(*body), Observation::Nsg(Some(body)))
            }
            (Query::LoadBalancer(lb), Request::PutLoadBalancer { body, .. }) => {
                let observation = load_balancer_read(*lb, Presence::Present(Arc::clone(&body)));
                (json!(**azure.load_balancer(*lb).document()), json!(*body), observation)
            }
            (Query::LoadBalancer(lb), Request::PutPool { body, .. }) => {
                let mut kept = LoadBalancer::clone(azure.load_balancer(*lb).document());
                let before = std::mem::replace(&mut kept.properties.pools[0], (*body).clone());
                (json!(before), json!(*body), load_balancer_read(*lb, Presence::Present(kept.into())))
            }
            (Query::LoadBalancer(lb), Request::DeleteLoadBalancer(_)) => {
                (Value::Null, Value::Null, load_balancer_read(*lb, Presence::Absent))
            }
            (Query::PublicIp(id), Request::DeletePublicIp(_)) => {
                (Value::Null, Value::Null, Observation::PublicIp(id.clone(), Some(Presence::Absent)))
            }
            (_, Request::PutSubnet { id, body }) => {
                (json!(**azure.subnets[&id].as_ref().unwrap()), json!(*body), Observation::Subnet(id, Some(body)))
            }
            (_, Request::PutPrivateLink(body)) => {
                let observation = Observation::PrivateLink(body.id.clone(), Some(Presence::Present(Arc::clone(&body))));
                (json!(azure.private_links.get(&body.id)), json!(*body), observation)
            }
            (Query::PrivateLink(id), Request::DeletePrivateLink(_)) => {
                (Value::Null, Value::Null, Observation::PrivateLink(id.clone(), Some(Presence::Absent)))
            }
            (_, request) => unreachable!("{request:?}"),
        };
        self.planner.observe(observation);
        let prefix = service(&[]).name_prefix();
        let paths: Vec<_> =
            changed_fields(&before, &after).iter().map(|field| field.path.replace(prefix.as_str(), "<web>")).collect();
        paths.join(" ")
    }

    /// The rounds of writes until there are none.
    fn settle(&mut self) -> Vec<Vec<(OperationKind, String)>> {
        for pool in self.settings.load_balancers().map(|id| id.child("backendAddressPools", "kubernetes")) {
            self.planner.observe(Observation::PoolReferences(pool, Some(Vec::new())));
        }
        (0..8).map(|_| self.step()).filter(|writes| !writes.is_empty()).collect()
    }

    fn plan(&self) -> &super::ServicePlan {
        self.planner.service_plan(&UID.into()).unwrap()
    }
}

fn kinds(rounds: &[Vec<(OperationKind, String)>]) -> Vec<Vec<OperationKind>> {
    rounds.iter().map(|writes| writes.iter().map(|(kind, _)| *kind).collect()).collect()
}

fn load_balancer_read(lb: LbId, presence: Presence<LoadBalancer>) -> Observation {
    Observation::LoadBalancer { lb, presence, may_be_unlisted: false }
}

#[test]
fn models() {
    let cases: [(&str, &[(&str, &str)]); 3] = [
        ("public", &[]),
        ("internal_pinned", &[("azure-load-balancer-internal", "true"), ("azure-load-balancer-ipv4", "10.0.1.1")]),
        (
            "restricted_on_nodes",
            &[("azure-allowed-ip-ranges", "203.0.113.0/24"), ("azure-disable-load-balancer-floating-ip", "true")],
        ),
    ];
    for (name, annotations) in cases {
        let mut fixture = Fixture::new(service(annotations));
        fixture.step();
        insta::assert_snapshot!(name, serde_json::to_string_pretty(fixture.plan().model.as_deref().unwrap()).unwrap());
    }
}

#[test]
fn an_open_service_has_its_nsg_entries_written_beside_its_rules_and_a_restricted_one_before() {
    use OperationKind::{CreatePublicIp, WriteClusterPool, WriteLoadBalancer, WriteNsg};
    let open = Fixture::new(service(&[])).settle();
    assert_eq!(kinds(&open), [vec![CreatePublicIp], vec![WriteLoadBalancer, WriteNsg], vec![WriteClusterPool]]);
    let restricted = Fixture::new(service(&[("azure-allowed-ip-ranges", "203.0.113.0/24")])).settle();
    assert_eq!(kinds(&restricted), [[CreatePublicIp], [WriteNsg], [WriteLoadBalancer], [WriteClusterPool]]);
}

#[test]
fn each_change_of_a_served_service_writes_only_its_own_fields() {
    let mut lines = Vec::new();
    for annotation in [
        ("azure-load-balancer-tcp-idle-timeout", "10"),
        ("azure-load-balancer-health-probe-interval", "9"),
        ("azure-dns-label-name", "shop"),
        ("azure-pip-tags", "team=shop"),
        ("azure-allowed-ip-ranges", "203.0.113.0/24"),
        ("azure-disable-load-balancer-floating-ip", "true"),
        ("azure-load-balancer-mode", "any"),
        ("azure-load-balancer-disable-tcp-reset", "true"),
    ] {
        let mut fixture = Fixture::new(service(&[]));
        fixture.settle();
        let published = vec![[198, 51, 100, 1].into()];
        fixture.planner.apply_service(Arc::new(Service { published, ..service(&[annotation]) }));
        lines.push(annotation.0.to_owned());
        lines.extend(fixture.settle().concat().iter().map(|(kind, fields)| format!("    {kind:?}: {fields}")));
        assert_eq!(fixture.plan().pending, [].into());
    }
    insta::assert_snapshot!(lines.join("\n"));
}

#[test]
fn a_public_ip_is_deleted_after_its_frontend_and_its_nsg_entries() {
    use OperationKind::{DeleteLoadBalancer, DeletePublicIp, WriteNsg};
    let mut fixture = Fixture::new(service(&[]));
    fixture.settle();
    fixture.planner.apply_service(Arc::new(Service { stage: Stage::Deleting, ..service(&[]) }));
    assert_eq!(kinds(&fixture.settle()), [vec![DeleteLoadBalancer, WriteNsg], vec![DeletePublicIp]]);
    assert_eq!(fixture.plan().pending, [].into());
}

#[test]
fn a_service_without_its_finalizer_gets_nothing() {
    let mut fixture =
        Fixture::new(Service { stage: Stage::NeedsFinalizer, families: vec![Family::V4], ..service(&[]) });
    assert_eq!(kinds(&fixture.settle()).len(), 0);
    assert_eq!(fixture.plan().pending, [Pending::Finalizer].into());
}

#[test]
fn a_change_of_one_service_plans_only_those_that_share_with_it() {
    let mut fixture = Fixture::new(service(&[]));
    let pinned = [("azure-load-balancer-internal", "true"), ("azure-load-balancer-ipv4", "10.0.1.1")];
    let other = |at: usize, annotations| {
        let uid = format!("{at:08x}-0000-0000-0000-000000000000");
        Service { name: format!("other-{at}"), uid: uid.as_str().into(), ..service(annotations) }
    };
    for at in 0..50 {
        fixture.planner.apply_service(Arc::new(other(at, if at < 2 { &pinned } else { &[] })));
    }
    assert_eq!(fixture.planner.plan().changed.len(), 51);
    fixture.planner.apply_service(Arc::new(Service { client_ip_affinity: true, ..other(7, &[]) }));
    assert_eq!(fixture.planner.plan().changed.len(), 1);
    fixture.planner.apply_service(Arc::new(Service { client_ip_affinity: true, ..other(0, &pinned) }));
    assert_eq!(fixture.planner.plan().changed.len(), 2);
}

#[test]
fn the_nsg_gets_the_rules_that_each_kind_of_restriction_needs() {
    const RANGE: (&str, &str) = ("azure-allowed-ip-ranges", "203.0.113.0/24");
    const DENY: (&str, &str) = ("azure-deny-all-except-load-balancer-source-ranges", "true");
    const ON_NODES: (&str, &str) = ("azure-disable-load-balancer-floating-ip", "true");
    let cases: [(&[_], &[&str]); 6] = [
        (&[], &["Allow Internet 198.51.100.1 80"]),
        (&[("azure-disable-load-balancer-nsg-rule", "true")], &[]),
        (&[RANGE], &["Allow 203.0.113.0/24 198.51.100.1 80"]),
        (&[RANGE, DENY], &["Allow 203.0.113.0/24 198.51.100.1 80", "Deny * 198.51.100.1 *"]),
        (&[ON_NODES], &["Allow Internet 10.0.0.4 30080"]),
        (
            &[RANGE, DENY, ON_NODES],
            &["Allow 203.0.113.0/24 10.0.0.4 30080", "Allow AzureLoadBalancer 10.0.0.4 30080", "Deny * 10.0.0.4 30080"],
        ),
    ];
    for (annotations, expected) in cases {
        let mut fixture = Fixture::new(service(annotations));
        fixture.settle();
        let mut lines = Vec::new();
        for rule in fixture.planner.inputs().azure.nsg().unwrap().rules() {
            let spec = rule.spec(Family::V4).unwrap();
            let [sources, ports] = [sorted_texts(spec.sources.iter()).concat(), sorted_texts(&spec.ports).concat()];
            lines.push(format!("{} {sources} {} {ports}", spec.access, rule.destinations[0]));
        }
        lines.sort();
        assert_eq!(lines, expected, "{annotations:?}");
    }
}

#[test]
fn a_member_leaves_an_ip_based_pool_only_on_evidence() {
    fn second(settings: &Settings, flags: NodeFlags) -> Node {
        let mut node = Node::new(settings, "second".into(), "second-uid".into(), flags, |_| None);
        node.addresses = vec![[10, 0, 0, 5].into()];
        node
    }
    type Change = fn(&mut Fixture);
    let cases: [(&str, Change, bool); 4] = [
        ("its Node is deleted", |fixture| drop(fixture.planner.remove_node("second", true)), false),
        ("its Node is merely not listed", |fixture| drop(fixture.planner.remove_node("second", false)), true),
        (
            "its Node is excluded",
            |fixture| {
                let flags = NodeFlags { is_excluded: true, ..NodeFlags::default() };
                fixture.planner.apply_node(second(&fixture.settings, flags));
            },
            false,
        ),
        (
            "no VM has its address",
            |fixture| {
                fixture.planner.remove_node("second", false);
                fixture.planner.observe(Observation::AddressUse([([10, 0, 0, 5].into(), AddressUse::Vacant)].into()));
            },
            false,
        ),
    ];
    for (case, change, stays) in cases {
        let mut fixture = Fixture::new(service(&[]));
        fixture.planner.apply_node(second(&fixture.settings, NodeFlags::default()));
        fixture.settle();
        change(&mut fixture);
        fixture.settle();
        let pool = &fixture.planner.inputs().azure.load_balancers()[0].pools()[0];
        assert_eq!(ip_members(pool).count(), if stays { 2 } else { 1 }, "{case}");
    }
}

#[test]
fn a_new_version_of_a_load_balancer_plans_only_the_services_that_it_concerns() {
    let mut fixture = Fixture::new(service(&[]));
    for number in 1..=10_u8 {
        let uid = format!("{number:08x}-0000-0000-0000-000000000000");
        let address = format!("10.0.1.{number}");
        let pinned = [("azure-load-balancer-internal", "true"), ("azure-load-balancer-ipv4", &address)];
        fixture.planner.apply_service(Arc::new(Service {
            name: address.clone(),
            uid: uid.as_str().into(),
            ..service(&pinned)
        }));
    }
    fixture.settle();
    let index = &fixture.planner.inputs().azure.load_balancers()[1];
    let lb = index.lb;
    let mut edited = json!(**index.document());
    edited["etag"] = "2".into();
    edited["properties"]["loadBalancingRules"][3]["properties"]["idleTimeoutInMinutes"] = 30.into();
    let edited: LoadBalancer = serde_json::from_value(edited).unwrap();
    fixture.planner.observe(load_balancer_read(lb, Presence::Present(edited.into())));
    let plan = fixture.planner.plan();
    assert_eq!((plan.changed.len(), plan.operations.len()), (1, 1));
}

#[test]
fn a_private_link_service_comes_after_its_frontend_and_its_subnets_policies_and_goes_before_the_frontend() {
    use OperationKind::{DeleteLoadBalancer, DeletePrivateLink, WriteLoadBalancer, WritePrivateLink, WriteSubnet};
    let linked = [
        ("azure-load-balancer-internal", "true"),
        ("azure-load-balancer-ipv4", "10.0.1.1"),
        ("azure-pls-create", "true"),
    ];
    let mut fixture = Fixture::with_pools("nodeIPConfiguration", service(&linked));
    let rounds = fixture.settle();
    assert_eq!(kinds(&rounds), [[WriteLoadBalancer], [WriteSubnet], [WritePrivateLink]]);
    assert_eq!(rounds[1][0].1, "privateLinkServiceNetworkPolicies");

    let cases = [
        (("azure-pls-proxy-protocol", "true"), "enableProxyProtocol"),
        (("azure-pls-fqdns", "shop.example.com"), "fqdns"),
        (("azure-pls-visibility", "*"), "visibility.subscriptions"),
    ];
    let mut annotations = linked.to_vec();
    for (annotation, field) in cases {
        annotations.push(annotation);
        fixture.planner.apply_service(Arc::new(service(&annotations)));
        assert_eq!(fixture.settle(), [[(WritePrivateLink, field.to_owned())]]);
    }
    fixture.planner.apply_service(Arc::new(Service { stage: Stage::Deleting, ..service(&annotations) }));
    assert_eq!(kinds(&fixture.settle()), [[DeletePrivateLink], [DeleteLoadBalancer]]);
}

#[test]
fn a_machine_joins_a_nic_based_pool_and_leaves_it_only_if_it_is_excluded_and_another_stays() {
    let member = NodeFlags::default();
    let excluded = NodeFlags { is_excluded: true, ..member };
    let departing = NodeFlags { is_departing: true, ..member };
    let cases = [
        ([member, member], &["a joins", "b joins"][..]),
        ([member, excluded], &["a joins", "b leaves"]),
        ([member, departing], &["a joins"]),
        ([excluded, excluded], &[]),
    ];
    for (flags, expected) in cases {
        let mut fixture = Fixture::with_pools("nodeIPConfiguration", service(&[]));
        fixture.planner.remove_node("node", true);
        for (name, flags) in ["a", "b"].into_iter().zip(flags) {
            let mut node = Node::new(&fixture.settings, name.into(), name.into(), flags, |_| None);
            let id =
                format!("azure:///subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/virtualMachines/{name}");
            node.machine = Lookup::Found(id.parse().unwrap());
            fixture.planner.apply_node(node);
        }
        fixture.settle();
        let describe = |change: &PoolChange| {
            format!("{} {}", change.target.id().name(), if change.leave.is_empty() { "joins" } else { "leaves" })
        };
        let changes: Vec<_> = fixture.planner.pools().memberships.values().map(describe).collect();
        assert_eq!(changes, expected, "{flags:?}");
    }
}

#[test]
fn orphans_are_pruned_in_the_order_in_which_each_still_shows_whose_the_next_is() {
    use OrphanKind::{Frontend, NsgEntry, Probe, PublicIp, Rule};
    let mut fixture = Fixture::new(service(&[]));
    fixture.settle();
    // Azure gives each part an id.
    let index = &fixture.planner.inputs().azure.load_balancers()[0];
    let lb = index.lb;
    let mut document = json!(**index.document());
    for collection in ["frontendIPConfigurations", "loadBalancingRules", "probes"] {
        let part = &mut document["properties"][collection][0];
        part["id"] = json!(index.id.child(collection, part["name"].as_str().unwrap()));
    }
    let document: LoadBalancer = serde_json::from_value(document).unwrap();
    fixture.planner.observe(load_balancer_read(lb, Presence::Present(document.into())));
    fixture.planner.forget_service(&UID.into());

    let orphans = fixture.planner.prunable();
    let mut stages = Vec::new();
    while let Some(removal) =
        prune::next_stage(&fixture.planner.inputs(), &fixture.planner.prunable(), &[].into()).pop()
    {
        stages.push(removal.orphans.iter().map(|orphan| orphan.kind).collect::<Vec<_>>());
        assert!(stages.len() <= orphans.len());
        fixture.apply(&removal.resource, removal.request);
    }
    assert_eq!(stages, [vec![Rule, Probe], vec![NsgEntry], vec![Frontend], vec![PublicIp]]);
}

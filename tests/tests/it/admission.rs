//! The chart's admission policies, in a real API server, agree with the parser of annotations.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use azure_ccm_arm::network::Family;
use azure_ccm_config::Config;
use azure_ccm_lb::{Port, Service, Settings, Warning, admission_rules, annotation_reference, validate};
use azure_ccm_tests::{
    Cluster,
    objects::{self, SERVICES},
    until,
};
use http::Request;
use serde_json::{Value, json};

use crate::chart::{CHART, helm};

const PREFIX: &str = "service.beta.kubernetes.io/";
const TIMEOUT: &str = "azure-load-balancer-tcp-idle-timeout";
/// Sound values of each form, and near misses of those.
const VALUES: &[&str] = &[
    "",
    "true",
    "False",
    "yes",
    "4",
    "+08",
    "100",
    "101",
    "3",
    "-5",
    "99999999999999999999",
    "web",
    "my_name.(1)",
    "Zoë",
    "a/b",
    "a b",
    "20.1.2.3",
    "20.1.2.256",
    "20.1.2.3, 2603:1030::1",
    ",20.1.2.3 20.1.2.4,",
    "2603:1030::1",
    "::ffff:20.1.2.3",
    "::",
    "20.1.2.0/24",
    "20.1.2.0/33",
    "0.0.0.0/0 ,\u{a0}::/0",
    "20.1.2.0/24,",
    "AzureCloud.westeurope,\nStorage",
    "RoutingPreference=Internet",
    ", a = b ,, c=d\ne,",
    "a=b=c",
    "/subscriptions/s/resourceGroups/g/providers/Microsoft.Network/publicipprefixes/p",
    "/subscriptions/s/resourceGroups/g/providers/Microsoft.Network/loadbalancers/l/frontendipconfigurations/f",
];
const PROBE_VALUES: &[&str] =
    &["", "Tcp", "https", "udp", "0", "1", "2", "+05", "23", "24", "59", "60", "65535", "65536", "Web", "other"];
const HEALTH_CHECK_PORT: u16 = 31_000;
const PADDING: [&str; 6] = ["", "", "", " ", "\n", "\u{2003}\u{b}"];
/// The annotations that decide which others are read.
const CONTEXTS: &[(&str, &str)] = &[
    ("azure-load-balancer-internal", "true"),
    ("azure-pls-create", "true"),
    ("azure-pip-name", "mine"),
    ("azure-disable-load-balancer-nsg-rule", "true"),
];
/// The same, for the annotations of probes.
const PROBE_CONTEXTS: &[(&str, &str)] = &[
    ("azure-load-balancer-internal", "true"),
    ("azure-load-balancer-enable-high-availability-ports", "true"),
    ("azure-pls-create", "true"),
    ("azure-pls-proxy-protocol", "true"),
    ("port_80_no_lb_rule", "true"),
    ("port_80_no_probe_rule", "true"),
    ("port_80_health-probe_port", "8080"),
    ("port_80_health-probe_interval", "5"),
    ("azure-load-balancer-health-probe-interval", "20"),
    ("azure-load-balancer-health-probe-num-of-probe", "3"),
    ("port_31000_health-probe_num-of-probe", "2"),
];

/// A Service, to be shown to both the API server and the parser.
#[derive(Debug)]
struct Case<'a> {
    annotations: Vec<(&'a str, &'a str)>,
    families: &'a [Family],
    is_local: bool,
    /// Port 80 is always there.
    has_port_443_first: bool,
}

/// What the API server says to a Service.
#[derive(Debug)]
struct Answer {
    is_denied: bool,
    warnings: Vec<String>,
}

async fn try_creating(cluster: &Cluster, service: &Value) -> Result<Answer> {
    let client = cluster.api.typed::<k8s_openapi::api::core::v1::Service>().into_client();
    let request = Request::post(format!("{SERVICES}?dryRun=All")).header("content-type", "application/json");
    let response = client.send(request.body(serde_json::to_vec(service)?.into())?).await?;
    let warnings = response.headers().get_all("warning").iter();
    let warnings = warnings.map(|warning| String::from_utf8_lossy(warning.as_bytes()).into_owned());
    let warnings = warnings.filter(|warning| warning.contains("ValidatingAdmissionPolicy")).collect();
    let is_denied = !response.status().is_success();
    let body = String::from_utf8(response.into_body().collect_bytes().await?.into())?;
    // The API server has its own check of this one annotation.
    let is_built_in = body.contains("metadata.annotations[service.beta.kubernetes.io/load-balancer-source-ranges]");
    assert!(!is_denied || is_built_in || body.contains("ValidatingAdmissionPolicy"), "{body}");
    Ok(Answer { is_denied: is_denied && !is_built_in, warnings })
}

#[tokio::test]
async fn mistakes_are_warned_of_or_denied_and_old_values_are_let_be() -> Result<()> {
    let cluster = Cluster::start().await?;
    let mistaken = objects::service("new", &[(TIMEOUT, "3"), ("azure-dns-lable-name", "web")]);
    helm(&cluster, &format!("install azure-ccm {CHART}"))?;
    until("both policies warn", async || Ok(try_creating(&cluster, &mistaken).await?.warnings.len() == 2)).await?;
    let answer = try_creating(&cluster, &mistaken).await?;
    let warnings = answer.warnings.concat();
    assert!(
        !answer.is_denied && warnings.contains("from 4 to 100") && warnings.contains("lable-name is"),
        "{warnings}"
    );
    cluster.api.create(SERVICES, &objects::service("old", &[(TIMEOUT, "3")])).await?;

    helm(&cluster, &format!("upgrade azure-ccm {CHART} --set admissionPolicy.deny=true"))?;
    until("the policy denies", async || Ok(try_creating(&cluster, &mistaken).await?.is_denied)).await?;
    let annotate = async |key: &str, value: &str| {
        let patch = json!({"metadata": {"annotations": {format!("{PREFIX}{key}"): value}}});
        cluster.api.patch(&format!("{SERVICES}/old"), patch).await
    };
    annotate("azure-dns-lable-name", "web").await?;
    assert!(annotate(TIMEOUT, "2").await.is_err());
    assert!(annotate("port_80_no_lb_rule", "yes").await.is_err());
    assert!(annotate("azure-load-balancer-gateway", "firewall").await.is_err());
    let mut local = objects::service("local", &[("azure-load-balancer-health-probe-interval", "1")]);
    local["spec"]["externalTrafficPolicy"] = json!("Local");
    assert!(try_creating(&cluster, &local).await?.is_denied);
    let mut classed = mistaken;
    classed["spec"]["loadBalancerClass"] = json!("example.com/other");
    assert!(!try_creating(&cluster, &classed).await?.is_denied);
    Ok(())
}

/// Installs the chart with these further values, and gives the settings that the cluster's config makes.
async fn install_denying_policy(cluster: &Cluster, values: &str) -> Result<Settings> {
    helm(cluster, &format!("install azure-ccm {CHART} --set admissionPolicy.deny=true {values}"))?;
    let mistaken = objects::service("new", &[(TIMEOUT, "3")]);
    until("the policy denies", async || Ok(try_creating(cluster, &mistaken).await?.is_denied)).await?;
    let config = Config::parse("test", cluster.config.to_string().as_bytes(), &|_| None)?.config;
    Ok(Settings::new(&config, "kubernetes"))
}

/// Asserts that the policies do not object to what the parser accepts, and gives whether they deny the Service.
async fn is_rightly_denied(cluster: &Cluster, settings: &Settings, case: &Case<'_>) -> Result<bool> {
    let answer = try_creating(cluster, &case.object()).await?;
    let is_mistyped_range = |warning: &Warning| matches!(warning, Warning::InvalidAllowedRange(_));
    let is_accepted = validate(settings, case.parsed()).is_ok_and(|warnings| !warnings.iter().any(is_mistyped_range));
    assert!(answer.warnings.is_empty() && !(is_accepted && answer.is_denied), "{case:?}: {answer:?}");
    Ok(answer.is_denied)
}

fn padded(random: &mut fastrand::Rng, value: &str) -> String {
    [*random.choice(&PADDING).unwrap(), value, *random.choice(&PADDING).unwrap()].concat()
}

#[tokio::test]
async fn nothing_that_the_parser_accepts_is_objected_to() -> Result<()> {
    let cluster = Cluster::start().await?;
    let settings = install_denying_policy(&cluster, "--set admissionPolicy.clusterServiceProbes=true").await?;
    let mut random = fastrand::Rng::with_seed(1);
    let mut denials = BTreeMap::new();
    for row in annotation_reference() {
        let key = row.key.replace("<port>", "80");
        for value in VALUES {
            let value = padded(&mut random, value);
            let mut annotations: Vec<_> = CONTEXTS.iter().copied().filter(|_| random.u8(..3) == 0).collect();
            annotations.push((&key, &value));
            let families = random.choice([&[Family::V4][..], &[Family::V6], &[Family::V4, Family::V6]]).unwrap();
            let case = Case { annotations, families, is_local: false, has_port_443_first: false };
            *denials.entry(row.key).or_insert(0) += usize::from(is_rightly_denied(&cluster, &settings, &case).await?);
        }
    }

    // A policy whose expressions fail to run would pass the test above.
    for validation in objects::items(&json!(admission_rules())["values"]) {
        let key = objects::text(&validation["message"]).split(' ').next().unwrap().strip_prefix(PREFIX).unwrap();
        assert!(denials[key] > 0 || key == "load-balancer-source-ranges", "no value of {key} was denied");
    }
    Ok(())
}

#[tokio::test]
async fn no_value_that_has_not_changed_is_objected_to() -> Result<()> {
    let cluster = Cluster::start().await?;
    let mut random = fastrand::Rng::with_seed(1);
    let keys = annotation_reference().iter().map(|row| row.key.replace("<port>", "80"));
    // The API server has its own check of this one.
    let keys: Vec<_> = keys.filter(|key| key != "load-balancer-source-ranges").collect();
    let mut stored = Vec::new();
    for number in 0..100 {
        let mut annotations: Vec<_> = CONTEXTS.iter().copied().filter(|_| random.u8(..3) == 0).collect();
        for _ in 0..5 {
            let values = if random.bool() { VALUES } else { PROBE_VALUES };
            annotations.push((random.choice(&keys).unwrap(), random.choice(values).unwrap()));
        }
        annotations.extend(PROBE_CONTEXTS.iter().copied().filter(|_| random.u8(..3) == 0));
        let mut service = objects::service(&format!("old-{number}"), &annotations);
        service["metadata"]["finalizers"] = json!(["example.com/kept"]);
        cluster.api.create(SERVICES, &service).await?;
        stored.push(service);
    }
    install_denying_policy(&cluster, "--set admissionPolicy.clusterServiceProbes=true").await?;
    let mut denied_if_new = 0;
    for mut service in stored {
        let path = format!("{SERVICES}/{}", objects::text(&service["metadata"]["name"]));
        let unrelated = json!({"metadata": {"finalizers": null, "annotations": {"team": "shop"}}});
        cluster.api.patch(&path, unrelated).await?;
        service["metadata"]["name"] = json!("new");
        denied_if_new += usize::from(try_creating(&cluster, &service).await?.is_denied);
    }
    assert!(denied_if_new > 50, "{denied_if_new}");
    Ok(())
}

#[tokio::test]
async fn the_values_for_probes_are_denied_exactly_where_the_parser_reads_and_refuses_them() -> Result<()> {
    for (mode, values) in [("shared", ""), ("servicenodeport", "--set admissionPolicy.clusterServiceProbes=true")] {
        let mut cluster = Cluster::start().await?;
        cluster.config["clusterServiceLoadBalancerHealthProbeMode"] = json!(mode);
        let settings = install_denying_policy(&cluster, values).await?;
        let mut random = fastrand::Rng::with_seed(1);
        let rows: Vec<_> = annotation_reference().iter().filter(|row| row.key.contains("health-probe")).collect();
        let mut slow_probes = 0;
        for _ in 0..300 {
            let port = random.choice([80, 80, 443, HEALTH_CHECK_PORT]).unwrap();
            let key = random.choice(&rows).unwrap().key.replace("<port>", &port.to_string());
            let value = random.choice(PROBE_VALUES).unwrap();
            let value = padded(&mut random, value);
            let mut annotations: Vec<_> = PROBE_CONTEXTS.iter().copied().filter(|_| random.u8(..3) == 0).collect();
            annotations.push((&key, &value));
            let case = Case {
                annotations,
                families: &[Family::V4],
                is_local: random.bool(),
                has_port_443_first: random.bool(),
            };

            let is_denied = is_rightly_denied(&cluster, &settings, &case).await?;
            let refusal = validate(&settings, case.parsed()).err().map(|failure| failure.message).unwrap_or_default();
            let is_too_slow = refusal.contains("takes 120 s or more");
            slow_probes += usize::from(is_too_slow);
            let is_refused = is_too_slow || refusal.contains(&key);
            assert!(is_denied || !is_refused, "{mode}: {case:?}");
        }
        assert!(slow_probes > 0, "{mode}");
    }
    Ok(())
}

impl Case<'_> {
    fn ports(&self) -> &'static [(&'static str, u16)] {
        if self.has_port_443_first { &[("tls", 443), ("web", 80)] } else { &[("web", 80)] }
    }

    fn object(&self) -> Value {
        let mut object = objects::service("new", &self.annotations);
        let spec = &mut object["spec"];
        spec["ports"] = self.ports().iter().map(|(name, port)| json!({"name": name, "port": port})).collect();
        spec["ipFamilies"] = self.families.iter().map(ToString::to_string).collect();
        spec["ipFamilyPolicy"] = json!(if self.families.len() > 1 { "RequireDualStack" } else { "SingleStack" });
        if self.is_local {
            spec["externalTrafficPolicy"] = json!("Local");
            spec["healthCheckNodePort"] = json!(HEALTH_CHECK_PORT);
        }
        object
    }

    fn parsed(&self) -> Arc<Service> {
        let mut service = Service::default();
        service.uid = "01234567-89ab-cdef-0123-456789abcdef".into();
        for (name, number) in self.ports() {
            let mut port = Port::default();
            port.name = (*name).into();
            port.port = *number;
            port.node_port = Some(30_000 + number);
            service.ports.push(port);
        }
        service.families = self.families.into();
        service.health_check_port = self.is_local.then_some(HEALTH_CHECK_PORT);
        service.annotations =
            self.annotations.iter().map(|(key, value)| (format!("{PREFIX}{key}"), (*value).into())).collect();
        Arc::new(service)
    }
}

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
];
const PADDING: [&str; 6] = ["", "", "", " ", "\n", "\u{2003}\u{b}"];
/// The annotations that decide which others are read.
const CONTEXTS: [(&str, &str); 4] = [
    ("azure-load-balancer-internal", "true"),
    ("azure-pls-create", "true"),
    ("azure-pip-name", "mine"),
    ("azure-disable-load-balancer-nsg-rule", "true"),
];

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
    let mut classed = mistaken;
    classed["spec"]["loadBalancerClass"] = json!("example.com/other");
    assert!(!try_creating(&cluster, &classed).await?.is_denied);
    Ok(())
}

#[tokio::test]
async fn nothing_that_the_parser_accepts_is_objected_to() -> Result<()> {
    let cluster = Cluster::start().await?;
    helm(&cluster, &format!("install azure-ccm {CHART} --set admissionPolicy.deny=true"))?;
    let mistaken = objects::service("new", &[(TIMEOUT, "3")]);
    until("the policy denies", async || Ok(try_creating(&cluster, &mistaken).await?.is_denied)).await?;
    let config = Config::parse("test", cluster.config.to_string().as_bytes(), &|_| None)?.config;
    let settings = Settings::new(&config, "kubernetes");

    let mut random = fastrand::Rng::with_seed(1);
    let mut denials = BTreeMap::new();
    for row in annotation_reference() {
        let key = row.key.replace("<port>", "80");
        for value in VALUES {
            let value = [*random.choice(&PADDING).unwrap(), value, *random.choice(&PADDING).unwrap()].concat();
            let mut annotations: Vec<_> = CONTEXTS.into_iter().filter(|_| random.u8(..3) == 0).collect();
            annotations.push((&key, &value));
            let families = random.choice([&[Family::V4][..], &[Family::V6], &[Family::V4, Family::V6]]).unwrap();

            let mut object = objects::service("new", &annotations);
            object["spec"]["ipFamilies"] = families.iter().map(ToString::to_string).collect();
            object["spec"]["ipFamilyPolicy"] =
                json!(if families.len() > 1 { "RequireDualStack" } else { "SingleStack" });
            let answer = try_creating(&cluster, &object).await?;
            let is_mistyped_range = |warning: &Warning| matches!(warning, Warning::InvalidAllowedRange(_));
            let verdict = validate(&settings, parsed_service(&annotations, families));
            let is_accepted = verdict.is_ok_and(|warnings| !warnings.iter().any(is_mistyped_range));
            assert!(answer.warnings.is_empty() && !(is_accepted && answer.is_denied), "{object}: {answer:?}");
            *denials.entry(row.key).or_insert(0) += usize::from(answer.is_denied);
        }
    }

    // A policy whose expressions fail to run would pass the test above.
    for validation in objects::items(&json!(admission_rules())["values"]) {
        let key = objects::text(&validation["message"]).split(' ').next().unwrap().strip_prefix(PREFIX).unwrap();
        assert!(denials[key] > 0 || key == "load-balancer-source-ranges", "no value of {key} was denied");
    }
    Ok(())
}

fn parsed_service(annotations: &[(&str, &str)], families: &[Family]) -> Arc<Service> {
    let mut port = Port::default();
    port.port = 80;
    port.node_port = Some(30080);
    let mut service = Service::default();
    service.uid = "01234567-89ab-cdef-0123-456789abcdef".into();
    service.ports = vec![port];
    service.families = families.into();
    service.annotations = annotations.iter().map(|(key, value)| (format!("{PREFIX}{key}"), (*value).into())).collect();
    Arc::new(service)
}

//! What the kubelet is told, in process and on a paused clock. The simulator is the only transport, so no host is reached.

use std::time::Duration;

use azure_ccm_acr_credential_provider::{
    Error, Provider, challenge::ChallengeError, kubelet::Request, mirror::Mirrors,
};
use azure_ccm_arm::Transport;
use azure_ccm_arm_sim::{Sim, URL};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{can_pull, request};

const REGISTRY: &str = "shop.azurecr.io";
const IMAGE: &str = "shop.azurecr.io/web";
const MIRRORS: &str = "mcr.microsoft.com:shop.azurecr.io,quay.io/team:shop.azurecr.io,ghcr.io:shop.azurecr.io,ghcr.io/team:team.azurecr.io";

fn managed_identity() -> Value {
    json!({"tenantId": "tenant", "useManagedIdentityExtension": true, "userAssignedIdentityID": "node"})
}

fn client_secret() -> Value {
    json!({"tenantId": "tenant", "aadClientId": "app", "aadClientSecret": "node-secret"})
}

fn request_with_token(image: &str) -> Value {
    let mut request = request(image);
    request["serviceAccountToken"] = json!("pod-token");
    request["serviceAccountAnnotations"] =
        json!({"kubernetes.azure.com/acr-client-id": "pod", "kubernetes.azure.com/acr-tenant-id": "pod-tenant"});
    request
}

fn sim() -> Sim {
    let sim = Sim::new();
    sim.add_registry(REGISTRY, |_| {});
    sim
}

async fn ask(sim: &Sim, config: &Value, request: &Value) -> Result<Value, Error> {
    // The kubelet's environment must not replace the config's keys.
    let environment = |name: &str| name.starts_with("AZURE_CLIENT").then(|| "from-the-environment".to_owned());
    let (mirrors, _) = Mirrors::parse(MIRRORS);
    let transport = Transport::from_service(sim.clone());
    let provider = Provider::new("azure.json", config.to_string().as_bytes(), &environment, URL, mirrors, transport)?;
    let response = provider.answer(&Request::parse(request.to_string().as_bytes())?).await?;
    Ok(serde_json::from_str(&response.to_json()).unwrap())
}

#[tokio::test(start_paused = true)]
async fn a_managed_identity_gets_a_refresh_token() {
    let sim = sim();
    sim.add_registry(REGISTRY, |registry| registry.allowed_clients = Some(vec!["node".into()]));
    let answer = ask(&sim, &managed_identity(), &request(IMAGE)).await.unwrap();
    let expected = json!({
        "apiVersion": "credentialprovider.kubelet.k8s.io/v1",
        "kind": "CredentialProviderResponse",
        "cacheKeyType": "Registry",
        "cacheDuration": "1h0m0s",
        "auth": {
            "*.azurecr.*": {"username": "", "password": ""},
            REGISTRY: {"username": "00000000-0000-0000-0000-000000000000", "password": sim.exchanges()[0].refresh_token},
        },
    });
    assert_eq!(answer, expected);
    assert_eq!(sim.exchanges()[0].fields["tenant"], "tenant");
}

#[tokio::test(start_paused = true)]
async fn keys_that_only_the_controller_manager_uses_do_not_matter() {
    let sim = sim();
    let mut config = managed_identity();
    config["serviceGatewayEnabled"] = json!(true);
    config["vmType"] = json!("unheard-of");
    config["useFederatedWorkloadIdentityExtension"] = json!(true);
    config["aadFederatedTokenFile"] = json!("/only/in/the/pod");
    assert!(can_pull(&sim, REGISTRY, &ask(&sim, &config, &request(IMAGE)).await.unwrap(), REGISTRY));
}

#[tokio::test(start_paused = true)]
async fn a_client_secret_is_handed_over_without_any_request() {
    let sim = sim();
    let login = json!({"username": "app", "password": "node-secret"});
    let answer = ask(&sim, &client_secret(), &request(IMAGE)).await.unwrap();
    let expected = json!({
        "*.azurecr.*": {"username": "", "password": ""},
        "*.azurecr.cn": login, "*.azurecr.de": login, "*.azurecr.io": login, "*.azurecr.us": login,
    });
    assert_eq!(answer["auth"], expected);

    let regional = "shop.westus.geo.azurecr.io";
    let answer = ask(&sim, &client_secret(), &request(&format!("{regional}/web"))).await.unwrap();
    assert_eq!(answer["auth"][regional], login);
    assert!(sim.sign_ins().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_client_secret_without_its_client_id_is_an_error() {
    let error = ask(&sim(), &json!({"aadClientSecret": "node-secret"}), &request(IMAGE)).await.unwrap_err();
    assert!(error.to_string().contains("aadClientId"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_config_without_a_credential_allows_only_anonymous_pulls() {
    let answer = ask(&sim(), &json!({"tenantId": "tenant"}), &request(IMAGE)).await.unwrap();
    assert_eq!(answer["auth"], json!({"*.azurecr.*": {"username": "", "password": ""}}));
}

#[tokio::test(start_paused = true)]
async fn a_pods_token_is_used_in_place_of_any_identity_of_the_node() {
    for config in [managed_identity(), client_secret()] {
        let sim = sim();
        sim.configure(|knobs| knobs.accepted_credentials = Some(vec!["pod-token".into()]));
        sim.add_registry(REGISTRY, |registry| registry.allowed_clients = Some(vec!["pod".into()]));
        let answer = ask(&sim, &config, &request_with_token(IMAGE)).await.unwrap();
        assert!(can_pull(&sim, REGISTRY, &answer, REGISTRY));
        assert!(!answer.to_string().contains("node-secret"));
        assert_eq!(sim.sign_ins()[0].path, "/pod-tenant/oauth2/v2.0/token");
        assert_eq!(sim.exchanges()[0].fields["tenant"], "pod-tenant");
    }
}

#[tokio::test(start_paused = true)]
async fn a_pods_token_without_its_annotations_is_an_error() {
    let sim = sim();
    let mut request = request_with_token(IMAGE);
    request["serviceAccountAnnotations"]["kubernetes.azure.com/acr-tenant-id"] = json!("");
    let error = ask(&sim, &managed_identity(), &request).await.unwrap_err();
    assert!(matches!(error, Error::MissingAnnotation("kubernetes.azure.com/acr-tenant-id")));
    assert!(sim.sign_ins().is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_image_from_elsewhere_gets_no_credentials() {
    let images = [
        "nginx",
        "docker.io/library/nginx",
        "notazurecr.io/web",
        "shop.notazurecr.io/web",
        "shop.azurecr.io.example/web",
        "registry.example/shop.azurecr.io/web",
        "shop.azurecr.io@registry.example/web",
        "mcr.microsoft.com.example/web",
        "quay.io/teammate/web",
    ];
    for config in [managed_identity(), client_secret()] {
        let sim = sim();
        for image in images {
            let answer = ask(&sim, &config, &request(image)).await.unwrap();
            assert_eq!(answer["cacheDuration"], "0s", "{image}");
            assert!(answer.get("auth").is_none(), "{image}");
        }
        assert!(sim.sign_ins().is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_mirrored_image_gets_a_refresh_token_of_the_nodes_identity_under_both_names() {
    for (config, client) in [(managed_identity(), "node"), (client_secret(), "app")] {
        let sim = sim();
        sim.add_registry(REGISTRY, |registry| registry.allowed_clients = Some(vec![client.into()]));
        let answer = ask(&sim, &config, &request_with_token("mcr.microsoft.com/pause")).await.unwrap();
        assert!(can_pull(&sim, REGISTRY, &answer, "mcr.microsoft.com"));
        assert!(can_pull(&sim, REGISTRY, &answer, REGISTRY));
        assert!(!answer.to_string().contains("node-secret"));
    }
}

#[tokio::test(start_paused = true)]
async fn the_answer_for_a_mirror_of_one_path_is_not_cached_for_the_whole_host() {
    let sim = sim();
    let answer = ask(&sim, &managed_identity(), &request("quay.io/team/web")).await.unwrap();
    assert!(can_pull(&sim, REGISTRY, &answer, "quay.io/team"));
    assert_eq!(answer["cacheKeyType"], "Image");
}

#[tokio::test(start_paused = true)]
async fn no_token_is_fetched_for_a_realm_elsewhere() {
    let sim = sim();
    sim.add_registry("other.azurecr.io", |_| {});
    sim.add_registry(REGISTRY, |registry| registry.realm = Some("https://other.azurecr.io/oauth2/token".into()));
    let error = ask(&sim, &managed_identity(), &request(IMAGE)).await.unwrap_err();
    assert!(matches!(error, Error::Challenge { cause: ChallengeError::ForeignRealm, .. }));
    assert!(sim.sign_ins().is_empty());
    assert!(sim.exchanges().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_regional_endpoint_may_name_itself_or_its_global_endpoint() {
    let regional = "shop.westus.geo.azurecr.io";
    for realm_host in [regional, REGISTRY] {
        let sim = sim();
        sim.add_registry(regional, |registry| registry.realm = Some(format!("https://{realm_host}/oauth2/token")));
        let answer = ask(&sim, &managed_identity(), &request(&format!("{regional}/web"))).await.unwrap();
        assert!(can_pull(&sim, regional, &answer, regional));
        assert_eq!(sim.exchanges()[0].host, realm_host);
    }
}

#[tokio::test(start_paused = true)]
async fn an_empty_refresh_token_is_an_error() {
    let sim = sim();
    sim.add_registry(REGISTRY, |registry| registry.gives_empty_token = true);
    assert!(matches!(ask(&sim, &managed_identity(), &request(IMAGE)).await, Err(Error::NoRefreshToken(_))));
}

#[tokio::test(start_paused = true)]
async fn refusals_give_their_reason_without_the_token_that_they_repeat() {
    let sim = sim();
    sim.add_registry(REGISTRY, |registry| registry.allowed_clients = Some(Vec::new()));
    let message = ask(&sim, &managed_identity(), &request(IMAGE)).await.unwrap_err().to_string();
    assert!(message.contains("401") && message.contains("The token [redacted] is not accepted"), "{message}");
    assert_eq!(sim.exchanges().len(), 1);

    sim.configure(|knobs| knobs.accepted_credentials = Some(Vec::new()));
    let message = ask(&sim, &managed_identity(), &request_with_token(IMAGE)).await.unwrap_err().to_string();
    assert!(message.contains("AADSTS7000215") && !message.contains("pod-token"), "{message}");
}

#[tokio::test(start_paused = true)]
async fn a_short_outage_is_outlasted_and_a_long_one_is_reported() {
    let sim = sim();
    sim.add_registry(REGISTRY, |registry| registry.outages = 2);
    assert!(can_pull(&sim, REGISTRY, &ask(&sim, &managed_identity(), &request(IMAGE)).await.unwrap(), REGISTRY));

    sim.add_registry(REGISTRY, |registry| registry.outages = usize::MAX);
    let error = ask(&sim, &managed_identity(), &request(IMAGE)).await.unwrap_err();
    assert!(matches!(error, Error::Status { status, .. } if status == 503));
}

#[tokio::test(start_paused = true)]
async fn however_slow_azure_is_the_answer_comes_within_the_kubelets_minute() {
    // At 14 s no single request times out, but the five that are needed take more than a minute.
    for seconds_per_call in [5, 14, 3600] {
        let sim = sim();
        // Outside a subscription, the simulator answers after half its latency.
        sim.configure(|knobs| knobs.latency = Duration::from_secs(2 * seconds_per_call));
        sim.add_registry(REGISTRY, |registry| registry.outages = 2);
        let started = Instant::now();
        let outcome = ask(&sim, &managed_identity(), &request(IMAGE)).await;
        assert_eq!(outcome.is_ok(), seconds_per_call == 5);
        assert!(started.elapsed() < Duration::from_secs(55));
    }
}

#[tokio::test(start_paused = true)]
async fn an_answer_is_not_cached_for_a_whole_host_of_which_a_path_has_another_mirror() {
    let sim = sim();
    for (image, cache_key) in [("ghcr.io/other/web", "Image"), ("mcr.microsoft.com/pause", "Registry")] {
        assert_eq!(ask(&sim, &managed_identity(), &request(image)).await.unwrap()["cacheKeyType"], cache_key);
    }
}

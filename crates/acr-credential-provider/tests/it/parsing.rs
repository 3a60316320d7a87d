//! The kubelet's request, image names, mirrors and challenges.

use azure_ccm_acr_credential_provider::{
    challenge::{Challenge, ChallengeError},
    image::RegistryHost,
    kubelet::{MAX_REQUEST_SIZE, Request, RequestError},
    mirror::Mirrors,
};
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::json;
use url::Url;

use crate::request;

fn is_acr(image: &str, cloud_domain: Option<&str>) -> bool {
    RegistryHost::of_image(image).is_some_and(|host| host.is_acr(cloud_domain))
}

fn challenge(header: &str) -> Result<Challenge, ChallengeError> {
    Challenge::parse(header, &RegistryHost::of_image("shop.azurecr.io").unwrap())
}

#[test]
fn a_bad_request_is_refused_without_being_quoted() {
    let with = |key: &str, value| {
        let mut request = request("shop.azurecr.io/web");
        request[key] = value;
        Request::parse(request.to_string().as_bytes())
    };
    assert_eq!(
        with("apiVersion", json!("credentialprovider.kubelet.k8s.io/v1beta1")).unwrap_err(),
        RequestError::ApiVersion
    );
    assert_eq!(with("kind", json!("Pod")).unwrap_err(), RequestError::Kind);
    assert_eq!(with("image", json!("")).unwrap_err(), RequestError::NoImage);
    assert_eq!(with("image", json!("a".repeat(MAX_REQUEST_SIZE))).unwrap_err(), RequestError::TooLarge);
    assert!(matches!(Request::parse(b""), Err(RequestError::Malformed { .. })));
    assert!(!with("serviceAccountAnnotations", json!("pod-token")).unwrap_err().to_string().contains("pod-token"));

    assert!(!format!("{:?}", with("serviceAccountToken", json!("pod-token")).unwrap()).contains("pod-token"));
    assert!(with("serviceAccountToken", json!("")).unwrap().service_account.is_none());
    assert!(with("aLaterField", json!(1)).is_ok());
}

#[test]
fn hosts_are_matched_on_whole_labels() {
    for image in [
        "shop.azurecr.io/web:1",
        "Shop.AzureCR.io/web",
        "shop.azurecr.cn/a/b@sha256:00",
        "shop-a1b2c3.azurecr.io/web",
        "shop.westus.geo.azurecr.io/web",
        "shop.azurecr.us:443/web",
    ] {
        assert!(is_acr(image, None), "{image}");
    }
    for image in ["azurecr.io/web", ".azurecr.io/web", "*.azurecr.io/web", "a#.azurecr.io/web", "shop.azurecr.io:x/web"]
    {
        assert!(!is_acr(image, None), "{image}");
    }
    for domain in ["azsacr.stack.example", ".azsacr.stack.example"] {
        assert!(is_acr("shop.azsacr.stack.example/web", Some(domain)));
        assert!(!is_acr("shop.notazsacr.stack.example/web", Some(domain)));
    }
    assert!(!is_acr("registry.example/web", Some("")));
}

#[test]
fn the_longest_mirror_wins_and_malformed_pairs_are_skipped() {
    let (mirrors, malformed) =
        Mirrors::parse("quay.io:all.azurecr.io, quay.io/team/ : team.azurecr.io,,a.example:5000:b.azurecr.io,lonely");
    assert_eq!(malformed, ["a.example:5000:b.azurecr.io", "lonely"]);
    let target = |image| mirrors.find(image).map(|mirror| mirror.target.name());
    assert_eq!(target("quay.io/team/web"), Some("team.azurecr.io"));
    assert_eq!(target("quay.io/team:1"), Some("team.azurecr.io"));
    assert_eq!(target("quay.io/teammate/web"), Some("all.azurecr.io"));
    assert_eq!(target("quay.io:5000/web"), None);
}

#[test]
fn a_challenge_is_followed_only_to_the_registry_itself() {
    let with_realm = |realm: &str| challenge(&format!(r#"Bearer realm="{realm}",service="shop.azurecr.io""#));
    for realm in ["https://shop.azurecr.io/oauth2/token", "https://SHOP.azurecr.io:443/other?query"] {
        assert_eq!(with_realm(realm).unwrap().exchange_url.as_str(), "https://shop.azurecr.io/oauth2/exchange");
    }
    for realm in [
        "http://shop.azurecr.io/oauth2/token",
        "https://shop.azurecr.io:8443/oauth2/token",
        "https://shop.azurecr.io.example/oauth2/token",
        "https://shop.azurecr.io@registry.example/oauth2/token",
        "https://user@shop.azurecr.io/oauth2/token",
        "/oauth2/token",
    ] {
        assert_eq!(with_realm(realm), Err(ChallengeError::ForeignRealm), "{realm}");
    }
}

#[test]
fn an_ambiguous_or_incomplete_challenge_is_refused() {
    let realm = r#"realm="https://shop.azurecr.io/""#;
    assert!(challenge(&format!("Basic realm=x, bearer Service=s, {realm}")).is_ok());
    assert_eq!(challenge(""), Err(ChallengeError::NoBearerChallenge));
    assert_eq!(challenge(&format!("Bearer {realm}, Bearer {realm}")), Err(ChallengeError::NoBearerChallenge));
    assert_eq!(challenge(&format!("Bearer {realm}")), Err(ChallengeError::Parameter("service")));
    assert_eq!(challenge(&format!("Bearer {realm},{realm},service=s")), Err(ChallengeError::Parameter("realm")));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// A URL parser and ours must never disagree about which host gets the token.
    #[test]
    fn a_host_that_counts_as_acr_is_below_its_domain_in_a_url_too(
        image in r"[aZ0.:@/#?\\%-]{0,4}a?\.?azurecr\.io[a0.:@/#?\\-]{0,3}",
    ) {
        if let Some(host) = RegistryHost::of_image(&image).filter(|host| host.is_acr(None)) {
            let url = Url::parse(&format!("https://{host}/v2/")).unwrap();
            prop_assert_eq!(url.domain(), Some(host.name()));
            prop_assert!(host.name().ends_with(".azurecr.io"));
        }
    }
}

//! Finding and signing in to an Azure Stack Hub.

use azure_ccm_arm::{
    ApiProfile, Call, Client, ClientCredential, Cloud, Credential, EnvironmentFile, Principal, Priority, ResourceId,
    Result, Settings, Transport,
};
use azure_ccm_arm_sim::{Knobs, Sim, URL, network_id};
use serde_json::{Value, json};

fn stack() -> Sim {
    let sim = Sim::new();
    sim.configure(Knobs::use_azure_stack);
    sim
}

fn cloud_of(file: &Value, configured_url: Option<&str>) -> Result<Cloud> {
    EnvironmentFile::parse(file.to_string().as_bytes())?.into_cloud(configured_url, Some("AzureStackCloud"))
}

async fn read_nsg(sim: &Sim, cloud: Cloud, tenant: &str, profile: ApiProfile) -> Result<Value> {
    let principal = Principal {
        tenant: tenant.into(),
        client_id: "app".into(),
        credential: ClientCredential::Secret("secret".into()),
        authority: None,
    };
    let mut settings = Settings::new(cloud, Credential::Application(principal), Transport::from_service(sim.clone()));
    settings.profile = profile;
    let nsg: ResourceId = network_id("networkSecurityGroups", "nsg").parse().unwrap();
    Client::new(settings).get(&nsg, &Call::new(Priority::Normal)).await
}

#[tokio::test(start_paused = true)]
async fn a_stamp_describes_itself_and_takes_only_its_own_api_versions() {
    let sim = stack();
    let cloud = Cloud::Described { url: URL.into(), name: Some("AzureStackCloud".into()) };
    assert_eq!(read_nsg(&sim, cloud.clone(), "a-guid", ApiProfile::Stack).await.unwrap()["name"], "nsg");
    let error = read_nsg(&sim, cloud, "a-guid", ApiProfile::Current).await.unwrap_err();
    assert!(error.to_string().contains("InvalidApiVersionParameter"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn what_an_environment_file_lacks_comes_from_the_stamps_description() {
    let cases = [
        (json!({}), Some(URL)),
        (json!({"resourceManagerEndpoint": URL, "tokenAudience": ""}), None),
        // AKS engine cuts `/adfs` from the login endpoint, and makes it the tenant.
        (json!({"resourceManagerEndpoint": URL, "activeDirectoryEndpoint": URL, "name": "AzureStackCloud"}), None),
    ];
    for (file, configured_url) in cases {
        let outcome = read_nsg(&stack(), cloud_of(&file, configured_url).unwrap(), "adfs", ApiProfile::Stack).await;
        assert!(outcome.is_ok(), "{file}: {outcome:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_environment_file_overrides_the_stamps_description() {
    let sim = stack();
    let cloud = cloud_of(&json!({"tokenAudience": "https://other.invalid"}), Some(URL)).unwrap();
    assert!(read_nsg(&sim, cloud, "adfs", ApiProfile::Stack).await.is_err());
    assert_eq!(sim.sign_ins()[0].fields["scope"], "https://other.invalid/.default");
}

#[test]
fn a_complete_environment_file_needs_no_description_and_a_useless_one_is_refused() {
    let complete = json!({"resourceManagerEndpoint": URL, "activeDirectoryEndpoint": URL, "tokenAudience": "audience"});
    assert!(matches!(cloud_of(&complete, None), Ok(Cloud::Known(_))));

    let error = cloud_of(&json!({"tokenAudience": "audience"}), None).unwrap_err();
    assert!(error.to_string().contains("resourceManagerEndpoint"));
    let error = cloud_of(&json!({"activeDirectoryEndpoint": "http://login.invalid"}), Some(URL)).unwrap_err();
    assert!(error.to_string().contains("not an https URL"));
}

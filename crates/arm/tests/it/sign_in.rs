use std::{path::Path, time::Duration};

use azure_ccm_arm::{Client, ClientCredential, Credential, Error, Precondition, Principal, SecondTenant, VaultSecret};
use azure_ccm_arm_sim::{GROUP, SUBSCRIPTION, Sim};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{id, normal, settings, table};

fn application(tenant: &str, credential: ClientCredential) -> Credential {
    Credential::Application(Principal { tenant: tenant.into(), client_id: "app".into(), credential, authority: None })
}

fn client(sim: &Sim, credential: Credential) -> Client {
    let mut settings = settings(sim);
    settings.credential = credential;
    Client::new(settings)
}

async fn read(client: &Client) -> Result<Value, Error> {
    client.get(table(), &normal()).await
}

#[tokio::test(start_paused = true)]
async fn a_good_token_outlives_an_outage_and_the_error_hides_the_secret() {
    let sim = Sim::new();
    let client = client(&sim, application("home", ClientCredential::Secret("hunter2&x".into())));
    read(&client).await.unwrap();
    assert_eq!(sim.sign_ins()[0].path, "/home/oauth2/v2.0/token");
    sim.configure(|knobs| knobs.accepted_credentials = Some(Vec::new()));

    sleep(Duration::from_mins(58)).await;
    read(&client).await.unwrap();
    sleep(Duration::from_mins(3)).await;
    let error = read(&client).await.unwrap_err().to_string();
    assert!(error.contains("AADSTS7000215") && !error.contains("hunter2"), "{error}");

    sim.configure(|knobs| knobs.accepted_credentials = None);
    sleep(Duration::from_secs(32)).await;
    read(&client).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_replaced_token_file_is_used_once_arm_rejects_the_old_token() {
    let sim = Sim::new();
    let file = tempfile::NamedTempFile::new().unwrap();
    let client = client(&sim, application("adfs", ClientCredential::TokenFile(file.path().into())));
    for content in ["first", "second"] {
        std::fs::write(file.path(), format!("{content}\n")).unwrap();
        read(&client).await.unwrap();
        let latest = sim.sign_ins().pop().unwrap();
        assert_eq!((latest.path.as_str(), latest.fields["client_assertion"].as_str()), ("/adfs/oauth2/token", content));
        sleep(Duration::from_mins(1)).await;
        sim.revoke_tokens();
    }
}

#[tokio::test(start_paused = true)]
async fn a_certificate_signs_alike_from_pem_and_pkcs12() {
    let sim = Sim::new();
    let with = |file: &str, password: Option<&str>| {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/it/certificates").join(file);
        client(&sim, application("home", ClientCredential::Certificate { path, password: password.map(Into::into) }))
    };
    for (file, password) in
        [("test-only.pem", None), ("test-only.pfx", Some("opensesame")), ("test-only-legacy.pfx", None)]
    {
        read(&with(file, password)).await.unwrap();
    }
    let part = |jwt: &str, index| -> Value {
        serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(jwt.split('.').nth(index).unwrap()).unwrap()).unwrap()
    };
    let assertions: Vec<_> = sim.sign_ins().iter().map(|sign_in| sign_in.fields["client_assertion"].clone()).collect();
    assert!(assertions.iter().all(|jwt| part(jwt, 0) == part(&assertions[0], 0) && part(jwt, 0)["x5c"][0].is_string()));
    assert_eq!(part(&assertions[1], 1)["aud"], "https://arm.invalid/home/oauth2/v2.0/token");

    let error = read(&with("test-only.pfx", Some("wrong"))).await.unwrap_err().to_string();
    assert!(error.contains("test-only.pfx") && error.contains("password"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_second_tenants_token_goes_to_its_subscription_and_along_with_writes() {
    for (credential, source) in [
        (Some(application("home", ClientCredential::Secret("secret".into()))), "/far/oauth2"),
        (None, "/secrets/token"),
    ] {
        let sim = Sim::new();
        sim.add_group("network", GROUP);
        let mut settings = settings(&sim);
        settings.credential = credential.unwrap_or(settings.credential);
        let vault = Some(VaultSecret { vault: "vault".into(), secret: "token".into() });
        settings.second_tenant = Some(SecondTenant { tenant: "far".into(), subscription: "network".into(), vault });
        let client = Client::new(settings);

        client.find::<Value>(id(&table().as_str().replace(SUBSCRIPTION, "network")), &normal()).await.unwrap();
        drop(client.put(table(), &json!({"location": "eastus"}), Precondition::None, &normal()).await.unwrap());
        let foreign = sim.sign_ins().into_iter().find(|sign_in| sign_in.path.starts_with(source)).unwrap();
        let foreign = format!("Bearer {}", foreign.token.unwrap());
        let calls = sim.calls();
        assert_eq!(calls[0].headers["authorization"], foreign);
        assert_eq!(calls[1].headers["x-ms-authorization-auxiliary"], foreign);
        assert_ne!(calls[1].headers["authorization"], foreign);
    }
}

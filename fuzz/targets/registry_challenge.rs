//! Whatever a registry's challenge says, a token is sent only to that registry, over HTTPS.
#![no_main]

use azure_ccm_acr_credential_provider::{challenge::Challenge, image::RegistryHost};

libfuzzer_sys::fuzz_target!(|header: &str| {
    let registry = RegistryHost::of_image("shop.azurecr.io/web").unwrap();
    if let Ok(challenge) = Challenge::parse(header, &registry) {
        assert_eq!(challenge.exchange_url.as_str(), "https://shop.azurecr.io/oauth2/exchange");
        assert!(!challenge.service.is_empty());
    }
});

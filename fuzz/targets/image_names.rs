//! An image that counts as ACR's has a host that a URL parser also finds below one of ACR's domains, and a mirror covers
//! only names that begin with its whole source.
#![no_main]

use azure_ccm_acr_credential_provider::{image::RegistryHost, mirror::Mirrors};
use url::Url;

const DOMAINS: [&str; 4] = [".azurecr.io", ".azurecr.cn", ".azurecr.de", ".azurecr.us"];

libfuzzer_sys::fuzz_target!(|input: &str| {
    let (image, mirror_flag) = input.split_once('\n').unwrap_or((input, ""));
    if let Some(host) = RegistryHost::of_image(image)
        && host.is_acr(None)
        && let Ok(url) = Url::parse(&format!("https://{host}/v2/"))
    {
        assert_eq!(url.domain(), Some(host.name()));
        assert!(DOMAINS.iter().any(|domain| host.name().ends_with(domain)));
    }

    let (mirrors, _) = Mirrors::parse(mirror_flag);
    if let Some(mirror) = mirrors.find(image) {
        let rest = image.strip_prefix(&mirror.source).unwrap();
        assert!(rest.is_empty() || rest.starts_with(['/', ':', '@']));
    }
});

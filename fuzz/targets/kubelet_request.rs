//! Any bytes are the kubelet's request or an error, and printing a request never shows its token.
#![no_main]

use azure_ccm_acr_credential_provider::kubelet::Request;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok(mut request) = Request::parse(input) else { return };
    assert!(!request.image.is_empty());

    let printed = format!("{request:?}");
    if let Some(account) = &mut request.service_account {
        account.token = "another token".into();
    }
    assert_eq!(printed, format!("{request:?}"));
});

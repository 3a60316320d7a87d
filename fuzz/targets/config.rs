//! Any bytes are a config or an error, and a config makes settings.
#![no_main]

use azure_ccm_config::Config;

const REQUIRED: &[u8] = b"subscriptionId: s\nresourceGroup: g\nlocation: l\nuseManagedIdentityExtension: true\n";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for bytes in [bytes, &[REQUIRED, bytes].concat()] {
        match Config::parse("fuzzed", bytes, &|_| None) {
            Ok(loaded) => drop(azure_ccm_lb::Settings::new(&loaded.config, "kubernetes")),
            Err(error) => assert!(error.to_string().contains("fuzzed"), "the error does not name the file: {error}"),
        }
    }
});

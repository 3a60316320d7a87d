//! `acr-credential-provider`.

fn main() -> std::process::ExitCode {
    azure_ccm_acr_credential_provider::main()
}

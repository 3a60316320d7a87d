//! `cloud-controller-manager`.

fn main() -> std::process::ExitCode {
    azure_ccm::main()
}

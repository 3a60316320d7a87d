//! `cloud-node-manager`.

fn main() -> std::process::ExitCode {
    azure_ccm_node_manager::main()
}

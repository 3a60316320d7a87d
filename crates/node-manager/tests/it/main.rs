//! What the program does with a command line that it cannot use. None of these gets as far as a connection.
#![allow(clippy::unwrap_used)]

use std::process::Command;

#[test]
fn a_bad_flag_is_named() {
    let cases = [
        ("--use-instance-metadata=false", "--cloud-config"),
        ("--instance-metadata-endpoint=nowhere", "--instance-metadata-endpoint"),
        ("--node-status-update-frequency=0", "--node-status-update-frequency"),
        ("--windows-service", "--windows-service"),
        ("--acknowledge-scheduled-events", "needs --scheduled-events"),
        ("--health-probe-port=10256", "--health-probe-target-port"),
    ];
    for (flag, named) in cases {
        let mut command = Command::new(env!("CARGO_BIN_EXE_cloud-node-manager"));
        let output = command
            .env_clear()
            .args(["--master=http://127.0.0.1:1", "--instance-metadata-endpoint=http://127.0.0.1:1", flag])
            .output()
            .unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && stderr.contains(named), "{flag}: {stderr}");
    }
}

//! The real program, with an `az` of the test's own that leads to the simulator on loopback.

use std::{fs, os::unix::fs::PermissionsExt, process::Stdio, time::Duration};

use azure_ccm_arm_sim::{SUBSCRIPTION, Server, Sim, URL};
use bytes::Bytes;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    io::AsyncWriteExt,
    process::{Child, Command},
};

struct Setup {
    sim: Sim,
    folder: TempDir,
    _server: Server,
}

impl Setup {
    async fn new() -> Self {
        let sim = Sim::new();
        let server = sim.serve().await.unwrap();
        let sign_in = http::Request::get(format!("{URL}/msi/token?resource=arm")).header("metadata", "true");
        let token = sim.answer_now(&sign_in.body(Bytes::new()).unwrap(), |_| None).1.unwrap();
        let token: Value = serde_json::from_slice(token.body()).unwrap();
        // One answer serves for the account, the cloud and the token.
        let answer = json!({"id": SUBSCRIPTION, "name": "Test", "endpoints": {"resourceManager": server.url}, "accessToken": token["access_token"]});
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("az"), format!("#!/bin/sh\necho '{answer}'\n")).unwrap();
        fs::set_permissions(folder.path().join("az"), fs::Permissions::from_mode(0o755)).unwrap();
        fs::write(folder.path().join("ca.pem"), &server.ca).unwrap();
        Self { sim, folder, _server: server }
    }

    /// Starts one check, and answers the question whether to go on. The real `az` is not on the program's `PATH`.
    async fn start(&self, answer: &str) -> Child {
        let mut child = Command::new(env!("CARGO_BIN_EXE_verify-azure"))
            .args([
                "--subscription",
                "Test",
                "--location",
                "eastus",
                "--only",
                "wrong-etag-on-delete",
                "--save",
                "saved",
            ])
            .current_dir(self.folder.path())
            .env_clear()
            .env("PATH", self.folder.path())
            .env("SSL_CERT_FILE", self.folder.path().join("ca.pem"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        child.stdin.take().unwrap().write_all(answer.as_bytes()).await.unwrap();
        child
    }
}

async fn finish(child: Child) -> (Option<i32>, String) {
    let output = child.wait_with_output().await.unwrap();
    (output.status.code(), String::from_utf8([output.stderr, output.stdout].concat()).unwrap())
}

#[tokio::test]
async fn without_a_yes_the_plan_is_shown_and_azure_is_not_called() {
    let setup = Setup::new().await;
    for answer in ["no\n", ""] {
        let (code, output) = finish(setup.start(answer).await).await;
        assert_eq!(code, Some(2), "{output}");
        for text in ["1 x internal Standard load balancer", "1 US dollar", "nothing was made"] {
            assert!(output.contains(text), "{output}");
        }
    }
    assert!(setup.sim.calls().is_empty());
}

#[tokio::test]
async fn a_missing_az_is_named() {
    let setup = Setup::new().await;
    fs::remove_file(setup.folder.path().join("az")).unwrap();
    let (code, output) = finish(setup.start("").await).await;
    assert!(code == Some(2) && output.contains("install the Azure CLI"), "{output}");
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "SSL_CERT_FILE is read only on Linux")]
async fn with_a_yes_the_table_is_printed_and_the_exchanges_are_saved() {
    let setup = Setup::new().await;
    setup.sim.configure(|knobs| knobs.operation_time = Duration::ZERO);
    let (code, output) = finish(setup.start("yes\n").await).await;
    assert!(code == Some(0) && output.contains("refused with 412  refused with 412  ok"), "{output}");
    assert!(setup.folder.path().join("saved/wrong-etag-on-delete.jsonl").exists());
    assert_eq!(setup.sim.groups().len(), 1);
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "SSL_CERT_FILE is read only on Linux")]
async fn after_ctrl_c_the_group_is_deleted() {
    let setup = Setup::new().await;
    setup.sim.configure(|knobs| knobs.operation_time = Duration::from_hours(1));
    let mut child = setup.start("y\n").await;
    while setup.sim.is_idle() {
        assert!(child.try_wait().unwrap().is_none(), "{:?}", finish(child).await);
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    assert_eq!(setup.sim.groups().len(), 2);
    let interrupt = format!("kill -INT {}", child.id().unwrap());
    assert!(Command::new("sh").args(["-c", &interrupt]).status().await.unwrap().success());
    let (code, output) = finish(child).await;
    assert!(code == Some(1) && output.contains("wrong-etag-on-delete: interrupted"), "{output}");
    assert_eq!(setup.sim.groups().len(), 1);
}

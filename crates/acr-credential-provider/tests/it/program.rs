//! The real program, run as the kubelet runs it. Its cloud and its proxy are the simulator on loopback, and the
//! registry's name resolves nowhere.

use std::{fs, process::Stdio};

use azure_ccm_arm_sim::{Server, Sim};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{io::AsyncWriteExt, process::Command};

use crate::{can_pull, request};

const REGISTRY: &str = "shop.registry.invalid";

struct Node {
    sim: Sim,
    folder: TempDir,
    proxy: Server,
    metadata: Server,
    _azure: Server,
}

struct Outcome {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Node {
    async fn start() -> Self {
        let sim = Sim::new();
        sim.add_registry(REGISTRY, |_| {});
        let azure = sim.serve().await.unwrap();
        let proxy = sim.serve_proxy(&[REGISTRY]).await.unwrap();
        let metadata = sim.serve_metadata(&sim.add_vm("node", "node")).await.unwrap();

        let folder = tempfile::tempdir().unwrap();
        let config = json!({"cloud": "AzureStackCloud", "resourceManagerEndpoint": azure.url, "useManagedIdentityExtension": true});
        let environment = json!({"containerRegistryDNSSuffix": "registry.invalid"});
        fs::write(folder.path().join("azure.json"), config.to_string()).unwrap();
        fs::write(folder.path().join("environment.json"), environment.to_string()).unwrap();
        fs::write(folder.path().join("ca.crt"), azure.ca.clone() + &proxy.ca).unwrap();
        Self { sim, folder, proxy, metadata, _azure: azure }
    }

    async fn run(&self, arguments: &str, request: &Value) -> Outcome {
        let mut child = Command::new(env!("CARGO_BIN_EXE_acr-credential-provider"))
            .arg(format!("--instance-metadata-endpoint={}", self.metadata.url))
            .args(arguments.split_whitespace())
            .current_dir(self.folder.path())
            .env_clear()
            .env("AZURE_ENVIRONMENT_FILEPATH", "environment.json")
            .env("SSL_CERT_FILE", "ca.crt")
            .env("HTTPS_PROXY", &self.proxy.url)
            .env("NO_PROXY", "127.0.0.1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        // A program that refuses its arguments has gone before it is written to.
        child.stdin.take().unwrap().write_all(request.to_string().as_bytes()).await.ok();
        let output = child.wait_with_output().await.unwrap();
        Outcome {
            status: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

#[tokio::test]
async fn upstreams_arguments_get_a_login_that_the_registry_accepts_and_no_token_is_logged() {
    let node = Node::start().await;
    let arguments = format!("-v=9 azure.json -r mcr.invalid:{REGISTRY},slip --vmodule=a=1 --log-flush-frequency 5s");
    for (image, pattern) in [(format!("{REGISTRY}/web"), REGISTRY), ("mcr.invalid/pause".into(), "mcr.invalid")] {
        let outcome = node.run(&arguments, &request(&image)).await;
        assert_eq!(outcome.status, Some(0), "{}", outcome.stderr);
        assert!(can_pull(&node.sim, REGISTRY, &serde_json::from_str(&outcome.stdout).unwrap(), pattern));
        assert!(outcome.stderr.contains("\"slip\" is skipped") && outcome.stderr.contains(&image));
        assert!(!outcome.stderr.contains(Sim::TOKEN_PREFIX) && !outcome.stderr.contains(Sim::REFRESH_TOKEN_PREFIX));
    }
}

#[tokio::test]
async fn every_failure_is_status_1_with_its_cause_and_no_answer() {
    let node = Node::start().await;
    node.sim.add_registry(REGISTRY, |registry| registry.allowed_clients = Some(Vec::new()));
    let good_request = request(&format!("{REGISTRY}/web"));
    let cases = [
        ("", &good_request, "<CONFIG>"),
        ("azure.json second.json", &good_request, "second.json"),
        ("azure.json --registry-mirrors=a:b", &good_request, "--registry-mirrors"),
        ("missing.json", &good_request, "missing.json"),
        ("azure.json --ib-sni-name=a.invalid", &good_request, "--ib-sni-name is for identity bindings"),
        ("azure.json --ib-apiserver-ip 127.0.0.1", &good_request, "--ib-apiserver-ip is for identity bindings"),
        ("azure.json --ib-default-client-id=a", &good_request, "--ib-default-client-id is for identity bindings"),
        ("azure.json --ib-default-tenant-id=a", &good_request, "--ib-default-tenant-id is for identity bindings"),
        ("azure.json", &request(""), "names no image"),
        ("azure.json", &good_request, "401 Unauthorized to POST /oauth2/exchange"),
    ];
    for (arguments, request, cause) in cases {
        let outcome = node.run(arguments, request).await;
        assert_eq!(outcome.status, Some(1), "{arguments}");
        assert_eq!(outcome.stdout, "", "{arguments}");
        assert!(outcome.stderr.contains(cause) && !outcome.stderr.contains(Sim::TOKEN_PREFIX), "{}", outcome.stderr);
    }
}

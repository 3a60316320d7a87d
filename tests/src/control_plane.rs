//! etcd and kube-apiserver on loopback.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::json;
use tokio::process::Command;

use crate::{Api, Program, program::free_port, until};

/// Each has its name as its token.
const USERS: &str = "admin,admin,admin,system:masters\nccm,ccm,ccm\nnode-manager,node-manager,node-manager\n";

pub(crate) struct ControlPlane {
    pub(crate) port: u16,
    folder: PathBuf,
    pub(crate) programs: [Program; 2],
}

impl ControlPlane {
    pub(crate) async fn start(folder: &Path) -> Result<(Self, Api)> {
        let key = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
        std::fs::write(folder.join("api.crt"), key.cert.pem())?;
        std::fs::write(folder.join("api.key"), key.signing_key.serialize_pem())?;
        std::fs::write(folder.join("users.csv"), USERS)?;
        let writes = json!([{"level": "Metadata", "users": ["ccm"], "verbs": ["create", "update", "patch", "delete", "deletecollection"]}]);
        let policy = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": writes});
        std::fs::write(folder.join("audit.json"), policy.to_string())?;
        // Another process can take a port between our finding it free and its use.
        let mut attempts = 0;
        loop {
            let mut plane = Self::launch(folder)?;
            attempts += 1;
            match plane.connect().await? {
                Some(api) => return Ok((plane, api)),
                None if attempts < 3 => {}
                None => bail!(
                    "the control plane did not start:\n{}",
                    plane.programs.iter().map(Program::log).collect::<String>()
                ),
            }
        }
    }

    fn launch(folder: &Path) -> Result<Self> {
        let [etcd, server] = xtask::programs::control_plane()?;
        let (port, clients, peers) =
            (free_port()?, format!("http://127.0.0.1:{}", free_port()?), format!("http://127.0.0.1:{}", free_port()?));
        let start = |program: &Path, log: &str, flags: String| {
            Program::start(Command::new(program).args(flags.split_whitespace()).current_dir(folder), &folder.join(log))
        };
        let etcd = start(
            &etcd,
            "etcd.log",
            format!(
                "--data-dir=etcd-{port} --unsafe-no-fsync --listen-client-urls={clients} --advertise-client-urls={clients} --listen-peer-urls={peers}"
            ),
        )?;
        let flags = format!(
            "--etcd-servers={clients} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}
            --tls-cert-file=api.crt --tls-private-key-file=api.key --token-auth-file=users.csv --authorization-mode=RBAC
            --service-account-issuer=https://cluster.invalid --service-account-key-file=api.crt
            --service-account-signing-key-file=api.key --service-cluster-ip-range=10.96.0.0/16,fd01::/108
            --audit-policy-file=audit.json --audit-log-path=audit.log
            --endpoint-reconciler-type=none --disable-admission-plugins=ServiceAccount,TaintNodesByCondition"
        );
        Ok(Self { port, folder: folder.to_owned(), programs: [etcd, start(&server, "kube-apiserver.log", flags)?] })
    }

    /// `None` if a program has ended.
    async fn connect(&mut self) -> Result<Option<Api>> {
        let file = Kubeconfig::read_from(self.kubeconfig("admin", self.port)?)?;
        let mut config = kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
        config.proxy_url = None;
        let client = kube::Client::try_from(config)?;
        let mut has_ended = false;
        until("kube-apiserver is ready", async || {
            has_ended = self.programs[0].ended()?.is_some() || self.programs[1].ended()?.is_some();
            Ok(has_ended || client.request_text(http::Request::get("/readyz").body(Vec::new())?).await.is_ok())
        })
        .await
        .with_context(|| self.programs[1].log())?;
        Ok((!has_ended).then_some(Api(client)))
    }

    pub(crate) fn kubeconfig(&self, token: &str, port: u16) -> Result<PathBuf> {
        let cluster = json!({"server": format!("https://127.0.0.1:{port}"), "certificate-authority": self.folder.join("api.crt")});
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "local",
            "clusters": [{"name": "local", "cluster": cluster}], "users": [{"name": "local", "user": {"token": token}}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "local", "namespace": "shop"}}],
        });
        let path = self.folder.join(format!("kubeconfig-{:.8}-{port}", xtask::archive::sha256(token.as_bytes())));
        std::fs::write(&path, config.to_string())?;
        Ok(path)
    }
}

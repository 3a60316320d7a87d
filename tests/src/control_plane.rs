//! etcd and kube-apiserver on loopback.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::json;
use tokio::process::Command;

use crate::{Api, Program, program::free_port, until};

/// The API server's static tokens. Each user's token is the user's name.
const USERS: &str = "admin,admin,admin,system:masters\nccm,ccm,ccm\nnode-manager,node-manager,node-manager\n";
const MAX_START_ATTEMPTS: usize = 3;

pub(crate) struct ControlPlane {
    pub(crate) port: u16,
    folder: PathBuf,
    etcd: Program,
    api_server: Program,
}

fn client_ca() -> Result<rcgen::CertificateParams> {
    let mut params = rcgen::CertificateParams::new([])?;
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    Ok(params)
}

impl ControlPlane {
    /// Starts both servers with their files in `folder`, and waits until the API server is ready.
    pub(crate) async fn start(folder: &Path) -> Result<(Self, Api)> {
        write_server_files(folder)?;
        // Another process can take a port between our finding it free and a server's binding it.
        let mut logs = String::new();
        for _ in 0..MAX_START_ATTEMPTS {
            let mut control_plane = Self::spawn(folder)?;
            if let Some(api) = control_plane.connect().await? {
                return Ok((control_plane, api));
            }
            logs = control_plane.etcd.log() + &control_plane.api_server.log();
        }
        bail!("the control plane did not start:\n{logs}")
    }

    fn spawn(folder: &Path) -> Result<Self> {
        let [etcd_path, api_server_path] = xtask::programs::control_plane()?;
        let port = free_port()?;
        let client_url = format!("http://127.0.0.1:{}", free_port()?);
        let peer_url = format!("http://127.0.0.1:{}", free_port()?);
        let etcd_flags = format!(
            "--data-dir=etcd-{port} --unsafe-no-fsync
            --listen-client-urls={client_url} --advertise-client-urls={client_url} --listen-peer-urls={peer_url}"
        );
        let api_server_flags = format!(
            "--etcd-servers={client_url} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}
            --tls-cert-file=api.crt --tls-private-key-file=api.key --token-auth-file=users.csv --authorization-mode=RBAC
            --client-ca-file=client-ca.crt
            --service-account-issuer=https://cluster.invalid --service-account-key-file=api.crt
            --service-account-signing-key-file=api.key --service-cluster-ip-range=10.96.0.0/16,fd01::/108
            --audit-policy-file=audit.json --audit-log-path=audit.log
            --endpoint-reconciler-type=none --disable-admission-plugins=ServiceAccount,TaintNodesByCondition"
        );
        let start = |program: &Path, flags: &str, log: &str| {
            Program::start(Command::new(program).args(flags.split_whitespace()).current_dir(folder), &folder.join(log))
        };
        Ok(Self {
            port,
            folder: folder.to_owned(),
            etcd: start(&etcd_path, &etcd_flags, "etcd.log")?,
            api_server: start(&api_server_path, &api_server_flags, "kube-apiserver.log")?,
        })
    }

    /// Waits until the API server is ready. Returns `None` if either server has ended instead.
    async fn connect(&mut self) -> Result<Option<Api>> {
        let kubeconfig = Kubeconfig::read_from(self.kubeconfig("admin", self.port)?)?;
        let mut config = kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
        config.proxy_url = None;
        let client = kube::Client::try_from(config)?;
        let mut has_ended = false;
        until("kube-apiserver is ready", async || {
            has_ended = self.etcd.ended()?.is_some() || self.api_server.ended()?.is_some();
            Ok(has_ended || client.request_text(http::Request::get("/readyz").body(Vec::new())?).await.is_ok())
        })
        .await
        .with_context(|| self.api_server.log())?;
        if has_ended { Ok(None) } else { Ok(Some(Api(client))) }
    }

    pub(crate) fn cpu(&self) -> Option<Duration> {
        Some(self.etcd.cpu()? + self.api_server.cpu()?)
    }

    pub(crate) fn client_certificate(&self, user: &str) -> Result<String> {
        let ca_key = rcgen::KeyPair::from_pem(&fs::read_to_string(self.folder.join("client-ca.key"))?)?;
        let key = rcgen::KeyPair::generate()?;
        let mut params = rcgen::CertificateParams::default();
        params.distinguished_name.push(rcgen::DnType::CommonName, user);
        let certificate = params.signed_by(&key, &rcgen::Issuer::new(client_ca()?, ca_key))?;
        Ok(certificate.pem() + &key.serialize_pem())
    }

    pub(crate) fn kubeconfig(&self, token: &str, port: u16) -> Result<PathBuf> {
        let cluster = json!({
            "server": format!("https://127.0.0.1:{port}"),
            "certificate-authority": self.folder.join("api.crt"),
        });
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "local",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "local", "user": {"token": token}}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "local", "namespace": "shop"}}],
        });
        // A ServiceAccount's token is too long for a file's name.
        let path = self.folder.join(format!("kubeconfig-{:.8}-{port}", xtask::archive::sha256(token.as_bytes())));
        // To write it again would empty it under a program that is just starting.
        if !path.exists() {
            fs::write(&path, config.to_string())?;
        }
        Ok(path)
    }
}

/// Writes the API server's certificate, its users, its client CA, and a policy that audits the controller manager's writes.
fn write_server_files(folder: &Path) -> Result<()> {
    let serving = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
    fs::write(folder.join("api.crt"), serving.cert.pem())?;
    fs::write(folder.join("api.key"), serving.signing_key.serialize_pem())?;
    fs::write(folder.join("users.csv"), USERS)?;
    let client_ca_key = rcgen::KeyPair::generate()?;
    fs::write(folder.join("client-ca.crt"), client_ca()?.self_signed(&client_ca_key)?.pem())?;
    fs::write(folder.join("client-ca.key"), client_ca_key.serialize_pem())?;
    let write_verbs = ["create", "update", "patch", "delete", "deletecollection"];
    let policy = json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived"],
        "rules": [{"level": "Metadata", "users": ["ccm"], "verbs": write_verbs}],
    });
    fs::write(folder.join("audit.json"), policy.to_string())?;
    Ok(())
}

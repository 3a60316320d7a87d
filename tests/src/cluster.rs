//! Kubernetes and Azure together, and the programs that run between them.

use std::{
    cell::Cell,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use azure_ccm_arm_sim::{GROUP, LOCATION, SUBSCRIPTION, Server, Sim};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use crate::{Api, Program, control_plane::ControlPlane, program::free_port};

/// What upstream's chart grants its two programs. Ours get no more.
const CCM_RIGHTS: &[(&str, &str, &str)] = &[
    ("", "nodes", "*"),
    ("", "nodes/status", "patch"),
    ("", "services services/status", "list watch patch update"),
    ("", "events", "create patch update"),
    ("", "secrets", "get list watch"),
    ("", "serviceaccounts endpoints", "create get list watch update"),
    ("coordination.k8s.io", "leases", "get create update"),
    ("discovery.k8s.io", "endpointslices", "get list watch"),
];
const NODE_MANAGER_RIGHTS: &[(&str, &str, &str)] =
    &[("", "nodes", "get list watch update patch"), ("", "nodes/status", "patch")];

const METADATA_FLAG: &str = "--instance-metadata-endpoint";

/// A cluster. Dropping it stops its servers and removes its files.
pub struct Cluster {
    /// Kubernetes.
    pub api: Api,
    /// Azure.
    pub sim: Sim,
    /// The cloud config of programs that are started from now on.
    pub config: Value,
    /// The controller manager that is started. The default is beside this program, or in `AZURE_CCM_PROGRAMS`.
    pub binary: PathBuf,
    takes_metadata_flag: bool,
    azure: Server,
    plane: ControlPlane,
    started: Cell<u32>,
    folder: TempDir,
}

fn program(name: &str) -> Result<PathBuf> {
    if let Some(folder) = std::env::var_os("AZURE_CCM_PROGRAMS") {
        return Ok(Path::new(&folder).join(name));
    }
    let own = std::env::current_exe()?;
    let found = own.ancestors().skip(1).take(2).map(|folder| folder.join(name)).find(|path| path.is_file());
    found.with_context(|| format!("{name} is not built; run `cargo xtask test`"))
}

impl Cluster {
    /// Starts an empty cluster.
    pub async fn start() -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("azure-ccm-").tempdir()?;
        let sim = Sim::new();
        let azure = sim.serve().await?;
        std::fs::write(folder.path().join("azure.crt"), &azure.ca)?;
        let (plane, api) = ControlPlane::start(folder.path()).await?;
        api.grant("ccm", "upstream-ccm", CCM_RIGHTS).await?;
        api.grant("node-manager", "upstream-node-manager", NODE_MANAGER_RIGHTS).await?;
        api.create("/api/v1/namespaces", &json!({"metadata": {"name": "shop"}})).await?;
        let config = json!({
            "resourceManagerEndpoint": azure.url, "useManagedIdentityExtension": true, "tenantId": "tenant",
            "subscriptionId": SUBSCRIPTION, "resourceGroup": GROUP, "location": LOCATION, "vmType": "vmss",
            "vnetName": "vnet", "subnetName": "nodes", "securityGroupName": "nsg", "routeTableName": "routes",
            "nodeInstanceNotFoundGracePeriodInSeconds": 1,
        });
        Ok(Self {
            api,
            sim,
            config,
            binary: program("cloud-controller-manager")?,
            takes_metadata_flag: true,
            azure,
            plane,
            started: Cell::new(0),
            folder,
        })
    }

    /// Starts this controller manager from now on. It may be another project's.
    pub fn use_controller_manager(&mut self, binary: &Path) -> Result<()> {
        self.binary = binary.canonicalize().with_context(|| format!("cannot find {}", binary.display()))?;
        let help = std::process::Command::new(&self.binary).arg("--help").env_clear().output()?;
        self.takes_metadata_flag = String::from_utf8_lossy(&help.stdout).contains(METADATA_FLAG);
        Ok(())
    }

    /// The processor time that etcd and the API server have used, where the system tells.
    pub fn control_plane_cpu(&self) -> Option<std::time::Duration> {
        self.plane.programs.iter().map(Program::cpu).sum()
    }

    /// A folder that goes with the cluster.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// The API server's port.
    pub fn port(&self) -> u16 {
        self.plane.port
    }

    /// A kubeconfig for a token, at a port that leads to the API server. The token `admin` may do anything.
    pub fn kubeconfig(&self, token: &str, port: u16) -> Result<PathBuf> {
        self.plane.kubeconfig(token, port)
    }

    /// A port of loopback that is free just now.
    pub fn free_port() -> Result<u16> {
        free_port()
    }

    /// Starts a controller manager with upstream's rights, no Lease, no routes and no HTTPS port, unless `flags` say otherwise.
    pub fn controller_manager(&self, flags: &[&str]) -> Result<Program> {
        let defaults = [
            "--cloud-provider=azure",
            "--leader-elect=false",
            "--configure-cloud-routes=false",
            "--secure-port=0",
            "--bind-address=127.0.0.1",
            "--v=2",
        ];
        self.launch(&self.binary, "ccm", &[&defaults, flags].concat())
    }

    /// Starts a node manager with upstream's rights.
    pub fn node_manager(&self, flags: &[&str]) -> Result<Program> {
        self.launch(&program("cloud-node-manager")?, "node-manager", flags)
    }

    /// Starts a program with only these flags, after those that point it at this cluster. A later flag overrides an earlier.
    pub fn launch(&self, program: &Path, token: &str, flags: &[&str]) -> Result<Program> {
        let log = self.folder().join(format!("program-{}.log", self.started.get()));
        Program::start(self.command(program, &[], token)?.args(flags), &log)
    }

    /// Runs one of the controller manager's commands, such as `plan`, to its end. Gives its status and what it printed.
    pub async fn run(&self, words: &str, flags: &[&str]) -> Result<(i32, String)> {
        let mut command = self.command(&self.binary, &words.split(' ').collect::<Vec<_>>(), "ccm")?;
        let output = command
            .env("PATH", self.folder())
            .arg("--configure-cloud-routes=false")
            .args(flags)
            .kill_on_drop(true)
            .output()
            .await?;
        Ok((
            output.status.code().context("it was killed")?,
            String::from_utf8([output.stdout, output.stderr].concat())?,
        ))
    }

    /// The paths that controller managers have written to, from the API server's audit log. Access reviews store nothing.
    pub fn kubernetes_writes(&self) -> Result<Vec<String>> {
        let log = std::fs::read_to_string(self.folder().join("audit.log")).unwrap_or_default();
        let paths = log
            .lines()
            .map(|line| Ok(crate::objects::text(&serde_json::from_str::<Value>(line)?["requestURI"]).to_owned()));
        paths.filter(|path: &Result<String>| !path.as_ref().is_ok_and(|path| path.contains("reviews"))).collect()
    }

    /// A command that is pointed at this cluster, with `words` before its flags.
    pub fn command(&self, program: &Path, words: &[&str], token: &str) -> Result<Command> {
        let number = self.started.replace(self.started.get() + 1);
        let config = self.folder().join(format!("azure-{number}.json"));
        std::fs::write(&config, self.config.to_string())?;
        let mut command = Command::new(program);
        command
            .args(words)
            .current_dir(self.folder())
            .env_clear()
            .env("SSL_CERT_FILE", self.folder().join("azure.crt"));
        command
            .env("IDENTITY_ENDPOINT", format!("{}/msi/token", self.azure.url))
            .env("IDENTITY_HEADER", "identity-header");
        command
            .arg(format!("--kubeconfig={}", self.kubeconfig(token, self.port())?.display()))
            .arg(format!("--cloud-config={}", config.display()));
        // The default is Azure's own address, which nothing here may reach. A program that lacks the flag is kept from it by
        // `IDENTITY_ENDPOINT` and by a config without `useInstanceMetadata`.
        command.args(self.takes_metadata_flag.then(|| format!("{METADATA_FLAG}=http://127.0.0.1:1")));
        Ok(command)
    }
}

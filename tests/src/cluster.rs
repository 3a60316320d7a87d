//! Kubernetes and Azure together, and the programs that run between them.

use std::{
    cell::Cell,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use azure_ccm_arm_sim::{GROUP, LOCATION, SUBSCRIPTION, Server, Sim};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use crate::{Api, Container, Program, control_plane::ControlPlane, objects::text, program::free_port};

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

/// A Kubernetes control plane and a simulated Azure. Dropping this stops the servers and removes their files.
pub struct Cluster {
    /// An administrator's client of the API server.
    pub api: Api,
    /// The simulated Azure, to set up and inspect.
    pub sim: Sim,
    /// The cloud config of programs that are started from now on.
    pub config: Value,
    /// The controller manager that is started. The default is beside this program, or in `AZURE_CCM_PROGRAMS`.
    pub binary: PathBuf,
    /// Environment variables of programs that are started from now on, besides those that point at this cluster.
    pub environment: Vec<(&'static str, String)>,
    /// If set, the controller manager is started from this image, in place of `binary`.
    pub container: Option<Container>,
    takes_metadata_flag: bool,
    azure: Server,
    control_plane: ControlPlane,
    /// Numbers the config and the log of each program.
    programs_started: Cell<u32>,
    folder: TempDir,
}

/// Finds one of our programs: in `AZURE_CCM_PROGRAMS`, or where Cargo has built it beside the running test or demo.
fn find_program(name: &str) -> Result<PathBuf> {
    if let Some(folder) = std::env::var_os("AZURE_CCM_PROGRAMS") {
        return Ok(Path::new(&folder).join(name));
    }
    let this_program = std::env::current_exe()?;
    let found = this_program.ancestors().skip(1).take(2).map(|folder| folder.join(name)).find(|path| path.is_file());
    found.with_context(|| format!("{name} is not built; run `cargo xtask test`"))
}

impl Cluster {
    /// Starts a cluster with no Nodes, no Services and no controller manager.
    pub async fn start() -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("azure-ccm-").tempdir()?;
        let sim = Sim::new();
        let azure = sim.serve().await?;
        fs::write(folder.path().join("azure.crt"), &azure.ca)?;
        let (control_plane, api) = ControlPlane::start(folder.path()).await?;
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
            binary: find_program("cloud-controller-manager")?,
            environment: Vec::new(),
            container: None,
            takes_metadata_flag: true,
            azure,
            control_plane,
            programs_started: Cell::new(0),
            folder,
        })
    }

    /// Uses `binary` as the controller manager from now on. That may be another project's program.
    pub fn use_controller_manager(&mut self, binary: &Path) -> Result<()> {
        self.binary = binary.canonicalize().with_context(|| format!("cannot find {}", binary.display()))?;
        let help = std::process::Command::new(&self.binary).arg("--help").env_clear().output()?;
        self.takes_metadata_flag = String::from_utf8_lossy(&help.stdout).contains(METADATA_FLAG);
        Ok(())
    }

    /// The CPU time that etcd and the API server have used. `None` on systems other than Linux.
    pub fn control_plane_cpu(&self) -> Option<Duration> {
        self.control_plane.cpu()
    }

    /// A temporary folder that is removed with the cluster.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// The API server's port.
    pub fn port(&self) -> u16 {
        self.control_plane.port
    }

    /// Writes a kubeconfig for `token`. `port` is the API server's, or a proxy's in front of it. The token `admin` may do anything.
    pub fn kubeconfig(&self, token: &str, port: u16) -> Result<PathBuf> {
        self.control_plane.kubeconfig(token, port)
    }

    /// The URL of the simulated Azure, which serves ARM and sign-in.
    pub fn azure_url(&self) -> &str {
        &self.azure.url
    }

    /// A client certificate for `user` that the API server accepts, followed by its key, in PEM.
    pub fn client_certificate(&self, user: &str) -> Result<String> {
        self.control_plane.client_certificate(user)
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
        self.launch(&find_program("cloud-node-manager")?, "node-manager", flags)
    }

    /// Starts `program` as the user of `token`. It gets the flags that point it at this cluster and then `flags`, which
    /// override those.
    pub fn launch(&self, program: &Path, token: &str, flags: &[&str]) -> Result<Program> {
        let log = self.folder().join(format!("program-{}.log", self.programs_started.get()));
        let mut command = self.command(program, &[], token)?;
        command.args(flags);
        Program::start(&mut self.in_container_if_set(command)?, &log)
    }

    /// Runs a subcommand of the controller manager, such as `plan` or `explain node a`, to its end. Returns the exit status,
    /// and the standard output followed by the standard error.
    pub async fn run(&self, subcommand: &str, flags: &[&str]) -> Result<(i32, String)> {
        let subcommand: Vec<_> = subcommand.split(' ').collect();
        let mut command = self.command(&self.binary, &subcommand, "ccm")?;
        // With this PATH, `--azure-cli` finds the `az` that a test has put there, and never the user's own.
        command.env("PATH", self.folder()).arg("--configure-cloud-routes=false").args(flags);
        let output = self.in_container_if_set(command)?.kill_on_drop(true).output().await?;
        let status = output.status.code().context("a signal ended the command")?;
        Ok((status, String::from_utf8([output.stdout, output.stderr].concat())?))
    }

    /// The paths that controller managers have written to, from the API server's audit log. Access reviews are left out,
    /// since they store nothing.
    pub fn kubernetes_writes(&self) -> Result<Vec<String>> {
        let log = fs::read_to_string(self.folder().join("audit.log")).unwrap_or_default();
        let mut paths = Vec::new();
        for line in log.lines() {
            let entry: Value = serde_json::from_str(line)?;
            let path = text(&entry["requestURI"]);
            if !path.contains("reviews") {
                paths.push(path.to_owned());
            }
        }
        Ok(paths)
    }

    /// A command that is pointed at this cluster as the user of `token`, with `subcommand` before its flags.
    pub fn command(&self, program: &Path, subcommand: &[&str], token: &str) -> Result<Command> {
        let number = self.programs_started.get();
        self.programs_started.set(number + 1);
        let config = self.folder().join(format!("azure-{number}.json"));
        fs::write(&config, self.config.to_string())?;

        let mut command = Command::new(program);
        command
            .current_dir(self.folder())
            .env_clear()
            .envs([xtask::products::ALLOCATOR_VARIABLE])
            .env("SSL_CERT_FILE", self.folder().join("azure.crt"))
            .env("IDENTITY_ENDPOINT", format!("{}/msi/token", self.azure.url))
            .env("IDENTITY_HEADER", "identity-header")
            .envs(self.environment.iter().cloned())
            .args(subcommand)
            .arg(format!("--kubeconfig={}", self.kubeconfig(token, self.port())?.display()))
            .arg(format!("--cloud-config={}", config.display()));
        // The flag's default is Azure's own address, which nothing here may reach. A program that lacks the flag is kept from
        // that address by `IDENTITY_ENDPOINT` and by a config without `useInstanceMetadata`.
        if self.takes_metadata_flag {
            command.arg(format!("{METADATA_FLAG}=http://127.0.0.1:1"));
        }
        Ok(command)
    }

    fn in_container_if_set(&self, command: Command) -> Result<Command> {
        match &self.container {
            Some(container) if command.as_std().get_program() == self.binary => container.wrap(&command, self.folder()),
            _ => Ok(command),
        }
    }
}

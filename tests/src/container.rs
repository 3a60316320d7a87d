//! Runs the controller manager from its image, with the restrictions that the chart's pods have.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use crate::objects::{items, text};

/// The user of the chart's pods.
const USER_ID: u32 = 65532;
/// Where OpenShift mounts a cluster's private CAs.
const CA_BUNDLE: &str = "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem";

/// An unpacked image that `crun` can start. Dropping this kills every container that was started from it.
pub struct Container {
    rootfs: PathBuf,
    /// The runtime configuration that the image was unpacked with.
    spec: Value,
    /// Holds `crun`'s state, and one bundle for each container.
    folder: TempDir,
}

impl Container {
    /// Uses the runtime bundle that `umoci unpack` has made in `bundle`.
    pub fn from_bundle(bundle: &Path) -> Result<Self> {
        let spec_path = bundle.join("config.json");
        let spec = fs::read(&spec_path).with_context(|| format!("cannot read {}", spec_path.display()))?;
        Ok(Self {
            rootfs: bundle.join("rootfs").canonicalize()?,
            spec: serde_json::from_slice(&spec)?,
            folder: tempfile::tempdir()?,
        })
    }

    /// A command that runs the image's entry point with the arguments and variables of `command`. The container sees
    /// `shared_folder`, read-only and at the same path.
    pub(crate) fn wrap(&self, command: &Command, shared_folder: &Path) -> Result<Command> {
        let command = command.as_std();
        let mut arguments = items(&self.spec["process"]["args"]).to_vec();
        arguments.extend(command.get_args().map(|argument| json!(argument.to_string_lossy())));

        let mut variables = items(&self.spec["process"]["env"]).to_vec();
        let mut mounts = items(&self.spec["mounts"]).to_vec();
        mounts.push(read_only_mount(shared_folder, shared_folder));
        for (name, value) in command.get_envs() {
            let value = value.unwrap_or_default();
            if name == "SSL_CERT_FILE" {
                // A mount in place of the variable shows that the image's own CA roots do not hide a private CA.
                mounts.push(read_only_mount(value.as_ref(), CA_BUNDLE.as_ref()));
            } else if name != "PATH" {
                variables.push(json!(format!("{}={}", name.display(), value.display())));
            }
        }

        // The chart's pods are on the host's network, and this cluster is on the host's loopback.
        let mut namespaces = items(&self.spec["linux"]["namespaces"]).to_vec();
        namespaces.retain(|namespace| namespace["type"] != "network");

        let mut spec = self.spec.clone();
        spec["root"] = json!({"path": self.rootfs, "readonly": true});
        spec["mounts"] = json!(mounts);
        spec["linux"]["namespaces"] = json!(namespaces);
        spec["process"] = json!({
            "args": arguments,
            "env": variables,
            "cwd": "/",
            "user": {"uid": USER_ID, "gid": USER_ID},
            "capabilities": {},
            "noNewPrivileges": true,
        });
        let bundle = tempfile::Builder::new().prefix("azure-ccm-").tempdir_in(self.folder.path())?.keep();
        fs::write(bundle.join("config.json"), spec.to_string())?;

        let mut run = Command::from(self.crun());
        run.arg("run").arg("--bundle").arg(&bundle).arg(bundle.file_name().unwrap_or_default());
        Ok(run)
    }

    /// Checks with the kernel that a container is running, and that each one is unprivileged and cannot write its image.
    pub fn check_restrictions(&self) -> Result<()> {
        let containers = self.list()?;
        ensure!(!containers.is_empty(), "no container is running");
        for container in containers {
            let process = PathBuf::from(format!("/proc/{}", container["pid"]));
            let status = fs::read_to_string(process.join("status"))?;
            ensure!(status.contains(&format!("Uid:\t{USER_ID}\t{USER_ID}")), "the user is wrong:\n{status}");
            ensure!(status.contains("CapEff:\t0000000000000000"), "the process has capabilities:\n{status}");

            let mounts = fs::read_to_string(process.join("mounts"))?;
            let is_read_only_root = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
                [_source, "/", _type, options, ..] => options.split(',').any(|option| option == "ro"),
                _ => false,
            };
            ensure!(mounts.lines().any(is_read_only_root), "the root is writable:\n{mounts}");
        }
        Ok(())
    }

    fn list(&self) -> Result<Vec<Value>> {
        Ok(serde_json::from_str(&xtask::output(self.crun().args(["list", "--format=json"]))?)?)
    }

    /// No resource limits are asked for, so `crun` leaves the host's cgroups alone.
    fn crun(&self) -> std::process::Command {
        let mut command = std::process::Command::new("crun");
        command.arg("--cgroup-manager=disabled").arg("--root").arg(self.folder.path().join("state"));
        command
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        // Killing `crun run` leaves its container running.
        for container in self.list().unwrap_or_default() {
            self.crun().args(["delete", "--force", text(&container["id"])]).output().ok();
        }
    }
}

fn read_only_mount(source: &Path, destination: &Path) -> Value {
    json!({"type": "bind", "source": source, "destination": destination, "options": ["bind", "ro"]})
}

//! A real registry on loopback, for trying a release.

use std::{
    fs::{self, File},
    net::{SocketAddr, TcpListener, TcpStream},
    process::{Child, Command},
    time::Duration,
};

use anyhow::{Result, bail};
use serde_json::json;
use tempfile::TempDir;

use super::Destination;
use crate::programs;

/// A running `docker-registry`. Dropping it stops the process and removes what was pushed.
pub struct LocalRegistry {
    process: Child,
    address: SocketAddr,
    _folder: TempDir,
}

impl LocalRegistry {
    /// Starts an empty registry, and waits until it listens.
    pub fn start() -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let config = json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": folder.path().join("storage")}},
            "http": {"addr": address.to_string()},
        });
        let config_path = folder.path().join("config.yml");
        fs::write(&config_path, config.to_string())?;
        let log_path = folder.path().join("log");
        let log = File::create(&log_path)?;
        let process = Command::new(programs::system_tool("docker-registry")?)
            .arg("serve")
            .arg(config_path)
            .stdout(log.try_clone()?)
            .stderr(log)
            .spawn()?;

        let mut registry = Self { process, address, _folder: folder };
        for _ in 0..600 {
            if registry.process.try_wait()?.is_some() {
                break;
            }
            if TcpStream::connect(address).is_ok() {
                return Ok(registry);
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        bail!("docker-registry did not start:\n{}", fs::read_to_string(log_path)?)
    }

    /// A repository in this registry.
    pub fn destination(&self) -> Destination {
        Destination { repository: format!("{}/azure-ccm", self.address), plain_http: true }
    }
}

impl Drop for LocalRegistry {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

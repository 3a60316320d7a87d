//! A child process with a log.

use std::{
    fs::File,
    net::TcpListener,
    path::{Path, PathBuf},
    process::{ExitStatus, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use tokio::process::{Child, Command};

/// A running program, whose standard output and error go to one file. Dropping this kills the program.
#[derive(Debug)]
pub struct Program {
    child: Child,
    log: PathBuf,
}

pub(crate) fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

/// Ports of loopback that are free just now, and all different.
pub(crate) fn free_ports(count: usize) -> Result<Vec<u16>> {
    let listeners = (0..count).map(|_| TcpListener::bind("127.0.0.1:0")).collect::<Result<Vec<_>, _>>()?;
    listeners.iter().map(|listener| Ok(listener.local_addr()?.port())).collect()
}

impl Program {
    pub(crate) fn start(command: &mut Command, log: &Path) -> Result<Self> {
        let file = File::create(log)?;
        command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).kill_on_drop(true);
        let program = command.as_std().get_program().display().to_string();
        let child = command.spawn().with_context(|| format!("cannot start {program}"))?;
        Ok(Self { child, log: log.to_owned() })
    }

    /// All that the program has printed so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// The file that the program prints to.
    pub fn log_path(&self) -> &Path {
        &self.log
    }

    /// The program's exit status, or `None` while it runs.
    pub fn ended(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.child.try_wait()?)
    }

    /// Sends the program a signal, such as `TERM`.
    pub fn signal(&self, name: &str) -> Result<()> {
        let id = self.child.id().context("the program has ended")?;
        xtask::run(std::process::Command::new("sh").args(["-c", &format!("kill -{name} {id}")]))
    }

    /// Awaits `work`. Fails with the program's log if the program ends first.
    pub async fn outlives<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            outcome = work => outcome,
            status = self.child.wait() => bail!("the program ended with {}:\n{}", status?, self.log()),
        }
    }

    /// The CPU time that the program has used. `None` on systems other than Linux.
    pub fn cpu(&self) -> Option<Duration> {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.child.id()?)).ok()?;
        let (_, fields_after_name) = stat.rsplit_once(')')?;
        let user_and_system = fields_after_name.split_whitespace().skip(11).take(2);
        // Linux reports CPU time in hundredths of a second, whatever its own tick is.
        user_and_system.map(|ticks| Some(Duration::from_millis(10) * ticks.parse().ok()?)).sum()
    }

    /// The program's peak resident memory, in MiB. `None` on systems other than Linux.
    pub fn peak_mib(&self) -> Option<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id()?)).ok()?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
        let kib: u64 = peak.trim().trim_end_matches(" kB").parse().ok()?;
        Some(kib.div_ceil(1024))
    }
}

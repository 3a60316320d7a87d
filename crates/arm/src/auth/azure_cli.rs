//! Gets a token from the Azure CLI, for whoever is signed in to it.

use std::{process::Stdio, time::Duration};

use serde_json::{Value, json};
use tokio::{process::Command, time::timeout};

use super::flows::failed;
use crate::Result;

/// A token, in the form that the other flows give it.
pub(super) async fn token(tenant: Option<&str>, audience: &str) -> Result<Value> {
    let mut command = Command::new(if cfg!(windows) { "az.cmd" } else { "az" });
    command
        .args(["account", "get-access-token", "--output", "json", "--resource", audience])
        .args(tenant.map(|tenant| format!("--tenant={tenant}")));
    let run = timeout(Duration::from_secs(30), command.stdin(Stdio::null()).kill_on_drop(true).output()).await;
    let output = run
        .map_err(|_| failed("the Azure CLI did not answer"))?
        .map_err(|error| failed(format_args!("cannot run az: {error}")))?;
    if !output.status.success() {
        return Err(failed(format_args!(
            "az says: {}",
            String::from_utf8_lossy(&output.stderr).lines().next().unwrap_or_default()
        )));
    }
    let answer: Value =
        serde_json::from_slice(&output.stdout).map_err(|_| failed("the Azure CLI's answer is not JSON"))?;
    Ok(json!({"access_token": answer["accessToken"], "expires_on": answer["expires_on"]}))
}

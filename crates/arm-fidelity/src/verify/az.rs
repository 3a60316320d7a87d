//! The sign-in and the cloud of the Azure CLI.

use std::{process::Stdio, time::Duration};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::process::Command;
use url::Url;

/// A subscription to which the Azure CLI is signed in.
#[derive(Clone, Debug)]
pub struct Account {
    /// The subscription's id.
    pub subscription: String,
    /// The subscription's display name.
    pub name: String,
    /// Resource Manager in the CLI's current cloud.
    pub endpoint: Url,
}

impl Account {
    /// Looks a subscription up by its id or name. The CLI answers from its own files.
    pub async fn find(subscription: &str) -> Result<Self> {
        let account = az(&["account", "show", &format!("--subscription={subscription}")]).await?;
        let cloud = az(&["cloud", "show"]).await?;
        let endpoint = cloud["endpoints"]["resourceManager"].as_str().context("az names no Resource Manager")?;
        let endpoint = Url::parse(endpoint).with_context(|| format!("az names {endpoint:?} as Resource Manager"))?;
        ensure!(endpoint.scheme() == "https", "Resource Manager at {endpoint} is not behind HTTPS");
        Ok(Self {
            subscription: account["id"].as_str().context("az names no id for the subscription")?.into(),
            name: account["name"].as_str().unwrap_or_default().into(),
            endpoint,
        })
    }

    pub(super) async fn token(&self) -> Result<String> {
        let answer = az(&["account", "get-access-token", &format!("--subscription={}", self.subscription)]).await?;
        Ok(answer["accessToken"].as_str().context("az gave no access token")?.into())
    }
}

async fn az(arguments: &[&str]) -> Result<Value> {
    let mut command = Command::new(if cfg!(windows) { "az.cmd" } else { "az" });
    command.args(arguments).args(["--output", "json"]).stdin(Stdio::null()).kill_on_drop(true);
    // Ctrl-C must not end a sign-in that the clean-up needs.
    #[cfg(unix)]
    command.process_group(0);
    let output = tokio::time::timeout(Duration::from_mins(1), command.output()).await.context("az does not answer")?;
    let output = output.context("cannot run az: install the Azure CLI, and sign in with `az login`")?;
    ensure!(output.status.success(), "az says: {}", String::from_utf8_lossy(&output.stderr).trim());
    serde_json::from_slice(&output.stdout).context("the answer of az is not JSON")
}

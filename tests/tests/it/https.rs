//! A client of the controller manager's HTTPS port.

use anyhow::Result;

/// The port has a certificate of its own making.
pub(crate) async fn fetch(port: u16, path: &str, token: &str) -> Result<(u16, String)> {
    let client = reqwest::Client::builder().no_proxy().tls_danger_accept_invalid_certs(true).build()?;
    let answer = client.get(format!("https://127.0.0.1:{port}{path}")).bearer_auth(token).send().await?;
    Ok((answer.status().as_u16(), answer.text().await?))
}

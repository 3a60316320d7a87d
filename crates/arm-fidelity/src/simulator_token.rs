//! Signing in to the simulator.

use anyhow::{Context, Result};
use azure_ccm_arm_sim::{Sim, URL};
use bytes::Bytes;
use http::Request;
use serde_json::Value;

/// An access token that `sim` accepts.
pub(crate) fn simulator_token(sim: &Sim) -> Result<String> {
    let request = Request::get(format!("{URL}/msi/token?resource=arm")).header("metadata", "true").body(Bytes::new())?;
    let (_, response) = sim.answer_now(&request, |_| None);
    let answer: Value = serde_json::from_slice(response?.body())?;
    Ok(answer["access_token"].as_str().context("the simulator gave no token")?.to_owned())
}

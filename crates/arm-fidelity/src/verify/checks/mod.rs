//! The checks: one for each behaviour of Azure's that the product or the simulator rests on, and no recording shows.

mod admin_state;
mod load_balancers;
mod preconditions;
mod requests;
mod scale_sets;

use anyhow::{Result, bail};
use futures::future::LocalBoxFuture;

use super::{arm::describe, lab::Lab};
use crate::recording::Exchange;

/// One question to Azure.
#[derive(Clone, Copy)]
pub struct Check {
    /// The name for `--only`, which also names the check's resources and its recording.
    pub name: &'static str,
    /// What is assumed of Azure.
    pub assumption: &'static str,
    /// What the check sees if Azure behaves as the simulator does by default.
    pub expected: &'static str,
    /// What the check makes that Azure charges for.
    pub paid_resources: &'static [&'static str],
    pub(super) run: for<'a> fn(&'a Lab<'a>) -> LocalBoxFuture<'a, Result<String>>,
}

const VM: &str = "VM with its disk";
const LOAD_BALANCER: &str = "internal Standard load balancer";
const PUBLIC_IP: &str = "Standard public IP, attached to nothing";
const DISK: &str = "Standard disk of 4 GiB";

/// Every check. Those with a VM come first, since they take longest.
pub fn checks() -> Vec<Check> {
    [admin_state::CHECKS, scale_sets::CHECKS, preconditions::CHECKS, load_balancers::CHECKS, requests::CHECKS].concat()
}

/// `accepted`, or the status of a refusal. An answer that says nothing about the request is an error.
fn outcome(answer: &Exchange) -> Result<String> {
    match answer.status {
        200..300 => Ok("accepted".into()),
        400 | 404 | 409 | 412 | 413 => Ok(format!("refused with {}", answer.status)),
        _ => bail!("Azure answered {}", describe(answer)),
    }
}

fn either(condition: bool, if_so: &str, if_not: &str) -> Result<String> {
    Ok(if condition { if_so } else { if_not }.into())
}

//! `cargo xtask verify-azure`: asks a subscription about each behaviour of Azure's that no recording shows.
//!
//! Each [`Check`] makes what it needs in one new resource group, looks, and deletes what it made. The group is deleted at
//! the end, whatever has happened.

mod arm;
mod az;
mod checks;
mod lab;
mod redact;
mod report;
mod request;
mod resources;

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use serde_json::json;

pub use self::{
    arm::Arm,
    az::Account,
    checks::{Check, checks},
    report::{Finding, Report},
};
use self::{lab::Lab, request::Request};
use crate::recording::Recording;

/// The checks that run at once. Each has at most one VM, so this also bounds the quota that is needed.
pub const MAX_CONCURRENT_CHECKS: usize = 4;
const GROUPS_API_VERSION: &str = "2021-04-01";

/// Where the checks make their resources.
#[derive(Clone, Debug)]
pub struct Place {
    /// The subscription's id.
    pub subscription: String,
    /// The name of a resource group that does not exist yet.
    pub group: String,
    /// The region in which the checks make their resources.
    pub location: String,
    /// The size of VMs.
    pub vm_size: String,
}

impl Place {
    /// A place in a group with a new random name.
    pub fn new(subscription: &str, location: &str, vm_size: &str) -> Self {
        Self {
            subscription: subscription.into(),
            group: format!("azure-ccm-verify-{:.12}", uuid::Uuid::new_v4().simple().to_string()),
            location: location.into(),
            vm_size: vm_size.into(),
        }
    }

    fn group_id(&self) -> String {
        format!("/subscriptions/{}/resourceGroups/{}", self.subscription, self.group)
    }
}

/// Makes the resource group, runs the checks until they end or `interrupted` does, and deletes the group.
///
/// An error means that no check has run. `progress` hears of each step.
pub async fn verify(
    arm: &Arm,
    place: &Place,
    checks: &[Check],
    interrupted: impl Future<Output = ()>,
    progress: impl Fn(&str),
) -> Result<Report> {
    let group_url = format!("{}?api-version={GROUPS_API_VERSION}", place.group_id());
    let existing = arm.send(&Request::get(&group_url)).await?;
    ensure!(!existing.is_success(), "the resource group {} exists already, and is left alone", place.group);
    ensure!(
        existing.error_code() == "ResourceGroupNotFound",
        "cannot use the subscription: {}",
        arm::describe(&existing)
    );

    // The creation is not interrupted: a deletion that overtook it would leave the group behind.
    progress(&format!("Making the resource group {}.", place.group));
    let group = json!({"location": place.location, "tags": {"purpose": "azure-ccm verify-azure; safe to delete"}});
    let created = arm.send(&Request::put(&group_url, &group)).await.and_then(arm::require_success);
    if let Err(error) = created {
        let error = error.context("cannot make the resource group");
        return match delete_group(arm, &group_url).await {
            Ok(()) => Err(error),
            Err(_) => Err(error.context(format!("look whether the resource group {} exists", place.group))),
        };
    }

    let labs: Vec<_> = checks.iter().map(|check| Lab::new(arm, place, check.name)).collect();
    let seen = Mutex::new(vec![Err("interrupted".to_owned()); checks.len()]);
    let run_all = stream::iter(checks.iter().zip(&labs).enumerate()).for_each_concurrent(
        MAX_CONCURRENT_CHECKS,
        async |(index, (check, lab))| {
            let outcome = (check.run)(lab).await.map_err(|error| format!("{error:#}"));
            progress(&format!("{}: {}", check.name, outcome.as_ref().unwrap_or_else(|error| error)));
            seen.lock()[index] = outcome;
            if let Err(error) = lab.clean_up().await {
                progress(&format!("{}: something is left for the deletion of the group: {error:#}", check.name));
            }
        },
    );
    tokio::select! {
        biased;
        () = interrupted => progress("Interrupted."),
        () = run_all => {}
    }

    progress(&format!("Deleting the resource group {}. Please wait.", place.group));
    let deletion = delete_group(arm, &group_url).await;
    let findings = checks.iter().zip(seen.into_inner()).map(|(check, seen)| Finding { check: *check, seen }).collect();
    let recordings: Vec<Recording> = labs.into_iter().map(Lab::into_recording).collect();
    Ok(Report { findings, recordings, group_left: deletion.err().map(|error| format!("{error:#}")) })
}

/// Ends when Azure says that the group is gone.
async fn delete_group(arm: &Arm, url: &str) -> Result<()> {
    const ATTEMPTS: usize = 5;
    /// A deletion that one resource blocks ends without a word, so the request is repeated now and then.
    const POLLS_PER_ATTEMPT: usize = 60;
    const POLL_INTERVAL: Duration = Duration::from_secs(5);

    let mut last_error = None;
    for _ in 0..ATTEMPTS {
        match arm.send(&Request::delete(url)).await {
            Ok(answer) if answer.error_code() == "ResourceGroupNotFound" => return Ok(()),
            Ok(answer) if answer.is_success() => last_error = None,
            failure => {
                last_error = failure.and_then(arm::require_success).err();
                tokio::time::sleep(POLL_INTERVAL).await;
                continue;
            }
        }
        for _ in 0..POLLS_PER_ATTEMPT {
            let answer = arm.send(&Request::get(url)).await;
            if answer.is_ok_and(|answer| answer.error_code() == "ResourceGroupNotFound") {
                return Ok(());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
    Err(last_error.unwrap_or_else(|| anyhow!("the deletion has not ended")))
}

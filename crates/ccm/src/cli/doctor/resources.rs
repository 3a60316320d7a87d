//! Reading the Azure resources that the config names.

use std::time::Duration;

use azure_ccm_arm::{Call, Error, Field, Priority, Resource, ResourceId};
use serde::de::DeserializeOwned;

use super::findings::Findings;
use crate::{cli::printer::short, context::Context};

/// The settings of each of `doctor`'s calls to Azure.
pub(super) fn call() -> Call {
    Call::new(Priority::Normal).timeout(Duration::from_secs(20))
}

/// Checks that the resource which the config names by `key` exists in the cluster's region, and gives it if so.
pub(super) async fn named<P: DeserializeOwned + Field>(
    context: &Context,
    key: &str,
    id: Option<ResourceId>,
    findings: &mut Findings,
) -> Option<Resource<P>> {
    let Some(id) = id else {
        findings.warn(format!("{key} is not set"), "Set it, unless nothing in the cluster needs it.");
        return None;
    };
    let name = short(id.as_str());
    let found = match context.azure.get::<Resource<P>>(&id, &call()).await {
        Ok(found) => found,
        Err(error @ Error::NotFound { .. }) => {
            findings.fail(format!("{key}: {error}"), "Correct its name or its resource group, or create it.");
            return None;
        }
        Err(error) => {
            let message = format!("{key}: {name} cannot be read: {error}");
            findings.fail(message, "Give the identity a role on its resource group.");
            return None;
        }
    };
    let location = context.config.resources.location.replace(' ', "");
    if found.location != "" && found.location != location.as_str() {
        findings.fail(format!("{name} is in {}, and location is {location:?}", found.location), "Correct location.");
        return None;
    }
    findings.ok(format!("{name} exists"));
    Some(found)
}

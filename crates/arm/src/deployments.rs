//! Template deployments.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    Call, Client, Error, Extensible, GroupId, Kind, Operation, Precondition, ProvisioningState, Resource, Result,
};

/// One run of an ARM template.
pub type Deployment = Resource<DeploymentProperties>;

models! {
    /// The properties of a [`Deployment`].
    DeploymentProperties {
        "provisioningState" => provisioning_state: Extensible<ProvisioningState>,
        /// In RFC 3339, and always in UTC, so that it sorts as text.
        "timestamp" => timestamp: Option<String>,
    }
}

/// The calls on the deployments of one resource group. `deploymentRateLimit` applies.
#[derive(Clone, Copy, Debug)]
pub struct Deployments<'a> {
    client: &'a Client,
    group: &'a GroupId,
}

impl Client {
    /// The calls on the deployments of a group.
    pub fn deployments<'a>(&'a self, group: &'a GroupId) -> Deployments<'a> {
        Deployments { client: self, group }
    }
}

impl Deployments<'_> {
    /// Every deployment in the group, without its parameters and outputs, which can be large and hold secrets.
    pub async fn list(self, call: &Call) -> Result<Vec<Deployment>> {
        let trimmed = |mut deployment: Deployment| {
            deployment.properties.extra = Default::default();
            Some(deployment)
        };
        self.client.list(self.group.collection(Kind::Deployment), call, trimmed).await
    }

    /// The template that a deployment was made from.
    pub async fn template(self, name: &str, call: &Call) -> Result<Value> {
        #[derive(Deserialize)]
        struct Export {
            #[serde(default)]
            template: Value,
        }
        let export: Export =
            self.client.ask(self.group.resource(Kind::Deployment, name).join("exportTemplate"), call).await?;
        if !export.template.is_object() {
            return Err(Error::Malformed(format!("deployment {name} has no template").into()));
        }
        Ok(export.template)
    }

    /// Deploys a template incrementally: resources that the template lacks stay.
    pub async fn deploy(self, name: &str, template: &Value, parameters: &Value, call: &Call) -> Result<Operation> {
        let body = json!({"properties": {"mode": "Incremental", "template": template, "parameters": parameters}});
        self.client.put(self.group.resource(Kind::Deployment, name), &body, Precondition::None, call).await
    }

    /// Deletes the record of a deployment. The resources that the deployment made stay.
    pub async fn delete(self, name: &str, call: &Call) -> Result<()> {
        self.client
            .remove(&self.group.resource(Kind::Deployment, name), Kind::Deployment, false, call)
            .await?
            .finish()
            .await
    }
}

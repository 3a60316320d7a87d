//! The keys that cluster-autoscaler's own Azure provider reads from the same file.

use secrecy::SecretString;
use serde_json::Value as Json;

use crate::{
    reader::Reader,
    tree::{Content, Node},
    value::Value,
};

section! {
    /// How node groups are scaled.
    pub struct Autoscaler {
        /// Delete VMs without waiting for them to shut down, where Azure allows it.
        "enableForceDelete" => force_delete: bool,
        /// Have the autoscaler replace at once a new VM that failed before it ever ran.
        "enableFastDeleteOnFailedProvisioning" => fast_delete: bool,
        /// The deployment whose template makes the VMs of availability set agent pools.
        "deployment" => deployment: Option<String>,
        /// Its parameters, each as `name: {value: …}`.
        "deploymentParameters" => deployment_parameters: Option<Parameters>,
        /// How many records of the deployments that scaling makes are kept.
        "maxDeploymentsCount" => max_deployments: u32 = 10,
    }
}

/// The parameters of a deployment. They hold keys and passwords.
#[derive(Clone, Debug)]
pub struct Parameters(SecretString);

impl Parameters {
    /// A JSON object.
    pub fn json(&self) -> &SecretString {
        &self.0
    }
}

impl Value for Parameters {
    fn kind() -> String {
        "object".into()
    }

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        match node.content {
            Content::Null => None,
            Content::Map(_) => Some(Self(json(node).to_string().into())),
            _ => reader.refuse("expected an object"),
        }
    }
}

fn json(node: &Node) -> Json {
    match &node.content {
        Content::Null => Json::Null,
        Content::Scalar { text, quoted: true } => Json::from(&**text),
        Content::Scalar { text, quoted: false } => serde_json::from_str(text).unwrap_or_else(|_| Json::from(&**text)),
        Content::List(items) => items.iter().map(json).collect(),
        Content::Map(pairs) => pairs.iter().map(|(key, value)| (key.text().unwrap_or_default(), json(value))).collect(),
    }
}

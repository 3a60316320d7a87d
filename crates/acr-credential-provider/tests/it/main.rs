//! The credential provider against a registry and a login host that `arm-sim` plays.
#![allow(clippy::unwrap_used)]

mod answers;
mod parsing;
mod program;

use azure_ccm_arm_sim::Sim;
use serde_json::{Value, json};

fn request(image: &str) -> Value {
    json!({"apiVersion": "credentialprovider.kubelet.k8s.io/v1", "kind": "CredentialProviderRequest", "image": image})
}

/// Whether `registry` accepts the login that `answer` has under `pattern`.
fn can_pull(sim: &Sim, registry: &str, answer: &Value, pattern: &str) -> bool {
    let field = |name: &str| answer["auth"][pattern][name].as_str().unwrap_or_default();
    sim.registry_accepts(registry, field("username"), field("password"))
}

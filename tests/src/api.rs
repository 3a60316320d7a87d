//! An administrator's view of the API server, in plain JSON.

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use http::Request;
use serde_json::{Value, json};

use crate::objects;

/// A client with every right.
#[derive(Clone)]
pub struct Api(pub(crate) kube::Client);

impl Api {
    async fn send(&self, method: &str, path: &str, body: &Value) -> Result<Value> {
        let kind = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let body = if body.is_null() { Vec::new() } else { serde_json::to_vec(body)? };
        let request = Request::builder().method(method).uri(path).header("content-type", kind).body(body)?;
        self.0.request(request).await.with_context(|| format!("{method} {path}"))
    }

    /// The library's own view of a kind, in every namespace.
    pub fn typed<K: kube::Resource<DynamicType = ()>>(&self) -> kube::Api<K> {
        kube::Api::all(self.0.clone())
    }

    /// An object.
    pub async fn get(&self, path: &str) -> Result<Value> {
        self.send("GET", path, &Value::Null).await
    }

    /// The objects of a collection.
    pub async fn list(&self, path: &str) -> Result<Vec<Value>> {
        Ok(self.get(path).await?["items"].as_array().cloned().unwrap_or_default())
    }

    /// Makes an object in a collection.
    pub async fn create(&self, path: &str, object: &Value) -> Result<Value> {
        self.send("POST", path, object).await
    }

    /// Makes many.
    pub async fn create_all(&self, path: &str, objects: impl IntoIterator<Item = Value>) -> Result<()> {
        let create = |object| async move { self.create(path, &object).await.map(drop) };
        stream::iter(objects).map(create).buffer_unordered(8).try_collect().await
    }

    /// Changes an object by a merge patch.
    pub async fn patch(&self, path: &str, patch: Value) -> Result<Value> {
        self.send("PATCH", path, &patch).await
    }

    /// Asks for an object's deletion.
    pub async fn delete(&self, path: &str) -> Result<Value> {
        self.send("DELETE", path, &Value::Null).await
    }

    /// A Node.
    pub async fn node(&self, name: &str) -> Result<Value> {
        self.get(&format!("{}/{name}", objects::NODES)).await
    }

    /// The names of all Nodes, in order.
    pub async fn node_names(&self) -> Result<Vec<String>> {
        Ok(self.list(objects::NODES).await?.iter().map(|node| objects::name(node).to_owned()).collect())
    }

    /// Sets a Node's `Ready` condition, as its kubelet or the node controller would.
    pub async fn set_ready(&self, name: &str, status: &str) -> Result<()> {
        let node = self.node(name).await?;
        let others = node["status"]["conditions"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|condition| condition["type"] != "Ready");
        let conditions: Value = others.cloned().chain([objects::ready(status)]).collect();
        self.patch(&format!("{}/{name}/status", objects::NODES), json!({"status": {"conditions": conditions}}))
            .await
            .map(drop)
    }

    /// The first address in a Service's status.
    pub async fn address(&self, service: &str) -> Result<Option<String>> {
        Ok(objects::address(&self.get(&format!("{}/{service}", objects::SERVICES)).await?).map(Into::into))
    }

    /// Each event about an object of this name, as `reason: message`.
    pub async fn events(&self, name: &str) -> Result<Vec<String>> {
        let events = self.list(&format!("/api/v1/events?fieldSelector=involvedObject.name={name}")).await?;
        Ok(events
            .iter()
            .map(|event| format!("{}: {}", objects::text(&event["reason"]), objects::text(&event["message"])))
            .collect())
    }

    /// Gives a user rights in the whole cluster. Each is an API group, resources and verbs.
    pub async fn grant(&self, user: &str, name: &str, rights: &[(&str, &str, &str)]) -> Result<()> {
        const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
        let words = |text: &str| text.split(' ').collect::<Value>();
        let rules: Value = rights.iter().map(|(group, resources, verbs)| json!({"apiGroups": [group], "resources": words(resources), "verbs": words(verbs)})).collect();
        self.create(&format!("{RBAC}/clusterroles"), &json!({"metadata": {"name": name}, "rules": rules})).await?;
        let binding = json!({"metadata": {"name": name}, "roleRef": {"kind": "ClusterRole", "name": name}, "subjects": [{"kind": "User", "name": user}]});
        self.create(&format!("{RBAC}/clusterrolebindings"), &binding).await.map(drop)
    }
}

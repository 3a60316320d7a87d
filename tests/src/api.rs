//! An administrator's view of the API server, in plain JSON.

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use http::Request;
use serde_json::{Value, json};

use crate::objects::{self, items, text};

/// A client with every right.
#[derive(Clone)]
pub struct Api(pub(crate) kube::Client);

impl Api {
    async fn send(&self, method: &str, path: &str, body: &Value) -> Result<Value> {
        let content_type = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let body = if body.is_null() { Vec::new() } else { serde_json::to_vec(body)? };
        let request = Request::builder().method(method).uri(path).header("content-type", content_type).body(body)?;
        self.0.request(request).await.with_context(|| format!("{method} {path}"))
    }

    /// `kube`'s typed client for the kind `K`, across all namespaces.
    pub fn typed<K: kube::Resource<DynamicType = ()>>(&self) -> kube::Api<K> {
        kube::Api::all(self.0.clone())
    }

    /// Reads the object at `path`.
    pub async fn get(&self, path: &str) -> Result<Value> {
        self.send("GET", path, &Value::Null).await
    }

    /// Reads the objects of the collection at `path`.
    pub async fn list(&self, path: &str) -> Result<Vec<Value>> {
        Ok(items(&self.get(path).await?["items"]).to_vec())
    }

    /// Creates `object` in the collection at `path`, and returns it as stored.
    pub async fn create(&self, path: &str, object: &Value) -> Result<Value> {
        self.send("POST", path, object).await
    }

    /// Creates `objects` in the collection at `path`, several at a time.
    pub async fn create_all(&self, path: &str, objects: impl IntoIterator<Item = Value>) -> Result<()> {
        let create = |object| async move { self.create(path, &object).await.map(drop) };
        stream::iter(objects).map(create).buffer_unordered(8).try_collect().await
    }

    /// Applies a JSON merge patch to the object at `path`.
    pub async fn patch(&self, path: &str, patch: Value) -> Result<Value> {
        self.send("PATCH", path, &patch).await
    }

    /// Asks for the deletion of the object at `path`. Finalizers may keep the object for a while.
    pub async fn delete(&self, path: &str) -> Result<Value> {
        self.send("DELETE", path, &Value::Null).await
    }

    /// Reads the Node of this name.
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
        let mut conditions = items(&node["status"]["conditions"]).to_vec();
        conditions.retain(|condition| condition["type"] != "Ready");
        conditions.push(objects::ready_condition(status));
        self.patch(&format!("{}/{name}/status", objects::NODES), json!({"status": {"conditions": conditions}})).await?;
        Ok(())
    }

    /// The first address in a Service's status.
    pub async fn address(&self, service: &str) -> Result<Option<String>> {
        Ok(objects::address(&self.get(&format!("{}/{service}", objects::SERVICES)).await?).map(Into::into))
    }

    /// Each event about an object of this name, as `reason: message`.
    pub async fn events(&self, name: &str) -> Result<Vec<String>> {
        let events = self.list(&format!("/api/v1/events?fieldSelector=involvedObject.name={name}")).await?;
        Ok(events.iter().map(|event| format!("{}: {}", text(&event["reason"]), text(&event["message"]))).collect())
    }

    /// Binds `user` to a new ClusterRole called `name`. Each right is an API group, resources and verbs; the last two are
    /// lists with spaces between.
    pub async fn grant(&self, user: &str, name: &str, rights: &[(&str, &str, &str)]) -> Result<()> {
        const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
        let list = |words: &str| words.split(' ').collect::<Value>();
        let mut rules = Vec::new();
        for (group, resources, verbs) in rights {
            rules.push(json!({"apiGroups": [group], "resources": list(resources), "verbs": list(verbs)}));
        }
        self.create(&format!("{RBAC}/clusterroles"), &json!({"metadata": {"name": name}, "rules": rules})).await?;
        let binding = json!({
            "metadata": {"name": name},
            "roleRef": {"kind": "ClusterRole", "name": name},
            "subjects": [{"kind": "User", "name": user}],
        });
        self.create(&format!("{RBAC}/clusterrolebindings"), &binding).await?;
        Ok(())
    }
}

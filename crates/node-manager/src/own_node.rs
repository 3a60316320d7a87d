//! The watch of the one Node that this process runs on.

use std::sync::Arc;

use azure_ccm_component::{
    node::NodeView,
    watch::{Changes, Entry, Index},
};
use kube::{Api, Client, runtime::watcher};

/// The Node as it was last seen, which outlasts an outage of the API server. Clones share the watch.
#[derive(Clone)]
pub(crate) struct OwnNode {
    name: String,
    index: Index<NodeView>,
}

impl OwnNode {
    /// Starts the watch, which lasts as long as the process.
    pub(crate) fn watch(name: String, client: Client) -> Self {
        let index = Index::default();
        let selection = watcher::Config::default().fields(&format!("metadata.name={name}"));
        tokio::spawn(index.clone().follow(Api::all(client), selection));
        Self { name, index }
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Waits until the API server has said whether the Node exists.
    pub(crate) async fn subscribe(&self) -> Changes {
        self.index.subscribe().await
    }

    pub(crate) fn get(&self) -> Option<Arc<NodeView>> {
        self.index.get(&self.name)
    }

    pub(crate) fn entry(&self) -> Option<Entry<NodeView>> {
        self.index.entry(&self.name)
    }
}

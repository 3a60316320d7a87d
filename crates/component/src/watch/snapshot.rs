//! Listing objects once, for a command that does not keep running.

use std::time::Duration;

use kube::{Api, Resource, api::ListParams, runtime::watcher};
use tokio::time::timeout;

use super::{
    index::Index,
    view::{Slim, View},
};
use crate::clients::{Clients, describe};

const LIST_TIMEOUT: Duration = Duration::from_mins(2);

/// Every object of a kind that matches the label `selector`, as it is now. The error is a message for the user.
pub async fn snapshot<V: View>(clients: &Clients, selector: Option<&str>) -> Result<Index<V>, String> {
    let api = Api::<Slim<V>>::all(clients.unfenced());
    let index = Index::default();
    let selection = watcher::Config { label_selector: selector.map(Into::into), ..Default::default() };
    let read = async {
        // A watch retries for ever, so one object is asked for first.
        let first = ListParams { label_selector: selection.label_selector.clone(), ..ListParams::default().limit(1) };
        api.list(&first).await.map_err(|error| describe(&error))?;
        tokio::select! {
            () = index.clone().follow(api.clone(), selection) => Err("the watch has ended".to_owned()),
            _ = index.subscribe() => Ok(()),
        }
    };
    let outcome = timeout(LIST_TIMEOUT, read).await.unwrap_or_else(|_| Err("the API server did not answer".into()));
    outcome.map_err(|why| format!("cannot read {}: {why}", V::Of::plural(&())))?;
    Ok(index)
}

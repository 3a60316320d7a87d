//! Keeps an index up to date by listing and watching.
//!
//! This differs from `kube::runtime::watcher` in what it takes on trust. That watcher resumes from its last resource
//! version whatever has happened, and after a restore of etcd then waits in silence for versions that lie in the future.
//!
//! ```text
//! List -> Watch <-> Check --the version has gone back--> List
//!           |
//!           +--the connection fails--> CatchUp -> List
//! ```

use std::{pin::pin, time::Duration};

use azure_ccm_backoff::Backoff;
use futures::StreamExt;
use kube::{
    Api, Resource,
    api::{ListParams, WatchEvent, WatchParams},
    runtime::watcher,
};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{
    index::Index,
    view::{Slim, View},
};
use crate::clients::{describe, status_of};

/// A page of Nodes is held whole while it is read.
const PAGE_SIZE: u32 = 200;
/// The API server ends each watch after this many seconds. A watch that does not end has a dead connection.
const WATCH_SECONDS: u32 = 30;
const CATCH_UP_SECONDS: u32 = 2;
/// A server that ends each watch at once must not make this loop spin.
const MIN_WATCH_TIME: Duration = Duration::from_secs(1);
/// For a client that has no deadlines of its own.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(70);
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(8)).jitter(0.5);

#[derive(Clone, Copy)]
enum State {
    /// Reads every object.
    List,
    /// Follows changes from the last resource version.
    Watch,
    /// Makes sure that the server's resource version is not behind ours.
    Check,
    /// Follows changes for a moment, to learn what was deleted while the connection was down. A list comes next,
    /// because etcd may have been restored meanwhile and have already passed our resource version.
    CatchUp,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("{}", describe(.0))]
    Request(#[from] kube::Error),
    #[error("the API server did not answer in time")]
    Timeout(#[from] tokio::time::error::Elapsed),
}

impl Failure {
    /// Whether the API server no longer has the changes since our resource version, which is routine.
    fn is_expiry(&self) -> bool {
        matches!(self, Self::Request(error) if status_of(error) == Some(410))
    }

    /// Whether resuming the watch could get past this. An answer that is a refusal, or unreadable, would come again.
    fn can_resume(&self) -> bool {
        !matches!(self, Self::Request(kube::Error::Api(_) | kube::Error::SerdeError(_)))
    }
}

struct ListWatch<V: View> {
    index: Index<V>,
    api: Api<Slim<V>>,
    selection: watcher::Config,
    /// How many lists have begun.
    lists: u32,
    /// The resource version up to which the index is current.
    version: String,
}

impl<V: View> Index<V> {
    /// Keeps the index up to date, through any failure, for as long as this runs. Of `selection`, the selectors count.
    pub async fn follow(self, api: Api<Slim<V>>, selection: watcher::Config) {
        let mut list_watch = ListWatch { index: self, api, selection, lists: 0, version: String::new() };
        let mut state = State::List;
        let mut failures = 0_u32;
        loop {
            match list_watch.step(state).await {
                Ok(next) => {
                    // Only a watch shows health: a role that allows `list` and not `watch` must still back off.
                    if matches!(state, State::Watch) {
                        failures = 0;
                    }
                    state = next;
                }
                Err(failure) => {
                    if !failure.is_expiry() {
                        tracing::warn!(kind = %V::Of::kind(&()), error = %failure, "A watch failed, and starts again");
                    }
                    let is_listed = !matches!(state, State::List);
                    state = if is_listed && failure.can_resume() { State::CatchUp } else { State::List };
                    sleep(BACKOFF.delay(failures)).await;
                    failures = failures.saturating_add(1);
                }
            }
        }
    }
}

impl<V: View> ListWatch<V> {
    async fn step(&mut self, state: State) -> Result<State, Failure> {
        match state {
            State::List => {
                self.list().await?;
                Ok(State::Watch)
            }
            State::Watch => {
                let began = Instant::now();
                let first_version = self.version.clone();
                self.watch(WATCH_SECONDS).await?;
                // A watch that ended early may resume on another API server, and one with no news may be in the future.
                let ran_its_time = began.elapsed().as_secs() + 5 >= WATCH_SECONDS.into();
                sleep_until(began + MIN_WATCH_TIME).await;
                Ok(if ran_its_time && self.version != first_version { State::Watch } else { State::Check })
            }
            State::Check => Ok(if self.has_gone_back().await? { State::List } else { State::Watch }),
            State::CatchUp => {
                if !self.has_gone_back().await? {
                    self.watch(CATCH_UP_SECONDS).await?;
                }
                Ok(State::List)
            }
        }
    }

    fn list_params(&self, limit: u32) -> ListParams {
        ListParams {
            label_selector: self.selection.label_selector.clone(),
            field_selector: self.selection.field_selector.clone(),
            limit: Some(limit),
            ..ListParams::default()
        }
    }

    async fn list(&mut self) -> Result<(), Failure> {
        self.lists = self.lists.wrapping_add(1);
        let mut params = self.list_params(PAGE_SIZE);
        loop {
            let page = timeout(REQUEST_TIMEOUT, self.api.list(&params)).await??;
            for object in &page.items {
                self.index.apply(object, self.lists);
            }
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                self.version = page.metadata.resource_version.unwrap_or_default();
                self.index.finish_list(self.lists);
                return Ok(());
            }
        }
    }

    async fn watch(&mut self, seconds: u32) -> Result<(), Failure> {
        let params = WatchParams {
            label_selector: self.selection.label_selector.clone(),
            field_selector: self.selection.field_selector.clone(),
            timeout: Some(seconds),
            ..WatchParams::default()
        };
        let mut events = pin!(timeout(REQUEST_TIMEOUT, self.api.watch(&params, &self.version)).await??);
        while let Some(event) = timeout(REQUEST_TIMEOUT, events.next()).await? {
            self.version = match event? {
                WatchEvent::Added(object) | WatchEvent::Modified(object) => {
                    self.index.apply(&object, self.lists);
                    object.version().into()
                }
                WatchEvent::Deleted(object) => {
                    self.index.delete(&object);
                    object.version().into()
                }
                WatchEvent::Bookmark(bookmark) => bookmark.metadata.resource_version,
                WatchEvent::Error(status) => return Err(kube::Error::Api(status.boxed()).into()),
            };
        }
        Ok(())
    }

    async fn has_gone_back(&self) -> Result<bool, Failure> {
        let page = timeout(REQUEST_TIMEOUT, self.api.list(&self.list_params(1))).await??;
        let current = page.metadata.resource_version.unwrap_or_default();
        let (Ok(current), Ok(ours)) = (current.parse::<u128>(), self.version.parse::<u128>()) else { return Ok(false) };
        if current < ours {
            let kind = V::Of::kind(&());
            tracing::warn!(%kind, "The resource version has gone back from {ours} to {current}, as after a restore of etcd");
        }
        Ok(current < ours)
    }
}

//! Watches that keep a small view of each object, and wake their readers only when a view changes.

mod snapshot;
mod view;

use std::{
    collections::{HashMap, HashSet},
    fmt::Debug,
    sync::{Arc, Weak},
};

use futures::StreamExt;
use kube::{
    Api, Resource,
    runtime::{WatchStreamExt, watcher},
};
use parking_lot::{Mutex, RwLock};
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

pub use self::{
    snapshot::snapshot,
    view::{Meta, Slim, View},
};
use crate::clients::describe;

/// A page of Nodes is held whole while it is read.
const PAGE: u32 = 200;

/// `name`, or `namespace/name`.
pub type ObjectKey = Arc<str>;

/// An object as it was last seen.
#[derive(Debug)]
pub struct Entry<V> {
    /// Its view.
    pub view: Arc<V>,
    /// Its resource version, which changes more often than the view.
    pub version: Box<str>,
    /// When it appeared, if that was after the first list.
    pub appeared: Option<Instant>,
}

struct Held<V> {
    entry: Entry<V>,
    uid: Box<str>,
    /// The number of the list that last showed it, or during which it was last seen.
    list: u32,
}

/// The views of all objects of a kind. Clones share them.
pub struct Index<V>(Arc<Shared<V>>);

struct Shared<V> {
    objects: RwLock<HashMap<ObjectKey, Held<V>>>,
    readers: Mutex<Vec<Weak<Pending>>>,
    synced: watch::Sender<bool>,
}

#[derive(Default)]
struct Pending {
    keys: Mutex<HashSet<ObjectKey>>,
    wake: Notify,
}

/// The keys whose views have changed, each once however often it did.
pub struct Changes(Arc<Pending>);

impl Changes {
    /// Waits for changes. It loses none if it is cancelled.
    pub async fn next(&self) -> HashSet<ObjectKey> {
        loop {
            let keys = self.take();
            if !keys.is_empty() {
                return keys;
            }
            self.0.wake.notified().await;
        }
    }

    /// The changes so far.
    pub fn take(&self) -> HashSet<ObjectKey> {
        std::mem::take(&mut self.0.keys.lock())
    }
}

impl<V> Clone for Index<V> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<V> Default for Index<V> {
    fn default() -> Self {
        Self(Arc::new(Shared {
            objects: RwLock::default(),
            readers: Mutex::default(),
            synced: watch::Sender::new(false),
        }))
    }
}

impl<V: View> Index<V> {
    /// Keeps the index up to date, through any failure, for as long as this runs.
    pub async fn follow(self, api: Api<Slim<V>>, selection: watcher::Config) {
        let mut events = std::pin::pin!(watcher(api, selection.page_size(PAGE)).default_backoff());
        let mut list = 0;
        while let Some(event) = events.next().await {
            match event {
                Ok(watcher::Event::Init) => list += 1,
                Ok(watcher::Event::InitApply(object) | watcher::Event::Apply(object)) => self.apply(&object, list),
                Ok(watcher::Event::Delete(object)) => self.remove(&object.key()),
                Ok(watcher::Event::InitDone) => self.finish_list(list),
                Err(watcher::Error::WatchError(status)) if status.code == 410 => {}
                Err(error) => {
                    let cause = std::error::Error::source(&error).and_then(|cause| cause.downcast_ref()).map(describe);
                    tracing::warn!(kind = %V::Of::kind(&()), error = cause.unwrap_or_else(|| error.to_string()), "A watch failed, and starts again");
                }
            }
        }
    }

    /// A relist changes the index in place, so that old and new are never both held.
    fn apply(&self, object: &Slim<V>, list: u32) {
        let (key, uid) = (object.key(), object.meta.uid.as_deref().unwrap_or_default());
        let mut objects = self.0.objects.write();
        let mut appeared = self.0.synced.borrow().then(Instant::now);
        if let Some(held) = objects.get_mut(&key).filter(|held| *held.uid == *uid) {
            (held.entry.version, held.list, appeared) = (object.version().into(), list, held.entry.appeared);
            if held.entry.view == object.view {
                return;
            }
        }
        let entry = Entry { view: Arc::clone(&object.view), version: object.version().into(), appeared };
        objects.insert(key.clone(), Held { entry, uid: uid.into(), list });
        drop(objects);
        self.announce(&key);
    }

    fn remove(&self, key: &ObjectKey) {
        self.0.objects.write().remove(key);
        self.announce(key);
    }

    fn finish_list(&self, list: u32) {
        let vanished: Vec<_> =
            self.0.objects.read().iter().filter(|(_, held)| held.list != list).map(|(key, _)| key.clone()).collect();
        vanished.iter().for_each(|key| self.remove(key));
        self.0.synced.send_replace(true);
    }

    /// Has the readers look at an object again.
    pub fn announce(&self, key: &ObjectKey) {
        self.0.readers.lock().retain(|reader| {
            let Some(reader) = reader.upgrade() else { return false };
            reader.keys.lock().insert(key.clone());
            reader.wake.notify_one();
            true
        });
    }

    /// Waits until the first list is whole. The changes begin with every key.
    pub async fn subscribe(&self) -> Changes {
        self.0.synced.subscribe().wait_for(|synced| *synced).await.ok();
        let pending = Arc::new(Pending::default());
        self.0.readers.lock().push(Arc::downgrade(&pending));
        let keys: Vec<_> = self.0.objects.read().keys().cloned().collect();
        pending.keys.lock().extend(keys);
        Changes(pending)
    }

    /// One object's view.
    pub fn get(&self, key: &str) -> Option<Arc<V>> {
        self.0.objects.read().get(key).map(|held| Arc::clone(&held.entry.view))
    }

    /// One object's view, with its version.
    pub fn entry(&self, key: &str) -> Option<Entry<V>> {
        let objects = self.0.objects.read();
        let Entry { view, version, appeared } = &objects.get(key)?.entry;
        Some(Entry { view: Arc::clone(view), version: version.clone(), appeared: *appeared })
    }

    /// Every view, in no order.
    pub fn all(&self) -> Vec<Arc<V>> {
        self.0.objects.read().values().map(|held| Arc::clone(&held.entry.view)).collect()
    }
}

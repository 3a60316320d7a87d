//! Labels, which thousands of objects mostly have in common.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, LazyLock},
};

use parking_lot::Mutex;

static INTERNED: LazyLock<Mutex<HashSet<Arc<str>>>> = LazyLock::new(Mutex::default);

/// An object's labels. Equal keys and values are stored once in the process.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Labels(Box<[(Arc<str>, Arc<str>)]>);

impl Labels {
    /// The value of a label.
    pub fn get(&self, key: &str) -> Option<&str> {
        let found = self.0.binary_search_by(|(candidate, _)| (**candidate).cmp(key));
        found.ok().map(|index| &*self.0[index].1)
    }

    /// Every label, in the order of the keys.
    pub fn pairs(&self) -> &[(Arc<str>, Arc<str>)] {
        &self.0
    }
}

impl From<BTreeMap<String, String>> for Labels {
    fn from(labels: BTreeMap<String, String>) -> Self {
        let mut interned = INTERNED.lock();
        Self(
            labels.into_iter().map(|(key, value)| (intern(&mut interned, key), intern(&mut interned, value))).collect(),
        )
    }
}

fn intern(interned: &mut HashSet<Arc<str>>, text: String) -> Arc<str> {
    if let Some(known) = interned.get(text.as_str()) {
        return Arc::clone(known);
    }
    // Before the set grows, texts that no object has any more are dropped. The spare room keeps such sweeps rare.
    if interned.len() == interned.capacity() {
        interned.retain(|text| Arc::strong_count(text) > 1);
        interned.reserve(interned.len());
    }
    let text = Arc::<str>::from(text);
    interned.insert(Arc::clone(&text));
    text
}

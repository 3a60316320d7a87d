//! A map from keys to sets, which holds no empty set.

use std::{collections::HashMap, hash::Hash};

/// Each set is a sorted list. Most have one value, for which a `BTreeSet` would allocate room for eleven.
#[derive(Debug)]
pub(crate) struct MultiMap<K, V>(HashMap<K, Vec<V>>);

impl<K, V> Default for MultiMap<K, V> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Eq + Hash, V: Ord> MultiMap<K, V> {
    pub(crate) fn get<'a>(&'a self, key: &K) -> impl Iterator<Item = &'a V> + Clone + use<'a, K, V> {
        self.0.get(key).into_iter().flatten()
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &K> {
        self.0.keys()
    }

    pub(crate) fn insert(&mut self, key: K, value: V) {
        let values = self.0.entry(key).or_insert_with(|| Vec::with_capacity(1));
        if let Err(position) = values.binary_search(&value) {
            values.insert(position, value);
        }
    }

    pub(crate) fn remove(&mut self, key: &K, value: &V) {
        let Some(values) = self.0.get_mut(key) else { return };
        if let Ok(position) = values.binary_search(value) {
            values.remove(position);
        }
        if values.is_empty() {
            self.0.remove(key);
        }
    }
}

//! Walks the tree, matching keys without case and gathering every problem.

use std::collections::{BTreeMap, HashMap};

use crate::{
    Problem,
    tree::{Content, Node},
    value::Value,
};

/// Bounds the messages about a file that is not a config at all.
const MAX_PROBLEMS: usize = 100;

/// If one of these keys is misspelt, its default drains pools, moves or deletes load balancers, or lets any Service onto
/// one. So a near miss is an error, where any other unknown key is a warning.
const SAFEGUARDS: [&str; 9] = [
    "allowServicePlacement",
    "loadBalancerBackendPoolConfigurationType",
    "loadBalancerName",
    "loadBalancerResourceGroup",
    "multipleStandardLoadBalancerConfigurations",
    "nodeSelector",
    "preConfiguredBackendPoolLoadBalancerTypes",
    "serviceLabelSelector",
    "serviceNamespaceSelector",
];
const MAX_EDITS_OF_NEAR_MISS: usize = 2;
/// A known key is suggested if it is at least this similar, on a scale of 0 to 1.
const MIN_SIMILARITY: f64 = 0.6;

#[derive(Default)]
pub(crate) struct Problems {
    pub(crate) errors: Vec<Problem>,
    pub(crate) warnings: Vec<Problem>,
}

#[derive(Default)]
pub(crate) struct Reader {
    /// The key being read.
    path: String,
    /// The line of each key that has been read, by its path.
    lines: HashMap<String, usize>,
    problems: Problems,
}

impl Reader {
    pub(crate) fn finish(mut self) -> Problems {
        for list in [&mut self.problems.errors, &mut self.problems.warnings] {
            list.sort_by_key(|problem| problem.line.unwrap_or(usize::MAX));
        }
        self.problems
    }

    /// Reports that the value being read is wrong.
    pub(crate) fn refuse<T>(&mut self, message: impl Into<String>) -> Option<T> {
        self.error(&self.path.clone(), message);
        None
    }

    /// Warns about the value being read.
    pub(crate) fn warn_here(&mut self, message: impl Into<String>) {
        self.warn(&self.path.clone(), message);
    }

    /// Reports the first error about `key`; later ones only follow from it.
    pub(crate) fn error(&mut self, key: &str, message: impl Into<String>) {
        if self.problems.errors.iter().all(|problem| problem.key.as_deref() != Some(key)) {
            let problem = self.problem(key, message.into());
            push(&mut self.problems.errors, problem);
        }
    }

    pub(crate) fn warn(&mut self, key: &str, message: impl Into<String>) {
        let problem = self.problem(key, message.into());
        push(&mut self.problems.warnings, problem);
    }

    /// Warns about a line, without naming what is on it.
    pub(crate) fn warn_at(&mut self, line: usize, message: &str) {
        push(&mut self.problems.warnings, Problem::in_text(Some(line), message));
    }

    /// A key that is missing is placed on the line of the object that lacks it.
    fn problem(&self, key: &str, message: String) -> Problem {
        let line = self.lines.get(key).or_else(|| self.lines.get(key.rsplit_once('.')?.0));
        Problem { line: line.copied(), key: Some(key.to_owned()), message }
    }

    /// Runs `read` one step down the path: `step` is a key, or an index in brackets.
    pub(crate) fn within<T>(&mut self, step: &str, line: usize, read: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.path.len();
        if outer > 0 && !step.starts_with('[') {
            self.path.push('.');
        }
        self.path.push_str(step);
        self.lines.insert(self.path.clone(), line);
        let value = read(self);
        self.path.truncate(outer);
        value
    }

    /// Reads a mapping with `read`, then reports the keys that it did not ask for.
    pub(crate) fn object<T>(&mut self, node: &Node, read: impl FnOnce(&mut Fields<'_>, &mut Self) -> T) -> Option<T> {
        let mut fields = Fields { entries: BTreeMap::new(), known: Vec::new(), absent: Vec::new() };
        for entry in self.entries(node)? {
            fields.entries.entry(entry.key.trim().to_ascii_lowercase()).or_default().push(entry);
        }
        let value = read(&mut fields, self);
        fields.report_unknown(self);
        Some(value)
    }

    /// The entries of a mapping; those that `<<` merges in come first.
    pub(crate) fn entries<'a>(&mut self, node: &'a Node) -> Option<Vec<Entry<'a>>> {
        let Content::Map(pairs) = &node.content else { return self.refuse("expected an object") };
        let mut merged = Vec::new();
        let mut own = Vec::new();
        for (key, value) in pairs.iter() {
            match (key.text().unwrap_or_default(), &value.content) {
                ("<<", Content::Map(_)) => merged.extend(self.entries(value)?),
                ("<<", Content::List(maps)) => {
                    for map in maps.iter().rev() {
                        merged.extend(self.entries(map)?);
                    }
                }
                (text, _) => own.push(Entry { key: text, line: key.line, value, merged: false }),
            }
        }
        Some(merged.into_iter().map(|entry| Entry { merged: true, ..entry }).chain(own).collect())
    }
}

fn push(list: &mut Vec<Problem>, problem: Problem) {
    if list.len() < MAX_PROBLEMS {
        list.push(problem);
    }
}

pub(crate) struct Entry<'a> {
    pub(crate) key: &'a str,
    pub(crate) line: usize,
    pub(crate) value: &'a Node,
    merged: bool,
}

/// The entries of one object that have not been read yet, by key in lower case.
pub(crate) struct Fields<'a> {
    entries: BTreeMap<String, Vec<Entry<'a>>>,
    /// Every key that was asked for.
    known: Vec<&'static str>,
    /// Those of them that the object does not have.
    absent: Vec<&'static str>,
}

impl Fields<'_> {
    /// The value of `key`, unless it is absent, selects the default, or is wrong.
    pub(crate) fn take<T: Value>(&mut self, key: &'static str, reader: &mut Reader) -> Option<T> {
        self.known.push(key);
        let Some(entries) = self.entries.remove(&key.to_ascii_lowercase()) else {
            self.absent.push(key);
            return None;
        };
        // As upstream: the last of one spelling wins, and among spellings the one that sorts last.
        let entry = entries.iter().max_by_key(|entry| entry.key)?;
        reader.within(key, entry.line, |reader| {
            if entries.iter().filter(|entry| !entry.merged).count() > 1 {
                reader.warn_here("is set more than once; this line counts");
            }
            let unset = matches!(entry.value.content, Content::Null) || entry.value.text() == Some("");
            if unset { None } else { T::read(entry.value, reader) }
        })
    }

    /// Leaves the keys that have not been taken unreported.
    pub(crate) fn ignore_the_rest(&mut self) {
        self.entries.clear();
    }

    fn report_unknown(self, reader: &mut Reader) {
        for entry in self.entries.values().filter_map(|entries| entries.last()).take(MAX_PROBLEMS) {
            let has_value = !matches!(entry.value.content, Content::Null);
            let is_name = (1..=64).contains(&entry.key.len())
                && entry.key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-$".contains(&byte));
            if is_name && has_value {
                reader.within(entry.key, entry.line, |reader| self.report_unknown_name(entry.key, reader));
                continue;
            }
            // After a slip in punctuation, what parses as a key may hold a secret, so it is not quoted.
            let is_slip = !is_name && (!has_value || entry.key.contains(['"', '“', '”']));
            let text = entry.key.to_ascii_lowercase();
            let swallowed = self.absent.iter().filter(|key| text.contains(&key.to_ascii_lowercase()));
            match swallowed.max_by_key(|key| key.len()) {
                Some(key) if is_slip => reader.within(key, entry.line, |reader| {
                    reader.refuse::<()>("cannot be read; check the quotes, colon and comma around it");
                }),
                _ if self.is_label_selector() => {
                    reader.refuse::<()>("expected only matchLabels and matchExpressions");
                }
                _ => reader.warn_at(entry.line, "unknown key, ignored; check the quotes, colon and comma around it"),
            }
        }
    }

    fn report_unknown_name(&self, name: &str, reader: &mut Reader) {
        let name = name.to_ascii_lowercase().replace(['_', '-'], "");
        let nearest = self.nearest(&name);
        let hint = nearest.map(|key| format!("; did you mean {key}?")).unwrap_or_default();
        let misses_safeguard = nearest.is_some_and(|key| {
            SAFEGUARDS.contains(&key)
                && self.absent.contains(&key)
                && strsim::damerau_levenshtein(&name, &key.to_ascii_lowercase()) <= MAX_EDITS_OF_NEAR_MISS
        });
        if self.is_label_selector() {
            reader.refuse::<()>(format!("a selector has only matchLabels and matchExpressions{hint}"));
        } else if misses_safeguard {
            reader.refuse::<()>(format!("unknown key, which is not safe to ignore{hint}"));
        } else {
            reader.warn_here(format!("unknown key, ignored{hint}"));
        }
    }

    /// A selector whose keys were ignored would be empty, and match everything.
    fn is_label_selector(&self) -> bool {
        self.known.contains(&"matchLabels")
    }

    fn nearest(&self, unknown: &str) -> Option<&'static str> {
        let similarity = |key: &str| strsim::normalized_damerau_levenshtein(unknown, &key.to_ascii_lowercase());
        let scored = self.known.iter().map(|key| (similarity(key), *key));
        scored.filter(|(score, _)| *score >= MIN_SIMILARITY).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, key)| key)
    }
}

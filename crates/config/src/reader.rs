//! Walks the tree, matching keys without case and gathering every problem.

use std::collections::{BTreeMap, HashMap};

use crate::{
    Problem,
    tree::{Content, Node},
    value::Value,
};

/// Bounds the messages about a file that is not a config at all.
const MAX_FINDINGS: usize = 100;

#[derive(Default)]
pub(crate) struct Findings {
    pub(crate) errors: Vec<Problem>,
    pub(crate) warnings: Vec<Problem>,
}

#[derive(Default)]
pub(crate) struct Reader {
    /// The key being read.
    path: String,
    lines: HashMap<String, usize>,
    findings: Findings,
}

impl Reader {
    pub(crate) fn finish(mut self) -> Findings {
        for list in [&mut self.findings.errors, &mut self.findings.warnings] {
            list.sort_by_key(|problem| problem.line.unwrap_or(usize::MAX));
        }
        self.findings
    }

    /// Reports that the value being read is wrong.
    pub(crate) fn refuse<T>(&mut self, message: impl Into<String>) -> Option<T> {
        self.error(&self.path.clone(), message);
        None
    }

    /// Reports that the value being read is odd.
    pub(crate) fn remark(&mut self, message: impl Into<String>) {
        self.warn(&self.path.clone(), message);
    }

    /// Reports the first error about `key`; later ones only follow from it.
    pub(crate) fn error(&mut self, key: &str, message: impl Into<String>) {
        if self.findings.errors.iter().all(|problem| problem.key.as_deref() != Some(key)) {
            let problem = self.problem(key, message.into());
            push(&mut self.findings.errors, problem);
        }
    }

    pub(crate) fn warn(&mut self, key: &str, message: impl Into<String>) {
        let problem = self.problem(key, message.into());
        push(&mut self.findings.warnings, problem);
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
        let mut fields = Fields { entries: BTreeMap::new(), known: Vec::new() };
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
        let (mut merged, mut own) = (Vec::new(), Vec::new());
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
    if list.len() < MAX_FINDINGS {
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
    known: Vec<&'static str>,
}

impl Fields<'_> {
    /// The value of `key`, unless it is absent, selects the default, or is wrong.
    pub(crate) fn take<T: Value>(&mut self, key: &'static str, reader: &mut Reader) -> Option<T> {
        self.known.push(key);
        let entries = self.entries.remove(&key.to_ascii_lowercase())?;
        // As upstream: the last of one spelling wins, and among spellings the one that sorts last.
        let entry = entries.iter().max_by_key(|entry| entry.key)?;
        reader.within(key, entry.line, |reader| {
            if entries.iter().filter(|entry| !entry.merged).count() > 1 {
                reader.remark("is set more than once; this line counts");
            }
            let unset = matches!(entry.value.content, Content::Null) || entry.value.text() == Some("");
            if unset { None } else { T::read(entry.value, reader) }
        })
    }

    fn report_unknown(self, reader: &mut Reader) {
        for entry in self.entries.values().filter_map(|entries| entries.last()).take(MAX_FINDINGS) {
            let has_value = !matches!(entry.value.content, Content::Null);
            let is_name = (1..=64).contains(&entry.key.len())
                && entry.key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-$".contains(&byte));
            if is_name && has_value {
                let hint = self.nearest(entry.key).map(|key| format!("; did you mean {key}?")).unwrap_or_default();
                reader.within(entry.key, entry.line, |reader| reader.remark(format!("unknown key, ignored{hint}")));
            } else {
                // After a slip in punctuation, what parses as a key may be a secret.
                let message = "unknown key, ignored; check the quotes, colon and comma around it";
                push(&mut reader.findings.warnings, Problem::in_text(Some(entry.line), message));
            }
        }
    }

    fn nearest(&self, unknown: &str) -> Option<&'static str> {
        let unknown = unknown.to_ascii_lowercase().replace(['_', '-'], "");
        let likeness = |key: &str| strsim::normalized_damerau_levenshtein(&unknown, &key.to_ascii_lowercase());
        let scored = self.known.iter().map(|key| (likeness(key), *key));
        scored.filter(|(score, _)| *score >= 0.6).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, key)| key)
    }
}

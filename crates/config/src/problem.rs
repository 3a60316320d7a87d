//! What can be wrong with a config.

use std::{fmt, io};

/// Why a config cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file could not be read.
    #[error("cannot read {origin}: {cause}")]
    Unreadable {
        /// The file's path.
        origin: String,
        /// The operating system's error.
        cause: io::Error,
    },
    /// The content is wrong.
    #[error("{}", .problems.iter().map(|problem| problem.describe(.origin)).collect::<Vec<_>>().join("\n"))]
    Invalid {
        /// The file or Secret.
        origin: String,
        /// Every error, followed by every warning.
        problems: Vec<Problem>,
    },
}

/// One error or warning about a config. It never quotes a value.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Problem {
    /// The line, counted from one.
    pub line: Option<usize>,
    /// The path of the key, such as `auxiliaryTokenProvider.vaultName`.
    pub key: Option<String>,
    /// What is wrong.
    pub message: String,
}

impl Problem {
    pub(crate) fn in_text(line: Option<usize>, message: impl Into<String>) -> Self {
        Self { line, key: None, message: message.into() }
    }

    /// The problem as `origin:line: key: message`.
    pub fn describe(&self, origin: &str) -> String {
        match self.line {
            Some(line) => format!("{origin}:{line}: {self}"),
            None => format!("{origin}: {self}"),
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.key {
            Some(key) => write!(f, "{key}: {}", self.message),
            None => f.write_str(&self.message),
        }
    }
}

//! What `doctor` has found, and how it is printed.

use serde::Serialize;

use crate::cli::{
    printer::{self, Tone, say},
    session::Output,
};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Ok,
    Warning,
    Failure,
}

/// The result of one check.
#[derive(Serialize)]
struct Finding {
    status: Status,
    message: String,
    /// The list that the message introduces, if there is one.
    items: Vec<String>,
    remedy: Option<String>,
}

/// The results so far. As text, each is printed when it is found, since a check can wait long for an answer.
pub(super) struct Findings {
    output: Output,
    all: Vec<Finding>,
}

impl Findings {
    pub(super) fn new(output: Output) -> Self {
        Self { output, all: Vec::new() }
    }

    pub(super) fn ok(&mut self, message: impl AsRef<str>) {
        self.add(Finding { status: Status::Ok, message: message.as_ref().into(), items: Vec::new(), remedy: None });
    }

    pub(super) fn warn(&mut self, message: impl AsRef<str>, remedy: &str) {
        self.list(Status::Warning, message, Vec::new(), remedy);
    }

    pub(super) fn fail(&mut self, message: impl AsRef<str>, remedy: &str) {
        self.list(Status::Failure, message, Vec::new(), remedy);
    }

    /// A finding with a list, which is printed one item a line.
    pub(super) fn list(&mut self, status: Status, message: impl AsRef<str>, items: Vec<String>, remedy: &str) {
        self.add(Finding { status, message: message.as_ref().into(), items, remedy: Some(remedy.into()) });
    }

    /// Fails if a limit is reached, and warns from 80% of it.
    pub(super) fn headroom(&mut self, what: &str, used: usize, limit: usize, remedy: &str) {
        let message = format!("{what}: {used} of {limit}");
        if used >= limit {
            self.fail(message, remedy);
        } else if used * 10 >= limit * 8 {
            self.warn(message, remedy);
        } else {
            self.ok(message);
        }
    }

    /// Ends the report, and gives the exit status.
    pub(super) fn finish(self) -> u8 {
        let count = |status| self.all.iter().filter(|finding| finding.status == status).count();
        let failures = count(Status::Failure);
        let warnings = count(Status::Warning);
        match self.output {
            Output::Text => say(Tone::Plain, format!("{failures} failures, {warnings} warnings.")),
            Output::Json => {
                printer::json(&serde_json::json!({"checks": self.all, "failures": failures, "warnings": warnings}));
            }
        }
        u8::from(failures > 0)
    }

    fn add(&mut self, finding: Finding) {
        if self.output == Output::Text {
            finding.print();
        }
        self.all.push(finding);
    }
}

impl Finding {
    fn print(&self) {
        let (tone, mark) = match self.status {
            Status::Ok => (Tone::Good, "ok"),
            Status::Warning => (Tone::Notable, "WARN"),
            Status::Failure => (Tone::Bad, "FAIL"),
        };
        let colon = if self.items.is_empty() { "" } else { ":" };
        say(tone, format!("{mark:6}{}{colon}", self.message));
        for item in &self.items {
            say(tone, format!("      - {item}"));
        }
        if let Some(remedy) = &self.remedy {
            say(Tone::Plain, format!("      {remedy}"));
        }
    }
}

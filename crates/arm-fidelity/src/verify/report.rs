//! What the checks have seen.

use std::fmt;

use super::Check;
use crate::recording::Recording;

/// What one check has seen.
#[derive(Clone)]
pub struct Finding {
    /// What Azure was asked.
    pub check: Check,
    /// Azure's behaviour in a few words, or why the check could not tell.
    pub seen: Result<String, String>,
}

impl Finding {
    /// Whether Azure behaved as the simulator does by default.
    pub fn is_as_expected(&self) -> bool {
        self.seen.as_deref() == Ok(self.check.expected)
    }

    fn result(&self) -> &'static str {
        match &self.seen {
            _ if self.is_as_expected() => "ok",
            Ok(_) => "DIFFERS",
            Err(_) => "NO ANSWER",
        }
    }
}

/// The result of a run. `Display` gives the table.
pub struct Report {
    /// One for each check, in order.
    pub findings: Vec<Finding>,
    /// The exchanges of each check, without secrets.
    pub recordings: Vec<Recording>,
    /// Why the resource group may still exist, if it may.
    pub group_left: Option<String>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows = vec![["Check", "Assumption", "Expected", "Seen", "Result"]];
        for finding in &self.findings {
            let Check { name, assumption, expected, .. } = finding.check;
            rows.push([name, assumption, expected, finding.seen.as_deref().unwrap_or("-"), finding.result()]);
        }
        let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or_default();
        for row in &rows {
            let cells: Vec<_> =
                row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", width(column))).collect();
            writeln!(f, "{}", cells.join("  ").trim_end())?;
        }
        writeln!(f)?;
        for finding in &self.findings {
            if let Err(reason) = &finding.seen {
                writeln!(f, "{}: {reason}", finding.check.name)?;
            }
        }
        let count = |result: &str| self.findings.iter().filter(|finding| finding.result() == result).count();
        write!(
            f,
            "{} checks: {} as expected, {} differing, {} without an answer",
            self.findings.len(),
            count("ok"),
            count("DIFFERS"),
            count("NO ANSWER")
        )
    }
}

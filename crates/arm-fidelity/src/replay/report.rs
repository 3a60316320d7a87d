//! The result of a replay.

use std::{collections::BTreeMap, fmt};

/// How one exchange compares.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The client and the simulator agree with Azure.
    Agreed {
        /// The recording had not shown the resource as it then was, so the simulator was seeded from this very answer.
        /// That tests the client in full, and the simulator only in part.
        seeded: bool,
    },
    /// The client or the simulator differs from Azure, in each of these ways.
    Differs(Vec<String>),
    /// The exchange was not compared, for this reason.
    Skipped(String),
}

/// One exchange and its verdict.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The file and the line.
    pub place: String,
    /// The method and the type of resource.
    pub request: String,
    /// How the exchange compares.
    pub verdict: Verdict,
}

/// The verdicts on all exchanges. `Display` gives the differences, the skips by reason, and the counts.
#[derive(Clone, Debug)]
pub struct Report {
    /// Every exchange, in order.
    pub entries: Vec<Entry>,
}

impl Report {
    /// The number of exchanges that agree.
    pub fn agreed(&self) -> usize {
        self.count(|verdict| matches!(verdict, Verdict::Agreed { .. }))
    }

    /// The number of exchanges that differ.
    pub fn differing(&self) -> usize {
        self.count(|verdict| matches!(verdict, Verdict::Differs(_)))
    }

    /// The number of exchanges that were skipped.
    pub fn skipped(&self) -> usize {
        self.count(|verdict| matches!(verdict, Verdict::Skipped(_)))
    }

    fn count(&self, matches: impl Fn(&Verdict) -> bool) -> usize {
        self.entries.iter().filter(|entry| matches(&entry.verdict)).count()
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}: ", self.place, self.request)?;
        match &self.verdict {
            Verdict::Agreed { seeded: false } => write!(f, "agreed"),
            Verdict::Agreed { seeded: true } => write!(f, "agreed, seeded from this answer"),
            Verdict::Skipped(reason) => write!(f, "skipped: {reason}"),
            Verdict::Differs(differences) => write!(f, "differs\n    {}", differences.join("\n    ")),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut skips: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for entry in &self.entries {
            if let Verdict::Skipped(reason) = &entry.verdict {
                skips.entry(reason).or_default().push(&entry.place);
            }
        }
        if !skips.is_empty() {
            writeln!(f, "Skipped:")?;
        }
        for (reason, places) in skips {
            writeln!(f, "{:6}  {reason} (first at {})", places.len(), places[0])?;
        }
        if self.differing() > 0 {
            writeln!(f, "Differing:")?;
        }
        for entry in self.entries.iter().filter(|entry| matches!(entry.verdict, Verdict::Differs(_))) {
            writeln!(f, "  {entry}")?;
        }
        write!(
            f,
            "{} exchanges: {} agreed ({} of them seeded from their own answer), {} differing, {} skipped",
            self.entries.len(),
            self.agreed(),
            self.count(|verdict| *verdict == Verdict::Agreed { seeded: true }),
            self.differing(),
            self.skipped(),
        )
    }
}

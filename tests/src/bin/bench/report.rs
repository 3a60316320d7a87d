//! The results: a table in Markdown, and a chart in SVG.

use std::{fmt, time::Duration};

use anyhow::{Context, Result};

use crate::floor::Floor;

const HEADING: &str = "\
| Work | Seconds | Floor, seconds | Requests | Floor, requests | Writes | 429s | CPU seconds | Control plane CPU seconds | Peak MiB |
|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|";

/// The rows that the README shows.
const HEADLINES: [&str; 4] = [
    "One Service is created beside 200",
    "200 Services on 500 Nodes",
    "One Node joins under 200 Services",
    "5000 Nodes are initialised",
];
const HEADLINES_HEADING: &str = "\
| Work | Seconds | Requests to Azure | Throttled | Peak MiB |
|---|--:|--:|--:|--:|";

const LABEL_WIDTH: f64 = 270.0;
const MAX_BAR_WIDTH: f64 = 420.0;
const TITLE_HEIGHT: usize = 40;
const ROW_HEIGHT: usize = 26;

/// What one piece of work cost. CPU and memory are known only on Linux.
pub(crate) struct Row {
    pub(crate) work: String,
    pub(crate) time: Duration,
    pub(crate) floor: Option<Floor>,
    pub(crate) requests: usize,
    pub(crate) writes: usize,
    pub(crate) throttled: usize,
    pub(crate) cpu: Option<Duration>,
    pub(crate) control_plane_cpu: Option<Duration>,
    pub(crate) peak_mib: Option<u64>,
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = |time: Option<Duration>, digits| time.map(|time| format!("{:.digits$}", time.as_secs_f64()));
        let cells = [
            Some(self.work.clone()),
            seconds(Some(self.time), 1),
            seconds(self.floor.map(|floor| floor.time), 1),
            Some(self.requests.to_string()),
            self.floor.map(|floor| floor.requests.to_string()),
            Some(self.writes.to_string()),
            Some(self.throttled.to_string()),
            seconds(self.cpu, 2),
            seconds(self.control_plane_cpu, 1),
            self.peak_mib.map(|peak| peak.to_string()),
        ];
        write!(f, "| {} |", cells.map(Option::unwrap_or_default).join(" | "))
    }
}

/// The rows so far. Each is printed as it comes, since a run takes minutes.
pub(crate) struct Report {
    rows: Vec<Row>,
}

impl Report {
    pub(crate) fn start() -> Self {
        println!("{HEADING}");
        Self { rows: Vec::new() }
    }

    pub(crate) fn add(&mut self, row: Row) {
        println!("{row}");
        self.rows.push(row);
    }

    /// The table as it was printed.
    pub(crate) fn table(&self) -> String {
        let rows: Vec<_> = self.rows.iter().map(Row::to_string).collect();
        format!("{HEADING}\n{}", rows.join("\n"))
    }

    /// A short table of the [`HEADLINES`].
    pub(crate) fn headlines(&self) -> Result<String> {
        let mut table = HEADLINES_HEADING.to_owned();
        for work in HEADLINES {
            let row = self.rows.iter().find(|row| row.work == work).with_context(|| format!("no row is {work:?}"))?;
            let seconds = row.time.as_secs_f64();
            let peak = row.peak_mib.map(|peak| peak.to_string()).unwrap_or_default();
            table += &format!("\n| {work} | {seconds:.1} | {} | {} | {peak} |", row.requests, row.throttled);
        }
        Ok(table)
    }

    /// One bar for each row that has a floor.
    pub(crate) fn chart(&self) -> String {
        let rows: Vec<_> = self.rows.iter().filter_map(|row| Some((row, row.floor?))).collect();
        let longest = rows.iter().map(|(row, _)| row.time.as_secs_f64()).fold(1.0, f64::max);
        let width_of = |time: Duration| time.as_secs_f64() / longest * MAX_BAR_WIDTH;

        let mut bars = String::new();
        for (index, (row, floor)) in rows.iter().enumerate() {
            let top = TITLE_HEIGHT + index * ROW_HEIGHT;
            let baseline = top + 14;
            let width = width_of(row.time);
            let floor_width = width_of(floor.time);
            let label_end = LABEL_WIDTH - 8.0;
            let figure_start = LABEL_WIDTH + width + 6.0;
            let work = &row.work;
            let seconds = row.time.as_secs_f64();
            bars += &format!(
                r##"<text x="{label_end}" y="{baseline}" text-anchor="end">{work}</text>
<rect x="{LABEL_WIDTH}" y="{top}" width="{width:.1}" height="18" fill="#8ab6e6"/>
<rect x="{LABEL_WIDTH}" y="{top}" width="{floor_width:.1}" height="18" fill="#1b4a7d"/>
<text x="{figure_start:.1}" y="{baseline}">{seconds:.1} s</text>
"##
            );
        }
        let height = TITLE_HEIGHT + rows.len() * ROW_HEIGHT + 10;
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="{LABEL_WIDTH}" y="24" font-weight="bold">Time to converge. The dark part is Azure's floor.</text>
{bars}</svg>
"#
        )
    }
}

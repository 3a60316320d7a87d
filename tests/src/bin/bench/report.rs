//! The table, in Markdown, and the chart.

use std::{fmt, time::Duration};

use crate::floor::Floor;

pub(crate) const HEADING: &str = "\
| Work | Seconds | Floor | Requests | Floor | Writes | 429s | CPU seconds | The control plane's | Peak MiB |
|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|";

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

/// One bar for each row that has a floor.
pub(crate) fn chart(rows: &[Row]) -> String {
    const LEFT: f64 = 270.0;
    const MAX_BAR: f64 = 420.0;
    let rows: Vec<_> = rows.iter().filter_map(|row| Some((row, row.floor?.time.as_secs_f64()))).collect();
    let scale = MAX_BAR / rows.iter().map(|(row, _)| row.time.as_secs_f64()).fold(1.0, f64::max);
    let bar = |(at, (row, floor)): (usize, &(&Row, f64))| {
        let (top, time) = (40 + at * 26, row.time.as_secs_f64());
        format!(
            r##"<text x="{}" y="{base}" text-anchor="end">{}</text>
<rect x="{LEFT}" y="{top}" width="{:.1}" height="18" fill="#8ab6e6"/>
<rect x="{LEFT}" y="{top}" width="{:.1}" height="18" fill="#1b4a7d"/>
<text x="{:.1}" y="{base}">{time:.1} s</text>
"##,
            LEFT - 8.0,
            row.work,
            time * scale,
            floor * scale,
            LEFT + time * scale + 6.0,
            base = top + 14,
        )
    };
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="{LEFT}" y="24" font-weight="bold">Time to converge. The dark part is Azure's floor.</text>
{}</svg>
"#,
        50 + rows.len() * 26,
        rows.iter().enumerate().map(bar).collect::<String>()
    )
}

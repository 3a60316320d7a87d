//! Writing measured figures into the manual.

use std::fs;

use anyhow::{Context, Result};

const END: &str = "<!-- end of figures -->";

/// Replaces what a page has between `<!-- figures: NAME -->` and the next `<!-- end of figures -->`. `page` is relative
/// to the root of the workspace.
pub fn write_figures(page: &str, name: &str, figures: &str) -> Result<()> {
    let path = xtask::root().join(page);
    let text = fs::read_to_string(&path).with_context(|| format!("cannot read {page}"))?;
    let start = format!("<!-- figures: {name} -->");
    let (before, rest) = text.split_once(&start).with_context(|| format!("{page} lacks the line {start}"))?;
    let (_, after) = rest.split_once(END).with_context(|| format!("{page} lacks the line {END} after {start}"))?;
    let figures = figures.trim_end();
    fs::write(&path, format!("{before}{start}\n\n{figures}\n\n{END}{after}"))
        .with_context(|| format!("cannot write {page}"))
}

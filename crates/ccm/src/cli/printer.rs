//! All output of the commands. Names and annotations are other people's text, so every line is escaped here.
//!
//! Failed writes are ignored: a reader such as `head` may close the pipe early.

use std::io::{IsTerminal, Write};

use anstyle::{AnsiColor, Style};
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tone {
    Plain,
    Good,
    Notable,
    Bad,
}

/// Escapes control characters, and those that reorder text, since they could redraw a terminal.
fn escaped(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

/// Prints one line of a report, in colour if standard output takes that.
pub(super) fn say(tone: Tone, line: impl AsRef<str>) {
    let style = match tone {
        Tone::Plain => Style::new(),
        Tone::Good => AnsiColor::Green.on_default(),
        Tone::Notable => AnsiColor::Yellow.on_default(),
        Tone::Bad => AnsiColor::Red.on_default(),
    };
    writeln!(anstream::stdout(), "{style}{}{style:#}", escaped(line.as_ref())).ok();
}

/// Prints a whole report, for `--output json`.
pub(super) fn json(report: &impl Serialize) {
    let mut out = std::io::stdout().lock();
    serde_json::to_writer_pretty(&mut out, report).ok();
    writeln!(out).ok();
}

/// Prints each line as an error.
pub(super) fn errors(lines: &str) {
    for line in lines.lines() {
        writeln!(std::io::stderr(), "error: {}", escaped(line)).ok();
    }
}

/// Says what is taking time, if a person is watching.
pub(super) fn progress(what: &str) {
    if std::io::stderr().is_terminal() {
        writeln!(std::io::stderr(), "{what}…").ok();
    }
}

/// A resource id without its subscription, group and provider.
pub(super) fn short(id: &str) -> String {
    match id.splitn(8, '/').nth(7) {
        Some(rest) if id.starts_with("/subscriptions/") && rest.contains('/') => rest.to_owned(),
        _ => id.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_redraw_the_terminal() {
        assert_eq!(escaped("Zoë\x1b[2J\n\u{202e}"), r"Zoë\u{1b}[2J\n\u{202e}");
    }

    #[test]
    fn only_resource_ids_are_shortened() {
        let id = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Network/loadBalancers/a/probes/b";
        assert_eq!(short(id), "loadBalancers/a/probes/b");
        assert_eq!(short("/a/b/c/d/e/f/g/h/i"), "/a/b/c/d/e/f/g/h/i");
    }
}

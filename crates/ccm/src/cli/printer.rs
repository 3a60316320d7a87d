//! Text for people. All of it passes through here, since names and annotations are other people's words.

use std::io::{IsTerminal, Write};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tone {
    Plain,
    Good,
    Notable,
    Bad,
}

/// Control characters, and those that reorder text, could redraw a terminal.
pub(super) fn escaped(text: &str) -> String {
    let is_risky = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if is_risky(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

pub(super) fn say(tone: Tone, line: impl AsRef<str>) {
    let mut out = std::io::stdout().lock();
    let colour = match tone {
        _ if !out.is_terminal() || std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty()) => None,
        Tone::Plain => None,
        Tone::Good => Some(32),
        Tone::Notable => Some(33),
        Tone::Bad => Some(31),
    };
    let line = escaped(line.as_ref());
    // A reader such as `head` may have had enough.
    match colour {
        Some(colour) => writeln!(out, "\x1b[{colour}m{line}\x1b[0m").ok(),
        None => writeln!(out, "{line}").ok(),
    };
}

/// For someone who is watching.
pub(super) fn progress(what: &str) {
    if std::io::stderr().is_terminal() {
        eprintln!("{what}…");
    }
}

/// A resource id without its subscription and provider.
pub(super) fn short(id: &str) -> String {
    let parts: Vec<_> = id.split('/').collect();
    if id.starts_with("/subscriptions/") && parts.len() > 8 { parts[7..].join("/") } else { id.to_owned() }
}

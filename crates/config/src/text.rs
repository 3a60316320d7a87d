//! From bytes as editors save them to text that a YAML parser reads. Lines keep their numbers.

use crate::{MAX_SIZE, Problem};

pub(crate) fn decode(bytes: &[u8]) -> Result<String, Problem> {
    if bytes.len() > MAX_SIZE {
        return Err(Problem::in_text(None, "larger than 1 MiB"));
    }
    let text = match bytes {
        [0xFF, 0xFE, ..] | [1..=255, 0, ..] => utf16(bytes, u16::from_le_bytes)?,
        [0xFE, 0xFF, ..] | [0, 1..=255, ..] => utf16(bytes, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes.to_vec()).map_err(|error| {
            let lines = bytes.iter().take(error.utf8_error().valid_up_to()).filter(|byte| **byte == b'\n').count();
            Problem::in_text(Some(lines + 1), "neither UTF-8 nor UTF-16: save it as UTF-8")
        })?,
    };
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    // The parser would take a NUL for the end of the file, and lose the rest.
    if let Some(at) = text.find('\0') {
        return Err(Problem::in_text(Some(text[..at].matches('\n').count() + 1), "holds a NUL: save it as UTF-8"));
    }
    let stripped = strip_json_comments(&text);
    Ok(if stripped.trim_start().starts_with('{') { stripped } else { text })
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, Problem> {
    let (pairs, rest) = bytes.as_chunks::<2>();
    let text: Option<String> = char::decode_utf16(pairs.iter().copied().map(unit)).map(Result::ok).collect();
    text.filter(|_| rest.is_empty()).ok_or_else(|| Problem::in_text(None, "broken UTF-16: save it as UTF-8"))
}

/// Removes `//`, `/* */` and `#` comments outside quotes, and makes plain spaces of tabs and no-break spaces there.
/// To YAML, a `//` comment would be part of the next key, and that key would be lost.
fn strip_json_comments(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    let mut rest = text;
    let mut expects_value = true;
    while let Some(next) = rest.chars().next() {
        let inside_word = out.ends_with(|last: char| !last.is_whitespace() && !"{}[],\"'".contains(last));
        let (length, keep) = match next {
            '"' | '\'' if expects_value => (quoted_length(rest, next), true),
            '#' | '/' if !inside_word && (next == '#' || rest.starts_with("//")) => {
                (rest.find('\n').unwrap_or(rest.len()), false)
            }
            '/' if !inside_word && rest.starts_with("/*") => {
                (rest[2..].find("*/").map_or(rest.len(), |end| end + 4), false)
            }
            _ => (next.len_utf8(), !matches!(next, '\t' | '\u{a0}')),
        };
        let (token, after) = rest.split_at(length);
        if keep {
            out.push_str(token);
            if !next.is_whitespace() {
                expects_value = "{[,:'".contains(next);
            }
        } else {
            out.push(' ');
            out.extend(token.matches('\n'));
        }
        rest = after;
    }
    out
}

fn quoted_length(text: &str, quote: char) -> usize {
    let mut escaped = false;
    for (at, next) in text.char_indices().skip(1) {
        if next == quote && !escaped {
            return at + 1;
        }
        escaped = quote == '"' && next == '\\' && !escaped;
    }
    text.len()
}

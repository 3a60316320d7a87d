//! From a file's bytes to its tree. One YAML parser builds the tree for both syntaxes, since JSON is YAML once its
//! comments are gone.

use serde::de::IgnoredAny;

use crate::{
    MAX_SIZE, Problem,
    tree::{self, Document},
};

pub(crate) fn parse(bytes: &[u8]) -> Result<Document, Problem> {
    if bytes.len() > MAX_SIZE {
        return Err(Problem::in_text(None, "larger than 1 MiB"));
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        return Err(Problem::in_text(None, "neither UTF-8, nor UTF-16 with a byte order mark: save it as UTF-8"));
    }
    let json = without_json_comments(&text);
    if !json.trim_start().starts_with('{') {
        return tree::parse(&text, None);
    }
    match serde_json::from_str::<IgnoredAny>(&json) {
        Ok(_) => tree::parse(&json, None),
        // YAML in flow style starts with a brace too, and there `//` is no comment, as in an unquoted URL.
        Err(error) => {
            let message = format!("not valid JSON or YAML: {error}");
            tree::parse(&text, Some(Problem::in_text(Some(error.line()), message)))
        }
    }
}

/// Blanks out comments and trailing commas. Everything else keeps its line and column.
fn without_json_comments(text: &str) -> String {
    let mut blanked = text.as_bytes().to_vec();
    let is_complete = json_strip_comments::strip_slice(&mut blanked).is_ok();
    // A block comment is blanked with its line breaks, so the lines are cut where the original has them.
    let mut rest = blanked.as_slice();
    let mut json = String::with_capacity(text.len());
    for original in text.split_inclusive('\n') {
        let line = String::from_utf8_lossy(rest.split_off(..original.len()).unwrap_or_default());
        // Text that is pasted from a web page can be indented with no-break spaces.
        let indent = line.chars().take_while(|character| character.is_whitespace()).count();
        json.extend(std::iter::repeat_n(' ', indent));
        json.push_str(line.trim());
        json.push('\n');
    }
    // The only error is a stray `/`. It has been blanked too, and must still make the text invalid.
    if !is_complete {
        json.push('/');
    }
    json
}

//! The document as a tree that remembers lines and how scalars were written, so that `0123` can stay a name.

use std::{collections::HashMap, rc::Rc};

use serde_saphyr::granit_parser::{ErrorKind, Event, Parser, ScalarStyle, ScanError};

use crate::{MAX_SIZE, Problem};

const MAX_DEPTH: usize = 32;
/// Bounds the document with its aliases expanded. A node weighs one, and a scalar its length too.
const MAX_WEIGHT: usize = 2 * MAX_SIZE;

#[derive(Clone)]
pub(crate) struct Node {
    pub(crate) line: usize,
    pub(crate) content: Content,
    /// The size with aliases expanded, as [`MAX_WEIGHT`] counts it.
    weight: usize,
    /// How many levels of collections there are from this node down.
    height: usize,
}

#[derive(Clone)]
pub(crate) enum Content {
    Null,
    Scalar { text: Rc<str>, quoted: bool },
    List(Rc<[Node]>),
    Map(Rc<[(Node, Node)]>),
}

impl Node {
    pub(crate) fn text(&self) -> Option<&str> {
        match &self.content {
            Content::Scalar { text, .. } => Some(text),
            _ => None,
        }
    }
}

/// A parsed file.
pub(crate) struct Document {
    /// Always a mapping.
    pub(crate) root: Node,
    /// The line of a further YAML document, which is ignored as upstream ignores it.
    pub(crate) ignored_from: Option<usize>,
}

/// A list or mapping whose end has not been read yet.
struct OpenCollection {
    line: usize,
    anchor: usize,
    children: Vec<Node>,
}

/// Parses YAML. `json_error` is given for text that looks like JSON and is not. It is then the error to report, unless
/// the text is good YAML in which nothing looks like a JSON comment.
pub(crate) fn parse(text: &str, json_error: Option<Problem>) -> Result<Document, Problem> {
    // The parser would take a NUL for the end of the file, and lose the rest.
    if let Some((before, _)) = text.split_once('\0') {
        return Err(Problem::in_text(Some(before.matches('\n').count() + 1), "holds a NUL: save it as UTF-8"));
    }
    let mut open: Vec<OpenCollection> = Vec::new();
    let mut anchors: HashMap<usize, Node> = HashMap::new();
    let mut root = None;
    let mut ignored_from = None;
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| json_error.clone().unwrap_or_else(|| syntax_error(&error)))?;
        if let (Some(error), Event::Scalar(text, ScalarStyle::Plain, ..)) = (&json_error, &event)
            && has_json_comment(text)
        {
            return Err(error.clone());
        }
        let line = span.start.line();
        let refuse = |message: &str| Problem::in_text(Some(line), message);
        let (node, anchor) = match event {
            Event::Scalar(text, style, anchor, _) => (scalar(line, &text, style != ScalarStyle::Plain), anchor),
            Event::Alias(id) => (anchors.get(&id).ok_or_else(|| refuse("an alias refers to itself"))?.clone(), 0),
            Event::SequenceStart(_, anchor, _) | Event::MappingStart(_, anchor, _) => {
                if open.len() == MAX_DEPTH {
                    return Err(refuse("nested too deeply"));
                }
                open.push(OpenCollection { line, anchor, children: Vec::new() });
                continue;
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let Some(OpenCollection { line, anchor, children }) = open.pop() else { continue };
                (collection(line, children, matches!(event, Event::MappingEnd)), anchor)
            }
            _ => continue,
        };
        if node.height > MAX_DEPTH {
            return Err(refuse("nested too deeply"));
        }
        if node.weight > MAX_WEIGHT {
            return Err(refuse("its aliases expand to more than 2 MiB"));
        }
        if anchor != 0 {
            anchors.insert(anchor, node.clone());
        }
        match open.last_mut() {
            Some(parent) => parent.children.push(node),
            None if matches!(node.content, Content::Null) => {}
            None if root.is_none() => root = Some(node),
            None => ignored_from = ignored_from.or(Some(node.line)),
        }
    }
    match root {
        None => Err(Problem::in_text(None, "is empty")),
        Some(root) if matches!(root.content, Content::Map(_)) => Ok(Document { root, ignored_from }),
        Some(root) => {
            let hint = if root.text().is_some_and(is_base64) { " (it looks like base64: decode it)" } else { "" };
            Err(Problem::in_text(Some(root.line), format!("expected a JSON object or YAML mapping{hint}")))
        }
    }
}

/// To YAML, a JSON comment is part of the key or value beside it.
fn has_json_comment(unquoted: &str) -> bool {
    unquoted.contains("/*") || unquoted.split_whitespace().any(|word| word.starts_with("//"))
}

fn scalar(line: usize, text: &str, quoted: bool) -> Node {
    let null = !quoted && matches!(text, "" | "~" | "null" | "Null" | "NULL");
    let content = if null { Content::Null } else { Content::Scalar { text: text.into(), quoted } };
    Node { line, content, weight: 1 + text.len(), height: 0 }
}

fn collection(line: usize, children: Vec<Node>, is_map: bool) -> Node {
    let weight = children.iter().fold(1, |sum: usize, child| sum.saturating_add(child.weight));
    let height = 1 + children.iter().map(|child| child.height).max().unwrap_or(0);
    let content = if is_map {
        Content::Map(children.as_chunks::<2>().0.iter().map(|[key, value]| (key.clone(), value.clone())).collect())
    } else {
        Content::List(children.into())
    };
    Node { line, content, weight, height }
}

fn is_base64(text: &str) -> bool {
    text.len() >= 24 && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/= ".contains(&byte))
}

fn syntax_error(error: &ScanError) -> Problem {
    let cause = match error.kind() {
        // The parser's own message would quote the character.
        ErrorKind::UnexpectedCharacter { .. } => "unexpected character".to_owned(),
        _ => error.info(),
    };
    let column = error.marker().col() + 1;
    Problem::in_text(Some(error.marker().line()), format!("not valid JSON or YAML at column {column}: {cause}"))
}

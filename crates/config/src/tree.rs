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
    weight: usize,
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

struct Open {
    line: usize,
    anchor: usize,
    children: Vec<Node>,
}

/// Parses the one document of `text`, which must be a mapping.
pub(crate) fn parse(text: &str) -> Result<Node, Problem> {
    let mut open: Vec<Open> = Vec::new();
    let mut anchors: HashMap<usize, Node> = HashMap::new();
    let mut root = None;
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| syntax_error(&error))?;
        let line = span.start.line();
        let refuse = |message: &str| Problem::in_text(Some(line), message);
        let (node, anchor) = match event {
            Event::Scalar(text, style, anchor, _) => (scalar(line, &text, style != ScalarStyle::Plain), anchor),
            Event::Alias(id) => (anchors.get(&id).ok_or_else(|| refuse("an alias refers to itself"))?.clone(), 0),
            Event::SequenceStart(_, anchor, _) | Event::MappingStart(_, anchor, _) => {
                if open.len() == MAX_DEPTH {
                    return Err(refuse("nested too deeply"));
                }
                open.push(Open { line, anchor, children: Vec::new() });
                continue;
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let Some(Open { line, anchor, children }) = open.pop() else { continue };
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
            // Later documents are ignored, as upstream ignores them.
            None if !matches!(node.content, Content::Null) && root.is_none() => root = Some(node),
            None => {}
        }
    }
    match root {
        None => Err(Problem::in_text(None, "is empty")),
        Some(root) if matches!(root.content, Content::Map(_)) => Ok(root),
        Some(root) => {
            let hint = if root.text().is_some_and(is_base64) { " (it looks like base64: decode it)" } else { "" };
            Err(Problem::in_text(Some(root.line), format!("expected a JSON object or YAML mapping{hint}")))
        }
    }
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

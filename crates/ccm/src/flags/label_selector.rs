//! The syntax of a label selector. The API server does the selecting, but a watch that it refuses is tried again for ever.

const MAX_NAME_LENGTH: usize = 63;
const MAX_PREFIX_LENGTH: usize = 253;

/// Why a selector is malformed. Each has the part that is at fault.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum SelectorError {
    #[error("{0:?} is not a label's key")]
    Key(String),
    #[error("{0:?} is not a label's value")]
    Value(String),
    #[error("{0:?} is not a requirement such as KEY=VALUE, KEY!=VALUE, KEY in (A,B), KEY notin (A,B), KEY or !KEY")]
    Requirement(String),
}

pub(super) fn check(selector: &str) -> Result<(), SelectorError> {
    if selector.trim().is_empty() {
        return Ok(());
    }
    let mut is_in_list = false;
    let ends_requirement = |character: char| {
        match character {
            '(' => is_in_list = true,
            ')' => is_in_list = false,
            _ => {}
        }
        character == ',' && !is_in_list
    };
    selector.split(ends_requirement).map(str::trim).try_for_each(check_requirement)
}

fn check_requirement(requirement: &str) -> Result<(), SelectorError> {
    if let Some(key) = requirement.strip_prefix('!') {
        return check_key(key.trim());
    }
    let key_end = requirement.find(|character: char| character.is_whitespace() || "=!<>(".contains(character));
    let (key, test) = requirement.split_at(key_end.unwrap_or(requirement.len()));
    check_key(key)?;

    let test = test.trim();
    let after = |operators: &[&str]| operators.iter().find_map(|operator| test.strip_prefix(operator)).map(str::trim);
    if test.is_empty() {
        Ok(())
    } else if let Some(value) = after(&["==", "!=", "="]) {
        check_value(value)
    } else if let Some(number) = after(&["<", ">"]).filter(|number| number.parse::<i64>().is_ok()) {
        check_value(number)
    } else if let Some(list) = after(&["in", "notin"]).and_then(|list| list.strip_prefix('(')?.strip_suffix(')')) {
        list.split(',').map(str::trim).try_for_each(check_value)
    } else {
        Err(SelectorError::Requirement(requirement.into()))
    }
}

fn check_key(key: &str) -> Result<(), SelectorError> {
    let is_valid = match key.split_once('/') {
        Some((prefix, name)) => is_dns_subdomain(prefix) && is_name(name),
        None => is_name(key),
    };
    if is_valid { Ok(()) } else { Err(SelectorError::Key(key.into())) }
}

fn check_value(value: &str) -> Result<(), SelectorError> {
    if value.is_empty() || is_name(value) { Ok(()) } else { Err(SelectorError::Value(value.into())) }
}

fn is_name(text: &str) -> bool {
    text.len() <= MAX_NAME_LENGTH && is_word(text, "-_.")
}

fn is_dns_subdomain(text: &str) -> bool {
    text.len() <= MAX_PREFIX_LENGTH
        && !text.contains(|character: char| character.is_ascii_uppercase())
        && text.split('.').all(|label| is_word(label, "-"))
}

/// Letters and digits, with `punctuation` allowed between them.
fn is_word(text: &str, punctuation: &str) -> bool {
    let is_alphanumeric = |character: char| character.is_ascii_alphanumeric();
    text.starts_with(is_alphanumeric)
        && text.ends_with(is_alphanumeric)
        && text.chars().all(|character| is_alphanumeric(character) || punctuation.contains(character))
}

//! Kubernetes label selectors, as plain data.

use std::collections::BTreeMap;

section! {
    /// A label selector. An empty one matches everything.
    pub struct LabelSelector {
        /// Labels that must be present with these values.
        "matchLabels" => match_labels: BTreeMap<String, String>,
        /// Further requirements, all of which must hold.
        "matchExpressions" => match_expressions: Vec<Requirement>,
    }
}

section! {
    /// A requirement on one label.
    pub struct Requirement {
        /// The label's key.
        "key" => key: String,
        /// The test. A config that was read without error always has it.
        "operator" => operator: Option<Operator>,
        /// The values of `In` and `NotIn`.
        "values" => values: Vec<String>,
    }
}

choice! {
    /// The test of a [`Requirement`].
    pub enum Operator {
        /// The label has one of the values.
        #[default]
        In = "In",
        /// The label is absent, or has none of the values.
        NotIn = "NotIn",
        /// The label is present.
        Exists = "Exists",
        /// The label is absent.
        DoesNotExist = "DoesNotExist",
    }
}

impl LabelSelector {
    /// Whether the selector has no requirement.
    pub fn is_empty(&self) -> bool {
        self.match_labels.is_empty() && self.match_expressions.is_empty()
    }

    /// Whether an object matches, given a way to look up its labels.
    pub fn matches<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.match_labels.iter().all(|(key, value)| label(key) == Some(value))
            && self.match_expressions.iter().all(|requirement| requirement.matches(label(&requirement.key)))
    }
}

impl Requirement {
    fn matches(&self, value: Option<&str>) -> bool {
        let listed = value.is_some_and(|value| self.values.iter().any(|candidate| candidate == value));
        match self.operator {
            Some(Operator::In) => listed,
            Some(Operator::NotIn) => !listed,
            Some(Operator::Exists) => value.is_some(),
            Some(Operator::DoesNotExist) => value.is_none(),
            None => false,
        }
    }

    pub(crate) fn problem(&self) -> Option<&'static str> {
        match self.operator {
            _ if self.key.is_empty() => Some("needs a key"),
            None => Some("needs an operator"),
            Some(Operator::In | Operator::NotIn) if self.values.is_empty() => Some("In and NotIn need values"),
            Some(Operator::Exists | Operator::DoesNotExist) if !self.values.is_empty() => {
                Some("Exists and DoesNotExist take no values")
            }
            Some(_) => None,
        }
    }
}

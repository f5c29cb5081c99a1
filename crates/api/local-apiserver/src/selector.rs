//! Label and field selectors.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{ApiResult, StatusError};
use crate::kinds::Kind;
use crate::objects::{is_label_value, is_qualified_name};

/// Every write is matched against every watcher of its topic, so a selector must be cheap.
const MAX_SELECTOR_BYTES: usize = 4096;

/// All that selectors can see of an object.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Selectable {
    labels: Vec<(String, String)>,
    fields: Vec<(String, String)>,
}

impl Selectable {
    pub fn of(kind: &Kind, object: &Value) -> Self {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let labels = object["metadata"]["labels"].as_object().into_iter().flatten();
        let field = |path: &str| text(path.split('.').fold(object, |parent, key| &parent[key]));
        Self {
            labels: labels.map(|(key, value)| (key.clone(), text(value))).collect(),
            fields: kind.selectable_fields().map(|path| (path.to_owned(), field(path))).collect(),
        }
    }
}

enum Test {
    Exists,
    OneOf(Vec<String>),
    Compares(std::cmp::Ordering, i64),
}

struct Requirement {
    key: String,
    test: Test,
    negated: bool,
}

impl Requirement {
    fn holds(&self, pairs: &[(String, String)]) -> bool {
        let passes =
            pairs.iter().find(|(key, _)| *key == self.key).is_some_and(|(_, value)| match &self.test {
                Test::Exists => true,
                Test::OneOf(values) => values.contains(value),
                Test::Compares(order, bound) => {
                    value.parse().is_ok_and(|number: i64| number.cmp(bound) == *order)
                }
            });
        passes != self.negated
    }
}

#[derive(Default)]
pub(crate) struct Selector {
    labels: Vec<Requirement>,
    fields: Vec<Requirement>,
}

impl Selector {
    pub fn parse(kind: &Kind, labels: &str, fields: &str) -> ApiResult<Self> {
        if labels.len() + fields.len() > MAX_SELECTOR_BYTES {
            return Err(StatusError::bad_request(format!(
                "selectors may have at most {MAX_SELECTOR_BYTES} bytes"
            )));
        }
        let label = |term| {
            let forms = "write key=value, key!=value, key in (a,b), key notin (a,b), key or !key";
            label_term(term)
                .ok_or_else(|| StatusError::bad_request(format!("invalid label selector {term:?}; {forms}")))
        };
        let field = |term| {
            equality(term).filter(|found| kind.selectable_fields().any(|path| path == found.key)).ok_or_else(
                || {
                    let known = kind.selectable_fields().collect::<Vec<_>>().join(", ");
                    StatusError::bad_request(format!(
                        "invalid field selector {term:?}; use = or != on one of {known}"
                    ))
                },
            )
        };
        Ok(Self {
            labels: terms(labels).map(label).collect::<Result<_, _>>()?,
            fields: terms(fields).filter(|term| !term.is_empty()).map(field).collect::<Result<_, _>>()?,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.labels.is_empty() && self.fields.is_empty()
    }

    pub fn matches(&self, selectable: &Selectable) -> bool {
        self.labels.iter().all(|requirement| requirement.holds(&selectable.labels))
            && self.fields.iter().all(|requirement| requirement.holds(&selectable.fields))
    }

    /// The only name that can match, if there is such a one.
    pub fn exact_name(&self) -> Option<&str> {
        self.fields.iter().find_map(|requirement| match &requirement.test {
            Test::OneOf(names) if requirement.key == "metadata.name" && !requirement.negated => {
                names.first().map(String::as_str)
            }
            _ => None,
        })
    }
}

/// Splits at the commas outside parentheses.
fn terms(selector: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    let separates = move |c| {
        inside = (inside || c == '(') && c != ')';
        c == ',' && !inside
    };
    selector.split(separates).map(str::trim).filter(|_| !selector.trim().is_empty())
}

fn equality(term: &str) -> Option<Requirement> {
    let (key, value) = term.split_once('=')?;
    let (key, value, negated) = match key.strip_suffix('!') {
        Some(key) => (key, value, true),
        None => (key, value.strip_prefix('=').unwrap_or(value), false),
    };
    Some(Requirement {
        key: key.trim().to_owned(),
        test: Test::OneOf(vec![value.trim().to_owned()]),
        negated,
    })
}

fn label_term(term: &str) -> Option<Requirement> {
    let requirement = |key: &str, test, negated| Requirement { key: key.trim().to_owned(), test, negated };
    let found = if let Some((head, values)) = term.split_once('(') {
        let (key, operator) = head.trim().split_once(' ')?;
        let negated = ["in", "notin"].iter().position(|known| *known == operator.trim())? == 1;
        let values = values.strip_suffix(')')?.split(',').map(|value| value.trim().to_owned());
        requirement(key, Test::OneOf(values.collect()), negated)
    } else if let Some((key, bound)) = term.split_once(['<', '>']) {
        let order = if term.contains('<') { std::cmp::Ordering::Less } else { std::cmp::Ordering::Greater };
        requirement(key, Test::Compares(order, bound.trim().parse().ok()?), false)
    } else if let Some(found) = equality(term) {
        found
    } else {
        requirement(term.strip_prefix('!').unwrap_or(term), Test::Exists, term.starts_with('!'))
    };
    let values_valid = match &found.test {
        Test::OneOf(values) => values.iter().all(|value| is_label_value(value)),
        Test::Exists | Test::Compares(..) => true,
    };
    (values_valid && is_qualified_name(&found.key)).then_some(found)
}

//! The defaults and rules of the CRD schemas, applied to JSON as an API server applies them.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Mutex, PoisonError};

use regex::Regex;
use serde_json::Value;

use crate::cross_field::CROSS_FIELD_RULES;
use crate::field::{decode_base64, mismatch};
use crate::schema::{Object, Presence, Rule, Shape};
use crate::{Kind, Violation, check_label, pod_safety};

pub(crate) const QUANTITY: &str =
    r"^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$";
pub(crate) const RESERVED_PATHS: &[&str] = &["/router-healthz", "/readyz", "/_version", "/auth/login"];
pub(crate) const ROUTE_PATH_RULE: &str = "must start with /, have no .. segment, and not be /router-healthz, \
    /readyz, /_version, /auth/login or under /fission-function/; only a prefix may be / alone";

/// Drops nulls from `new`, fills in the schema's defaults and checks the schema's rules. `old` is the
/// stored object in an update. A `kind` (or plural) that is not of `fission.io` passes untouched.
pub fn admit(kind: &str, new: &mut Value, old: Option<&Value>) -> Result<(), Vec<Violation>> {
    let Some(kind) = Kind::find(kind) else { return Ok(()) };
    let Some(root) = new.as_object_mut() else { return Err(vec![mismatch(Shape::Opaque, new)]) };
    root.retain(|_, value| !value.is_null());
    let mut found = Vec::new();
    match root.get_mut("spec") {
        Some(spec) => check(kind.spec, spec, old.and_then(|old| old.get("spec")), "spec", &mut found),
        None => found.push(Violation::new("spec", "is required; add it")),
    }
    if let Some(status) = root.get_mut("status") {
        check(kind.status, status, None, "status", &mut found);
    }
    if found.is_empty() { Ok(()) } else { Err(found) }
}

pub(crate) fn check(
    shape: Shape,
    value: &mut Value,
    old: Option<&Value>,
    path: &str,
    found: &mut Vec<Violation>,
) {
    if !has_shape(shape, value) {
        return found.push(mismatch(shape, value).under(path));
    }
    match (shape, value) {
        (Shape::Object(object), value) => check_object(object, value, old, path, found),
        (Shape::List(item), Value::Array(items)) => {
            for (index, value) in items.iter_mut().enumerate() {
                check(*item, value, None, &format!("{path}[{index}]"), found);
            }
        }
        (Shape::Map(item), Value::Object(entries)) => {
            entries.retain(|_, value| !value.is_null());
            for (key, value) in entries {
                check(*item, value, None, &format!("{path}.{key}"), found);
            }
        }
        (Shape::Condition, value) => {
            for key in ["type", "status"].into_iter().filter(|key| !value[key].is_string()) {
                found.push(Violation::new(format!("{path}.{key}"), "is required; add it as a string"));
            }
        }
        _ => {}
    }
}

fn has_shape(shape: Shape, value: &Value) -> bool {
    match shape {
        Shape::Text => value.is_string(),
        Shape::Bytes => value.as_str().and_then(decode_base64).is_some(),
        Shape::Integer => value.is_i64(),
        Shape::Boolean => value.is_boolean(),
        Shape::Quantity => value.is_i64() || value.as_str().is_some_and(|text| matches(QUANTITY, text)),
        Shape::Timestamp => value.as_str().is_some_and(|text| text.parse::<jiff::Timestamp>().is_ok()),
        Shape::List(_) => value.is_array(),
        Shape::Condition | Shape::Opaque | Shape::Map(_) | Shape::Object(_) => value.is_object(),
    }
}

fn check_object(
    object: &Object,
    value: &mut Value,
    old: Option<&Value>,
    path: &str,
    found: &mut Vec<Violation>,
) {
    let Some(map) = value.as_object_mut() else { return };
    map.retain(|key, value| !value.is_null() || object.property(key).is_none());
    for property in object.properties {
        for rule in property.rules {
            if let Rule::DefaultsTo(default) = rule {
                map.entry(property.key).or_insert_with(|| (*default).into());
            }
        }
        let path = format!("{path}.{}", property.key);
        let Some(value) = map.get_mut(property.key) else {
            if property.presence == Presence::Required {
                found.push(Violation::new(path, "is required; add it"));
            }
            continue;
        };
        let old = old.and_then(|old| old.get(property.key));
        check(property.shape, value, old, &path, found);
        for rule in property.rules {
            check_rule(*rule, value, old, &path, found);
        }
    }
    for rule in CROSS_FIELD_RULES.iter().filter(|rule| rule.on == object.name && !(rule.holds)(value)) {
        found.push(Violation::new(format!("{path}.{}", rule.field), rule.message));
    }
}

fn check_rule(rule: Rule, value: &Value, old: Option<&Value>, path: &str, found: &mut Vec<Violation>) {
    match (rule, value) {
        (Rule::SafePod, pod) => pod_safety::check_pod_level(pod, path, found),
        (Rule::SafeContainer, container) => pod_safety::check_container(container, path, found),
        (Rule::Immutable, _) => found.extend(old.filter(|old| *old != value).map(|old| {
            Violation::new(
                path,
                format!("is immutable; keep {old}, or delete the object and create it again"),
            )
        })),
        (Rule::NotNegative, _) if old == Some(value) => {}
        (Rule::NotNegative, Value::Object(entries)) => {
            for (key, value) in entries {
                check_rule(rule, value, old.and_then(|old| old.get(key)), &format!("{path}.{key}"), found);
            }
        }
        (_, Value::Array(items)) => {
            let mut seen = HashSet::new();
            for (index, item) in items.iter().enumerate() {
                let identity = match rule {
                    Rule::Set => Some(item),
                    Rule::KeyedBy(key) => item.get(key),
                    _ => None,
                };
                let repeated = identity.filter(|identity| !seen.insert(*identity));
                let problem = repeated.map(|identity| format!("repeats {identity}; list it once"));
                let problem = problem.or_else(|| scalar_problem(rule, item));
                found.extend(problem.map(|message| Violation::new(format!("{path}[{index}]"), message)));
            }
        }
        _ => found.extend(scalar_problem(rule, value).map(|message| Violation::new(path, message))),
    }
}

fn scalar_problem(rule: Rule, value: &Value) -> Option<String> {
    match (rule, value.as_str(), value.as_i64()) {
        (Rule::OneOf(choices), Some(text), _) if !choices.contains(&text) => Some(not_one_of(text, choices)),
        (Rule::Min(min), _, Some(number)) if number < min => Some(format!("is {number}; use {min} or more")),
        (Rule::Max(max), _, Some(number)) if number > max => Some(format!("is {number}; use {max} or less")),
        (Rule::NotNegative, _, Some(number @ ..0)) => Some(format!("is {number}; use 0 or more")),
        (Rule::NotNegative, Some(text), _) if text.starts_with('-') => {
            Some(format!("is {text:?}; remove the minus sign"))
        }
        (Rule::Label, Some(text), _) => check_label(text).err(),
        (Rule::NotEmpty, Some(""), _) => Some("is empty; give a value".to_owned()),
        (Rule::Pattern(pattern, meaning), Some(text), _) if !matches(pattern, text) => {
            Some(format!("is {text:?}; use {meaning}"))
        }
        (Rule::RoutePrefix, Some("/"), _) => None,
        (Rule::RoutePath | Rule::RoutePrefix, Some(text), _) if !text.is_empty() && !is_route_path(text) => {
            Some(format!("is {text:?}, but {ROUTE_PATH_RULE}"))
        }
        _ => None,
    }
}

pub(crate) fn not_one_of(text: &str, choices: &[&str]) -> String {
    let named: Vec<&str> = choices.iter().copied().filter(|choice| !choice.is_empty()).collect();
    format!("is {text:?}; use one of: {}", named.join(", "))
}

fn is_route_path(path: &str) -> bool {
    path.starts_with('/')
        && path != "/"
        && !path.split('/').any(|segment| segment == "..")
        && !RESERVED_PATHS.contains(&path)
        && !path.starts_with("/fission-function/")
}

/// Patterns are constants of this crate, which bounds the cache.
pub(crate) fn matches(pattern: &'static str, text: &str) -> bool {
    static COMPILED: Mutex<BTreeMap<&str, Option<Regex>>> = Mutex::new(BTreeMap::new());
    let mut compiled = COMPILED.lock().unwrap_or_else(PoisonError::into_inner);
    let regex = compiled.entry(pattern).or_insert_with(|| Regex::new(pattern).ok());
    regex.as_ref().is_some_and(|regex| regex.is_match(text))
}

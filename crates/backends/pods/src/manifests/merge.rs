//! Merging a user's container or pod spec into ours.

use serde_json::{Map, Value};

/// Maps merge key by key and all else replaces. `null` changes nothing.
pub(super) fn overlay(base: &mut Value, addition: &Value) {
    match (base, addition) {
        (_, Value::Null) => {}
        (Value::Object(base), Value::Object(addition)) => {
            for (key, value) in addition.iter().filter(|(_, value)| !value.is_null()) {
                overlay(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (base, addition) => *base = addition.clone(),
    }
}

/// Sets what `base` leaves open.
pub(super) fn fill(base: &mut Value, defaults: Value) {
    let given = std::mem::replace(base, defaults);
    overlay(base, &given);
}

pub(super) fn container(base: &mut Value, addition: &Value) -> Result<(), String> {
    for (key, value) in fields(addition, "a container")? {
        match key.as_str() {
            "name" => {}
            "env" => append(&mut base[key], key, value, Some("name"))?,
            "ports" => append(&mut base[key], key, value, Some("containerPort"))?,
            "volumeMounts" => append(&mut base[key], key, value, Some("mountPath"))?,
            "envFrom" => append(&mut base[key], key, value, None)?,
            _ => overlay(&mut base[key], value),
        }
    }
    Ok(())
}

pub(super) fn pod_spec(base: &mut Value, addition: &Value) -> Result<(), String> {
    for (key, value) in fields(addition, "a pod spec")? {
        match key.as_str() {
            "containers" | "initContainers" => containers(&mut base[key], key, value)?,
            "volumes" => {
                if let Some(taken) =
                    items(value).find(|it| items(&base[key]).any(|ours| ours["name"] == it["name"]))
                {
                    return Err(format!("volumes: the name {} is Meitner's; choose another", taken["name"]));
                }
                append(&mut base[key], key, value, None)?;
            }
            "imagePullSecrets" => append(&mut base[key], key, value, Some("name"))?,
            _ => overlay(&mut base[key], value),
        }
    }
    Ok(())
}

/// A known name is merged, and another is one more container.
fn containers(base: &mut Value, key: &str, additions: &Value) -> Result<(), String> {
    let mut merged: Vec<Value> = items(base).cloned().collect();
    for addition in list(key, additions)? {
        let index = merged.iter().position(|known| known["name"] == addition["name"]).unwrap_or_else(|| {
            merged.push(serde_json::json!({"name": addition["name"]}));
            merged.len() - 1
        });
        container(&mut merged[index], addition)?;
    }
    *base = merged.into();
    Ok(())
}

/// An entry with the same `identity` as an earlier one takes its place.
fn append(base: &mut Value, key: &str, additions: &Value, identity: Option<&str>) -> Result<(), String> {
    let mut merged: Vec<Value> = items(base).cloned().collect();
    for addition in list(key, additions)? {
        match merged.iter_mut().find(|known| identity.is_some_and(|field| known[field] == addition[field])) {
            Some(known) => known.clone_from(addition),
            None => merged.push(addition.clone()),
        }
    }
    *base = merged.into();
    Ok(())
}

pub(super) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn list<'a>(key: &str, value: &'a Value) -> Result<&'a Vec<Value>, String> {
    let list = value.as_array().filter(|list| list.iter().all(Value::is_object));
    list.ok_or_else(|| format!("{key}: must be a list of mappings"))
}

/// Leaves out the `null` and `""` that Fission's CLI writes for fields that are not set.
fn fields<'a>(value: &'a Value, what: &str) -> Result<impl Iterator<Item = (&'a String, &'a Value)>, String> {
    let map: &Map<_, _> = value.as_object().ok_or_else(|| format!("{what} must be a mapping"))?;
    Ok(map.iter().filter(|(_, value)| !value.is_null() && *value != ""))
}

//! Decides what to write, from the specs and what the server has. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use meitner_resources::{Archive, Kind, admit};
use serde_json::{Map, Value};

use crate::folder::text;
use crate::{ApplyOptions, Diagnostic, Error, Key, SPEC_KINDS, SpecObject, Specs};

pub const NAME_ANNOTATION: &str = "fission-name";
pub const UID_ANNOTATION: &str = "fission-uid";

/// These annotations list the keys that came from the specs, so that a key which leaves the specs
/// is removed while those that others added stay.
const KEY_RECORDS: [(&str, &str); 2] =
    [("labels", "meitner/spec-labels"), ("annotations", "meitner/spec-annotations")];

/// The objects that the server has.
pub type Existing = BTreeMap<Key, Value>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    Create,
    Update,
    Delete,
}

impl Action {
    /// `created`, `updated` or `deleted`.
    pub fn past_tense(self) -> &'static str {
        match self {
            Self::Create => "created",
            Self::Update => "updated",
            Self::Delete => "deleted",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Change {
    pub action: Action,
    pub key: Key,
    /// What to write, or what is deleted.
    pub object: Value,
    /// An update of a Package that calls for a new build.
    pub rebuild: bool,
}

/// Writes come first, each after what it refers to; deletions follow in the opposite order.
/// Archives must be resolved already. The error lists objects that belong to someone else.
pub fn plan(specs: &Specs, existing: &Existing, options: &ApplyOptions) -> Result<Vec<Change>, Error> {
    let (mut changes, mut conflicts) = (Vec::new(), Vec::new());
    for kind in SPEC_KINDS {
        for object in specs.objects.iter().filter(|object| object.kind.kind == kind.kind) {
            match change(specs, object, existing.get(&object.key()), options) {
                Ok(change) => changes.extend(change),
                Err(conflict) => conflicts.push(conflict),
            }
        }
    }
    Error::unless_empty(conflicts)?;
    if options.delete {
        let wanted: BTreeSet<Key> = specs.objects.iter().map(SpecObject::key).collect();
        changes.extend(deletions(specs, existing, |key| !wanted.contains(key)));
    }
    Ok(changes)
}

/// Deletes the `chosen` among the objects that the folder owns in the namespaces that it names.
pub(crate) fn deletions(specs: &Specs, existing: &Existing, chosen: impl Fn(&Key) -> bool) -> Vec<Change> {
    let namespaces = specs.namespaces();
    let in_order =
        SPEC_KINDS.iter().rev().flat_map(|kind| existing.iter().filter(|(key, _)| key.kind == kind.kind));
    in_order
        .filter(|(key, object)| owns(specs, object) && namespaces.contains(&key.namespace) && chosen(key))
        .filter(|(_, object)| object["metadata"]["deletionTimestamp"].is_null())
        .map(|(key, object)| Change {
            action: Action::Delete,
            key: key.clone(),
            object: object.clone(),
            rebuild: false,
        })
        .collect()
}

pub(crate) fn owner(object: &Value) -> Option<&str> {
    object["metadata"]["annotations"][UID_ANNOTATION].as_str().filter(|uid| !uid.is_empty())
}

pub(crate) fn owns(specs: &Specs, object: &Value) -> bool {
    specs.uid().is_some() && specs.uid() == owner(object)
}

pub(crate) fn change(
    specs: &Specs,
    desired: &SpecObject,
    existing: Option<&Value>,
    options: &ApplyOptions,
) -> Result<Option<Change>, Diagnostic> {
    let mut object = desired.value.clone();
    let Some(existing) = existing else {
        object["metadata"] = metadata(specs, &object["metadata"], &object["metadata"]);
        return Ok(Some(Change { action: Action::Create, key: desired.key(), object, rebuild: false }));
    };
    if !existing["metadata"]["deletionTimestamp"].is_null() {
        return Err(desired.problem("", "is being deleted; apply again once it is gone"));
    }
    object["metadata"] = metadata(specs, &object["metadata"], &existing["metadata"]);
    let current = stored_spec(desired.kind, existing);
    let rebuild = keep_server_fields(&mut object["spec"], &current, text(&existing["status"]["buildstatus"]));
    if object["metadata"] == existing["metadata"] && stored_spec(desired.kind, &object) == current {
        return Ok(None);
    }
    if !owns(specs, existing) && !options.allow_conflicts {
        let message =
            "exists, but this folder did not create it; rename it, or take it over with --allowconflicts";
        return Err(desired.problem("", message));
    }
    Ok(Some(Change { action: Action::Update, key: desired.key(), object, rebuild }))
}

/// `base` with the labels and annotations of `desired`, and the folder's mark.
fn metadata(specs: &Specs, desired: &Value, base: &Value) -> Value {
    let entries = |value: &Value| value.as_object().cloned().unwrap_or_default();
    let mut merged = Value::Object(entries(base));
    let mut records = Map::new();
    for (field, record) in KEY_RECORDS {
        let (mut map, wanted) = (entries(&base[field]), entries(&desired[field]));
        let recorded: Vec<&str> = text(&base["annotations"][record]).split(',').collect();
        map.retain(|key, _| !recorded.contains(&key.as_str()));
        let keys: Vec<&str> = wanted.keys().map(String::as_str).filter(|key| !is_record(key)).collect();
        if !keys.is_empty() {
            records.insert(record.to_owned(), keys.join(",").into());
        }
        map.extend(wanted);
        if field == "annotations" {
            map.retain(|key, _| !is_record(key));
            map.append(&mut records);
            if let Some(config) = specs.deployment.as_ref().filter(|_| specs.uid().is_some()) {
                map.insert(NAME_ANNOTATION.to_owned(), config.name.clone().into());
                map.insert(UID_ANNOTATION.to_owned(), config.uid.clone().into());
            }
        }
        if !map.is_empty() || !base[field].is_null() {
            merged[field] = map.into();
        }
    }
    merged
}

fn is_record(key: &str) -> bool {
    KEY_RECORDS.iter().any(|(_, record)| *record == key)
}

/// The spec with the server's defaults, spelled one way, so that equal meanings compare equal.
fn stored_spec(kind: &Kind, object: &Value) -> Value {
    let mut object = object.clone();
    // Only the defaults matter here; the server reports the rest.
    let _ = admit(kind.kind, &mut object, None);
    kind.review(object).map_or(Value::Null, |mut review| review.object["spec"].take())
}

fn has(spec: &Value, field: &str) -> bool {
    Archive::from_json(spec[field].clone()).is_ok_and(|found| !found.is_empty())
}

/// Warns of each Package whose own deployment gives way to the build of its source.
pub(crate) fn unused_deployments(specs: &Specs, existing: &Existing) -> Vec<Diagnostic> {
    let is_unused = |desired: &&SpecObject| {
        let (Some(stored), wanted) = (existing.get(&desired.key()), &desired.value["spec"]) else {
            return false;
        };
        let mut spec = wanted.clone();
        keep_server_fields(
            &mut spec,
            &stored_spec(desired.kind, stored),
            text(&stored["status"]["buildstatus"]),
        );
        has(wanted, "deployment") && spec["deployment"] != wanted["deployment"]
    };
    let message = "is not applied, because the build of spec.source runs in its place; remove one of the two";
    specs.objects.iter().filter(is_unused).map(|object| object.problem("spec.deployment", message)).collect()
}

/// Carries over what a build wrote into the spec, and says whether a new build is due.
fn keep_server_fields(spec: &mut Value, current: &Value, build_status: &str) -> bool {
    if let Some(Value::Object(reference)) = spec.pointer_mut("/package/packageref") {
        reference.remove("resourceversion");
        let stored = &current["package"]["packageref"];
        if reference.get("name") == stored.get("name") {
            reference.extend(
                stored.get("resourceversion").map(|version| ("resourceversion".to_owned(), version.clone())),
            );
        }
    }
    if !has(spec, "source") {
        return false;
    }
    let same_input = spec["source"] == current["source"]
        && spec["buildcmd"] == current["buildcmd"]
        && spec["environment"]["name"] == current["environment"]["name"];
    let to_be_built = !has(spec, "deployment");
    // With status `none` the deployment is the user's own, not a build's.
    let built = has(current, "source") && build_status != "none";
    if built && (to_be_built || (same_input && build_status == "succeeded")) {
        spec["deployment"] = current["deployment"].clone();
    }
    to_be_built && !(same_input && built)
}

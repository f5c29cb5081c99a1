//! The columns of `kubectl get`. Those of Fission's kinds come from their CRDs, as on a cluster.

use std::collections::HashMap;
use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::kinds::{self, Kind};

enum Source {
    Path(String),
    Age,
    Keys,
}

type Column = (String, Source);

static COLUMNS: LazyLock<HashMap<&str, Vec<Column>>> = LazyLock::new(|| {
    let crds = meitner_resources::crds();
    kinds::all().map(|kind| (kind.plural, columns(kind, &crds))).collect()
});

fn columns(kind: &Kind, crds: &[Value]) -> Vec<Column> {
    let path = |name: &str, path: &str| (name.to_owned(), Source::Path(path.to_owned()));
    let mut columns = vec![path("Name", ".metadata.name")];
    match kind.plural {
        "namespaces" => columns.push(path("Status", ".status.phase")),
        "secrets" => columns.extend([path("Type", ".type"), ("Data".into(), Source::Keys)]),
        "configmaps" => columns.push(("Data".into(), Source::Keys)),
        "events" => columns.extend([
            path("Type", ".type"),
            path("Reason", ".reason"),
            path("Object", ".involvedObject.name"),
            path("Message", ".message"),
        ]),
        _ => {
            let crd = crds.iter().find(|crd| crd["spec"]["names"]["plural"] == kind.plural);
            let declared =
                crd.and_then(|crd| crd["spec"]["versions"][0]["additionalPrinterColumns"].as_array());
            let declared = declared.into_iter().flatten().filter(|column| column["type"] != "date");
            columns.extend(declared.filter_map(|c| Some(path(c["name"].as_str()?, c["jsonPath"].as_str()?))));
        }
    }
    columns.push(("Age".into(), Source::Age));
    columns
}

pub(super) fn definitions(kind: &Kind) -> Value {
    let define = |(name, _): &Column| {
        let format = if name == "Name" { "name" } else { "" };
        json!({"name": name, "type": "string", "format": format, "description": "", "priority": 0})
    };
    COLUMNS.get(kind.plural).into_iter().flatten().map(define).collect()
}

pub(super) fn cells(kind: &Kind, object: &Value) -> Value {
    let keys = |field| object[field].as_object().map_or(0, serde_json::Map::len);
    let cell = |(_, source): &Column| match source {
        Source::Keys => (keys("data") + keys("binaryData")).to_string(),
        Source::Age => age(&object["metadata"]["creationTimestamp"]).unwrap_or_default(),
        Source::Path(path) => match select(object, path) {
            None | Some(Value::Null) => String::new(),
            Some(Value::String(text)) => text.clone(),
            Some(other) => other.to_string(),
        },
    };
    COLUMNS.get(kind.plural).into_iter().flatten().map(cell).collect()
}

/// The part of JSONPath that the CRDs use: `.a.b` and `.list[?(@.key=="value")].c`.
fn select<'a>(object: &'a Value, path: &str) -> Option<&'a Value> {
    let Some((list, rest)) = path.split_once("[?(@.") else { return object.pointer(&path.replace('.', "/")) };
    let (key, rest) = rest.split_once("==\"")?;
    let (value, rest) = rest.split_once("\")]")?;
    select(select(object, list)?.as_array()?.iter().find(|item| item[key] == value)?, rest)
}

fn age(created: &Value) -> Option<String> {
    let created: jiff::Timestamp = created.as_str()?.parse().ok()?;
    let seconds = (jiff::Timestamp::now().as_second() - created.as_second()).max(0);
    let units = [(86_400, 'd'), (3600, 'h'), (60, 'm')];
    let (size, unit) = units.into_iter().find(|(size, _)| seconds >= 2 * size).unwrap_or((1, 's'));
    Some(format!("{}{unit}", seconds / size))
}

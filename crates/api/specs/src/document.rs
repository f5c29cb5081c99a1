//! From a YAML tree to JSON with the schema's own keys and types.

use std::path::Path;

use meitner_resources::schema::{Object, Presence, Property, Shape};
use meitner_resources::{Kind, Violation};
use serde_json::{Map, Value};
use serde_saphyr::Spanned;

use crate::yaml::{Chunk, Node};
use crate::{Diagnostic, Origin};

const TEXTS: Shape = Shape::List(&Shape::Text);
const TEXT_MAP: Shape = Shape::Map(&Shape::Text);

const fn property(key: &'static str, shape: Shape) -> Property {
    Property { key, doc: "", shape, presence: Presence::Optional, rules: &[] }
}

pub(crate) const DEPLOYMENT_CONFIG: Object = Object {
    name: "DeploymentConfig",
    properties: &[property("name", Shape::Text), property("uid", Shape::Text)],
};

pub(crate) const ARCHIVE_UPLOAD_SPEC: Object = Object {
    name: "ArchiveUploadSpec",
    properties: &[
        property("name", Shape::Text),
        property("include", TEXTS),
        property("exclude", TEXTS),
        property("rootdir", Shape::Text),
    ],
};

const METADATA: Object = Object {
    name: "Metadata",
    properties: &[
        property("name", Shape::Text),
        property("namespace", Shape::Text),
        property("labels", TEXT_MAP),
        property("annotations", TEXT_MAP),
    ],
};

const RESOURCE: Object = Object {
    name: "Resource",
    properties: &[property("metadata", Shape::Object(&METADATA)), property("spec", Shape::Opaque)],
};

/// Paths that say nothing about what to apply: they choose the type, or a server wrote them.
const IGNORED: &[&str] = &[
    "apiVersion",
    "kind",
    "status",
    "metadata.creationTimestamp",
    "metadata.generation",
    "metadata.managedFields",
    "metadata.resourceVersion",
    "metadata.selfLink",
    "metadata.uid",
];

pub(crate) struct Converter<'a> {
    chunk: &'a Chunk,
    spec: Shape,
    pub origin: Origin,
    pub errors: Vec<Diagnostic>,
    pub warnings: Vec<Diagnostic>,
}

impl<'a> Converter<'a> {
    pub fn new(file: &Path, chunk: &'a Chunk, root: &Spanned<Node>) -> Self {
        let origin = Origin { file: file.to_owned(), lines: [(String::new(), chunk.line(root))].into() };
        Self { chunk, spec: Shape::Opaque, origin, errors: Vec::new(), warnings: Vec::new() }
    }

    pub fn resource(&mut self, kind: &Kind, root: &Spanned<Node>) -> Value {
        self.spec = kind.spec;
        self.convert(root, Shape::Object(&RESOURCE), "")
    }

    pub fn convert(&mut self, node: &Spanned<Node>, shape: Shape, path: &str) -> Value {
        let shape = if path == "spec" { self.spec } else { shape };
        match (&node.value, shape) {
            (Node::Scalar(value @ (Value::Bool(_) | Value::Number(_))), Shape::Text | Shape::Quantity) => {
                self.chunk.spelling(node).map_or_else(|| value.to_string(), str::to_owned).into()
            }
            (Node::Scalar(value), _) => value.clone(),
            (Node::List(items), _) => {
                let shape = if let Shape::List(item) = shape { *item } else { Shape::Opaque };
                let mut list = Vec::new();
                for item in items {
                    let path = format!("{path}[{}]", list.len());
                    self.origin.lines.insert(path.clone(), self.chunk.line(item));
                    list.extend(Some(self.convert(item, shape, &path)).filter(|value| !value.is_null()));
                }
                list.into()
            }
            (Node::Map(entries), _) => self.mapping(entries, shape, path).into(),
        }
    }

    fn mapping(
        &mut self,
        entries: &[(Spanned<String>, Spanned<Node>)],
        shape: Shape,
        parent: &str,
    ) -> Map<String, Value> {
        let mut map = Map::new();
        for (written, node) in
            entries.iter().filter(|(_, node)| !matches!(node.value, Node::Scalar(Value::Null)))
        {
            let (key, child) = match shape {
                Shape::Object(object) => match object.property_in_any_case(&written.value) {
                    Some(property) => (property.key, Ok(property.shape)),
                    None => (written.value.as_str(), Err(object)),
                },
                Shape::Map(item) => (written.value.as_str(), Ok(*item)),
                _ => (written.value.as_str(), Ok(pod_field_shape(parent, &written.value))),
            };
            let path = if parent.is_empty() { key.to_owned() } else { format!("{parent}.{key}") };
            self.origin.lines.insert(path.clone(), self.chunk.line(written));
            match child {
                Ok(_) if map.contains_key(key) => {
                    self.errors
                        .push(self.problem(&path, "is given twice, in different letter case; keep one"));
                }
                Ok(child) => {
                    map.insert(key.to_owned(), self.convert(node, child, &path));
                }
                Err(_) if IGNORED.iter().any(|known| known.eq_ignore_ascii_case(&path)) => {}
                Err(object) => self.warnings.push(self.problem(&path, &object.explain_unknown(key))),
            }
        }
        map
    }

    pub fn problem(&self, field: &str, message: &str) -> Diagnostic {
        self.origin.problem(field, Violation::new(field, message).to_string())
    }
}

/// Pod specs have no schema here, but these are the text fields where people leave numbers unquoted.
fn pod_field_shape(parent: &str, key: &str) -> Shape {
    let holder = parent.rsplit('.').next().unwrap_or_default();
    match key {
        _ if parent.starts_with("spec.tool") => Shape::Opaque,
        "args" | "command" => TEXTS,
        "nodeSelector" | "matchLabels" | "limits" | "requests" => TEXT_MAP,
        "value" if holder.starts_with("env[") || holder.starts_with("tolerations[") => Shape::Text,
        _ => Shape::Opaque,
    }
}

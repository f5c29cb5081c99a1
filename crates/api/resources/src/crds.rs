//! CustomResourceDefinitions, made from the schema.

use serde_json::{Value, json};

use crate::admit::{QUANTITY, RESERVED_PATHS, ROUTE_PATH_RULE};
use crate::cross_field::CROSS_FIELD_RULES;
use crate::schema::{Object, Presence, Property, Rule, Shape};
use crate::{GROUP, KINDS, Kind, VERSION, pod_safety};

const KEEP_UNKNOWN: &str = "x-kubernetes-preserve-unknown-fields";
const VALIDATIONS: &str = "x-kubernetes-validations";

/// One for each kind. They refuse what [`crate::admit`] refuses, and keep unknown fields.
pub fn crds() -> Vec<Value> {
    KINDS.iter().map(crd).collect()
}

fn crd(kind: &Kind) -> Value {
    let mut names = json!({
        "kind": kind.kind,
        "listKind": format!("{}List", kind.kind),
        "plural": kind.plural,
        "singular": kind.singular(),
    });
    if !kind.short_names.is_empty() {
        names["shortNames"] = json!(kind.short_names);
    }
    let root = json!({
        "type": "object",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": schema(kind.spec),
            "status": schema(kind.status),
        },
    });
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{}.{GROUP}", kind.plural)},
        "spec": {
            "group": GROUP,
            "names": names,
            "scope": if kind.namespaced { "Namespaced" } else { "Cluster" },
            "versions": [{
                "name": VERSION,
                "served": true,
                "storage": true,
                "subresources": {"status": {}},
                "additionalPrinterColumns": columns(kind),
                "schema": {"openAPIV3Schema": root},
            }],
        },
    })
}

fn columns(kind: &Kind) -> Vec<Value> {
    const FUNCTION: (&str, &str) = ("Function", ".spec.functionref.name");
    const ENVIRONMENT: (&str, &str) = ("Environment", ".spec.environment.name");
    let own: &[(&str, &str)] = match kind.kind {
        "Environment" => &[("Image", ".spec.runtime.image"), ("Builder", ".spec.builder.image")],
        "Package" => &[ENVIRONMENT, ("Build", ".status.buildstatus")],
        "Function" => &[ENVIRONMENT, ("Executor", ".spec.InvokeStrategy.ExecutionStrategy.ExecutorType")],
        "HTTPTrigger" => &[
            ("Methods", ".spec.methods"),
            ("URL", ".spec.relativeurl"),
            ("Prefix", ".spec.prefix"),
            FUNCTION,
        ],
        "TimeTrigger" => &[("Cron", ".spec.cron"), FUNCTION],
        "KubernetesWatchTrigger" => &[("Type", ".spec.type"), FUNCTION],
        "MessageQueueTrigger" => &[("Topic", ".spec.topic"), FUNCTION],
        "CanaryConfig" => {
            &[("Trigger", ".spec.trigger"), ("New", ".spec.newfunction"), ("Status", ".status.status")]
        }
        _ => &[("Namespace", ".spec.namespace")],
    };
    own.iter()
        .chain(&[("Ready", r#".status.conditions[?(@.type=="Ready")].status"#)])
        .map(|(name, path)| json!({"name": name, "type": "string", "jsonPath": path}))
        .chain([json!({"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"})])
        .collect()
}

fn schema(shape: Shape) -> Value {
    match shape {
        Shape::Text => json!({"type": "string"}),
        // Not `format: byte`, which refuses the empty string.
        Shape::Bytes => json!({"type": "string", "pattern": r"^[A-Za-z0-9+/\r\n]*[=\r\n]*$"}),
        Shape::Integer => json!({"type": "integer", "format": "int64"}),
        Shape::Boolean => json!({"type": "boolean"}),
        Shape::Quantity => json!({"x-kubernetes-int-or-string": true, "pattern": QUANTITY}),
        Shape::Timestamp => json!({"type": "string", "format": "date-time"}),
        Shape::Condition => json!({
            "type": "object",
            KEEP_UNKNOWN: true,
            "required": ["type", "status"],
            "properties": {"type": {"type": "string"}, "status": {"type": "string"}},
        }),
        Shape::Opaque => json!({"type": "object", KEEP_UNKNOWN: true}),
        Shape::List(item) => json!({"type": "array", "items": schema(*item)}),
        Shape::Map(item) => json!({"type": "object", "additionalProperties": schema(*item)}),
        Shape::Object(object) => object_schema(object),
    }
}

fn object_schema(object: &Object) -> Value {
    let mut schema = schema(Shape::Opaque);
    for property in object.properties {
        schema["properties"][property.key] = property_schema(property);
        if property.presence == Presence::Required {
            append(&mut schema["required"], property.key.into());
        }
    }
    for rule in CROSS_FIELD_RULES.iter().filter(|rule| rule.on == object.name) {
        let entry =
            json!({"rule": rule.cel, "message": rule.message, "fieldPath": format!(".{}", rule.field)});
        append(&mut schema[VALIDATIONS], entry);
    }
    schema
}

fn property_schema(property: &Property) -> Value {
    let mut schema = schema(property.shape);
    if !property.doc.is_empty() {
        schema["description"] = property.doc.trim().into();
    }
    for rule in property.rules {
        let per_item =
            matches!(property.shape, Shape::List(_)) && !matches!(rule, Rule::Set | Rule::KeyedBy(_));
        add_rule(if per_item { &mut schema["items"] } else { &mut schema }, *rule);
    }
    schema
}

fn add_rule(schema: &mut Value, rule: Rule) {
    match rule {
        Rule::OneOf(choices) => schema["enum"] = json!(choices),
        Rule::Min(min) => schema["minimum"] = min.into(),
        Rule::Max(max) => schema["maximum"] = max.into(),
        Rule::NotNegative => match schema["type"].as_str() {
            Some("object") => add_rule(&mut schema["additionalProperties"], rule),
            Some("string") => schema["pattern"] = "^([^-]|$)".into(),
            _ => schema["minimum"] = 0.into(),
        },
        Rule::Label => {
            schema["maxLength"] = 63.into();
            schema["pattern"] = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$".into();
        }
        Rule::NotEmpty => schema["minLength"] = 1.into(),
        Rule::Pattern(pattern, _) => schema["pattern"] = pattern.into(),
        Rule::RoutePath | Rule::RoutePrefix => {
            let root = if matches!(rule, Rule::RoutePath) { "'/', " } else { "" };
            let rule = format!(
                "self == '' || (self.startsWith('/') && !(self in [{root}'{}']) && !self.contains('/../') \
                 && !self.endsWith('/..') && !self.startsWith('/fission-function/'))",
                RESERVED_PATHS.join("', '")
            );
            append(&mut schema[VALIDATIONS], json!({"rule": rule, "message": ROUTE_PATH_RULE}));
        }
        Rule::DefaultsTo(default) => schema["default"] = default.into(),
        Rule::Immutable => {
            let message = "is immutable; delete the object and create it again";
            append(&mut schema[VALIDATIONS], json!({"rule": "self == oldSelf", "message": message}));
        }
        Rule::Set => schema["x-kubernetes-list-type"] = "set".into(),
        Rule::KeyedBy(key) => {
            schema["x-kubernetes-list-type"] = "map".into();
            schema["x-kubernetes-list-map-keys"] = json!([key]);
        }
        Rule::SafePod => schema["properties"] = pod_safety::pod_properties(),
        Rule::SafeContainer => schema["properties"] = pod_safety::container_properties(),
    }
}

fn append(list: &mut Value, item: Value) {
    match list {
        Value::Array(items) => items.push(item),
        absent => *absent = json!([item]),
    }
}

//! The forms in which objects are sent: whole, as metadata, or as rows of a table.

use http::header::ACCEPT;
use http::{HeaderMap, StatusCode};
use serde_json::{Value, json};

use super::request::Query;
use super::table;
use crate::error::{ApiResult, StatusError};
use crate::kinds::Kind;

const META: &str = "meta.k8s.io/v1";

#[derive(Clone, Copy)]
enum Form {
    Whole,
    Metadata,
    Table { whole_objects: bool },
}

#[derive(Clone, Copy)]
pub(super) struct View {
    kind: &'static Kind,
    form: Form,
}

impl View {
    pub fn negotiate(kind: &'static Kind, headers: &HeaderMap, query: &Query) -> ApiResult<Self> {
        let accept = headers.get(ACCEPT).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let form = accept.split(',').find_map(|choice| {
            let parts: Vec<_> = choice.split(';').map(str::trim).collect();
            if !matches!(parts.first(), Some(&("" | "application/json" | "application/*" | "*/*"))) {
                return None;
            }
            match parts.iter().find_map(|part| part.strip_prefix("as=")) {
                None => Some(Form::Whole),
                Some(_) if !parts.contains(&"v=v1") => None,
                Some("Table") => Some(Form::Table { whole_objects: query.text("includeObject") == "Object" }),
                Some("PartialObjectMetadata" | "PartialObjectMetadataList") => Some(Form::Metadata),
                Some(_) => None,
            }
        });
        let refusal =
            || StatusError::new(StatusCode::NOT_ACCEPTABLE, "NotAcceptable", "accept application/json");
        Ok(Self { kind, form: form.ok_or_else(refusal)? })
    }

    pub fn one(self, body: &[u8]) -> ApiResult<Vec<u8>> {
        let Form::Table { .. } = self.form else { return self.item(body) };
        let object: Value = serde_json::from_slice(body)?;
        let revision = object["metadata"]["resourceVersion"].as_str().and_then(|text| text.parse().ok());
        let mut list = self.list(revision.unwrap_or_default());
        list.push(body)?;
        Ok(list.finish())
    }

    fn item(self, body: &[u8]) -> ApiResult<Vec<u8>> {
        let metadata = |object: &Value| json!({"apiVersion": META, "kind": "PartialObjectMetadata", "metadata": object["metadata"]});
        let item = match self.form {
            Form::Whole => return Ok(body.to_vec()),
            Form::Metadata => metadata(&serde_json::from_slice(body)?),
            Form::Table { whole_objects } => {
                let object = serde_json::from_slice(body)?;
                let cells = table::cells(self.kind, &object);
                json!({"cells": cells, "object": if whole_objects { object } else { metadata(&object) }})
            }
        };
        Ok(serde_json::to_vec(&item)?)
    }

    pub fn list(self, revision: i64) -> List {
        let (api_version, kind, items) = match self.form {
            Form::Whole => (self.kind.api_version(), format!("{}List", self.kind.name), r#""items""#.into()),
            Form::Metadata => (META, "PartialObjectMetadataList".into(), r#""items""#.into()),
            Form::Table { .. } => (
                META,
                "Table".into(),
                format!(r#""columnDefinitions":{},"rows""#, table::definitions(self.kind)),
            ),
        };
        let metadata = json!({"resourceVersion": revision.to_string()});
        let head =
            format!(r#"{{"apiVersion":"{api_version}","kind":"{kind}","metadata":{metadata},{items}:["#);
        List { view: self, json: head.into_bytes() }
    }

    pub fn bookmark(self, revision: i64, ends_initial_events: bool) -> Vec<u8> {
        let (api_version, kind) = match self.form {
            Form::Whole => (self.kind.api_version(), self.kind.name),
            Form::Metadata => (META, "PartialObjectMetadata"),
            Form::Table { .. } => return self.list(revision).finish(),
        };
        let mut metadata = json!({"resourceVersion": revision.to_string()});
        if ends_initial_events {
            metadata["annotations"] = json!({"k8s.io/initial-events-end": "true"});
        }
        json!({"apiVersion": api_version, "kind": kind, "metadata": metadata}).to_string().into_bytes()
    }
}

/// Built as text, so that whole objects go from the database to the wire without being parsed.
pub(super) struct List {
    view: View,
    json: Vec<u8>,
}

impl List {
    pub fn push(&mut self, body: &[u8]) -> ApiResult<()> {
        if self.json.last() != Some(&b'[') {
            self.json.push(b',');
        }
        self.json.extend_from_slice(&self.view.item(body)?);
        Ok(())
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.json.extend_from_slice(b"]}");
        self.json
    }
}

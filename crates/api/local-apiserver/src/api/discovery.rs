//! What clients ask before they touch an object: kinds, version, schemas and their own rights.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use meitner_resources::GROUP;
use serde_json::{Value, json};

use super::request::Payload;
use crate::access::Principal;
use crate::error::{ApiResult, StatusError};
use crate::kinds::{self, Category, Kind, NAMESPACES};
use crate::shape::ACCESS_REVIEW;

pub(super) const AUTHORIZATION: &str = "authorization.k8s.io";
pub(super) const ACCESS_REVIEWS: &str = "selfsubjectaccessreviews";

pub(super) fn document(path: &[&str]) -> Option<Response> {
    let document = match path {
        ["healthz" | "livez" | "readyz"] => return Some("ok".into_response()),
        // An empty protobuf document. kubectl wants it for files of `kind: List`.
        ["openapi", "v2"] => return Some(Vec::<u8>::new().into_response()),
        ["version"] => {
            let version = concat!("v1.34.0+meitner-", env!("CARGO_PKG_VERSION"));
            json!({
                "major": "1", "minor": "34", "gitVersion": version, "gitCommit": "", "gitTreeState": "",
                "buildDate": "", "goVersion": "", "compiler": "rustc",
                "platform": format!("{}/{}", std::env::consts::OS, std::env::consts::ARCH),
            })
        }
        ["api"] => json!({"kind": "APIVersions", "versions": ["v1"], "serverAddressByClientCIDRs": []}),
        ["apis"] => {
            json!({"kind": "APIGroupList", "apiVersion": "v1", "groups": [group(GROUP), group(AUTHORIZATION)]})
        }
        ["apis", name @ (GROUP | AUTHORIZATION)] => group(name),
        ["api", "v1"] => resource_list("v1", resources("")),
        ["apis", GROUP, "v1"] => resource_list(meitner_resources::API_VERSION, resources(GROUP)),
        ["apis", AUTHORIZATION, "v1"] => {
            let review = json!({
                "name": ACCESS_REVIEWS, "singularName": "", "namespaced": false,
                "kind": "SelfSubjectAccessReview", "verbs": ["create"],
            });
            resource_list(&format!("{AUTHORIZATION}/v1"), vec![review])
        }
        ["openapi", "v3"] => json!({"paths": {
            "api/v1": {"serverRelativeURL": "/openapi/v3/api/v1"},
            "apis/fission.io/v1": {"serverRelativeURL": "/openapi/v3/apis/fission.io/v1"},
        }}),
        ["openapi", "v3", "api", "v1"] => openapi("", "/api/v1", &[]),
        ["openapi", "v3", "apis", GROUP, "v1"] => {
            openapi(GROUP, "/apis/fission.io/v1", &meitner_resources::crds())
        }
        _ => return None,
    };
    Some(Json(document).into_response())
}

fn group(name: &str) -> Value {
    let version = json!({"groupVersion": format!("{name}/v1"), "version": "v1"});
    json!({"kind": "APIGroup", "apiVersion": "v1", "name": name, "versions": [version], "preferredVersion": version})
}

fn resource_list(group_version: &str, resources: Vec<Value>) -> Value {
    json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": group_version, "resources": resources})
}

fn verbs(kind: &Kind) -> &'static [&'static str] {
    const ALL: [&str; 8] =
        ["get", "list", "watch", "create", "update", "patch", "delete", "deletecollection"];
    match kind.category {
        Category::Absent => &ALL[..3],
        _ if *kind == NAMESPACES => &ALL[..7],
        _ => &ALL,
    }
}

fn resources(group: &str) -> Vec<Value> {
    let mut resources = Vec::new();
    for kind in kinds::all().filter(|kind| kind.group == group) {
        resources.push(json!({
            "name": kind.plural, "singularName": kind.name.to_lowercase(), "namespaced": kind.namespaced,
            "kind": kind.name, "verbs": verbs(kind), "shortNames": kind.short_names,
        }));
        if kind.is_fission() {
            resources.push(json!({
                "name": format!("{}/status", kind.plural), "singularName": "", "namespaced": kind.namespaced,
                "kind": kind.name, "verbs": ["get", "patch", "update"],
            }));
        }
    }
    resources
}

/// Tells kubectl that the server checks fields, so that it needs no schemas of the core kinds.
/// The CRDs' schemas are there for `kubectl explain`.
fn openapi(group: &str, prefix: &str, crds: &[Value]) -> Value {
    let (mut paths, mut schemas) = (json!({}), json!({}));
    for kind in kinds::all().filter(|kind| kind.group == group) {
        let gvk = json!({"group": group, "version": "v1", "kind": kind.name});
        let scope = if kind.namespaced { "/namespaces/{namespace}" } else { "" };
        paths[format!("{prefix}{scope}/{}/{{name}}", kind.plural)] = json!({"patch": {
            "x-kubernetes-group-version-kind": gvk,
            "parameters": [{"name": "fieldValidation", "in": "query", "schema": {"type": "string"}}],
            "requestBody": {"content": {"application/merge-patch+json": {}, "application/json-patch+json": {}}},
            "responses": {"200": {"description": "OK"}},
        }});
        if let Some(crd) = crds.iter().find(|crd| crd["spec"]["names"]["kind"] == kind.name) {
            let mut schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"].clone();
            schema["x-kubernetes-group-version-kind"] = json!([gvk]);
            schemas[format!("io.fission.v1.{}", kind.name)] = schema;
        }
    }
    let info = json!({"title": "Meitner", "version": env!("CARGO_PKG_VERSION")});
    json!({"openapi": "3.0.0", "info": info, "paths": paths, "components": {"schemas": schemas}})
}

/// Answers a SelfSubjectAccessReview.
pub(super) fn review(principal: &Principal, payload: &Payload) -> ApiResult<Response> {
    let asked = payload.decode(Some(ACCESS_REVIEW))?;
    let spec = &asked["spec"];
    let allowed = if let Some(attributes) = spec.get("resourceAttributes").filter(|a| a.is_object()) {
        let text = |name| attributes[name].as_str().unwrap_or_default();
        match kinds::find(text("group"), text("resource")) {
            Some(kind) => principal.may(text("verb"), kind, text("namespace"), text("name")),
            None => principal.grant.is_none(),
        }
    } else if let Some(path) = spec["nonResourceAttributes"]["path"].as_str() {
        let path: Vec<_> = path.split('/').filter(|segment| !segment.is_empty()).collect();
        principal.grant.is_none()
            || (spec["nonResourceAttributes"]["verb"] == "get" && document(&path).is_some())
    } else {
        return Err(StatusError::bad_request("give spec.resourceAttributes or spec.nonResourceAttributes"));
    };
    let review = json!({
        "apiVersion": format!("{AUTHORIZATION}/v1"), "kind": "SelfSubjectAccessReview",
        "metadata": {}, "spec": spec, "status": {"allowed": allowed},
    });
    Ok((StatusCode::CREATED, Json(review)).into_response())
}

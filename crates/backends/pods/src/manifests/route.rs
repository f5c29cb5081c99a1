//! The Ingress or HTTPRoute of a trigger. It lives in Meitner's namespace, beside the Service that it names.

use std::collections::BTreeMap;

use meitner_resources::HttpTrigger;
use serde_json::{Value, json};

use super::{merge::overlay, object_name};
use crate::{
    Settings,
    api::{HTTP_ROUTE, INGRESS, Kind},
    authority::short_digest,
    observed::Meta,
};

/// The label that names the tenant.
pub(crate) const TENANT: &str = "triggerNamespace";

/// Others can inject configuration into a controller that all tenants share, or read and write Secrets.
const HARMLESS_ANNOTATIONS: [&str; 10] = [
    "kubernetes.io/ingress.class",
    "nginx.ingress.kubernetes.io/force-ssl-redirect",
    "nginx.ingress.kubernetes.io/proxy-body-size",
    "nginx.ingress.kubernetes.io/proxy-buffering",
    "nginx.ingress.kubernetes.io/proxy-connect-timeout",
    "nginx.ingress.kubernetes.io/proxy-read-timeout",
    "nginx.ingress.kubernetes.io/proxy-send-timeout",
    "nginx.ingress.kubernetes.io/ssl-redirect",
    "traefik.ingress.kubernetes.io/router.entrypoints",
    "traefik.ingress.kubernetes.io/router.tls",
];

/// `None` if the trigger asks for no object, and an error if it may not have the one it asks for.
/// `default_host` stands in for no host or `*`, which would take the hosts of other applications.
pub(crate) fn object(
    settings: &Settings,
    trigger: &HttpTrigger,
    default_host: &str,
) -> Option<Result<(Kind, Value), String>> {
    let spec = &trigger.spec;
    // Ingress controllers know nothing of templates.
    let own_path = trigger.path().split('{').next().unwrap_or_default();
    let (kind, annotations, body) = match &spec.route_config {
        Some(config) if config.provider == "gateway" => {
            let parents =
                config.gateway.iter().flat_map(|it| &it.parent_refs).map(|it| it.to_json()).collect();
            let mut hosts: Vec<_> = trigger.exposed_hosts().collect();
            if hosts.is_empty() {
                hosts.push(default_host);
            }
            (HTTP_ROUTE, &config.annotations, http_route(settings, parents, &hosts, or(&config.path, "/")))
        }
        Some(config) => {
            let host = trigger.exposed_hosts().next().unwrap_or(default_host);
            (INGRESS, &config.annotations, ingress(host, or(&config.path, own_path), &config.tls))
        }
        None if spec.create_ingress => {
            let config = &spec.ingress_config;
            let has_rule = !config.host.is_empty() && !config.path.is_empty();
            let host = trigger.exposed_hosts().next().filter(|_| has_rule).unwrap_or(default_host);
            let path = if has_rule { &*config.path } else { own_path };
            // Fission's CLI repeats the trigger's path here.
            let path = if path == trigger.path() { own_path } else { path };
            (INGRESS, &config.annotations, ingress(host, path, &config.tls))
        }
        None => return None,
    };
    Some(check_annotations(settings, annotations).and(body).map(|body| {
        let (name, namespace) = (trigger.metadata.name(), trigger.namespace());
        let mut object =
            kind.named(&object_name(&[namespace, name], &short_digest(&format!("{namespace}/{name}"))[..16]));
        let labels = json!({
            "app.kubernetes.io/managed-by": "meitner",
            TENANT: namespace,
            "triggerName": (name.len() <= 63).then_some(name),
            "functionName": spec.function_ref.name,
        });
        object["metadata"]["labels"] = json!({});
        overlay(
            &mut object,
            &json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": body}),
        );
        (kind, object)
    }))
}

fn ingress(host: &str, path: &str, tls: &str) -> Result<Value, String> {
    if let Some(found) = path.chars().find(|it| !it.is_ascii_graphic() || r#""'`;#{}\"#.contains(*it)) {
        return Err(format!("The Ingress's path may not contain {found:?}. Name a plain path."));
    }
    let backend = json!({"service": {"name": "router", "port": {"number": 80}}});
    let paths = json!([{"path": or(path, "/"), "pathType": "ImplementationSpecific", "backend": backend}]);
    let mut spec = json!({"rules": [{"host": host, "http": {"paths": paths}}]});
    if !tls.is_empty() {
        spec["tls"] = json!([{"secretName": tls, "hosts": [host]}]);
    }
    Ok(spec)
}

fn http_route(
    settings: &Settings,
    mut parents: Vec<Value>,
    hosts: &[&str],
    path: &str,
) -> Result<Value, String> {
    if parents.is_empty() {
        let default = settings.gateway_parent.as_deref();
        let default = default.ok_or("No Gateway is named. Set spec.routeConfig.gateway.parentRefs.")?;
        parents.push(match default.split_once('/') {
            Some((namespace, name)) => json!({"namespace": namespace, "name": name}),
            None => json!({"name": default}),
        });
    }
    let rule = json!({
        "matches": [{"path": {"type": "PathPrefix", "value": path}}],
        "backendRefs": [{"name": "router", "port": 80}],
    });
    Ok(json!({"parentRefs": parents, "hostnames": hosts, "rules": [rule]}))
}

/// Refuses rather than drops, because the dropped one may have been what protected the route.
fn check_annotations(settings: &Settings, annotations: &BTreeMap<String, String>) -> Result<(), String> {
    for (key, value) in annotations.iter().filter(|(key, _)| !settings.route_annotations.contains(key)) {
        if !HARMLESS_ANNOTATIONS.contains(&key.as_str()) {
            return Err(format!(
                "The annotation {key:?} is not allowed. Remove it, or ask the operator to allow it."
            ));
        }
        if !value.chars().all(|it| it.is_ascii_alphanumeric() || "-_.,/".contains(it)) {
            return Err(format!("The value of annotation {key:?} may hold only letters, digits and -_.,/"));
        }
    }
    Ok(())
}

fn or<'a>(text: &'a str, default: &'a str) -> &'a str {
    if text.is_empty() { default } else { text }
}

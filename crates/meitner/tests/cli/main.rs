//! The `meitner` command against a real server, in the shapes of Fission's guides.
#![allow(clippy::unwrap_used)]

mod folders;
mod functions;
mod general;
mod packages;
mod proxies;
mod routes;
mod safeguards;
mod specs;
mod tenants;
mod triggers;
mod updates;

use meitner_testkit::{Output, Platform, Tenant};
use serde_json::Value;

fn answering(text: &str) -> String {
    format!("def main():\n    return {text:?}\n")
}

/// A tenant with the environment `python`, which keeps no warm instance.
async fn python_tenant(platform: &Platform) -> Tenant<'_> {
    let tenant = platform.tenant("shop").await;
    tenant.environment("python", 0).await;
    tenant
}

/// Runs a line and then one more argument, which may hold spaces.
async fn cli_with(tenant: &Tenant<'_>, line: &str, last: &str) -> Output {
    let words: Vec<&str> = line.split_whitespace().chain([last, "-n", &tenant.name]).collect();
    tenant.platform.cli_as(&tenant.platform.kubeconfig, &words).await
}

async fn json(tenant: &Tenant<'_>, line: &str) -> Value {
    serde_json::from_str(&tenant.cli(&format!("{line} -o json")).await.ok()).unwrap()
}

/// The names that a `list` command gives, sorted.
async fn names(tenant: &Tenant<'_>, line: &str) -> Vec<String> {
    let objects = json(tenant, line).await;
    let name = |object: &Value| object["metadata"]["name"].as_str().unwrap().to_owned();
    let mut names: Vec<String> = objects.as_array().unwrap().iter().map(name).collect();
    names.sort();
    names
}

#[track_caller]
fn has(text: impl AsRef<str>, part: &str) {
    assert!(text.as_ref().contains(part), "no {part:?} in:\n{}", text.as_ref());
}

/// Asserts status 1 and an error on standard error that holds `cause`.
#[track_caller]
fn refused(output: Output, cause: &str) {
    assert_eq!(output.code, Some(1), "{output:#?}");
    has(output.stderr.split_once("Error: ").map_or("", |(_, error)| error), cause);
}

/// Asserts success, and a warning on standard error alone.
#[track_caller]
fn warned(output: Output, cause: &str) {
    has(output.stderr.split_once("Warning: ").map_or("", |(_, warning)| warning), cause);
    assert!(!output.ok().contains("Warning"));
}

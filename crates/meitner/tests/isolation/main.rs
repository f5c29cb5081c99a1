//! Tenants cannot hurt each other. Each test runs a server of its own on this machine.
#![allow(clippy::unwrap_used)]

mod connections;
mod control;
mod credentials;
mod descriptors;
mod hosts;
mod limits;
mod neighbours;
mod network;
mod only_tenant;
mod orphans;
mod oversized;
mod paths;
mod shares;

use std::path::PathBuf;

use meitner_testkit::{Api, Platform, Tenant, check, eventually};
use serde_json::{Value, json};

/// A tenant whose function at `/hello` answers with the tenant's name.
async fn greeter<'a>(platform: &'a Platform, prefix: &str) -> Tenant<'a> {
    let tenant = platform.tenant(prefix).await;
    tenant.environment("binary", 0).await;
    tenant.function("hello", "binary", &format!("#!/bin/sh\nprintf {}\n", tenant.name), "").await;
    tenant
}

/// What `tenant kubeconfig` printed.
struct Credentials {
    file: PathBuf,
    api: Api,
    token: String,
}

impl Credentials {
    async fn issue(tenant: &Tenant<'_>) -> Self {
        Self::issue_with(tenant, "").await
    }

    async fn issue_with(tenant: &Tenant<'_>, flags: &str) -> Self {
        let text = tenant.cli(&format!("tenant kubeconfig {flags}")).await.ok();
        Self::read(tenant.platform, as_json(&text)).await
    }

    /// Knows the server, but has no token.
    async fn none(platform: &Platform) -> Self {
        let mut kubeconfig = as_json(&std::fs::read_to_string(&platform.kubeconfig).unwrap());
        kubeconfig["users"][0]["user"] = json!({});
        Self::read(platform, kubeconfig).await
    }

    async fn read(platform: &Platform, kubeconfig: Value) -> Self {
        let file = platform.setup.write(format!("kubeconfig{}", fastrand::u64(..)), kubeconfig.to_string());
        let token = kubeconfig["users"][0]["user"]["token"].as_str().unwrap_or_default().to_owned();
        Self { api: Api::connect(&file).await, file, token }
    }
}

fn as_json(kubeconfig: &str) -> Value {
    serde_json::to_value(kube::config::Kubeconfig::from_yaml(kubeconfig).unwrap()).unwrap()
}

async fn status(tenant: &Tenant<'_>) -> Value {
    serde_json::from_str(&tenant.cli("tenant status -o json").await.ok()).unwrap()
}

/// Waits until an object has a condition with this reason, and gives the condition's message.
async fn until_reason(tenant: &Tenant<'_>, resource: &str, reason: &str) -> String {
    eventually(&format!("{resource} to be {reason}"), async || {
        let status = tenant.get(resource).await["status"].take();
        let found = status["conditions"].as_array().into_iter().flatten().find(|it| it["reason"] == reason);
        found.map(|it| it["message"].as_str().unwrap().to_owned()).ok_or_else(|| status.to_string())
    })
    .await
}

async fn until_problem(tenant: &Tenant<'_>, text: &str) -> Value {
    let shows = |status: &Value| status["problems"].to_string().contains(text);
    eventually(&format!("the problem {text}"), async || check(status(tenant).await, shows)).await
}

/// Routes GET of a path to `hello`, and does not wait.
async fn route(tenant: &Tenant<'_>, name: &str, host: &str, path: &str) {
    let target = json!({"type": "name", "name": "hello"});
    let spec = json!({"host": host, "relativeurl": path, "methods": ["GET"], "functionref": target});
    tenant.create("HTTPTrigger", name, json!({"spec": spec})).await;
}

//! Functions that go wrong.

use meitner_testkit::{Tenant, check, eventually, setup};
use serde_json::Value;

use crate::answering;

async fn until_ready_is(tenant: &Tenant<'_>, reason: &str) -> Value {
    eventually(&format!("the reason {reason}"), async || {
        let function = tenant.get("functions/broken").await;
        let mut conditions = function["status"]["conditions"].as_array().into_iter().flatten();
        let ready = conditions.find(|condition| condition["type"] == "Ready").cloned().unwrap_or_default();
        check(ready, |ready| ready["reason"] == reason)
    })
    .await
}

#[tokio::test]
async fn only_the_owner_sees_why_code_fails_to_load_and_new_code_cures_it() {
    let platform = setup!().start_or_join().await;
    let tenant = platform.tenant("broken").await;
    tenant.environment("python", 0).await;
    let has_cause = |text: &str| text.contains("Traceback") && text.contains("KeyError: 'private-detail'");

    let file = tenant.code("python", "{}['private-detail']");
    let said = tenant
        .cli(&format!("fn create --name broken --env python --code {file} --url /broken"))
        .await
        .failed();
    assert!(has_cause(&said), "{said}");
    let public = tenant.until_status("/broken", 500).await;
    assert_eq!(public.json()["reason"], "specialization_failed");
    assert!(!format!("{public:?}").contains("private-detail"), "{public:?}");
    let said = tenant.cli("fn test --name broken").await.failed();
    assert!(has_cause(&said), "{said}");
    let condition = until_ready_is(&tenant, "LoadFailed").await;
    assert!(has_cause(condition["message"].as_str().unwrap()), "{condition}");

    let file = tenant.code("python", &answering("cured"));
    tenant.cli(&format!("fn update --name broken --code {file}")).await.ok();
    assert_eq!(tenant.call("/broken").await.ok(), "cured");
    until_ready_is(&tenant, "Available").await;
}

const CRASHES_OR_HANGS: &str = "
import os, time, uuid
from flask import request
instance = uuid.uuid4().hex
def main():
    if 'crash' in request.args: os._exit(3)
    if 'hang' in request.args: time.sleep(3600)
    return instance
";

#[tokio::test]
async fn an_instance_that_crashes_or_hangs_is_replaced() {
    let platform = setup!().start_or_join().await;
    let tenant = platform.tenant("fickle").await;
    tenant.environment("python", 0).await;
    tenant.function("fickle", "python", CRASHES_OR_HANGS, "--fntimeout 1 --concurrency 1").await;

    // On a slow machine any call may pass the timeout of 1 s. No other failure is ignored.
    let until = async |path, status| tenant.until_status_after(path, &[504], status).await;
    let mut before = until("/fickle", 200).await.body;
    for (path, status, component) in [("/fickle?crash", 500, "function"), ("/fickle?hang", 504, "timeout")] {
        assert_eq!(until(path, status).await.json()["component"], component);
        let after = until("/fickle", 200).await.body;
        assert_ne!(std::mem::replace(&mut before, after), before);
    }
    eventually("only the last instance", async || check(tenant.instances().await, |all| all.len() <= 1))
        .await;
}

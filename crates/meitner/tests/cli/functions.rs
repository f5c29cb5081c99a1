use meitner_testkit::{check, eventually, setup};
use serde_json::json;

use crate::{answering, has, json, names, python_tenant, refused, warned};

#[tokio::test]
async fn getting_started_needs_no_pause_between_commands() {
    let platform = setup!().start().await;
    platform.setup.write("hello.py", answering("one"));
    for line in [
        "environment create --name python --image ghcr.io/fission/python-env --poolsize 1",
        "function create --name hello --env python --code hello.py --labels team=a",
        "httptrigger create --name hello --method GET --url /hello --function hello",
    ] {
        platform.cli(line).await.ok();
    }
    assert_eq!(platform.router.get("localhost", "/hello").await.ok(), "one");
    assert_eq!(platform.cli("function test --name hello").await.ok(), "one");
    assert_eq!(platform.cli("fn get --name hello").await.ok(), answering("one"));
    has(platform.cli("fn getmeta --name hello").await.ok(), "Environment: python\nLabels:\n  team=a");

    platform.setup.write("hello.py", answering("two"));
    platform.cli("fn update --name hello --code hello.py").await.ok();
    assert_eq!(platform.router.get("localhost", "/hello").await.ok(), "two");
    has(platform.cli("fn pods --name hello").await.ok(), "python-");
    has(platform.cli("env pods --name python").await.ok(), "hello");
    has(platform.cli("fn describe --name hello").await.ok(), "GET /hello");
    has(platform.cli("top --count 1").await.ok(), "default  hello");

    refused(platform.cli("fn create --name hello --env python --code hello.py").await, "already exists");
    refused(platform.cli("env delete --name python").await, "hello");
    for line in [
        "route delete --function hello",
        "fn delete --name hello",
        "pkg delete --orphan",
        "env delete --name python",
    ] {
        has(platform.cli(line).await.ok(), "deleted");
    }
    platform.existing("default").until_status("/hello", 404).await;
}

#[tokio::test]
async fn a_test_call_carries_the_request_and_shows_failures() {
    const ECHO: &str = "#!/bin/sh\nbody=$(cat)\necho \"saw $body\" >&2\n[ \"$body\" != fail ] || exit 1\n\
        printf '%s' \"$REQUEST_METHOD $REQUEST_URI $HTTP_X_COLOUR $body\"\n";
    let platform = setup!().start().await;
    let shop = python_tenant(&platform).await;
    shop.environment("binary", 0).await;
    shop.function("echo", "binary", ECHO, "").await;
    let call = "fn test --name echo --method put -H X-Colour:red -q a=1&2 --subpath deep -b hi -t -1s";
    assert_eq!(shop.cli(call).await.ok(), "PUT /deep?a=1%262 red hi");
    refused(shop.cli("fn test --name echo --method POST -b fail").await, "status 500");
    eventually("the log", async || {
        check(shop.cli("fn logs --name echo").await.ok(), |log| {
            log.contains("saw hi") && log.contains("saw fail")
        })
    })
    .await;

    platform.setup.write("bad.py", "import no_such_module\n");
    refused(shop.cli("fn create --name bad --env python --code bad.py").await, "no_such_module");
    refused(shop.cli("fn test --name bad").await, "no_such_module");
    has(shop.cli("fn describe --name bad").await.failed(), "BROKEN");
    platform.setup.write("bad.py", answering("cured"));
    shop.cli("fn update --name bad --code bad.py").await.ok();
    assert_eq!(shop.cli("fn test --name bad").await.ok(), "cured");
    refused(shop.cli("fn test --name nobody").await, "not found");
}

#[tokio::test]
async fn an_update_changes_only_what_is_given() {
    let platform = setup!().start().await;
    let shop = python_tenant(&platform).await;
    let flags = "--executortype newdeploy --minscale 1 --maxscale 5 --targetcpu 50 --ft 30 --minmemory 256";
    shop.function("hello", "python", &answering("hi"), flags).await;
    assert_eq!(shop.call("/hello").await.ok(), "hi");
    let mut expected = json(&shop, "fn getmeta --name hello").await["spec"].take();
    assert_eq!(expected["resources"]["limits"]["memory"], "256Mi");
    shop.cli("fn update --name hello --maxscale 2").await.ok();
    expected["InvokeStrategy"]["ExecutionStrategy"]["MaxScale"] = 2.into();
    assert_eq!(json(&shop, "fn getmeta --name hello").await["spec"], expected);

    let mut expected = json(&shop, "env get --name python").await["spec"].take();
    shop.cli("env update --name python --period 7").await.ok();
    expected["terminationGracePeriod"] = 7.into();
    assert_eq!(json(&shop, "env get --name python").await["spec"], expected);
}

#[tokio::test]
async fn what_a_function_lacks_is_named() {
    let platform = setup!().start().await;
    let shop = python_tenant(&platform).await;
    let read = format!("def main():\n    return open('/secrets/{}/db/key').read()\n", shop.name);
    platform.setup.write("read.py", read);
    refused(shop.cli("fn create --name read --env ruby --code read.py").await, "env create");
    assert!(names(&shop, "pkg list").await.is_empty());

    warned(shop.cli("fn create --name read --env python --code read.py --secret db").await, "db");
    shop.create("Secret", "db", json!({"stringData": {"key": "open"}})).await;
    shop.cli("fn wait --name read --for condition=Ready").await.ok();
    assert_eq!(shop.cli("fn test --name read").await.ok(), "open");

    refused(shop.cli("fn run-container --name web --image nginx --port 80").await, "cluster");
    shop.cli("fn update-container --name web --image httpd --no-wait").await.ok();
    let container = json(&shop, "fn getmeta --name web").await["spec"]["podspec"]["containers"][0].take();
    assert_eq!((&container["image"], &container["ports"][0]["containerPort"]), (&json!("httpd"), &json!(80)));
}

//! What a function gets, and what comes back from it.

use futures::{SinkExt, channel::mpsc};
use meitner_testkit::{Answer, check, eventually, setup};
use serde_json::json;

const FLASK: &str = "
from flask import request
def main():
    seen = [request.method, request.args['q'], request.json, request.headers['X-Fission-Params-Id']]
    return seen, 201, {'X-Function': request.headers['X-Fission-Function-Name']}
";

#[tokio::test]
async fn python_has_flasks_request_and_return_values() {
    let platform = setup!().start_or_join().await;
    let tenant = platform.tenant("flask").await;
    tenant.environment("python", 0).await;
    tenant.function("echo", "python", FLASK, "").await;
    tenant.cli("route create --name user --url /users/{id} --method PUT --function echo").await.ok();

    let answer = Answer::of(tenant.request("PUT", "/users/7?q=%C3%A9").json(&json!({"a": 1}))).await;
    assert_eq!((answer.status, answer.header("x-function")), (201, "echo"), "{answer:?}");
    assert_eq!(answer.json(), json!(["PUT", "é", {"a": 1}, "7"]));
    assert_eq!(tenant.call("/users/7").await.status, 405);
}

const NODE: &str = "
module.exports = async ({ request, response }) => {
    if (request.query.by === 'return') return { status: 201, body: request.body, headers: { 'X-By': 'return' } };
    if (request.query.by === 'response') return void response.status(202).send('sent');
    return { status: 200, body: request };
};";

#[tokio::test]
async fn node_has_its_conventions_and_streams_both_ways() {
    let platform = setup!().start_or_join().await;
    let tenant = platform.tenant("node").await;
    tenant.environment("node", 0).await;
    tenant.function("echo", "node", NODE, "").await;
    let callback = "export default (context, done) => { setImmediate(done, 203, context.request.method) }";
    tenant.function("callback", "node", callback, "").await;

    let returned = Answer::of(tenant.request("POST", "/echo?by=return").json(&json!([1]))).await;
    assert_eq!((returned.status, returned.header("x-by"), returned.json()), (201, "return", json!([1])));
    for (path, status, body) in [("/echo?by=response", 202, "sent"), ("/callback", 203, "GET")] {
        let answer = tenant.call(path).await;
        assert_eq!((answer.status, answer.body.as_str()), (status, body));
    }

    // Each piece is sent only once the one before has come back, so a buffer on the way would stall it.
    let (mut pieces, body) = mpsc::channel::<std::io::Result<&str>>(1);
    pieces.send(Ok("a")).await.unwrap();
    let mut echo =
        tenant.request("POST", "/echo").body(reqwest::Body::wrap_stream(body)).send().await.unwrap();
    assert_eq!(echo.chunk().await.unwrap().unwrap(), "a");
    pieces.send(Ok("b")).await.unwrap();
    assert_eq!(echo.chunk().await.unwrap().unwrap(), "b");
    drop(pieces);
    assert_eq!(echo.chunk().await.unwrap(), None);
}

const COUNTER: &str = "
import itertools, sys
calls = itertools.count(1)
def main():
    number = next(calls)
    print(f'out {number}.')
    print(f'err {number}.', file=sys.stderr)
    return str(number)
";

#[tokio::test]
async fn the_log_shows_test_calls_and_a_timers_calls() {
    let platform = setup!().start_or_join().await;
    let tenant = platform.tenant("timer").await;
    tenant.environment("python", 0).await;
    tenant.function("count", "python", COUNTER, "--concurrency 1 --idletimeout 3600").await;
    let until_logged = async |number: u32| {
        let lines = ["out", "err"].map(|stream| format!("{stream} {number}."));
        eventually(&format!("the output of call {number}"), async || {
            let log = tenant.cli("fn logs --name count --recordcount 1000").await.ok();
            check(log, |log| lines.iter().all(|line| log.contains(line)))
        })
        .await
    };

    assert_eq!(tenant.cli("fn test --name count").await.ok().trim(), "1");
    assert!(!until_logged(1).await.contains("out 2."));

    let create = ["timer", "create", "-n", &tenant.name, "--function", "count", "--cron", "@every 1s"];
    platform.cli_as(&platform.kubeconfig, &create).await.ok();
    until_logged(3).await;
}

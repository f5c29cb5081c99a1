//! Calls that go on after their caller has left.

use meitner_testkit::{Answer, Tenant, check, eventually, setup};

const PYTHON: &str = "
import uuid
from flask import request
instance = uuid.uuid4().hex
def stream():
    yield 'head'
    spin()
def spin():
    print('spinning')
    while True: pass
def main():
    if 'stream' in request.args: return stream()
    if 'spin' in request.args: spin()
    return instance
";

const NODE: &str = "
const instance = String(Math.random());
module.exports = async ({ request }) => {
    if ('later' in request.query) {
        console.log('spinning');
        await new Promise((resolve) => request.socket.on('close', resolve));
        for (;;);
    }
    if ('spin' in request.query) {
        require('fs').writeSync(1, 'spinning\\n');
        for (;;);
    }
    return { status: 200, body: instance };
}";

#[tokio::test]
async fn an_instance_is_replaced_when_a_call_overruns_after_its_caller_left() {
    let platform = setup!().start().await;
    let tenant = platform.tenant("left").await;
    tenant.environment("python", 0).await;
    tenant.environment("node", 0).await;
    for (name, language, code) in [
        ("spin", "python", PYTHON),
        ("stream", "python", PYTHON),
        ("spin", "node", NODE),
        ("later", "node", NODE),
    ] {
        let function = format!("{language}-{name}");
        tenant.function(&function, language, code, "--fntimeout 2").await;
        let before = tenant.instances().await;
        leave_once_it_spins(&tenant, &function, name).await;
        eventually(&format!("the instance of {function} to end"), async || {
            check(tenant.instances().await, |now| now.len() < before.len())
        })
        .await;
        tenant.call(&format!("/{function}")).await.ok();
    }
}

async fn leave_once_it_spins(tenant: &Tenant<'_>, function: &str, query: &str) {
    let spins = eventually("the call to spin", async || {
        check(tenant.cli(&format!("fn logs --name {function}")).await.ok(), |log| log.contains("spinning"))
    });
    tokio::select! {
        _ = spins => {}
        // Only a machine that stalls lets the timeout come first.
        answer = Answer::of(tenant.request("GET", &format!("/{function}?{query}"))) => assert!(!answer.is_ok()),
    }
}

/// These go on for a few turns of the event loop after the hang-up, and then block or answer.
const NODE_AWAITS: &str = "
const instance = String(Math.random());
module.exports = async ({ request }) => {
    if (request.url.includes('?')) {
        console.log('spinning');
        await new Promise((resolve) => request.socket.on('close', () => setTimeout(resolve, 50)));
        while ('spin' in request.query);
    }
    return { status: 200, body: instance };
}";

const FASTAPI_AWAITS: &str = "
import asyncio, uuid
instance = uuid.uuid4().hex
async def main(request):
    if request.query_params:
        print('spinning', flush=True)
        while not await request.is_disconnected(): await asyncio.sleep(0.01)
        await asyncio.sleep(0.05)
        while 'spin' in request.query_params: pass
    return instance
";

#[tokio::test]
async fn a_call_that_awaits_after_its_caller_left_costs_the_instance_only_if_it_overruns() {
    let platform = setup!().start().await;
    let tenant = platform.tenant("left").await;
    for (language, code) in [("node", NODE_AWAITS), ("python-fastapi", FASTAPI_AWAITS)] {
        tenant.environment(language, 0).await;
        let (stuck, healthy) = (format!("{language}-stuck"), format!("{language}-healthy"));
        tenant.function(&stuck, language, code, "--fntimeout 2 --rpp 5").await;
        let before = tenant.instances().await;
        leave_once_it_spins(&tenant, &stuck, "spin").await;
        eventually(&format!("the instance of {stuck} to end"), async || {
            check(tenant.instances().await, |now| now.len() < before.len())
        })
        .await;
        tenant.call(&format!("/{stuck}")).await.ok();

        tenant.function(&healthy, language, code, "--concurrency 1").await;
        let instance = tenant.call(&format!("/{healthy}")).await.ok();
        leave_once_it_spins(&tenant, &healthy, "answer").await;
        assert_eq!(tenant.call(&format!("/{healthy}")).await.ok(), instance);
    }
}

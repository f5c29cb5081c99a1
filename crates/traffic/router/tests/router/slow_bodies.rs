//! Callers that send a body slowly hold few instances, or none.

use std::time::Duration;

use serde_json::json;

use crate::{
    wire::{CHUNKED, OK, Wire, until},
    world::{Instance, World},
};

const MIB: usize = 1 << 20;

async fn world() -> (World, Instance) {
    let world = World::new().await;
    let instance = world.instance("f", json!({"functionTimeout": 600}), json!({"relativeurl": "/f"})).await;
    (world, instance)
}

/// The router has begun to read the body once it says to continue.
async fn start(world: &World, framing: &str, body: &str) -> Wire {
    let mut caller = world.start("POST /f", &[framing, "Expect: 100-continue"], "").await;
    assert_eq!(caller.head().await.unwrap().status(), 100);
    caller.send(body).await;
    caller
}

/// Returns the instance's end of the next call, once it has read so much of the body.
async fn accept(instance: &Instance, bytes: usize) -> Wire {
    let mut function = instance.accept().await;
    function.head().await.unwrap();
    function.bytes(bytes).await;
    function
}

#[tokio::test]
async fn twenty_callers_that_send_one_byte_hold_no_instance_and_are_served_when_they_finish() {
    let (world, instance) = world().await;
    let mut callers = Vec::new();
    for _ in 0..20 {
        callers.push(start(&world, "Content-Length: 500000", "x").await);
    }
    assert_eq!(instance.pool.lent(), 0);

    let (mut caller, rest) = (callers.pop().unwrap(), "x".repeat(499_999));
    let (mut function, ()) = tokio::join!(accept(&instance, 500_000), caller.send(&rest));
    function.send(OK).await;
    assert_eq!((&*caller.message().await.body, instance.pool.lent()), ("ok", 1));
}

#[tokio::test]
async fn twenty_chunked_callers_hold_two_instances_and_keep_no_whole_body_waiting() {
    let (world, instance) = world().await;
    let mut callers = Vec::new();
    for _ in 0..20 {
        callers.push(start(&world, "Transfer-Encoding: chunked", "1\r\nx\r\n").await);
    }
    let _held = [accept(&instance, 0).await, accept(&instance, 0).await];
    assert_eq!(instance.pool.lent(), 2);

    // This one fits in the buffer, and the next does not.
    let mut function = None;
    for size in [MIB / 2, 3 * MIB] {
        let mut caller = callers.pop().unwrap();
        let rest = format!("{size:x}\r\n{}\r\n0\r\n\r\n", "x".repeat(size));
        let answer = async {
            if function.is_none() {
                function = Some(instance.accept().await);
            }
            let function = function.as_mut().unwrap();
            assert_eq!(function.message().await.body.len(), 1 + size);
            function.send(OK).await;
        };
        tokio::join!(answer, caller.send(&rest));
        assert_eq!(caller.message().await.body, "ok");
    }
    assert_eq!(instance.pool.lent(), 4);
}

#[tokio::test]
async fn any_number_of_full_duplex_streams_run_at_once() {
    let (world, instance) = world().await;
    let mut callers = Vec::new();
    for _ in 0..6 {
        callers.push(start(&world, "Transfer-Encoding: chunked", "").await);
    }
    let mut functions = Vec::new();
    for _ in 0..6 {
        let mut function = accept(&instance, 0).await;
        function.send(CHUNKED).await;
        functions.push(function);
    }
    for caller in &mut callers {
        assert_eq!(caller.head().await.unwrap().status(), 200);
        caller.send("2\r\nhi\r\n").await;
    }
    for function in &mut functions {
        assert_eq!(function.chunk().await, "hi");
    }

    // With a stated length too, once the body is under way.
    let mut caller = start(&world, "Content-Length: 90000", &"x".repeat(9000)).await;
    let mut function = accept(&instance, 9000).await;
    function.send(CHUNKED).await;
    assert_eq!(caller.head().await.unwrap().status(), 200);
}

#[tokio::test]
async fn of_callers_that_pass_the_buffer_and_then_stall_two_keep_their_instances() {
    let (world, instance) = world().await;
    let (length, sent) = (format!("Content-Length: {}", 2 * MIB + 1), "x".repeat(2 * MIB));
    let mut calls = Vec::new();
    for _ in 0..5 {
        calls.push(tokio::join!(start(&world, &length, &sent), accept(&instance, 2 * MIB)));
    }
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(11)).await;
    tokio::time::resume();
    // A function that hears of the hang-up closes too, which ends the lease.
    let ends = calls.into_iter().map(async |(mut caller, mut function)| {
        tokio::select! {
            _ = function.rest() => drop(function),
            () = until(async || instance.pool.released() >= 3) => {
                caller.send("x").await;
                function.bytes(1).await;
                function.send(OK).await;
            }
        }
        caller.message().await.status()
    });
    let mut statuses = futures::future::join_all(ends).await;
    statuses.sort_unstable();
    assert_eq!(statuses, [200, 200, 408, 408, 408]);
}

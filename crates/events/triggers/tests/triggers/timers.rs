use std::{collections::HashSet, time::Duration};

use jiff::Timestamp;
use meitner_tenancy::Leadership;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::world::{Received, TENANT, World, by_name, until};

const TIMER: &str = "TimeTrigger";
const EACH_SECOND: &str = "* * * * * *";

fn due(call: &Received) -> Timestamp {
    call.header("x-meitner-scheduled-time").parse().unwrap()
}

async fn ticking(function: &str) -> World {
    let world = World::new(&[function]).await;
    world.create(TIMER, "tick", json!({"cron": EACH_SECOND, "functionref": by_name(function)})).await;
    world
}

/// Waits for two more ticks, so that a second copy of the timer would have shown by then.
async fn assert_ticks_once_each(world: &World) -> Vec<Timestamp> {
    let ticks: Vec<_> = world.calls(world.received().len() + 2).await.iter().map(due).collect();
    assert_eq!(ticks.iter().collect::<HashSet<_>>().len(), ticks.len(), "{ticks:?}");
    ticks
}

/// Lets a whole tick go by, and returns the times between which none may fire.
async fn silence() -> (Timestamp, Timestamp) {
    let from = Timestamp::now();
    let to =
        until("time", async || Some(Timestamp::now()).filter(|now| now.as_second() > from.as_second() + 1));
    (from, to.await)
}

fn assert_silent(ticks: &[Timestamp], (from, to): (Timestamp, Timestamp)) {
    assert!(ticks.iter().all(|tick| *tick <= from || *tick > to), "{ticks:?} between {from} and {to}");
}

#[tokio::test]
async fn a_call_has_fissions_shape_and_follows_edits() {
    let world = World::new(&["one", "bad"]).await;
    let _server = world.serve(Leadership::always());
    world.create(TIMER, "tick", json!({"cron": "@every 1s", "functionref": by_name("one")})).await;
    let first = &world.calls(1).await[0];
    assert_eq!((&*first.method, &*first.uri, first.body.len()), ("POST", "/", 0));
    assert_eq!(
        (first.header("x-fission-timer-name"), first.header("x-fission-function-name")),
        ("tick", "one")
    );
    world.condition(TIMER, "tick", "Ready=True/CronRegistered").await;
    world.condition(TIMER, "tick", "Delivered=True/Delivered").await;

    world
        .edit(TIMER, "tick", json!({"method": "PUT", "subpath": "/a?b=c", "functionref": by_name("bad")}))
        .await;
    assert!(world.condition(TIMER, "tick", "Delivered=False/CallFailed").await.contains("500"));
    let last = world.received().pop().unwrap();
    assert_eq!((&*last.method, &*last.uri), ("PUT", "/a?b=c"));
}

#[tokio::test]
async fn a_removed_tenant_is_silent_and_ticks_once_when_it_is_back() {
    let world = ticking("one").await;
    let server = world.serve(Leadership::always());
    world.calls(1).await;
    let tenant = server.tenancy.tenant(TENANT).unwrap();
    world.set_tenant(false).await;
    tenant.removed().await;
    let away = silence().await;
    world.set_tenant(true).await;
    assert_silent(&assert_ticks_once_each(&world).await, away);
}

#[tokio::test]
async fn only_the_leader_fires_and_a_new_one_repeats_nothing() {
    // A function that fails shows that its tick is not sent again either.
    let world = ticking("bad").await;
    let ((first, first_leads), (second, second_leads)) =
        (Leadership::manual(true), Leadership::manual(false));
    let (_first, second) = (world.serve(first), world.serve(second));
    assert_ticks_once_each(&world).await;
    first_leads.set(false);
    let leaderless = silence().await;
    second_leads.set(true);
    world.calls(world.received().len() + 1).await;
    second.tenancy.shutdown().await;
    let _restarted = world.serve(Leadership::always());
    assert_silent(&assert_ticks_once_each(&world).await, leaderless);
}

#[tokio::test]
async fn what_cannot_fire_says_why() {
    let world = World::new(&[]).await;
    let _server = world.serve(Leadership::always());
    let weighted = json!({"type": "function-weights", "name": "", "functionweights": {"one": 1}});
    for (name, edit, reason, words) in [
        ("text", json!({"cron": "often"}), "InvalidCron", "often"),
        ("never", json!({"cron": "0 0 30 2 *"}), "InvalidCron", "never fires"),
        ("method", json!({"method": "GE T"}), "InvalidSpec", "spec.method"),
        ("path", json!({"subpath": "/a b"}), "InvalidSpec", "spec.subpath"),
        ("weights", json!({"functionref": weighted}), "InvalidSpec", "weights"),
        ("early", json!({}), "FunctionNotFound", "\"one\""),
    ] {
        world.create(TIMER, name, json!({"cron": "@yearly", "functionref": by_name("one")})).await;
        world.edit(TIMER, name, edit).await;
        assert!(world.condition(TIMER, name, &format!("Ready=False/{reason}")).await.contains(words));
    }
    world.function("one").await;
    world.condition(TIMER, "early", "Ready=True/CronRegistered").await;

    let queue = json!({"topic": "orders", "messageQueueType": "kafka", "functionref": by_name("one")});
    world.create("MessageQueueTrigger", "orders", queue).await;
    world.condition("MessageQueueTrigger", "orders", "Ready=False/NotActedOn").await;
}

#[tokio::test]
async fn a_timer_whose_calls_fail_is_not_ready_until_one_succeeds() {
    let world = ticking("bad").await;
    let server = world.serve(Leadership::always());
    let message = world.condition(TIMER, "tick", "Ready=False/CallFailed").await;
    assert!(message.contains("500") && message.contains("meitner fn log -n shop --name bad"), "{message}");

    // Neither more calls nor a restart write anything.
    let stored = world.get(TIMER, "tick").await;
    server.tenancy.shutdown().await;
    let _server = world.serve(Leadership::always());
    assert_ticks_once_each(&world).await;
    assert_eq!(world.get(TIMER, "tick").await, stored);

    world.fix();
    world.condition(TIMER, "tick", "Ready=True/CronRegistered").await;
}

#[tokio::test]
async fn a_tick_is_tried_again_while_the_router_onboards_the_tenant() {
    let (world, go) = (World::new(&["one"]).await, CancellationToken::new());
    world.create(TIMER, "tick", json!({"cron": "@every 10m", "functionref": by_name("one")})).await;
    let _server = world.serve_with_a_late_router(go.clone());
    world.condition(TIMER, "tick", "Ready=True/CronRegistered").await;
    // Past the tick, and past the 30 s that one try waits for the router.
    tokio::time::pause();
    tokio::time::sleep(Duration::from_secs(645)).await;
    tokio::time::resume();
    go.cancel();
    assert_eq!(world.calls(1).await.len(), 1);
}

//! A troubled API server and troubled subscribers, with the clock paused.

use meitner_tenancy::{Leadership, Phase, WatchScope};
use tokio::time::Instant;

use crate::{faults::Fault, probe::Misbehavior, world::*};

in_both_scopes! { paused: true;
    an_expired_watch_is_made_up_for_by_a_list,
    an_interrupted_list_removes_nothing,
    no_answer_causes_a_hot_loop,
    a_silent_connection_is_replaced,
    a_feed_tells_of_missing_rights_and_recovers_quickly,
    a_new_namespace_never_sees_what_a_broken_watch_holds,
}

async fn an_expired_watch_is_made_up_for_by_a_list(scope: WatchScope) {
    for as_http_status in [false, true] {
        let world = World::in_memory();
        let tenancy = world.start(settings(scope), &["shop", "deleted", "again"]).await;
        world.add_timer("shop", "old", "@daily").await;
        eventually(async || world.lab.sees("routes shop", &["old"])).await;
        let again = tenancy.tenant("again").unwrap();
        world.faults.outage();
        world.delete(&timer_path("shop", "old")).await;
        world.delete_namespace("deleted").await;
        world.delete_namespace("again").await;
        world.add_tenant("again").await;
        world.faults.heal();
        if as_http_status {
            world.faults.inject("watch=true", Fault::Status(410));
        } else {
            world.expire_history();
        }
        pass(60).await;
        assert!(world.lab.sees("routes shop", &[]) && again.is_removed());
        let names: Vec<_> = tenancy.records().into_iter().map(|record| record.name).collect();
        assert_eq!((names, world.lab.calls("offboard routes")), (vec!["again".into(), "shop".into()], 2));
    }
}

async fn an_interrupted_list_removes_nothing(scope: WatchScope) {
    let world = World::in_memory();
    let tenancy = world.start(settings(scope), &["a", "b", "c", "d"]).await;
    world.faults.inject("continue=", Fault::Unreachable);
    world.faults.cut_watches();
    world.delete_namespace("a").await;
    world.expire_history();
    pass(60).await;
    assert!(world.faults.requests("continue=") > 1);
    assert_eq!(world.lab.calls("offboard"), 0);
    world.faults.heal();
    forgotten(&tenancy, "a").await;
    assert_eq!(world.lab.calls("offboard"), 4);
}

async fn no_answer_causes_a_hot_loop(scope: WatchScope) {
    let bodies = [
        "",
        "<html>\n",
        "{\"type\":\"ERROR\",\"object\":{\"code\":410}}\n",
        "{\"type\":\"ADDED\",\"object\":7}\n",
    ];
    let others = [Fault::Unreachable, Fault::Hang, Fault::Throttle(30)];
    for fault in bodies.map(Fault::Body).into_iter().chain([403, 410, 500].map(Fault::Status)).chain(others) {
        let world = World::in_memory();
        let _tenancy = world.start(settings(scope), &["shop"]).await;
        world.faults.inject("watch=true", fault);
        world.faults.cut_watches();
        pass(300).await;
        let limit = if matches!(fault, Fault::Throttle(_)) { 13 } else { 50 };
        assert!((3..limit).contains(&world.faults.requests("timetriggers watch=true")), "{fault:?}");
        world.faults.heal();
        world.add_timer("shop", "a", "@daily").await;
        eventually(async || world.lab.sees("routes shop", &["a"])).await;
        assert_eq!(world.lab.calls("offboard"), 0);
    }
}

async fn a_silent_connection_is_replaced(scope: WatchScope) {
    let world = World::in_memory();
    let _tenancy = world.start(settings(scope), &["shop"]).await;
    pass(1).await;
    world.faults.mute_watches();
    world.add_timer("shop", "a", "@daily").await;
    pass(30).await;
    assert!(world.lab.sees("routes shop", &[]));
    pass(60).await;
    assert!(world.lab.sees("routes shop", &["a"]));
}

async fn a_feed_tells_of_missing_rights_and_recovers_quickly(scope: WatchScope) {
    let world = World::in_memory();
    world.faults.inject("timetriggers", Fault::Status(403));
    let _tenancy = world.start(settings(scope), &["shop"]).await;
    let mut feed = world.lab.scope("routes shop").feed::<Timer>();
    assert_eq!(soon(feed.next_or_error()).await.unwrap_err().code, Some(403));
    assert!(feed.error().is_some());
    let granted = Instant::now();
    world.faults.heal();
    assert!(soon(feed.next_or_error()).await.unwrap().is_empty());
    assert!(granted.elapsed().as_millis() <= 51 && feed.error().is_none());
}

async fn a_new_namespace_never_sees_what_a_broken_watch_holds(scope: WatchScope) {
    let world = World::in_memory();
    let tenancy = world.start(settings(scope), &["shop"]).await;
    world.add_timer("shop", "old", "@daily").await;
    pass(1).await;
    world.faults.inject("timetriggers", Fault::Unreachable);
    world.faults.cut_watches();
    world.delete_namespace("shop").await;
    world.add_tenant("shop").await;
    pass(10).await;
    assert_eq!(
        (world.lab.calls("onboard routes"), tenancy.record("shop").unwrap().phase),
        (2, Phase::Active)
    );
    assert!(!world.lab.sees("routes shop", &["old"]));
}

#[tokio::test(start_paused = true)]
async fn readiness_waits_for_routes_but_not_for_ever() {
    for (call, fault, seconds) in [
        ("onboard pools shop", Fault::Status(404), 0),
        ("onboard pools shop", Fault::Status(403), 0),
        ("onboard pools shop", Fault::Hang, 10),
        ("onboard routes shop", Fault::Status(404), 10),
    ] {
        let world = World::in_memory();
        world.faults.inject("fissiontenants", fault);
        world.lab.play(call, Misbehavior::Hang);
        world.lab.play("onboard routes broken", Misbehavior::Fail);
        world.add_tenant("shop").await;
        world.add_tenant("broken").await;
        let (began, tenancy) = (Instant::now(), world.start(settings(WatchScope::Cluster), &[]).await);
        soon(tenancy.ready()).await;
        assert_eq!((began.elapsed().as_secs(), world.lab.calls("onboard routes shop")), (seconds, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn retries_slow_down_and_never_stop() {
    let world = World::in_memory();
    let _tenancy = world.start(settings(WatchScope::Cluster), &[]).await;
    world.lab.play("onboard pools shop", Misbehavior::Fail);
    world.add_tenant("shop").await;
    pass(1).await;
    assert!((4..=5).contains(&world.lab.calls("onboard pools")));
    pass(3600).await;
    assert!((120..=255).contains(&world.lab.calls("onboard pools")));
}

#[tokio::test(start_paused = true)]
async fn the_leader_sweeps_in_stage_order_once_it_knows_the_tenants() {
    let world = World::in_memory();
    world.lab.notes.lock().footprints.insert("pools gone".into());
    world.faults.inject("fissiontenants", Fault::Status(500));
    world.lab.play("clean_up pools gone", Misbehavior::Fail);
    let (leadership, switch) = Leadership::manual(true);
    let _tenancy = world.builder(settings(WatchScope::Cluster)).leadership(leadership).start();
    pass(10).await;
    assert_eq!(world.lab.calls("clean_up"), 0);
    world.faults.heal();
    eventually(async || world.lab.calls("clean_up pools") > 3).await;
    assert_eq!((world.lab.calls("clean_up routes"), world.lab.calls("clean_up rights")), (1, 0));
    world.lab.behave();
    eventually(async || world.lab.calls("clean_up rights") == 1).await;

    switch.set(false);
    world.lab.notes.lock().footprints.insert("pools later".into());
    pass(60).await;
    assert_eq!(world.lab.calls("clean_up pools later"), 0);
    switch.set(true);
    eventually(async || world.lab.notes.lock().footprints.is_empty()).await;
}

#[tokio::test(start_paused = true)]
async fn nothing_is_swept_while_fission_tenants_are_forbidden() {
    for (code, sweeps) in [(403, 0), (404, 1)] {
        let world = World::in_memory();
        world.lab.notes.lock().footprints.insert("pools unseen".into());
        world.faults.inject("fissiontenants", Fault::Status(code));
        let tenancy = world.builder(settings(WatchScope::Cluster)).start();
        pass(60).await;
        assert_eq!((tenancy.is_ready(), world.lab.calls("clean_up pools")), (true, sweeps), "{code}");
        world.faults.heal();
        eventually(async || world.lab.notes.lock().footprints.is_empty()).await;
    }
}

#[tokio::test]
async fn the_client_sends_its_token_and_does_not_retry() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut config = kube::Config::new(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap());
    config.root_cert = Some(Vec::new());
    config.auth_info.token = Some("sesame".into());
    let client = meitner_tenancy::client(config).unwrap();
    let refuse_once = async move {
        let (mut socket, mut request) = (listener.accept().await.unwrap().0, Vec::new());
        while !request.ends_with(b"\r\n\r\n") {
            request.push(socket.read_u8().await.unwrap());
        }
        socket.write_all(b"HTTP/1.1 503 Busy\r\ncontent-length: 0\r\n\r\n").await.unwrap();
        String::from_utf8(request).unwrap()
    };
    let (request, answer) = soon(async { tokio::join!(refuse_once, client.apiserver_version()) }).await;
    assert!(request.contains("Bearer sesame"), "{request}");
    assert!(matches!(answer, Err(kube::Error::Api(status)) if status.code == 503));
}

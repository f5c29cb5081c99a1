//! The promises L1 to L10 of `docs/tenancy.md`, on the local API server.

use std::{sync::Arc, time::Duration};

use meitner_tenancy::{Phase, RemovalStrategy, Settings, Source, SubscriberState, Tenancy, WatchScope};
use serde_json::json;

use crate::{
    probe::{ALIVE_PER_TENANT, Cycle, Misbehavior, panic_quietly},
    world::*,
};

in_both_scopes! { paused: false;
    l1_a_tenant_added_again_works_like_a_new_one,
    l2_nothing_is_left_after_removal,
    l3_routes_go_first_and_rights_last,
    l3_draining_has_a_deadline,
    l4_removal_drops_that_tenants_values_alone,
    l5_a_slow_or_broken_subscriber_delays_no_other,
    l6_a_failed_subscriber_alone_is_retried,
    l7_removal_cancels_onboarding_and_wishes_coalesce,
    l8_adding_and_removing_are_idempotent,
    l9_resources_stay_and_a_new_namespace_inherits_nothing,
    l10_neither_shutdown_nor_an_outage_is_a_removal,
    track_only_keeps_running_until_the_namespace_goes,
    there_are_four_ways_to_be_a_tenant,
}

/// Returns once every earlier change to a namespace has been seen.
async fn catch_up(world: &World, tenancy: &Tenancy, marker: &str) {
    world.add_tenant(marker).await;
    phase(tenancy, marker, Phase::Active).await;
}

async fn l1_a_tenant_added_again_works_like_a_new_one(scope: WatchScope) {
    let world = World::on_apiserver();
    let tenancy = world.start(settings(scope), &["shop"]).await;
    let first = tenancy.tenant("shop").unwrap();
    world.add_timer("shop", "a", "@hourly").await;
    world.label("shop", MANAGED, false).await;
    forgotten(&tenancy, "shop").await;
    world.label("shop", MANAGED, true).await;
    phase(&tenancy, "shop", Phase::Active).await;
    world.add_timer("shop", "b", "@hourly").await;
    eventually(async || ["routes shop", "pools shop"].iter().all(|key| world.lab.sees(key, &["a", "b"])))
        .await;
    assert!(first.is_removed() && !tenancy.tenant("shop").unwrap().is_removed());
    assert_eq!((world.lab.calls("onboard"), world.lab.alive("shop")), (8, ALIVE_PER_TENANT));
}

async fn l2_nothing_is_left_after_removal(scope: WatchScope) {
    let world = World::on_apiserver();
    let tenancy = world.start(settings(scope), &["neighbour"]).await;
    soon(tenancy.ready()).await;
    eventually(async || world.faults.open_watches() == 3).await;
    let runtime = tokio::runtime::Handle::current().metrics();
    let before = (tenancy.counts(), runtime.num_alive_tasks());
    world.add_namespace("shop", json!({})).await;
    for _ in 0..10 {
        world.label("shop", MANAGED, true).await;
        phase(&tenancy, "shop", Phase::Active).await;
        let mut leaked = world.lab.scope("pools shop").local_feed::<Timer>("");
        soon(leaked.next()).await;
        world.label("shop", MANAGED, false).await;
        forgotten(&tenancy, "shop").await;
        assert_eq!((world.lab.alive("shop"), tenancy.counts().watches), (0, 3));
    }
    eventually(async || world.faults.open_watches() == 3 && tenancy.counts().tasks <= before.0.tasks).await;
    eventually(async || runtime.num_alive_tasks() <= before.1 && tenancy.counts().tenants == 1).await;
}

async fn l3_routes_go_first_and_rights_last(scope: WatchScope) {
    let world = World::on_apiserver();
    let (seen, phases) = std::sync::mpsc::channel();
    let observer = move |record: &meitner_tenancy::Record| _ = seen.send(record.phase);
    let tenancy = world.start_with(world.builder(settings(scope)).on_phase(observer), &["shop"]).await;
    let tenant = tenancy.tenant("shop").unwrap();
    world.lab.play("offboard routes shop", Misbehavior::Hang);
    world.label("shop", MANAGED, false).await;
    eventually(async || world.lab.calls("offboard routes") == 1).await;
    assert!(tenant.is_removed() && tenancy.tenant("shop").is_none());
    // While requests drain, the workloads still follow their feeds.
    world.add_timer("shop", "a", "@hourly").await;
    eventually(async || world.lab.sees("pools shop", &["a"])).await;
    assert_eq!(
        (world.lab.calls("offboard"), tenancy.record("shop").unwrap().phase),
        (1, Phase::Deregistering)
    );
    world.lab.behave();
    forgotten(&tenancy, "shop").await;
    assert_eq!(world.lab.notes.lock().calls.last().unwrap(), "offboard rights shop");
    let phases: Vec<_> = phases.try_iter().collect();
    assert_eq!(phases, [Phase::Registering, Phase::Active, Phase::Deregistering, Phase::Removed]);
}

async fn l3_draining_has_a_deadline(scope: WatchScope) {
    let world = World::on_apiserver();
    let tenancy = world
        .start(Settings { drain_deadline: Duration::from_millis(10), ..settings(scope) }, &["shop"])
        .await;
    world.lab.play("offboard routes shop", Misbehavior::Hang);
    world.label("shop", MANAGED, false).await;
    forgotten(&tenancy, "shop").await;
    assert_eq!(
        (world.lab.calls("offboard"), world.lab.calls("clean_up routes"), world.lab.alive("shop")),
        (4, 1, 0)
    );
}

async fn l4_removal_drops_that_tenants_values_alone(scope: WatchScope) {
    let world = World::on_apiserver();
    let tenancy = world.start(settings(scope), &["shop", "neighbour"]).await;
    let cache = |name| Arc::downgrade(&tenancy.tenant(name).unwrap().get::<Cycle>().unwrap());
    let (ours, theirs) = (cache("shop"), cache("neighbour"));
    world.label("shop", MANAGED, false).await;
    forgotten(&tenancy, "shop").await;
    assert_eq!((ours.strong_count(), theirs.strong_count()), (0, 1));
    assert_eq!(world.lab.notes.lock().calls.iter().filter(|call| call.ends_with("neighbour")).count(), 4);
}

async fn l5_a_slow_or_broken_subscriber_delays_no_other(scope: WatchScope) {
    let world = World::on_apiserver();
    world.lab.play("onboard rights shop", Misbehavior::Hang);
    world.lab.play("onboard pools shop", Misbehavior::Panic);
    world.lab.play("offboard routes stuck", Misbehavior::Hang);
    let tenancy = world.start(settings(scope), &["stuck"]).await;
    world.label("stuck", MANAGED, false).await;
    world.add_tenant("shop").await;
    catch_up(&world, &tenancy, "neighbour").await;
    let states = || tenancy.record("shop").unwrap().subscribers.iter().map(|it| it.state).collect::<Vec<_>>();
    use SubscriberState::{Active, Failed, Onboarding};
    eventually(async || states() == [Onboarding, Failed, Active, Active]).await;
    assert_eq!(tenancy.record("shop").unwrap().failure(), "pools: panicked: on purpose");
}

async fn l6_a_failed_subscriber_alone_is_retried(scope: WatchScope) {
    let world = World::on_apiserver();
    let tenancy = world.start(settings(scope), &[]).await;
    world.lab.play("onboard pools shop", Misbehavior::Fail);
    world.add_tenant("shop").await;
    eventually(async || world.lab.calls("onboard pools") >= 3).await;
    assert_eq!(tenancy.record("shop").unwrap().phase, Phase::Failed);
    world.lab.behave();
    phase(&tenancy, "shop", Phase::Active).await;

    let broken = world.lab.scope("timers shop");
    broken.provide(Arc::new(7_u8));
    assert_eq!(soon(broken.wait_for::<u8>()).await, Some(Arc::new(7)));
    broken.spawn(async { panic_quietly() });
    eventually(async || world.lab.calls("onboard timers") == 2).await;
    phase(&tenancy, "shop", Phase::Active).await;
    assert!(broken.is_cancelled() && broken.get::<u8>().is_none());
    assert_eq!((world.lab.calls("onboard routes"), world.lab.calls("offboard")), (1, 0));
}

async fn l7_removal_cancels_onboarding_and_wishes_coalesce(scope: WatchScope) {
    let world = World::on_apiserver();
    let tenancy = world.start(settings(scope), &[]).await;
    world.lab.play("onboard pools shop", Misbehavior::Hang);
    world.lab.play("offboard routes shop", Misbehavior::Hang);
    world.add_tenant("shop").await;
    eventually(async || world.lab.calls("onboard") == 4).await;
    let old = world.lab.scope("pools shop");
    world.label("shop", MANAGED, false).await;
    soon(old.cancelled()).await;
    for on in [true, false, true, false, true] {
        world.label("shop", MANAGED, on).await;
    }
    catch_up(&world, &tenancy, "marker").await;
    world.lab.behave();
    phase(&tenancy, "shop", Phase::Active).await;
    let calls = ["onboard pools shop", "clean_up pools", "offboard pools"].map(|call| world.lab.calls(call));
    assert_eq!(calls, [2, 1, 0]);

    let late = Arc::new(1_u8);
    let held = late.clone();
    old.spawn(async move {
        std::future::pending::<()>().await;
        drop(held)
    });
    old.provide(late.clone());
    old.shared(|| late.clone());
    assert_eq!(Arc::strong_count(&late), 1);
}

async fn l8_adding_and_removing_are_idempotent(scope: WatchScope) {
    let world = World::on_apiserver();
    let tenants = vec![String::new(), "unknown".into()];
    let tenancy = world.start(Settings { tenants, ..settings(scope) }, &["shop"]).await;
    world.add_namespace("other", json!({MANAGED: "false"})).await;
    for (name, key, on) in [
        ("shop", MANAGED, true),
        ("shop", "fission.io/enabled", true),
        ("shop", MANAGED, false),
        ("other", MANAGED, false),
    ] {
        world.label(name, key, on).await;
    }
    tenancy.sweep(["", "../x", "shop", "kube-system", "gone"]).await;
    eventually(async || world.lab.calls("clean_up rights gone") >= 1).await;
    catch_up(&world, &tenancy, "marker").await;
    assert_eq!(["onboard", "offboard", "clean_up"].map(|call| world.lab.calls(call)), [8, 0, 4]);
    assert_eq!(tenancy.record("shop").unwrap().sources, [Source::EnabledLabel]);
    assert_eq!((tenancy.records().len(), tenancy.tenant("").is_none()), (2, true));
    let labels = tenancy.tenant("shop").unwrap().namespace().borrow().labels.clone().unwrap();
    assert!(labels.contains_key("fission.io/enabled"));
}

async fn l9_resources_stay_and_a_new_namespace_inherits_nothing(scope: WatchScope) {
    let world = World::on_apiserver();
    let tenancy = world.start(settings(scope), &["shop"]).await;
    world.add_timer("shop", "old", "@hourly").await;
    world.label("shop", MANAGED, false).await;
    forgotten(&tenancy, "shop").await;
    world.label("shop", MANAGED, true).await;
    eventually(async || world.lab.sees("routes shop", &["old"])).await;
    let old = tenancy.tenant("shop").unwrap();
    old.shared(|| 1_u8);

    world.faults.outage();
    world.delete_namespace("shop").await;
    world.add_tenant("shop").await;
    world.faults.heal();
    eventually(async || tenancy.tenant("shop").is_some_and(|new| new.uid() != old.uid())).await;
    eventually(async || world.lab.sees("routes shop", &[])).await;
    assert!(old.is_removed() && tenancy.tenant("shop").unwrap().get::<u8>().is_none());
}

async fn l10_neither_shutdown_nor_an_outage_is_a_removal(scope: WatchScope) {
    let world = World::on_apiserver();
    let tenancy = world.start(settings(scope), &["shop", "leaves", "later"]).await;
    world.faults.outage();
    world.label("leaves", MANAGED, false).await;
    world.add_tenant("comes").await;
    world.add_timer("shop", "a", "@hourly").await;
    eventually(async || tenancy.error().is_some() && tenancy.counts().watch_retries > 6).await;
    assert_eq!(world.lab.calls("offboard"), 0);
    world.faults.heal();
    forgotten(&tenancy, "leaves").await;
    phase(&tenancy, "comes", Phase::Active).await;
    eventually(async || world.lab.sees("routes shop", &["a"])).await;

    let shop = tenancy.tenant("shop").unwrap();
    soon(tenancy.shutdown()).await;
    assert_eq!((world.lab.calls("offboard"), world.lab.calls("clean_up")), (4, 0));
    assert!(world.lab.notes.lock().alive.is_empty() && !shop.is_removed());
    assert_eq!((tenancy.counts().tasks, tenancy.counts().watches), (0, 0));

    world.label("later", MANAGED, false).await;
    let _restarted = world.start(settings(scope), &["marker"]).await;
    eventually(async || !world.lab.notes.lock().footprints.iter().any(|key| key.ends_with("later"))).await;
    assert_eq!(world.lab.calls("clean_up routes shop"), 0);
}

#[tokio::test]
async fn what_another_replica_leaves_later_is_swept_too() {
    let world = World::on_apiserver();
    let sweep_interval = Some(Duration::from_millis(20));
    let _tenancy = world.start(Settings { sweep_interval, ..settings(WatchScope::Cluster) }, &["shop"]).await;
    for _ in 0..2 {
        world.lab.notes.lock().footprints.insert("routes late".to_owned());
        eventually(async || !world.lab.notes.lock().footprints.contains("routes late")).await;
    }
    assert_eq!(world.lab.calls("clean_up routes shop"), 0);
}

async fn track_only_keeps_running_until_the_namespace_goes(scope: WatchScope) {
    let world = World::on_apiserver();
    let settings = Settings { removal_strategy: RemovalStrategy::TrackOnly, ..settings(scope) };
    let tenancy = world.start(settings, &["shop"]).await;
    for (on, expected) in [(false, Phase::Removed), (true, Phase::Active), (false, Phase::Removed)] {
        world.label("shop", MANAGED, on).await;
        phase(&tenancy, "shop", expected).await;
    }
    assert_eq!((world.lab.calls(""), world.lab.alive("shop")), (4, ALIVE_PER_TENANT));
    world.delete_namespace("shop").await;
    forgotten(&tenancy, "shop").await;
    assert_eq!((world.lab.calls("offboard"), world.lab.alive("shop")), (4, 0));
}

async fn there_are_four_ways_to_be_a_tenant(scope: WatchScope) {
    let world = World::on_apiserver();
    let settings =
        Settings { tenants: vec!["listed".into()], own_namespace: Some("own".into()), ..settings(scope) };
    for name in ["kube-extra", "own", "managed"] {
        world.add_tenant(name).await;
    }
    world.add_namespace("enabled", json!({"fission.io/enabled": "true"})).await;
    world.add_namespace("listed", json!({})).await;
    world.add_namespace("named", json!({})).await;
    world.add_fission_tenant(json!({"name": "any-name"}), "named").await;
    let tenancy = world.start(settings, &[]).await;
    phase(&tenancy, "named", Phase::Active).await;
    catch_up(&world, &tenancy, "z").await;
    let found: Vec<_> = tenancy.records().iter().map(|it| format!("{} {:?}", it.name, it.sources)).collect();
    let expected =
        ["enabled [EnabledLabel]", "listed [Listed]", "managed [ManagedLabel]", "named [FissionTenant]"];
    assert_eq!(found[..4], expected);
    assert_eq!(found.len(), 5);
    world.delete(&format!("{FISSION_TENANTS}/any-name")).await;
    forgotten(&tenancy, "named").await;
}

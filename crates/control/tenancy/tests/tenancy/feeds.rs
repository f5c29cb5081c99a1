//! Feeds, selectors and single events, on the local API server.

use std::sync::Arc;

use kube::core::ApiResource;
use meitner_tenancy::{EventType, Selector, WatchScope, Watched};
use serde_json::json;

use crate::world::*;

in_both_scopes! { paused: false; feeds_share_a_watch_and_contain_bad_objects }

async fn feeds_share_a_watch_and_contain_bad_objects(scope: WatchScope) {
    let world = World::on_apiserver();
    let tenancy = world.start(settings(scope), &["shop", "neighbour"]).await;
    world.add_timer("neighbour", "theirs", "@hourly").await;
    world.add_timer("shop", "bad", "@weekly").await;
    world.add_timer("shop", "good", "@daily").await;
    eventually(async || world.lab.sees("routes shop", &["good"])).await;
    let (mut one, mut other) =
        (world.lab.scope("routes shop").feed::<Timer>(), world.lab.scope("pools shop").feed::<Timer>());
    let first = soon(one.next()).await;
    assert!(Arc::ptr_eq(&first, &soon(other.next()).await));
    assert_eq!(first.get("good").unwrap().spec, TimerSpec::Daily);
    assert!(matches!(first.undecodable(), [bad] if bad.name == "bad" && bad.error.contains("@weekly")));
    assert_eq!(tenancy.counts().watches, if scope == WatchScope::Cluster { 3 } else { 4 });
    assert_eq!(world.faults.requests("/v1/timetriggers") > 0, scope == WatchScope::Cluster);

    world.patch(&timer_path("shop", "bad"), json!({"spec": {"cron": "@daily"}})).await;
    let second = soon(one.next()).await;
    assert_eq!((second.len(), second.undecodable().len()), (2, 0));
    assert!(Arc::ptr_eq(first.get("good").unwrap(), second.get("good").unwrap()));
}

#[tokio::test]
async fn a_local_feed_selects_and_ends_when_dropped() {
    let world = World::on_apiserver();
    let tenancy = world.start(settings(WatchScope::Cluster), &["shop"]).await;
    world.add_timer("shop", "a", "@daily").await;
    world.add_timer("shop", "b", "@daily").await;
    let scope = world.lab.scope("pools shop");
    let mut by_label = scope.local_feed::<Timer>("name in (a, c)");
    let mut by_field = scope.local_feed_as::<kube::core::DynamicObject>(
        &ApiResource::erase::<Timer>(&()),
        Selector { fields: "metadata.name=b".into(), ..Selector::default() },
    );
    let (a, b) = (soon(by_label.next()).await, soon(by_field.next()).await);
    assert!(a.len() == 1 && a.get("a").is_some() && b.len() == 1 && b.get("b").is_some());
    assert_eq!(tenancy.counts().watches, 5);
    drop((by_label, by_field));
    eventually(async || tenancy.counts().watches == 3).await;
}

#[tokio::test]
async fn an_event_watch_tells_each_change() {
    let world = World::on_apiserver();
    let _tenancy = world.start(settings(WatchScope::Cluster), &["shop"]).await;
    world.add_timer("shop", "a", "@daily").await;
    let mut watch =
        world.lab.scope("pools shop").watch_events(&ApiResource::erase::<Timer>(&()), Selector::default());
    assert!(matches!(soon(watch.next()).await, Watched::Connected));
    world.patch(&timer_path("shop", "a"), json!({"spec": {"cron": "@hourly"}})).await;
    world.delete(&timer_path("shop", "a")).await;
    for expected in [EventType::Added, EventType::Modified, EventType::Deleted] {
        let Watched::Event(event) = soon(watch.next()).await else { panic!("not an event") };
        assert_eq!(event.event_type, expected);
        assert_eq!(
            (&event.object["kind"], &event.object["metadata"]["name"]),
            (&json!("TimeTrigger"), &json!("a"))
        );
    }
}

//! Pools, the queue and the reaper.

use std::{collections::HashSet, time::Duration};

use futures::future::join_all;
use meitner_backend::{Problem, Reason};
use meitner_dispatch::{Functions, Outcome, Refusal};
use meitner_executor::{POOL_IDLE_ANNOTATION, Settings};
use serde_json::json;

use crate::world::{World, newdeploy, until};

#[tokio::test]
async fn a_first_call_takes_a_warm_instance_and_the_pool_refills() {
    let world = World::new(2).await;
    world.function("f", "one", json!({})).await;
    let replica = world.serve().await;
    until("the pool is full", async || replica.workloads().pools().await.iter().any(|it| it.warm.len() == 2))
        .await;
    let warm = world.machine.warm();
    let first = replica.call("f").await;
    let pod = world.pod(&first);
    assert!(first.is_cold() && warm.iter().any(|it| it.name == pod.name));
    drop(first);
    assert_eq!(world.pod(&replica.workloads().instances("f").try_lease().unwrap()).name, pod.name);
    until("the pool is full again", async || world.machine.warm().len() == 2).await;
    assert_eq!(world.condition("Function", "f", "Ready", "Available").await["status"], "True");
    world.condition("Environment", "env", "Ready", "Available").await;
    let snapshot = replica.workloads().function("f").await.unwrap();
    assert_eq!((snapshot.cold_starts, snapshot.running_seconds.count), (1, 2));
}

#[tokio::test]
async fn a_hundred_first_calls_wait_for_one_start() {
    let world = World::new(0).await;
    world.function("f", "one", json!({})).await;
    world.machine.has_image.send_replace(false);
    let replica = world.serve().await;
    let calls = join_all((0..100).map(|_| async { drop(replica.call("f").await) }));
    tokio::join!(calls, async {
        replica.until_waiting("f", 100).await;
        until("the progress is told", async || {
            world.condition("Function", "f", "Ready", "Starting").await["message"] == "pulling the image"
        })
        .await;
        assert_eq!(replica.workloads().pools().await[0].starting, 1);
        world.machine.has_image.send_replace(true);
    });
    world.condition("Function", "f", "Ready", "Available").await;
}

#[tokio::test]
async fn slow_calls_scale_out_to_concurrency_and_no_further() {
    let world = World::new(1).await;
    world.function("f", "one", json!({"concurrency": 4, "requestsPerPod": 2})).await;
    let replica = world.serve().await;
    let mut held = join_all((0..8).map(|_| replica.call("f"))).await;
    let (ninth, freed) = tokio::join!(replica.call("f"), async {
        replica.until_waiting("f", 1).await;
        world.pod(&held.pop().unwrap())
    });
    assert_eq!((world.machine.loaded(), &world.pod(&ninth).name), (4, &freed.name));
}

#[tokio::test]
async fn once_only_instances_serve_one_call_each() {
    let world = World::new(1).await;
    world.function("f", "one", json!({"onceOnly": true, "concurrency": 2})).await;
    let replica = world.serve().await;
    let pods = join_all((0..6).map(|_| async { world.pod(&replica.call("f").await).name.clone() })).await;
    assert_eq!(pods.iter().collect::<HashSet<_>>().len(), 6);
    until("the used ones are gone", async || world.machine.loaded() == 0).await;
}

#[tokio::test]
async fn idle_instances_go_but_for_the_retained() {
    let world = World::new(0).await;
    world.function("f", "one", json!({"idletimeout": 0, "retainPods": 1, "concurrency": 3})).await;
    let replica = world.serve().await;
    drop(join_all((0..3).map(|_| replica.call("f"))).await);
    until("one is left", async || world.machine.loaded() == 1).await;
    assert!(!replica.call("f").await.is_cold());
}

#[tokio::test]
async fn faulty_ended_and_lost_instances_are_replaced() {
    let world = World::new(2).await;
    world.function("f", "one", json!({})).await;
    let replica = world.serve().await;
    until("the pool is full", async || world.machine.warm().len() == 2).await;
    world.machine.warm().iter().for_each(|pod| *pod.deaf.lock() = true);
    for outcome in [Outcome::TimedOut, Outcome::Broken] {
        let mut lease = replica.call("f").await;
        let pod = world.pod(&lease);
        lease.set_outcome(outcome);
        drop(lease);
        assert_ne!(world.pod(&replica.call("f").await).name, pod.name);
        until("it is stopped", async || pod.gone.is_cancelled()).await;
    }
    let pod = world.pod(&replica.call("f").await);
    pod.gone.cancel();
    until("another serves", async || world.pod(&replica.call("f").await).name != pod.name).await;
}

#[tokio::test]
async fn a_stuck_abandoned_call_does_not_block_the_only_slot() {
    let world = World::new(0).await;
    world.function("f", "one", json!({"concurrency": 1, "functionTimeout": 3600})).await;
    let replica = world.serve().await;
    let mut lease = replica.call("f").await;
    let stuck = world.pod(&lease);
    lease.set_outcome(Outcome::Abandoned);
    drop(lease);
    assert_ne!(world.pod(&replica.call("f").await).name, stuck.name);
}

#[tokio::test]
async fn failing_starts_fail_calls_and_recover() {
    let world = World::new(1).await;
    world.function("f", "one", json!({})).await;
    *world.machine.start_problem.lock() = Some(Problem::new(Reason::ImagePullFailed, "no such image"));
    let replica = world.serve().await;
    assert!(
        matches!(replica.try_call("f").await, Err(Refusal::Failed { why }) if why.contains("no such image"))
    );
    world.condition("Environment", "env", "Ready", "ImagePullFailed").await;
    world.condition("Function", "f", "Ready", "ImagePullFailed").await;
    *world.machine.start_problem.lock() = None;
    world.condition("Function", "f", "Ready", "Available").await;
    replica.call("f").await;
}

#[tokio::test]
async fn a_pool_grows_when_found_empty_and_shrinks_back() {
    let world = World::new(1).await;
    world.function("f", "one", json!({"onceOnly": true})).await;
    let settings = Settings { pool_shrink_after: Duration::from_secs(1), ..Settings::default() };
    let replica = world.replica(true, None, settings).await;
    until("the pool has grown", async || {
        join_all((0..4).map(|_| replica.call("f"))).await;
        replica.workloads().pools().await[0].target > 1
    })
    .await;
    until("it has shrunk", async || replica.workloads().pools().await[0].target == 1).await;
    until("one is left", async || world.machine.alive().len() == 1).await;
}

#[tokio::test]
async fn starts_under_way_outlast_a_dip_in_demand() {
    let world = World::new(0).await;
    world.function("f", "one", json!({"onceOnly": true})).await;
    world.machine.has_image.send_replace(false);
    let pool_shrink_after = Duration::from_secs(3600);
    let settings = Settings { pool_shrink_after, concurrent_starts: 16, ..Settings::default() };
    let replica = world.replica(true, None, settings).await;
    tokio::select! {
        _ = join_all((0..6).map(|_| replica.call("f"))) => panic!("no instance can have started"),
        () = until("six start", async || world.machine.has_image.receiver_count() == 6) => {}
    }
    replica.until_waiting("f", 0).await;
    world.machine.has_image.send_replace(true);
    until("all are warm", async || replica.workloads().pools().await[0].warm.len() == 6).await;
    world.patch("Environment", "env", json!({"spec": {"poolsize": 1}})).await;
    until("the pool has its new size", async || world.machine.alive().len() == 1).await;
}

#[tokio::test]
async fn a_new_pool_starts_one_instance_alone_but_not_for_ever() {
    for (pool_head_start, starts) in [(Duration::from_secs(3600), 1), (Duration::from_millis(50), 3)] {
        let world = World::new(3).await;
        world.function("f", "one", json!({})).await;
        world.machine.has_image.send_replace(false);
        let replica = world.replica(true, None, Settings { pool_head_start, ..Settings::default() }).await;
        let starting = || world.machine.has_image.receiver_count();
        until("the starts are under way", async || starting() >= starts).await;
        tokio::join!(replica.call("f"), async {
            replica.until_waiting("f", 1).await;
            assert!(starts > 1 || starting() == 1);
            world.machine.has_image.send_replace(true);
        });
        assert_eq!(replica.workloads().pools().await[0].target, 3);
        until("the pool is full", async || world.machine.warm().len() >= 3).await;
    }
}

#[tokio::test]
async fn a_quiet_tenant_may_let_its_pool_go() {
    let world = World::new(2).await;
    world.function("f", "one", json!({})).await;
    let replica = world.serve().await;
    until("the pool is full", async || world.machine.warm().len() == 2).await;
    world.annotate(POOL_IDLE_ANNOTATION, "soon").await;
    world.condition("Environment", "env", "FieldsHonored", "FieldIgnored").await;
    world.annotate(POOL_IDLE_ANNOTATION, "0").await;
    until("the pool is empty", async || world.machine.alive().is_empty()).await;
    replica.call("f").await;
}

#[tokio::test]
async fn newdeploy_without_a_cluster_runs_between_its_scales() {
    let world = World::new(0).await;
    let mut spec = newdeploy(1, 3);
    spec["idletimeout"] = json!(0);
    world.function("f", "one", spec).await;
    let replica = world.serve().await;
    until("MinScale runs uncalled", async || world.machine.loaded() == 1).await;
    let held = join_all((0..10).map(|_| replica.call("f"))).await;
    until("it has scaled out", async || world.machine.loaded() >= 3).await;
    assert_eq!(world.machine.loaded(), 3);
    drop(held);
    until("it is back at MinScale", async || world.machine.loaded() == 1).await;
}

#[tokio::test]
async fn removal_purges_and_a_new_life_starts_afresh() {
    let world = World::new(1).await;
    world.function("f", "one", json!({})).await;
    let replica = world.serve().await;
    replica.call("f").await;
    let old = replica.workloads().instances("f");
    let label = |value| json!({"metadata": {"labels": {"fission.io/managed": value}}});
    world.patch("Namespace", "shop", label(None)).await;
    until("the tenant is gone", async || replica.tenancy.record("shop").is_none()).await;
    assert!(world.machine.alive().is_empty());
    assert_eq!(old.lease().await.err(), Some(Refusal::Gone));
    world.patch("Namespace", "shop", label(Some("true"))).await;
    until("it is back", async || replica.tenancy.tenant("shop").is_some()).await;
    assert!(replica.call("f").await.is_cold());
}

#[tokio::test]
async fn a_crash_loop_shows_until_a_call_goes_well() {
    let world = World::new(0).await;
    world.function("f", "one", json!({})).await;
    let replica = world.serve().await;
    for _ in 0..3 {
        replica.call("f").await.set_outcome(Outcome::Broken);
    }
    world.condition("Function", "f", "Ready", "CrashLoop").await;
    replica.call("f").await;
    until("it is over", async || replica.workloads().function("f").await.unwrap().problem.is_none()).await;
    world.condition("Function", "f", "Ready", "Available").await;
}

use std::collections::BTreeSet;

use meitner_testkit::{Tenant, check, eventually, setup};
use serde_json::json;
use tokio::{io::AsyncReadExt, net::TcpListener};

use crate::{answering, cli_with, has, json, names, python_tenant, refused, warned};

#[tokio::test]
async fn triggers_are_stored_and_those_that_cannot_fire_here_warn() {
    let platform = setup!().start().await;
    let shop = python_tenant(&platform).await;
    shop.function("hello", "python", &answering("hi"), "").await;
    cli_with(&shop, "timer create --name half --function hello --cron", "0 */30 * * * *").await.ok();
    has(shop.cli("timer list").await.ok(), "0 */30 * * * *");
    cli_with(&shop, "tt update --name half --method put --cron", "@every 1s").await.ok();
    shop.cli("tt wait --name half --for condition=Delivered").await.ok();
    assert_eq!(json(&shop, "tt get --name half").await["spec"]["method"], "PUT");

    let watch = format!("watch create --name pods --function hello --type pod --ns {}", shop.name);
    warned(platform.cli(&watch).await, "never fire");
    warned(
        shop.cli("mqt create --name queue --function hello --topic in --resptopic out").await,
        "not acted on",
    );
    warned(shop.cli("mqt update --name queue --maxretries 3").await, "not acted on");
    for (group, name) in [("tt", "half"), ("watch", "pods"), ("mqt", "queue")] {
        assert_eq!(names(&shop, &format!("{group} list")).await, [name]);
        shop.cli(&format!("{group} delete --name {name}")).await.ok();
        assert!(names(&shop, &format!("{group} list")).await.is_empty());
    }
}

/// The scheduled time of the next call that a function reports.
async fn next_tick(listener: &TcpListener) -> String {
    let read = async {
        let mut tick = String::new();
        // An instance that is stopped may have connected and not yet written.
        while tick.is_empty() {
            let _ = listener.accept().await.unwrap().0.read_to_string(&mut tick).await;
        }
        tick
    };
    tokio::time::timeout(meitner_testkit::default_timeout(), read).await.unwrap()
}

#[tokio::test]
async fn a_removed_tenants_timer_stops_and_fires_once_when_it_is_back() {
    let platform = setup!().start().await;
    let (shop, clock) = (platform.tenant("shop").await, platform.tenant("clock").await);
    let mut listeners = Vec::new();
    for tenant in [&shop, &clock] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let report =
            format!("#!/bin/bash\nprintf %s \"$HTTP_X_MEITNER_SCHEDULED_TIME\" >/dev/tcp/127.0.0.1/{port}\n");
        tenant.cli(&format!("tenant set --egress 127.0.0.1:{port}")).await.ok();
        tenant.environment("binary", 0).await;
        tenant.function("report", "binary", &report, "").await;
        cli_with(tenant, "tt create --function report --cron", "* * * * * *").await.ok();
        listeners.push(listener);
    }
    let mut ticks = vec![next_tick(&listeners[0]).await];
    shop.cli("tenant disable").await.ok();
    let now = async || {
        let shown = shop.cli("tt show --cron @daily").await.ok();
        shown.lines().next().unwrap().rsplit(' ').next().unwrap().to_owned()
    };
    let removed = now().await;
    // The neighbour's timer shows that whole ticks have passed.
    let mut passed = Vec::new();
    while passed.len() < 2 {
        passed.extend(Some(next_tick(&listeners[1]).await).filter(|tick| *tick > removed));
    }
    // Calls can overtake each other.
    passed.sort();
    shop.cli("tenant enable").await.ok();
    while ticks.iter().filter(|tick| **tick > removed).count() < 3 {
        ticks.push(next_tick(&listeners[0]).await);
    }
    assert!(!ticks.contains(&passed[0]), "{ticks:?} holds {}", passed[0]);
    assert_eq!(ticks.iter().collect::<BTreeSet<_>>().len(), ticks.len(), "{ticks:?}");
}

/// Rolls out `source` under steady calls, and gives the status that the rollout ends with.
async fn roll_out(shop: &Tenant<'_>, source: &str) -> String {
    shop.function("old", "python", &answering("old"), "").await;
    shop.function("new", "python", source, "").await;
    shop.cli("route create --name app --url /app --function old --weight 100 --function new --weight 0")
        .await
        .ok();
    assert_eq!(shop.call("/app").await.ok(), "old");
    let create = "canary create --name up --httptrigger app --oldfunction old --increment-step 50 --failure-threshold 10";
    refused(shop.cli(&format!("{create} --newfunction other")).await, "no weight");
    shop.cli(&format!("{create} --newfunction new --increment-interval 1h")).await.ok();
    shop.cli("canary update --name up --increment-interval 1s").await.ok();
    let load = shop.load("/app").await;
    let outcome = eventually("the rollout to end", async || {
        let status = json(shop, "canary get --name up").await["status"]["status"].as_str().map(str::to_owned);
        check(status.unwrap_or_default(), |status| !matches!(status.as_str(), "" | "pending"))
    })
    .await;
    let stats = load.stop().await;
    assert_eq!(stats.failed > 0, outcome == "failed", "{outcome}: {stats:#?}");
    outcome
}

#[tokio::test]
async fn a_canary_that_answers_takes_over() {
    let platform = setup!().start().await;
    let shop = python_tenant(&platform).await;
    assert_eq!(roll_out(&shop, &answering("new")).await, "succeeded");
    let route = json(&shop, "route get --name app").await;
    assert_eq!(route["spec"]["functionref"]["functionweights"], json!({"old": 0, "new": 100}));
    has(shop.cli("canary list").await.ok(), "succeeded");
    shop.cli("canary delete --name up").await.ok();
}

#[tokio::test]
async fn a_canary_that_fails_is_rolled_back() {
    let platform = setup!().start().await;
    let shop = python_tenant(&platform).await;
    assert_eq!(roll_out(&shop, "def main():\n    return 'no', 500\n").await, "failed");
    let route = json(&shop, "route get --name app").await;
    assert_eq!(route["spec"]["functionref"]["functionweights"], json!({"old": 100, "new": 0}));
}

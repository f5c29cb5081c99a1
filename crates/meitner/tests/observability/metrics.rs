//! `/metrics`, and the chart's rules and dashboard that read it.

use std::{fs, path::Path, process::Command};

use meitner_testkit::{Answer, Metrics, Output, Platform, Router, Tenant, check, eventually, setup};
use serde_json::{Value, json};

use crate::HELLO;

const CHART_FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/helm/meitner/files");

async fn scrape(platform: &Platform, token: Option<&str>) -> Answer {
    let request =
        Router::new(&format!("http://{}", platform.server().admin)).request("GET", "localhost", "/metrics");
    Answer::of(match token {
        Some(token) => request.bearer_auth(token),
        None => request,
    })
    .await
}

/// Waits for a scrape with this sum, which no slow tenant was left out of.
async fn until(platform: &Platform, family: &str, labels: &[&str], value: f64) -> Metrics {
    eventually(&format!("{family} {labels:?} to be {value}"), async || {
        let is_whole = |metrics: &Metrics| metrics.value("meitner_silent_tenants") == 0.0;
        check(platform.metrics().await, |metrics| is_whole(metrics) && metrics.sum(family, labels) == value)
    })
    .await
}

async fn with_hello<'a>(platform: &'a Platform, name: &str) -> Tenant<'a> {
    let tenant = platform.tenant(name).await;
    tenant.environment("python", 0).await;
    tenant.function("hello", "python", HELLO, "").await;
    assert_eq!(tenant.first_answer("/hello").await.ok(), "hello");
    tenant
}

/// `promtool` comes with Debian's package `prometheus`.
async fn promtool(script: &str, file: &Path) {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("promtool {script} \"$0\"")]).arg(file);
    Output::of(command).await.ok();
}

#[tokio::test]
async fn promtool_accepts_the_scrape_and_the_queries_find_their_metrics() {
    let mut platform = setup!().start().await;
    let name = {
        let shop = with_hello(&platform, "shop").await;
        platform.setup.write("blob.zip", meitner_testkit::zip(&[("a", b"b")]));
        shop.cli("archive upload --name blob.zip").await.ok();
        shop.name.clone()
    };
    // The store is counted at the start, and then at most once a minute.
    platform.restart().await;
    let shop = platform.existing(&name);
    assert_eq!(shop.first_answer("/hello").await.ok(), "hello");
    shop.declare_function("typo", "python", "def main(:", json!({})).await;
    shop.until_status("/typo", 500).await;
    shop.cli("fn test --name hello").await.ok();
    let metrics = until(&platform, "fission_archives", &[], 1.0).await;
    let size = fs::metadata(platform.setup.work_dir().join("blob.zip")).unwrap().len();
    assert_eq!(metrics.value("fission_archive_memory_bytes"), size as f64);
    let hello = ["function_name=\"hello\"", "code=\"200\""];
    assert_eq!(metrics.sum("fission_function_calls_total", &hello), 2.0);
    assert_eq!(metrics.sum("http_requests_total", &hello), 1.0);
    assert!((1e6..4e9).contains(&metrics.value("process_resident_memory_bytes")));
    let started = metrics.value("process_start_time_seconds") as i64;
    assert!((1_600_000_000..jiff::Timestamp::now().as_second() + 60).contains(&started));

    let text = eventually("a whole scrape", async || {
        check(scrape(&platform, Some(&platform.token())).await.ok(), |it| {
            it.contains("meitner_silent_tenants 0")
        })
    });
    let text = text.await;
    promtool("check metrics <", &platform.setup.write("scrape", &text)).await;
    let rules = Path::new(CHART_FILES).join("rules.yaml");
    promtool("check rules", &rules).await;

    let dashboard = fs::read_to_string(Path::new(CHART_FILES).join("dashboard.json")).unwrap();
    let panels = serde_json::from_str::<Value>(&dashboard).unwrap()["panels"].take();
    let targets = panels.as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let as_rule = |(index, target): (usize, &Value)| {
        let query = target["expr"].as_str().unwrap().replace("$__rate_interval", "1m");
        json!({"record": format!("panel:{index}"), "expr": query})
    };
    let panels =
        json!({"groups": [{"name": "panels", "rules": Vec::from_iter(targets.enumerate().map(as_rule))}]});
    promtool("check rules", &platform.setup.write("panels.json", panels.to_string())).await;

    let queries = dashboard + &fs::read_to_string(rules).unwrap();
    let words = queries.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    let is_metric = |word: &&str| ["meitner_", "fission_", "process_"].iter().any(|it| word.starts_with(it));
    let of_fission = ["http_requests_in_flight", "http_requests_duration_seconds_sum"];
    for name in words.filter(is_metric).chain(of_fission) {
        assert!(text.lines().any(|line| line.split(['{', ' ']).next() == Some(name)), "no {name} in\n{text}");
    }
}

#[tokio::test]
async fn credentials_decide_what_is_named_and_a_removed_tenant_leaves_nothing() {
    let platform = setup!().start().await;
    let (shop, bank) = (with_hello(&platform, "shop").await, with_hello(&platform, "bank").await);
    let unrouted = "http_requests_total{code=\"404\"}";
    let earlier = platform.metrics().await.value(unrouted);
    for path in ["/made-up-1", "/made-up-2"] {
        assert_eq!(shop.call(path).await.status, 404);
    }

    let anonymous = scrape(&platform, None).await.ok();
    for name in [&shop.name, &bank.name, "hello", "made-up"] {
        assert!(!anonymous.contains(name), "{name} in\n{anonymous}");
    }
    assert_eq!(Metrics::parse(&anonymous).value(unrouted), earlier + 2.0);
    assert_eq!(scrape(&platform, Some("wrong")).await.status, 401);
    let kubeconfig = platform.cli(&format!("tenant kubeconfig {}", shop.name)).await.ok();
    let kubeconfig = serde_json::to_value(kube::config::Kubeconfig::from_yaml(&kubeconfig).unwrap()).unwrap();
    let own = scrape(&platform, kubeconfig["users"][0]["user"]["token"].as_str()).await.ok();
    assert!(own.contains(&shop.name) && !own.contains(&bank.name), "{own}");

    // A second route that differs only in what Fission's labels do not hold.
    let host = format!("--host {}", bank.host());
    bank.cli(&format!("route create --name twin --function hello --url /hello {host}")).await.ok();
    let (calls, twin) = ("fission_function_calls_total", ["trigger=\"twin\""]);
    eventually("a call through the second route", async || {
        bank.call("/hello").await.ok();
        check(platform.metrics().await.sum(calls, &twin), |count| *count > 0.0)
    })
    .await;
    let before = until(&platform, "meitner_onboarding_seconds_count", &[], 3.0).await;
    bank.cli("route delete --name twin").await.ok();
    until(&platform, calls, &twin, 0.0).await;
    platform.cli(&format!("tenant disable {}", shop.name)).await.ok();
    let after = until(&platform, "meitner_offboarding_seconds_count", &[], 1.0).await;
    assert!(after.value("meitner_offboarding_seconds_sum") > 0.0);
    assert!(!after.series.keys().any(|series| series.contains(&shop.name)), "{after:#?}");
    assert!(after.series.keys().any(|series| series.contains(&bank.name)), "{after:#?}");
    for (series, now) in after.series.iter().filter(|(it, _)| it.contains("_total") || it.contains("_count"))
    {
        assert!(before.series.get(series).is_none_or(|earlier| earlier <= now), "{series} went down");
    }
}

#[tokio::test]
async fn calls_under_way_are_counted_by_path() {
    let platform = setup!().start().await;
    let shop = platform.tenant("shop").await;
    shop.environment("python", 0).await;
    let sleeps = "import time\ndef main(): time.sleep(600)";
    shop.function("slow", "python", sleeps, "--concurrency 1 --fntimeout 600").await;
    shop.until_routed("/slow", true).await;
    let counted = async {
        until(&platform, "http_requests_in_flight", &["path=\"/slow\""], 2.0).await;
        until(&platform, "meitner_queue_depth", &[], 1.0).await
    };
    tokio::select! {
        answer = shop.call("/slow") => panic!("{answer:?}"),
        answer = shop.call("/slow") => panic!("{answer:?}"),
        metrics = counted => assert_eq!(metrics.value("meitner_requests_in_flight"), 2.0),
    }
    until(&platform, "http_requests_in_flight", &[], 0.0).await;
}

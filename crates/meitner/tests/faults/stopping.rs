//! `kill -9` and SIGTERM.

use meitner_testkit::{Answer, Latch, Router, check, eventually, setup};
use serde_json::json;

use crate::{greeter, ledger::Ledger, size};

/// When a process began, which tells it from a later one with its ID. `None` once it has ended.
fn start_time(pid: u32) -> Option<String> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields: Vec<&str> = stat.rsplit_once(')')?.1.split_whitespace().collect();
    (fields[0] != "Z").then(|| fields[19].to_owned())
}

struct Processes(Vec<(u32, String)>);

impl Processes {
    fn below(server: &meitner_testkit::Server) -> Self {
        let all: Vec<_> =
            server.descendants().into_iter().filter_map(|pid| Some((pid, start_time(pid)?))).collect();
        assert!(!all.is_empty());
        Self(all)
    }

    async fn until_gone(&self) {
        let left = || self.0.iter().filter(|(pid, began)| start_time(*pid).as_ref() == Some(began)).collect();
        eventually("the server's processes to end", async || check(left(), Vec::is_empty)).await;
    }
}

#[tokio::test]
async fn a_kill_loses_nothing_acknowledged_and_leaves_no_process() {
    let mut platform = setup!().start().await;
    let name = greeter(&platform, "shop").await.name.clone();
    let (ledger, kills) = (Ledger::new(&name, 2048), size("MEITNER_TEST_KILLS", 15));
    let mut random = fastrand::Rng::with_seed(9);
    for _ in 0..kills {
        assert_eq!(platform.existing(&name).call("/hello").await.ok(), "hello");
        let processes = Processes::below(platform.server());
        let goal = (ledger.acknowledged() + random.usize(1..25), ledger.archives.borrow().len() + 1);
        let kill = async {
            let count = || (ledger.acknowledged(), ledger.archives.borrow().len());
            eventually("more writes", async || check(count(), |now| now.0 >= goal.0 && now.1 >= goal.1))
                .await;
            platform.server().kill();
        };
        let (last_answers, ()) = tokio::join!(ledger.until_refused(&platform.api), kill);
        assert!(last_answers.iter().all(|answer| answer.status == 0), "{last_answers:?}");
        processes.until_gone().await;
        platform.restart().await;
    }
    ledger.assert_kept(&platform.api).await;
    println!(
        "{kills} kills: {} objects and {} archives kept",
        ledger.objects.borrow().len(),
        ledger.archives.borrow().len()
    );
}

#[tokio::test]
async fn sigterm_finishes_the_call_in_flight_and_is_no_longer_ready() {
    let platform = setup!().args(["--drain-timeout", "10m"]).start().await;
    let (shop, latch, server) = (greeter(&platform, "shop").await, Latch::new().await, platform.server());
    shop.function("held", "binary", &latch.script(), "--fntimeout 600").await;
    let admin = Router::new(&format!("http://{}", server.admin));
    admin.get("localhost", "/readyz").await.ok();
    let call = tokio::spawn(Answer::of(shop.request("GET", "/held")));
    let held = latch.reached().await;
    let processes = Processes::below(server);

    server.terminate();
    eventually("/readyz to fail", async || {
        check(admin.get("localhost", "/readyz").await, |it| it.status == 503)
    })
    .await;
    admin.get("localhost", "/healthz").await.ok();
    drop(held);
    assert_eq!(call.await.unwrap().ok(), "released");
    assert!(server.ended().await.success());
    processes.until_gone().await;
}

#[tokio::test]
async fn ready_means_that_routes_answer_whatever_else_is_broken() {
    let mut platform = setup!().args(["--tenant", "default,absent"]).start().await;
    let name = greeter(&platform, "shop").await.name.clone();
    let unknown = json!({"spec": {"version": 3, "poolsize": 3, "runtime": {"image": "unknown"}}});
    platform.tenant("broken").await.create("Environment", "unknown", unknown).await;
    platform.server().terminate();
    assert!(platform.server().ended().await.success());
    platform.restart().await;
    Router::new(&format!("http://{}", platform.server().admin)).get("localhost", "/readyz").await.ok();
    assert_eq!(platform.existing(&name).call("/hello").await.ok(), "hello");
}

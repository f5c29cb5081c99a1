//! Functions' logs and the server's own.

use std::{collections::BTreeSet, fs, process::Child};

use meitner_testkit::{check, eventually, setup};
use serde_json::Value;

use crate::HELLO;

const ECHO: &str =
    "from flask import request\ndef main():\n  print('said', request.args['word'])\n  return 'ok'";

struct Follower(Child);

impl Drop for Follower {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// The time, instance and word of each line that [`ECHO`] printed.
fn said(log: &str) -> Vec<[String; 3]> {
    let parse = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [time, instance, "said", word] => Some([time, instance, word].map(str::to_owned)),
        _ => None,
    };
    log.lines().filter_map(parse).collect()
}

#[tokio::test]
async fn lines_of_all_instances_are_followed_and_outlast_them() {
    let platform = setup!().start().await;
    let shop = platform.tenant("shop").await;
    shop.environment("python", 0).await;
    // Each call has an instance of its own, which then ends.
    shop.function("echo", "python", ECHO, "--onceonly").await;
    assert_eq!(shop.first_answer("/echo?word=before").await.ok(), "ok");

    let file = platform.setup.work_dir().join("followed");
    let mut command = platform.command(&platform.setup.binary);
    command.args(["fn", "logs", "-f", "-d", "--name", "echo", "-n", &shop.name]);
    let _follower = Follower(command.stdout(fs::File::create(&file).unwrap()).spawn().unwrap());
    let until_followed = async |count| {
        let read = async || check(said(&fs::read_to_string(&file).unwrap()), |lines| lines.len() >= count);
        eventually("lines to be followed", read).await
    };
    until_followed(1).await;
    shop.call("/echo?word=during").await.ok();
    until_followed(2).await;
    shop.call("/echo?word=after").await.ok();
    let lines = until_followed(3).await;

    assert_eq!(lines.iter().map(|[.., word]| word).collect::<Vec<_>>(), ["before", "during", "after"]);
    assert_eq!(lines.iter().map(|[_, instance, _]| instance).collect::<BTreeSet<_>>().len(), 3);
    assert!(lines.iter().all(|[time, ..]| time.parse::<jiff::Timestamp>().is_ok()), "{lines:?}");

    shop.until_nothing_runs().await;
    assert_eq!(said(&shop.cli("fn logs -d --name echo").await.ok()), lines);
}

#[tokio::test]
async fn the_server_logs_one_line_for_each_change_of_phase_and_none_for_calls() {
    let platform = setup!().args(["--log-format", "json"]).start().await;
    let shop = platform.tenant("shop").await;
    shop.environment("python", 0).await;
    shop.function("hello", "python", HELLO, "").await;
    for _ in 0..5 {
        assert_eq!(shop.first_answer("/hello").await.ok(), "hello");
    }
    assert_eq!(platform.log().matches(&shop.name).count(), 2, "{}", platform.log());
    platform.cli(&format!("tenant disable {}", shop.name)).await.ok();
    let log =
        eventually("the removal to be logged", async || check(platform.log(), |it| it.contains("Removed")));
    let log = log.await;
    let of_shop = log.lines().filter(|line| line.contains(&shop.name) && line.contains("phase"));
    let phases: Vec<_> =
        of_shop.map(|line| serde_json::from_str::<Value>(line).unwrap()["phase"].take()).collect();
    assert_eq!(phases, ["Registering", "Active", "Deregistering", "Removed"], "{log}");
}

//! The server's standard output and error are a pipe that nobody reads.

use std::{
    io::{self, PipeReader, PipeWriter, Read, Write},
    process::Stdio,
};

use meitner_testkit::{Api, Metrics, Router, Setup, check, default_timeout, eventually, setup};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::process::{Child, Command};

fn full_pipe() -> (PipeReader, PipeWriter) {
    let (reader, mut writer) = io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&writer, true).unwrap();
    while writer.write_all(&[b'\n'; 512]).is_ok() {}
    rustix::io::ioctl_fionbio(&writer, false).unwrap();
    rustix::io::ioctl_fionbio(&reader, true).unwrap();
    (reader, writer)
}

fn start(setup: &Setup, output: PipeWriter) -> Child {
    let mut command = Command::from(setup.serve_command());
    command.stdin(Stdio::null()).stdout(output.try_clone().unwrap()).stderr(output);
    command.kill_on_drop(true).spawn().unwrap()
}

async fn connect(setup: &Setup) -> Api {
    let kubeconfig = setup.data_dir.join("kubeconfig");
    eventually("the kubeconfig", async || check(kubeconfig.exists(), |exists| *exists)).await;
    Api::connect(&kubeconfig).await
}

async fn ended(server: &mut Child) -> bool {
    tokio::time::timeout(default_timeout(), server.wait()).await.expect("the server hangs").unwrap().success()
}

async fn stop(server: &mut Child) {
    kill_process(Pid::from_raw(server.id().unwrap() as i32).unwrap(), Signal::TERM).unwrap();
    assert!(ended(server).await);
}

#[tokio::test]
async fn lines_are_dropped_and_counted_and_flow_again() {
    // Each variable that has no effect is named in one line, which is then more than the queue holds.
    let setup = setup!().args(["--log-format", "json"]);
    let setup = (0..12).fold(setup.env("OTEL_TRACES_EXPORTER", "otlp"), |setup, number| {
        setup
            .env("OTEL_TRACES_SAMPLER", "always_off")
            .env(&format!("OTEL_{number}{}", "X".repeat(50_000)), "1")
    });
    let (mut reader, writer) = full_pipe();
    let mut server = start(&setup, writer);
    let api = connect(&setup).await;
    let metadata = json!({"name": "shop", "labels": {"fission.io/managed": "true"}});
    api.create("/api/v1/namespaces", json!({"metadata": metadata})).await;
    eventually("the tenant", async || {
        check(api.control("GET", "/tenants/shop", b"").await.ok_or_status(&[404]), |it| {
            it.body.contains("\"Active\"")
        })
    })
    .await;

    let mut log = Vec::new();
    let mut read = || {
        let _ = reader.read_to_end(&mut log);
        String::from_utf8_lossy(&log).trim_start().to_owned()
    };
    let flows = |log: &String| log.contains("dropped") && log.contains("is ready.");
    let shown = eventually("the notice and the banner", async || check(read(), flows)).await;
    let admin = shown.lines().find_map(|line| line.strip_prefix("  admin")).unwrap().trim();
    let metrics = Metrics::parse(&Router::new(admin).get("localhost", "/metrics").await.ok());
    assert!(metrics.value("meitner_log_lines_dropped_total") >= 1.0);
    stop(&mut server).await;
    let log = read();
    let lines: Vec<Value> = log
        .lines()
        .filter(|line| line.starts_with('{'))
        .map(|it| serde_json::from_str(it).unwrap())
        .collect();
    assert!(lines.iter().any(|line| line["level"] == "WARN" && line["count"].as_u64() >= Some(1)), "{log}");
    assert!(lines.iter().any(|line| line["message"] == "stopping"), "{log}");
}

#[tokio::test]
async fn the_server_ends_when_it_is_stopped_or_cannot_start() {
    let (setup, (_unread, writer)) = (setup!(), full_pipe());
    let mut server = start(&setup, writer.try_clone().unwrap());
    connect(&setup).await.get("/version").await;
    let mut second = start(&setup, writer);
    assert!(!ended(&mut second).await);
    stop(&mut server).await;
}

//! Shares of memory, processor and processes. Each server runs in a small cgroup, which is then its budget.

use std::{fs, path::PathBuf};

use meitner_testkit::{Latch, Platform, Setup, SmallCgroup, Tenant, check, eventually, has_systemd, setup};
use serde_json::{Value, json};

use crate::{status, until_reason};

/// Of this the tenants get 512 MiB and 300 processes.
const BUDGET: (u64, u64) = (768 << 20, 600);

/// Counts its calls, so a new instance shows.
const COUNTER: &str = "import itertools\ncalls = itertools.count(1)\ndef main(): return str(next(calls))";
const CGROUPS: &str = "def main(): return open('/proc/self/cgroup').read()";
const THREADS: &str = "import threading, time
def main():
    try:
        while True:
            threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
    except RuntimeError:
        return str(threading.active_count())";

/// Its first call takes that much memory, for good.
fn holder(mebibytes: u64) -> String {
    format!("held = []\ndef main():\n    held[:] = held or [b'x' * ({mebibytes} << 20)]\n    return 'held'")
}

/// The cgroup comes second, to be dropped after the server. `None` where the test cannot make one.
async fn small_server(mut setup: Setup) -> Option<(Platform, SmallCgroup)> {
    let cgroup = SmallCgroup::around(&mut setup, BUDGET.0, BUDGET.1)?;
    let platform = setup.start().await;
    let log = platform.log();
    assert!(!log.contains("cgroups (") && !log.contains("cpu controller"), "{log}");
    Some((platform, cgroup))
}

async fn python_tenant<'a>(platform: &'a Platform, prefix: &str) -> Tenant<'a> {
    let tenant = platform.tenant(prefix).await;
    tenant.environment("python", 0).await;
    tenant
}

async fn used(tenant: &Tenant<'_>, limit: &str) -> u64 {
    let status = status(tenant).await;
    status["limits"].as_array().unwrap().iter().find(|it| it["name"] == limit).unwrap()["used"]
        .as_u64()
        .unwrap()
}

/// The message of the condition that a call's death by memory leaves.
async fn dies(tenant: &Tenant<'_>, function: &str) -> String {
    let answer = tenant.call(&format!("/{function}")).await;
    assert!(answer.status >= 500, "{answer:?}");
    until_reason(tenant, &format!("functions/{function}"), "OutOfMemory").await
}

fn share_in(message: &str) -> u64 {
    let number = message.split_once("share of ").and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
    number.unwrap_or_else(|| panic!("no share in {message}"))
}

/// Runs the command that a message names.
async fn follow_cure(platform: &Platform, message: &str) {
    platform.cli(message.split('`').nth(1).unwrap().strip_prefix("meitner ").unwrap()).await.ok();
}

/// The folder of an instance's cpu controller, from its `/proc/self/cgroup`.
fn cpu_folder(memberships: &str) -> PathBuf {
    let lines = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let (controllers, path) =
        lines.min_by_key(|(names, _)| (!names.split(',').any(|it| it == "cpu"), names.len())).unwrap();
    format!("/sys/fs/cgroup/{controllers}{path}").into()
}

/// In millicores.
fn cpu_limit(folder: &std::path::Path) -> Option<u64> {
    let text =
        ["cpu.max", "cpu.cfs_quota_us"].iter().find_map(|file| fs::read_to_string(folder.join(file)).ok());
    text.unwrap().split_whitespace().next()?.parse::<u64>().ok().map(|micros| micros / 100)
}

#[tokio::test]
async fn an_instance_that_passes_half_of_the_memory_that_others_leave_ends_alone() {
    let Some((platform, _cgroup)) = &small_server(setup!()).await else { return };
    let (shop, other) = (python_tenant(platform, "shop").await, python_tenant(platform, "other").await);
    for tenant in [&shop, &other] {
        tenant.function("counter", "python", COUNTER, "").await;
        assert_eq!(tenant.call("/counter").await.ok(), "1");
    }
    shop.function("greedy", "python", &holder(280), "").await;
    other.function("modest", "python", &holder(130), "").await;

    let message = dies(&shop, "greedy").await;
    assert!((200..=256).contains(&share_in(&message)), "{message}");
    let log = shop.cli("fn logs --name greedy").await.ok();
    assert!(log.contains("ran out of memory at the tenant's share") && log.contains("--max-memory"), "{log}");

    follow_cure(platform, &message).await;
    shop.until_answers_after("/greedy", &[503], "held").await;
    eventually("the use to be counted", async || {
        check(used(&shop, "max-memory").await, |it| *it > 280 << 20)
    })
    .await;
    // What would have fitted before is now over half of what is left.
    let message = dies(&other, "modest").await;
    assert!(share_in(&message) < 116, "{message}");
    for tenant in [&shop, &other] {
        assert_eq!(tenant.call("/counter").await.ok(), "2");
    }
}

#[tokio::test]
async fn a_tenant_gets_half_of_the_processes_that_others_leave() {
    let Some((platform, _cgroup)) = &small_server(setup!()).await else { return };
    let mut tenants = Vec::new();
    for (prefix, expected) in [("first", 130..=150), ("second", 55..=80)] {
        let tenant = python_tenant(platform, prefix).await;
        tenant.function("threads", "python", THREADS, "").await;
        let count: u64 = tenant.call("/threads").await.ok().parse().unwrap();
        assert!(expected.contains(&count), "the {prefix} has {count}");
        tenants.push(tenant);
    }
    tenants[0].declare_function("more", "python", COUNTER, json!({})).await;
    let refused = tenants[0].first_answer("/more").await;
    assert_eq!(refused.status, 429, "{refused:?}");
    let message = until_reason(&tenants[0], "functions/more", "OverLimit").await;
    assert!(message.contains("processes and threads"), "{message}");
}

#[tokio::test]
async fn a_functions_own_limits_win_over_the_environments_also_from_the_pool() {
    let Some((platform, _cgroup)) = &small_server(setup!()).await else { return };
    let shop = platform.tenant("shop").await;
    shop.environment("python", 1).await;
    shop.cli("env update --name python --maxmemory 64 --maxcpu 900").await.ok();
    shop.function("large", "python", &holder(100), "--maxmemory 90").await;
    until_reason(&shop, "functions/large", "AllFieldsHonored").await;
    let message = dies(&shop, "large").await;
    assert!(message.contains("its limit of 90 MiB") && message.contains("fn update"), "{message}");
    follow_cure(platform, &message).await;
    assert_eq!(shop.call("/large").await.ok(), "held");

    let pods = shop.cli("fn pods --name large").await.ok();
    let top = shop.cli("top").await.ok();
    for (table, heading) in [(pods, "CPU_TIME"), (top, "CPU")] {
        let sizes: Vec<u64> =
            table.split_whitespace().filter_map(|it| it.strip_suffix("Mi")?.parse().ok()).collect();
        assert!(table.contains(heading) && sizes.iter().any(|it| (100..150).contains(it)), "{table}");
    }
    shop.cli("fn delete --name large").await.ok();

    shop.function("where", "python", CGROUPS, "").await;
    let first = cpu_folder(&shop.call("/where").await.ok());
    assert_eq!(cpu_limit(&first), Some(900));
    shop.cli("fn update --name where --maxcpu 950").await.ok();
    let second = cpu_folder(&shop.call("/where").await.ok());
    assert!(second != first && cpu_limit(&second) == Some(950), "{second:?}");
}

#[tokio::test]
async fn a_tenants_limits_apply_to_what_runs_and_zero_allows_no_start() {
    let Some((platform, _cgroup)) = &small_server(setup!()).await else { return };
    let shop = python_tenant(platform, "shop").await;
    shop.function("where", "python", CGROUPS, "--maxcpu 950").await;
    let instance = cpu_folder(&shop.call("/where").await.ok());
    let tenant = instance.parent().unwrap();
    assert_eq!(cpu_limit(tenant), None);
    for (flag, limit) in [("500m", Some(500)), ("1m", Some(10)), ("default", None)] {
        shop.cli(&format!("tenant set --max-cpu {flag}")).await.ok();
        eventually("the CPU limit", async || check(cpu_limit(tenant), |it| *it == limit)).await;
    }
    assert_eq!(cpu_limit(&instance), Some(950));

    shop.function("large", "python", &holder(120), "").await;
    shop.call("/large").await.ok();
    shop.cli("tenant set --max-memory 100Mi").await.ok();
    let message = until_reason(&shop, "functions/large", "OutOfMemory").await;
    assert!(message.contains("meitner/max-memory is 100Mi"), "{message}");
    assert_eq!(cpu_folder(&shop.call("/where").await.ok()), instance);
    let shown = shop.cli("tenant status").await.ok();
    assert!(shown.lines().any(|line| line.starts_with("max-memory") && line.contains("100Mi")), "{shown}");

    for (name, limit) in [("a", "--max-memory 0"), ("b", "--max-cpu 0")] {
        shop.cli(&format!("tenant set {limit}")).await.ok();
        shop.declare_function(name, "python", COUNTER, json!({})).await;
        assert_eq!(shop.first_answer(&format!("/{name}")).await.status, 429);
        follow_cure(platform, &until_reason(&shop, &format!("functions/{name}"), "OverLimit").await).await;
        shop.until_answers_after(&format!("/{name}"), &[429], "1").await;
    }
}

#[tokio::test]
async fn a_tenants_cgroup_goes_with_it_and_a_killed_servers_are_cleared() {
    let Some((platform, _cgroup)) = &mut small_server(setup!()).await else { return };
    let mut groups = Vec::new();
    for prefix in ["leaves", "stays"] {
        let tenant = platform.tenant(prefix).await;
        tenant.environment("binary", 0).await;
        tenant.function("where", "binary", "#!/bin/sh\ncat /proc/self/cgroup\n", "").await;
        let group = cpu_folder(&tenant.call("/where").await.ok()).parent().unwrap().to_owned();
        let weight =
            ["cpu.weight", "cpu.shares"].iter().find_map(|it| fs::read_to_string(group.join(it)).ok());
        groups.push((tenant.name.clone(), group, weight.unwrap()));
    }
    let [(name, leaves, weight), (_, stays, other_weight)] = &groups[..] else { unreachable!() };
    assert_eq!((leaves.parent(), weight), (stays.parent(), other_weight));
    platform.existing(name).cli("tenant disable").await.ok();
    eventually("the tenant's cgroup to go", async || check(leaves.exists(), |exists| !exists)).await;

    let (all, below) = (stays.parent().unwrap(), platform.server().descendants());
    platform.server().kill();
    let runs = |pid: &u32| fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty());
    eventually("its processes to end", async || check(below.iter().any(runs), |any| !any)).await;
    platform.restart().await;
    eventually("the stale cgroups to go", async || check(all.exists(), |exists| !exists)).await;
}

/// A transient service with systemd's defaults, stopped when dropped.
struct Service<'a>(&'a Setup, String);

impl Service<'_> {
    fn run(&self, program: &str, args: &[&str]) -> String {
        let mut command = self.0.command(program);
        command.envs(std::env::var_os("XDG_RUNTIME_DIR").map(|it| ("XDG_RUNTIME_DIR", it)));
        let manager = if rustix::process::geteuid().is_root() { "--system" } else { "--user" };
        String::from_utf8(command.arg(manager).args(args).output().unwrap().stdout).unwrap()
    }

    fn property(&self, name: &str) -> String {
        self.run("systemctl", &["show", "--value", "-p", name, &self.1]).trim().to_owned()
    }

    async fn until_logged(&self, text: &str) {
        let log = || self.run("journalctl", &["--output=cat", "--unit", &self.1]);
        eventually(&format!("{text:?} in the unit's log"), async || check(log(), |it| it.contains(text)))
            .await;
    }
}

impl Drop for Service<'_> {
    fn drop(&mut self) {
        self.run("systemctl", &["stop", &self.1]);
    }
}

#[tokio::test]
async fn a_death_by_memory_does_not_stop_a_plain_service_and_systemctl_still_does() {
    if !has_systemd() {
        return eprintln!("skipped: needs systemd, as `cargo xtask test --vm` has");
    }
    let setup = setup!();
    let (service, serve) =
        (Service(&setup, format!("test-{:08x}.service", fastrand::u32(..))), setup.serve_command());
    let (home, memory) = (format!("HOME={}", setup.home().display()), format!("MemoryMax={}", BUDGET.0));
    let mut start = vec!["--collect", "--unit", &service.1, "--setenv", &home, "--property", &memory];
    start.extend([serve.get_program()].into_iter().chain(serve.get_args()).map(|it| it.to_str().unwrap()));
    service.run("systemd-run", &start);
    service.until_logged(" is ready.").await;
    let pid = service.property("MainPID");

    setup.write("greedy.py", holder(400));
    let cli = async |line: &str| {
        let mut command = setup.command(&setup.binary);
        command.args(line.split(' '));
        meitner_testkit::Output::of(command).await
    };
    cli("tenant enable default").await.ok();
    cli("env create --name python --image python-env --poolsize 0").await.ok();
    cli("fn create --name greedy --env python --code greedy.py").await.ok();
    let said = cli("fn test --name greedy").await.failed();
    // The service's own limit is still the budget.
    assert!(share_in(&said) <= 256, "{said}");
    service.until_logged("an instance ended").await;
    let status: Value = serde_json::from_str(&cli("tenant status default -o json").await.ok()).unwrap();
    assert_eq!(status["phase"], "Active");
    assert_eq!(
        (service.property("ActiveState"), service.property("MainPID")),
        ("active".into(), pid.clone())
    );

    service.run("systemctl", &["stop", &service.1]);
    assert!(!fs::exists(format!("/proc/{pid}")).unwrap());
    service.until_logged("stopping").await;
}

#[tokio::test]
async fn a_lone_tenant_starts_instances_on_all_cores() {
    let (platform, latch) = (setup!().start().await, Latch::new().await);
    let shop = platform.tenant("shop").await;
    let cores = std::thread::available_parallelism().unwrap().get().min(8);
    // Node runs this before it listens, so no start ends.
    let wait = format!(
        "import net from 'net'; await new Promise(() => net.connect({}, '{}').resume())",
        latch.port(),
        Latch::ADDRESS
    );
    let variable =
        json!({"name": "NODE_OPTIONS", "value": format!("--import \"data:text/javascript,{wait}\"")});
    let runtime = json!({"image": "ghcr.io/fission/node-env", "container": {"env": [variable]}});
    shop.create(
        "Environment",
        "node",
        json!({"spec": {"version": 3, "poolsize": cores, "runtime": runtime}}),
    )
    .await;
    let mut starting = Vec::new();
    while starting.len() < cores {
        starting.push(latch.reached().await);
    }
    assert!(starting.iter().all(|start| start.try_read(&mut [0]).is_err()), "one has ended");
}

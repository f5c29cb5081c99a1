//! Python instances after a tenant's first are forked from a zygote.

use std::{os::unix::fs::MetadataExt, process::Command};

use meitner_backend::Instance;
use meitner_processes::SandboxMode;
use rustix::process::{Signal, geteuid, kill_process};
use serde_json::{Value, json};

use crate::{
    fixture::{Fixture, TIMEOUT, call, call_json, loaded, until, warm},
    lifetime::descendants,
};

/// All that a process can see of how it is confined.
const CONFINEMENT: &str = r#"
import os, platform, random, sys
from pathlib import Path

def writable(path):
    try:
        os.close(os.open(path, os.O_WRONLY))
        return True
    except OSError:
        return False

def main():
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    kept = ("Uid", "Gid", "Groups", "Umask", "NoNewPrivs", "Seccomp", "CapInh", "CapPrm", "CapEff", "CapAmb", "Sig")
    links = {fd: os.readlink(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{fd}")}
    cgroups = Path("/proc/self/cgroup").read_text()
    with open("/dev/stdout", "w") as output:
        output.write("to the log\n")
    return {
        "forked": os.getppid() == 0,
        "own": [random.random(), os.uname().nodename, *(os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "mnt", "ipc", "uts", "user"))],
        "hash": hash("tenant"),
        "same": {
            "status": {key: value for key, value in status.items() if key.startswith(kept) and key != "SigQ"},
            "limits": Path("/proc/self/limits").read_text(),
            "variables": dict(os.environ),
            "descriptors": sorted(link.split(":")[0] for link in links.values()),
            "cgroups": cgroups.count(os.uname().nodename.rpartition("-")[2]),
            "oom": Path("/proc/self/oom_score_adj").read_text(),
            "landlock": writable("/proc/self/comm"),
            "root": sorted(os.listdir("/")),
            "knows its name": platform.node() == os.uname().nodename,
            "folder": os.getcwd(),
            "arguments": sys.argv,
            "secret": [file.read_text() for file in Path("/secrets").glob("*/db/password")],
        },
    }
"#;

/// Not where the interpreter is the user's own file.
fn python_can_fork() -> bool {
    let asked = Command::new("python3").args(["-c", "import sys; print(sys.executable)"]).output().unwrap();
    let program = std::fs::metadata(String::from_utf8(asked.stdout).unwrap().trim()).unwrap();
    (geteuid().is_root() || program.uid() != geteuid().as_raw()) && program.mode() & 0o022 == 0
}

fn with_variable(name: &str, value: &str) -> Value {
    json!({
        "runtime": {"image": "python-env", "container": {"env": [{"name": name, "value": value}]}},
        "resources": {"limits": {"memory": "200Mi"}},
    })
}

/// The load's connection may still be open at the first call. A leaked socket stays, and times out.
async fn confinement_at_rest(instance: &dyn Instance) -> Value {
    let poll = async {
        loop {
            let seen = call_json(instance).await;
            let descriptors = seen["same"]["descriptors"].as_array().unwrap();
            // The listener, and this call.
            if descriptors.iter().filter(|kind| *kind == "socket").count() == 2 {
                return seen;
            }
        }
    };
    tokio::time::timeout(TIMEOUT, poll).await.expect("the instance keeps a further socket")
}

pub async fn a_fork_is_confined_like_a_started_instance_and_shares_nothing_with_other_tenants() {
    let fixture = Fixture::new(SandboxMode::TrustTenants).await;
    let (mut instances, mut seen) = (Vec::new(), Vec::new());
    for (namespace, count) in [("shop", 3), ("other", 2)] {
        let tenant = fixture.processes.functions_of(namespace);
        for _ in 0..count {
            let instance =
                loaded(&*tenant, with_variable("COLOUR", "green"), fixture.file(CONFINEMENT)).await;
            seen.push(confinement_at_rest(&*instance).await);
            instances.push(instance);
        }
    }
    let [started, fork, sibling, _, stranger] = &seen[..] else { unreachable!() };
    let forks = python_can_fork();
    assert_eq!(
        seen.iter().map(|it| it["forked"] == true).collect::<Vec<_>>(),
        [false, forks, forks, false, forks]
    );
    assert_eq!(fork["same"], started["same"]);
    assert_eq!(fork["same"]["variables"]["COLOUR"], "green");
    for (one, other) in fork["own"].as_array().unwrap().iter().zip(sibling["own"].as_array().unwrap()) {
        assert_ne!(one, other);
    }
    assert_ne!(fork["hash"], stranger["hash"]);
    drop(instances);
    fixture.until_nothing_is_left().await;
}

pub async fn variables_that_python_reads_at_its_start_still_apply() {
    const CODE: &str = "import sys\ndef main(): return str(sys.flags.optimize)";
    let fixture = Fixture::new(SandboxMode::TrustTenants).await;
    let tenant = fixture.processes.functions_of("shop");
    let _first = warm(&*tenant, json!({})).await.unwrap();
    let second = loaded(&*tenant, with_variable("PYTHONOPTIMIZE", "2"), fixture.file(CODE)).await;
    assert_eq!(call(&*second).await, "2");
}

pub async fn process_pools_work_in_started_and_forked_instances() {
    const CODE: &str = "import multiprocessing, os
from concurrent.futures import ProcessPoolExecutor
def square(number): return number * number
def run(method):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return pool.submit(square, 3).result()
def main(): return [os.getppid() == 0, *map(run, ('fork', 'spawn', 'forkserver'))]";
    let fixture = Fixture::new(SandboxMode::TrustTenants).await;
    let tenant = fixture.processes.functions_of("pools");
    let started = loaded(&*tenant, json!({}), fixture.file(CODE)).await;
    assert_eq!(call_json(&*started).await, json!([false, 9, 9, 9]));
    let fork = loaded(&*tenant, json!({}), fixture.file(CODE)).await;
    assert_eq!(call_json(&*fork).await, json!([python_can_fork(), 9, 9, 9]));
}

pub async fn a_fork_says_how_it_ended_and_a_lost_zygote_is_replaced() {
    const EXIT: &str = "import os\ndef main():\n  print('last words')\n  os._exit(7)";
    const IS_FORKED: &str = "import os\ndef main(): return str(os.getppid() == 0).lower()";
    let fixture = Fixture::new(SandboxMode::TrustTenants).await;
    let tenant = fixture.processes.functions_of("orphans");
    let _first = warm(&*tenant, json!({})).await.unwrap();
    let exiting = loaded(&*tenant, json!({}), fixture.file(EXIT)).await;
    assert_eq!(call(&*exiting).await, "");
    let cause = exiting.ended().await.message;
    assert!(cause.contains("exited with code 7") && cause.contains("last words"), "{cause}");

    let before = loaded(&*tenant, json!({}), fixture.file(IS_FORKED)).await;
    let works_in_our_folder = |pid: &u32| {
        let command = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let folder = std::fs::read_link(format!("/proc/{pid}/cwd")).unwrap_or_default();
        command.ends_with(b"--zygote\0") && folder.starts_with(&fixture.data)
    };
    let outside: Vec<_> = descendants(std::process::id()).into_iter().filter(works_in_our_folder).collect();
    assert_eq!(outside.is_empty(), !python_can_fork());
    for pid in &outside {
        let _ = kill_process(rustix::process::Pid::from_raw(*pid as i32).unwrap(), Signal::KILL);
    }
    if python_can_fork() {
        before.ended().await;
        until(|| fixture.processes.running() == 1).await;
    }
    let after = loaded(&*tenant, json!({}), fixture.file(IS_FORKED)).await;
    assert_eq!(call(&*after).await, python_can_fork().to_string());
    tenant.stop_all().await.unwrap();
    assert_eq!(fixture.processes.running(), 0);
}

//! When processes end.

use std::{
    fs,
    io::{BufRead, BufReader, Read},
    path::Path,
    process::{Command, Stdio},
};

use meitner_backend::Backend;
use meitner_processes::{SandboxMode, Settings};
use serde_json::json;

use crate::fixture::{Fixture, call, file_in, find, loaded, start, until, warm};

pub const SERVER_COMMAND: &str = "__test-server";

/// Leaves an orphan in a session of its own.
const DAEMONIZE: &str = r#"
import subprocess
subprocess.run(["sh", "-c", "sleep 600 &"], start_new_session=True, check=True)
def main(): return "alive"
"#;

pub async fn stopping_a_tenant_spares_its_neighbour() {
    let fixture = Fixture::new(SandboxMode::TrustTenants).await;
    let (shop, shop2) = (fixture.processes.functions_of("shop"), fixture.processes.functions_of("shop2"));
    let ours = loaded(&*shop, json!({}), fixture.file(DAEMONIZE)).await;
    let theirs = loaded(&*shop2, json!({}), fixture.file(DAEMONIZE)).await;
    shop.stop_all().await.unwrap();
    assert_eq!(fixture.processes.running(), 1);
    assert!(ours.ended().await.message.contains("was stopped"));
    fixture.processes.remove_all("shop").await.unwrap();
    assert_eq!(call(&*theirs).await, "alive");
    fixture.processes.remove_all("shop2").await.unwrap();
    assert_eq!(fixture.processes.running(), 0);

    // Dropped as soon as there is a process, and dropped when warm.
    tokio::select! {
        _ = warm(&*shop, json!({})) => {}
        () = until(|| fixture.processes.running() == 1) => {}
    }
    drop(warm(&*shop, json!({})).await.unwrap());
    drop((shop, shop2, ours, theirs));
    fixture.until_nothing_is_left().await;
}

/// Runs two instances until it is killed, or the test that started it is.
pub async fn serve(folder: &str, mode: &str) {
    let folder = Path::new(folder);
    let processes = start(Settings {
        sandbox: if mode == "off" { SandboxMode::Off } else { SandboxMode::TrustTenants },
        ..Settings::new(folder)
    })
    .await
    .unwrap();
    let (tenant, code) = (processes.functions_of("shop"), file_in(folder, DAEMONIZE.as_bytes()));
    let _started = loaded(&*tenant, json!({}), code.clone()).await;
    let _forked = loaded(&*tenant, json!({}), code).await;
    println!("loaded");
    let _ = std::io::stdin().read(&mut [0]);
    std::process::exit(1);
}

pub async fn killing_the_server_leaves_nothing() {
    for mode in ["required", "off"] {
        let folder = tempfile::tempdir().unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.arg(SERVER_COMMAND).arg(folder.path()).arg(mode).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut server = command.spawn().unwrap();
        let said = BufReader::new(server.stdout.take().unwrap()).lines().next();
        let tree = descendants(server.id());
        server.kill().unwrap();
        server.wait().unwrap();
        assert_eq!(said.unwrap().unwrap(), "loaded");
        assert!(tree.len() >= 8, "twice supervisor, init, server and orphan: {tree:?}");
        until(|| tree.iter().all(|pid| living_parent(*pid).is_none())).await;
        assert_eq!(find(folder.path(), "password").len(), 0);
    }
}

/// The parent of a process that is neither gone nor a zombie.
fn living_parent(pid: u32) -> Option<u32> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|state| *state != "Z")?;
    fields.next()?.parse().ok()
}

pub fn descendants(ancestor: u32) -> Vec<u32> {
    let all =
        fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let line = |pid| std::iter::successors(living_parent(pid), |parent| living_parent(*parent));
    all.filter(|pid| line(*pid).any(|parent| parent == ancestor)).collect()
}

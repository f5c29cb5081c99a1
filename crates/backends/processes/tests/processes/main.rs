//! Tests with real processes. They run side by side, unless `--test-threads=N` limits that.
//! An argument picks tests by a part of their name.
#![allow(clippy::unwrap_used)]

mod builds;
mod fixture;
mod forks;
mod instances;
mod isolation;
mod lifetime;
mod network;

use std::{
    env, fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    process::{Command, ExitCode},
    thread,
};

use meitner_sandbox as sandbox;

const ORDINARY_USER: u32 = 65534;

type Test = (&'static str, fn());

macro_rules! tests {
    ($($test:path),* $(,)?) => {
        &[$((stringify!($test), || block_on($test()))),*]
    };
}

const ANYWHERE: &[Test] = tests![
    instances::a_function_sees_its_files_and_variables_without_a_sandbox,
    instances::failures_name_their_cause,
    instances::with_no_sandbox_to_be_had_the_start_is_refused,
    builds::a_build_runs_without_a_sandbox,
];

const IN_A_SANDBOX: &[Test] = tests![
    instances::a_function_sees_its_files_and_variables,
    instances::code_is_unpacked_once_and_changes_stay_private,
    instances::node_runs_within_a_small_memory_limit,
    forks::a_fork_is_confined_like_a_started_instance_and_shares_nothing_with_other_tenants,
    forks::process_pools_work_in_started_and_forked_instances,
    forks::variables_that_python_reads_at_its_start_still_apply,
    forks::a_fork_says_how_it_ended_and_a_lost_zygote_is_replaced,
    isolation::forbidden_things_fail_only_in_the_sandbox,
    isolation::memory_and_processes_are_limited,
    isolation::a_swapped_socket_is_not_followed,
    isolation::landlock_protects_files_and_processes_without_namespaces,
    network::the_hosts_services_are_refused_unless_granted,
    network::sockets_behave_as_on_the_host,
    network::a_tenants_ports_are_its_own_and_sockets_are_shared,
    lifetime::stopping_a_tenant_spares_its_neighbour,
    lifetime::killing_the_server_leaves_nothing,
    builds::builds_are_confined_and_share_a_cache_within_a_tenant,
    builds::failed_and_abandoned_builds_leave_nothing,
];

const AS_ROOT: &[Test] = tests![network::the_lan_and_dns_are_open_until_the_operator_closes_them];

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match arguments.first().map(String::as_str) {
        Some(sandbox::COMMAND) => return sandbox::run(),
        Some(lifetime::SERVER_COMMAND) => block_on(lifetime::serve(&arguments[1], &arguments[2])),
        _ => {}
    }
    // There they run as an ordinary user anyway, and none may be left out.
    let is_in_vm = env::var_os("MEITNER_TEST_IN_VM").is_some();
    let mut tests = ANYWHERE.to_vec();
    if system_has_namespaces() {
        tests.extend(IN_A_SANDBOX);
        if rustix::process::geteuid().is_root() {
            tests.extend(AS_ROOT);
        }
        if is_in_vm {
            tests.push(("the_system_lacks_nothing", || block_on(the_system_lacks_nothing())));
        } else if rustix::process::geteuid().is_root() {
            tests.push(("all_of_these_as_an_ordinary_user", all_of_these_as_an_ordinary_user));
        }
    } else if is_in_vm || rustix::process::geteuid().is_root() {
        println!(
            "FAILED: `unshare` cannot make namespaces, so the sandbox cannot be tested. In a container, add --privileged."
        );
        return ExitCode::FAILURE;
    } else {
        println!("The sandbox is NOT tested: `unshare` cannot make namespaces on this system.");
    }
    let filter = arguments.iter().find(|argument| !argument.starts_with('-'));
    tests.retain(|(name, _)| filter.is_none_or(|filter| name.contains(filter)));

    let start =
        |(name, test): Test| (name, thread::Builder::new().name(name.to_owned()).spawn(test).unwrap());
    let mut outcome = ExitCode::SUCCESS;
    let at_once = arguments.iter().find_map(|it| it.strip_prefix("--test-threads=")?.parse().ok());
    let batches = tests.chunks(at_once.unwrap_or(usize::MAX).max(1));
    for (name, running) in batches.flat_map(|batch| batch.iter().copied().map(start).collect::<Vec<_>>()) {
        let passed = running.join().is_ok();
        println!("test {name} ... {}", if passed { "ok" } else { "FAILED" });
        if !passed {
            outcome = ExitCode::FAILURE;
        }
    }
    outcome
}

fn block_on(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(3 * fixture::TIMEOUT, test).await.unwrap() });
}

/// Asks another program, so that a fault in our own probe cannot turn the tests off.
fn system_has_namespaces() -> bool {
    let user = if rustix::process::geteuid().is_root() { None } else { Some("--map-root-user") };
    let trial = Command::new("unshare").args(user).args(["--pid", "--fork", "--mount-proc", "true"]).output();
    trial.is_ok_and(|output| output.status.success())
}

async fn the_system_lacks_nothing() {
    let fixture = fixture::Fixture::new(meitner_processes::SandboxMode::TrustTenants).await;
    assert_eq!(fixture.processes.isolation().to_string(), "the sandbox is on");
}

fn all_of_these_as_an_ordinary_user() {
    let folder = tempfile::tempdir_in("/tmp").unwrap();
    fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o755)).unwrap();
    let program = folder.path().join("tests");
    // Were this process to write the copy, a child forked meanwhile would make it "busy".
    assert!(
        Command::new("install").arg(env::current_exe().unwrap()).arg(&program).status().unwrap().success()
    );
    let mut command = Command::new(program);
    command.uid(ORDINARY_USER).gid(ORDINARY_USER).current_dir("/");
    let output = command.env_clear().env("PATH", "/usr/local/bin:/usr/bin:/bin").output().unwrap();
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        println!("as user {ORDINARY_USER}: {line}");
    }
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

//! Finding out at start, by trials, the best sandbox that this system can give.

use std::{fs, io, sync::Arc, time::Duration};

use meitner_sandbox::protocol::{Confinement, Exit, Method, Plan};

use crate::{
    Isolation, blocking,
    cgroups::{ProgramLimits, TenantShare, Tree},
    folders::Scratch,
    machine::Machine,
    process::{Spawn, describe},
};

const TIMEOUT: Duration = Duration::from_secs(60);
/// The settings that can forbid the sandbox: each with the value that does, and one that does not.
const SYSCTLS: [(&str, &str, &str); 5] = [
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("user.max_user_namespaces", "0", "32768"),
    ("user.max_net_namespaces", "0", "32768"),
    ("user.max_mnt_namespaces", "0", "32768"),
];

/// Fails if no method protects files and processes.
pub async fn find_isolation(machine: &Machine) -> io::Result<(Isolation, Option<Tree>)> {
    let (mut chosen, mut failures) = (None, Vec::new());
    for &method in machine.settings.methods {
        match trial(machine, method, None).await {
            Ok(()) => {
                chosen = Some(method);
                break;
            }
            Err(why) => failures.push(why),
        }
    }
    failures.dedup();
    let (why, cure) = (failures.join("; "), cure());
    let Some(method) = chosen else {
        return Err(io::Error::other(format!(
            "this system cannot protect your files and processes from functions ({why}). To allow the sandbox, \
             {cure}. To run functions with all your rights instead, pass --no-sandbox"
        )));
    };
    let mut lacking = Vec::from_iter(match method {
        Method::Namespaces => None,
        Method::HostNetwork => {
            Some(format!("a network of its own ({why}): code reaches all that the host can"))
        }
        Method::Landlock => Some(format!(
            "namespaces ({why}; {cure}): code listens and sends UDP on the host's network, and has no /tmp"
        )),
    });
    let cgroups = match blocking(Tree::create).await? {
        Ok(tree) => trial(machine, method, Some(&tree)).await.map(|()| tree),
        Err(why) => Err(why),
    };
    lacking.extend(match &cgroups {
        Ok(tree) => tree.lack_of_cpu(),
        Err(why) => Some(format!(
            "cgroups ({why}): a tenant can take the others' memory, processes and processor time"
        )),
    });
    Ok((Isolation::Sandboxed { method, lacking }, cgroups.ok()))
}

fn cure() -> String {
    let is_set = |(name, value, _): &(&str, &str, &str)| {
        fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/")))
            .is_ok_and(|it| it.trim() == *value)
    };
    // The first three bind only ordinary users.
    let binding = &SYSCTLS[if rustix::process::geteuid().is_root() { 3 } else { 0 }..];
    match binding.iter().copied().find(is_set) {
        Some((name, _, value)) => format!("run `sudo sysctl {name}={value}`"),
        None => "use Linux 5.14 or later, and in a container `docker run --privileged`".to_owned(),
    }
}

/// Runs an empty script in a real sandbox.
async fn trial(machine: &Machine, method: Method, cgroups: Option<&Tree>) -> Result<(), String> {
    let folder = Arc::new(Scratch::within(&machine.run));
    let (tenant, memory_bytes) = (Arc::new(TenantShare::without_limits("probe")), Some(64 << 20));
    let limits = ProgramLimits { memory_bytes, millicores: Some(1000), processes: 16 };
    let cgroup = cgroups.map(|tree| tenant.admit(tree, &folder.id, limits)).transpose();
    let cgroup = cgroup.map_err(|problem| problem.cause())?;
    let plan = Plan {
        name: "probe".to_owned(),
        folder: folder.path.clone(),
        program: "/bin/sh".into(),
        arguments: vec!["-c".to_owned(), ":".to_owned()],
        working_folder: "/".into(),
        supervisor_cgroups: cgroup.iter().flat_map(|it| it.tenant.supervisor_join_files()).collect(),
        confinement: Some(Confinement { memory_bytes, ..machine.confinement(method, cgroup.as_deref()) }),
        ..Plan::default()
    };
    let job = Spawn { plan, folder, cgroup, access: None, owner: 0, output: Arc::new(|_| ()) };
    let process = machine.supervisors.spawn(job);
    let ending = tokio::time::timeout(TIMEOUT, process.ended()).await;
    match ending.map_err(|_| format!("a trial did not end within {TIMEOUT:?}"))?.exit {
        Exit::Exited(0) => Ok(()),
        Exit::NotStarted(why) => Err(why),
        other => Err(format!("a trial {}", describe(&other, None))),
    }
}

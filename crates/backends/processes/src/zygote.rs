//! A tenant's Python instances. The first is started; the others are forked from a zygote that has
//! loaded Python and Flask once. The zygote serves one tenant, and lives as long as its instances do.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::{Arc, Weak},
    time::Duration,
};

use meitner_env_servers::{Launch, SOCKET_VARIABLE, ZYGOTE_FLAG};
use meitner_sandbox::protocol::{Method, Plan};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::{
    cgroups::TenantGroup,
    folders::Scratch,
    functions::TenantState,
    process::{Process, Spawn},
};

const SOCKET: &str = "socket";
const START_TIMEOUT: Duration = Duration::from_secs(20);
/// Python, the C library or Flask read such variables as they load, which a fork is too late for.
const READ_AT_START: [&str; 12] = [
    "PYTHON",
    "LD_",
    "GLIBC_",
    "MALLOC_",
    "LANG",
    "LC_",
    "LOCPATH",
    "TZ",
    "OPENSSL_",
    "FLASK_",
    "WERKZEUG_",
    "MEITNER_",
];

/// Shared by a tenant's Python instances. Empty until the second one starts.
#[derive(Default)]
pub struct ZygoteSlot {
    zygote: Mutex<Option<Arc<Zygote>>>,
}

struct Zygote {
    process: Process,
    folder: Arc<Scratch>,
}

/// Whether a fork would be the same as a start, and as well confined.
pub fn can_fork<'a>(
    tenant: &TenantState,
    launch: &Launch,
    mut variables: impl Iterator<Item = &'a str>,
) -> bool {
    let user = tenant.machine.user().unwrap_or_else(|| rustix::process::geteuid().as_raw());
    // A fork's /proc/self/exe leads to the host's own file, not to the sandbox's read-only view of it.
    let is_out_of_reach =
        fs::metadata(&launch.program).is_ok_and(|file| file.uid() != user && file.mode() & 0o022 == 0);
    tenant.machine.isolation.method().is_some_and(Method::has_own_root)
        && is_out_of_reach
        && !variables.any(|name| READ_AT_START.iter().any(|start| name.starts_with(start)))
}

impl ZygoteSlot {
    /// Adds an instance, which must hold the slot. Also returns the socket of the zygote to fork it.
    pub async fn join(
        tenant: &TenantState,
        launch: &Launch,
        cgroup: Option<&Arc<TenantGroup>>,
    ) -> (Arc<Self>, Option<PathBuf>) {
        let slot = {
            let mut known = tenant.zygote.lock();
            let Some(slot) = Weak::upgrade(&known) else {
                let slot = Arc::default();
                *known = Arc::downgrade(&slot);
                return (slot, None);
            };
            slot
        };
        let zygote = slot.zygote(tenant, launch, cgroup);
        let status = timeout(START_TIMEOUT, zygote.process.until(|status| status.listening)).await;
        let listens = status.is_ok_and(|status| status.exit.is_none());
        (slot, listens.then(|| zygote.folder.path.join(SOCKET)))
    }

    /// One that never came up is not tried again: this Python cannot be a zygote.
    fn zygote(
        &self,
        tenant: &TenantState,
        launch: &Launch,
        cgroup: Option<&Arc<TenantGroup>>,
    ) -> Arc<Zygote> {
        let mut zygote = self.zygote.lock();
        zygote.take_if(|zygote| {
            let status = zygote.process.status();
            status.listening && status.exit.is_some()
        });
        Arc::clone(zygote.get_or_insert_with(|| Arc::new(Zygote::start(tenant, launch, cgroup.cloned()))))
    }
}

impl Zygote {
    /// It runs outside the sandbox, so it is given nothing that the tenant wrote.
    fn start(tenant: &TenantState, launch: &Launch, cgroup: Option<Arc<TenantGroup>>) -> Self {
        let folder = Arc::new(Scratch::within(&tenant.machine.run));
        let arguments = launch.args.iter().map(|argument| argument.to_string_lossy().into_owned());
        // Without a home, Python would look the server's user up, and forks would inherit what that read.
        let own = [(SOCKET_VARIABLE, SOCKET), ("HOME", "/nonexistent")]
            .map(|(name, value)| (name.into(), value.into()));
        let plan = Plan {
            name: "python-zygote".to_owned(),
            namespace: tenant.namespace.clone(),
            folder: folder.path.clone(),
            program: launch.program.clone(),
            arguments: arguments.chain([ZYGOTE_FLAG.to_owned()]).collect(),
            variables: launch.env.iter().cloned().chain(own).collect(),
            working_folder: folder.path.clone(),
            supervisor_cgroups: cgroup.iter().flat_map(|it| it.supervisor_join_files()).collect(),
            ..Plan::default()
        };
        let namespace = tenant.namespace.clone();
        // The output's reader lasts as long as the processes do.
        let output = Arc::new(move |line: &str| {
            let _held = &cgroup;
            tracing::warn!(tenant = namespace, line, "output of the Python zygote");
        });
        let job =
            Spawn { plan, folder: folder.clone(), cgroup: None, access: None, owner: tenant.owner, output };
        Self { process: tenant.machine.supervisors.spawn(job), folder }
    }
}

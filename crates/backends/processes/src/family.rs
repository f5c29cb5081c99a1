//! A tenant's Python instances. The first is started; the others are forked from a parent that has
//! loaded Python and Flask once. The parent serves one tenant, and lives as long as its instances do.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::{Arc, Weak},
    time::Duration,
};

use meitner_env_servers::{Launch, PARENT_FLAG, SOCKET_VARIABLE};
use meitner_sandbox::protocol::Plan;
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::{
    folders::Scratch,
    functions::Shared,
    process::{Job, Process},
};

const SOCKET: &str = "socket";
const START_DEADLINE: Duration = Duration::from_secs(20);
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

#[derive(Default)]
pub struct Family {
    parent: Mutex<Option<Arc<Parent>>>,
}

struct Parent {
    process: Process,
    folder: Arc<Scratch>,
}

/// Whether a fork would be the same as a start, and as well confined.
pub fn can_fork<'a>(tenant: &Shared, launch: &Launch, mut variables: impl Iterator<Item = &'a str>) -> bool {
    let user = tenant.machine.user().unwrap_or_else(|| rustix::process::geteuid().as_raw());
    // A fork's /proc/self/exe leads to the host's own file, not to the sandbox's read-only view of it.
    let is_out_of_reach =
        fs::metadata(&launch.program).is_ok_and(|file| file.uid() != user && file.mode() & 0o022 == 0);
    tenant.machine.isolation.is_sandboxed()
        && is_out_of_reach
        && !variables.any(|name| READ_AT_START.iter().any(|start| name.starts_with(start)))
}

impl Family {
    /// Adds an instance, which must keep the family. Also gives the socket of the parent to fork it.
    pub async fn join(tenant: &Shared, launch: &Launch) -> (Arc<Self>, Option<PathBuf>) {
        let family = {
            let mut known = tenant.family.lock();
            let Some(family) = Weak::upgrade(&known) else {
                let family = Arc::default();
                *known = Arc::downgrade(&family);
                return (family, None);
            };
            family
        };
        let parent = family.parent(tenant, launch);
        let status = timeout(START_DEADLINE, parent.process.until(|status| status.listening)).await;
        let listens = status.is_ok_and(|status| status.ending.is_none());
        (family, listens.then(|| parent.folder.path.join(SOCKET)))
    }

    /// One that never came up is not tried again: this Python cannot be a parent.
    fn parent(&self, tenant: &Shared, launch: &Launch) -> Arc<Parent> {
        let mut parent = self.parent.lock();
        parent.take_if(|parent| {
            let status = parent.process.status();
            status.listening && status.ending.is_some()
        });
        Arc::clone(parent.get_or_insert_with(|| Arc::new(Parent::start(tenant, launch))))
    }
}

impl Parent {
    /// It runs outside the sandbox, so it is given nothing that the tenant wrote.
    fn start(tenant: &Shared, launch: &Launch) -> Self {
        let folder = Arc::new(Scratch::within(&tenant.machine.run));
        let arguments = launch.args.iter().map(|argument| argument.to_string_lossy().into_owned());
        // Without a home, Python would look the server's user up, and forks would inherit what that read.
        let own = [(SOCKET_VARIABLE, SOCKET), ("HOME", "/nonexistent")]
            .map(|(name, value)| (name.into(), value.into()));
        let plan = Plan {
            name: "python-parent".to_owned(),
            namespace: tenant.namespace.clone(),
            folder: folder.path.clone(),
            program: launch.program.clone(),
            arguments: arguments.chain([PARENT_FLAG.to_owned()]).collect(),
            variables: launch.env.iter().cloned().chain(own).collect(),
            working_folder: folder.path.clone(),
            ..Plan::default()
        };
        let namespace = tenant.namespace.clone();
        let output = Arc::new(move |line: &str| {
            tracing::warn!(tenant = namespace, line, "the parent of Python instances complains");
        });
        let job = Job { plan, folder: folder.clone(), owner: tenant.owner, output };
        Self { process: tenant.machine.supervisors.spawn(job), folder }
    }
}

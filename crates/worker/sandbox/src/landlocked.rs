//! Running where no namespaces can be made. Landlock guards the files, and the filter and the broker guard
//! what Landlock does not. As with no sandbox, the instance's folder stands in for the root.

use std::{
    fs, io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, RulesetError, path_beneath_rules,
};
use meitner_packaging::place::USERFUNC;
use rustix::process::Pid;

use crate::{
    Context, Isolator,
    cgroup::{self, Cgroup},
    filesystem::{DEVICES, SYSTEM},
    protocol::{Confinement, Placement, Plan},
    restrict,
    unconfined::Unconfined,
};

/// The first that judges `truncate`.
const NEEDED: ABI = ABI::V3;
/// What a sandbox with its own root makes anew. Landlock keeps other processes' private entries shut.
const ALSO_READABLE: [&str; 5] = [
    "/proc",
    "/etc/hosts",
    "/etc/passwd",
    "/etc/group",
    // A rule is for one file, and systemd replaces the one that `resolv.conf` leads to.
    "/run/systemd/resolve",
];

pub struct Landlocked<'a> {
    plan: &'a Plan,
    confinement: &'a Confinement,
    folder: Unconfined<'a>,
}

impl<'a> Landlocked<'a> {
    pub fn new(plan: &'a Plan, confinement: &'a Confinement) -> io::Result<Self> {
        Ok(Self { plan, confinement, folder: Unconfined::new(plan)? })
    }

    fn rules(&self) -> Result<RulesetCreated, RulesetError> {
        let real = |path: &Path| path.canonicalize().ok();
        let hidden: Vec<_> = self.confinement.hidden.iter().filter_map(|path| real(path)).collect();
        let given = self.confinement.readable.iter().chain([&self.plan.folder]).map(PathBuf::as_path);
        let (mut readable, mut listable) = (Vec::new(), Vec::new());
        let mut waiting: Vec<_> =
            SYSTEM.split(' ').chain(ALSO_READABLE).map(Path::new).chain(given).filter_map(real).collect();
        waiting.extend(system_descriptions());
        // Landlock can only allow, so a folder that holds something hidden is allowed entry by entry.
        while let Some(path) = waiting.pop() {
            if !hidden.iter().any(|secret| secret.starts_with(&path)) {
                readable.push(path);
            } else if !hidden.contains(&path) {
                let entries = fs::read_dir(&path).into_iter().flatten().flatten();
                waiting.extend(
                    entries.filter(|it| it.file_type().is_ok_and(|it| !it.is_symlink())).map(|it| it.path()),
                );
                listable.push(path);
            }
        }
        let device: BitFlags<_> = AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::Truncate;
        Ruleset::default()
            .set_compatibility(CompatLevel::HardRequirement)
            .handle_access(AccessFs::from_all(NEEDED))?
            .set_compatibility(CompatLevel::BestEffort)
            .create()?
            .add_rules(path_beneath_rules(readable, AccessFs::from_read(NEEDED)))?
            .add_rules(path_beneath_rules(listable, AccessFs::ReadDir))?
            .add_rules(path_beneath_rules(DEVICES, device))?
            .add_rules(path_beneath_rules(writable(self.plan, self.confinement), AccessFs::from_all(NEEDED)))
    }
}

/// Programs such as pip get on without these files, but not with files that they may not read.
fn system_descriptions() -> impl Iterator<Item = PathBuf> {
    let describes =
        |name: &str| name.ends_with("release") || name.ends_with("version") || name.starts_with("python3");
    let entries = fs::read_dir("/etc").into_iter().flatten().flatten();
    entries
        .filter(move |it| it.file_name().to_str().is_some_and(describes))
        .filter_map(|it| it.path().canonicalize().ok())
}

pub fn writable(plan: &Plan, confinement: &Confinement) -> Vec<PathBuf> {
    let given = confinement.writable.iter().map(|(host, _)| host.clone());
    given.chain([USERFUNC, "tmp"].map(|name| plan.folder.join(name))).collect()
}

impl Isolator for Landlocked<'_> {
    fn enter(&mut self, broker: Option<OwnedFd>) -> io::Result<()> {
        self.folder.enter(None)?;
        Cgroup::open_all(&self.confinement.cgroups)?.iter().try_for_each(Cgroup::join)?;
        cgroup::volunteer_for_oom_kill();
        restrict::lower_limits(self.confinement)?;
        let rules = self.rules().map_err(io::Error::other).step("use Landlock, which needs Linux 6.2")?;
        restrict::apply(rules, self.confinement.method, broker).map(drop)
    }

    fn place(&self, placement: &Placement) -> io::Result<()> {
        self.folder.place(placement)
    }

    fn end(&mut self, init: Pid) {
        self.folder.end(init);
    }
}

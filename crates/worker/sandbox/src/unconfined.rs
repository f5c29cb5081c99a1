//! Running without a sandbox: the instance's folder stands in for the root.

use std::{
    fs, io,
    os::{fd::OwnedFd, unix::fs::symlink},
    path::Path,
};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group, waitpid};

use crate::{
    Context, Isolator,
    protocol::{Placement, Plan},
};
use meitner_packaging::place::{CONFIGS, PODINFO, SECRETS, USERFUNC, code_path, place_files, place_podinfo};

pub struct Unconfined<'a> {
    plan: &'a Plan,
}

impl<'a> Unconfined<'a> {
    pub fn new(plan: &'a Plan) -> io::Result<Self> {
        for name in [USERFUNC, SECRETS, CONFIGS, PODINFO, "tmp"] {
            fs::create_dir_all(plan.folder.join(name)).step("make the instance's folders")?;
        }
        place_podinfo(&plan.folder.join(PODINFO), &plan.name, &plan.namespace)?;
        adopt_orphans()?;
        Ok(Self { plan })
    }
}

impl Isolator for Unconfined<'_> {
    fn enter(&mut self, _: Option<OwnedFd>) -> io::Result<()> {
        adopt_orphans()
    }

    fn place(&self, placement: &Placement) -> io::Result<()> {
        let Plan { folder, namespace, code_cache, .. } = self.plan;
        let cache = code_cache.as_ref().ok_or_else(|| io::Error::other("this program takes no code"))?;
        // With no mounts to be had, only a copy keeps one instance's writes from the next.
        // It is made where the program cannot put a link in its way.
        let copy = folder.join("code");
        copy_tree(&cache.join(&placement.code), &copy)
            .and_then(|()| fs::rename(copy, code_path(folder, placement.environment_version)))
            .step("copy the code")?;
        place_files(folder, namespace, &placement.secrets, &placement.config_maps)
    }

    fn end(&mut self, init: Pid) {
        let _ = kill_process(init, Signal::KILL);
        let _ = kill_process_group(init, Signal::KILL);
        let mut children = vec![init];
        // Each one that dies hands its own children to us, also those that left the group.
        while !children.is_empty() {
            for child in children {
                let _ = kill_process(child, Signal::KILL);
                let _ = waitpid(Some(child), WaitOptions::empty());
            }
            children = own_children();
        }
    }
}

fn adopt_orphans() -> io::Result<()> {
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    Ok(())
}

fn own_children() -> Vec<Pid> {
    all_processes().filter(|pid| parent_of(*pid) == Some(rustix::process::getpid())).collect()
}

pub fn all_processes() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

pub fn parent_of(process: Pid) -> Option<Pid> {
    relative_of(process, 1)
}

pub fn group_of(process: Pid) -> Option<Pid> {
    relative_of(process, 2)
}

fn relative_of(process: Pid, field: usize) -> Option<Pid> {
    let stat = fs::read(format!("/proc/{}/stat", process.as_raw_pid())).ok()?;
    // "pid (name) state parent group ...", where the name may hold anything.
    let id: i32 = String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(field)?.parse().ok()?;
    Pid::from_raw(id.max(0))
}

/// Unpacking bounds the depth.
fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    let kind = fs::symlink_metadata(from)?.file_type();
    if kind.is_symlink() {
        return symlink(fs::read_link(from)?, to);
    }
    if !kind.is_dir() {
        return fs::copy(from, to).map(drop);
    }
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let name = entry?.file_name();
        copy_tree(&from.join(&name), &to.join(&name))?;
    }
    Ok(())
}

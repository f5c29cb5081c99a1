//! The sandbox's root: a read-only tmpfs with a few things of the host mounted into it.
//!
//! All that the program may write lies on a second tmpfs, the stage, which also holds the tenant's code
//! cache. It is mounted where `/proc` then covers it, so only the supervisor, whose working folder it is,
//! can reach the whole of it.
#![allow(unsafe_code)]

use std::{
    env,
    ffi::CString,
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::fs::{chown, symlink},
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::CWD,
    mount::{
        FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags, MoveMountFlags,
        OpenTreeFlags, UnmountFlags, fsconfig_create, fsconfig_set_flag, fsconfig_set_string, fsmount,
        fsopen, mount, mount_change, move_mount, open_tree, unmount,
    },
    process::{getegid, geteuid, pivot_root},
};

use crate::{
    Context,
    protocol::{Confinement, Plan},
};
use meitner_packaging::place::{CONFIGS, PODINFO, SECRETS, USERFUNC, place_podinfo};

/// Programs, libraries, and what name resolution and TLS read. The rest of `/etc` may hold credentials.
pub const SYSTEM: &str = "/usr /bin /sbin /lib /lib32 /lib64 /nix/store /etc/alternatives /etc/ld.so.cache \
    /etc/resolv.conf /etc/nsswitch.conf /etc/host.conf /etc/gai.conf /etc/services /etc/protocols \
    /etc/ssl/certs /etc/ssl/cert.pem /etc/ssl/openssl.cnf /etc/ca-certificates /etc/crypto-policies \
    /etc/pki/tls/certs /etc/pki/tls/cert.pem /etc/pki/ca-trust /etc/localtime /etc/os-release /etc/mime.types";
pub const DEVICES: [&str; 5] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];
/// Folders of the stage, each with the place where the program may write to it.
pub const SCRATCH: [(&str, &str); 3] = [(USERFUNC, "/userfunc"), ("tmp", "/tmp"), ("shm", "/dev/shm")];
const DEFAULT_STAGE_BYTES: u64 = 512 << 20;

const WRITABLE: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOSUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);
const READ_ONLY: MountAttrFlags = WRITABLE.union(MountAttrFlags::MOUNT_ATTR_RDONLY);

struct Root(PathBuf);

impl Root {
    fn of(plan: &Plan) -> Self {
        Self(plan.folder.join("root"))
    }

    fn at(&self, inside: impl AsRef<Path>) -> PathBuf {
        let inside = inside.as_ref();
        self.0.join(inside.strip_prefix("/").unwrap_or(inside))
    }
}

/// Called in the supervisor, and leaves the stage as its working folder.
pub fn assemble(plan: &Plan, confinement: &Confinement) -> io::Result<()> {
    let root = Root::of(plan);
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .step("make mounts private")?;
    mount_tmpfs(&root.0, 4 << 20)?;
    // A host folder that holds this one is then shown without it.
    mount_change(&root.0, MountPropagationFlags::UNBINDABLE)?;
    mount_tmpfs(&root.at("proc"), confinement.memory_bytes.unwrap_or(DEFAULT_STAGE_BYTES))?;
    env::set_current_dir(root.at("proc"))?;

    for (name, inside) in SCRATCH {
        make_owned_folder(name, confinement.user)?;
        bind(Path::new(name), &root.at(inside), WRITABLE)?;
    }
    for name in [SECRETS, CONFIGS] {
        fs::create_dir(name)?;
        bind(Path::new(name), &root.at(name), READ_ONLY)?;
    }
    if let Some(cache) = &plan.code_cache {
        bind(cache, Path::new("code"), READ_ONLY)?;
    }
    for device in DEVICES {
        bind(Path::new(device), &root.at(device), MountAttrFlags::MOUNT_ATTR_RDONLY)?;
    }
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), root.at("dev").join(name))?;
    }
    write_etc(&root, plan, confinement).step("write /etc")?;
    for (host, inside) in &confinement.writable {
        bind(host, &root.at(inside), WRITABLE)?;
    }
    show_host(&root, confinement)
}

/// Called in init, the first process of the PID namespace that `/proc` is to show.
pub fn enter(plan: &Plan) -> io::Result<()> {
    let root = Root::of(plan);
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount("proc", root.at("proc"), "proc", flags, c"hidepid=2")
        .step("mount /proc (a container that masks parts of its own /proc forbids this)")?;
    restrict_mount(File::open(&root.0)?, READ_ONLY, false)?;
    env::set_current_dir(&root.0)?;
    pivot_root(".", ".").step("change the root")?;
    unmount(".", UnmountFlags::DETACH).step("let go of the host's root")?;
    env::set_current_dir("/")
}

/// Shows an entry of the code cache at `target`, in a time that does not depend on its size.
pub fn mount_code(entry: &str, target: &Path, user: Option<u32>) -> io::Result<()> {
    let source = Path::new("code").join(entry);
    let mounted = if fs::metadata(&source).step("find the unpacked code")?.is_dir() {
        fs::create_dir(target).step(format_args!("make {}", target.display()))?;
        // Where overlays are not to be had, the code is read-only.
        overlay(&source, user).or_else(|_| detached(&source, READ_ONLY))?
    } else {
        File::create_new(target).step(format_args!("make {}", target.display()))?;
        detached(&source, READ_ONLY)?
    };
    attach(mounted, target)
}

/// A writable view whose changes stay on the stage.
fn overlay(source: &Path, user: Option<u32>) -> io::Result<OwnedFd> {
    make_owned_folder("changes", user)?;
    fs::create_dir("work")?;
    let overlay = fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&overlay, "lowerdir", source)?;
    fsconfig_set_string(&overlay, "upperdir", "changes")?;
    fsconfig_set_string(&overlay, "workdir", "work")?;
    if user.is_none() {
        fsconfig_set_flag(&overlay, "userxattr")?;
    }
    fsconfig_create(&overlay)?;
    Ok(fsmount(&overlay, FsMountFlags::FSMOUNT_CLOEXEC, WRITABLE)?)
}

fn write_etc(root: &Root, plan: &Plan, confinement: &Confinement) -> io::Result<()> {
    fs::create_dir_all(root.at(PODINFO))?;
    place_podinfo(&root.at(PODINFO), &plan.name, &plan.namespace)?;
    let (user, group) = confinement.user.map_or((geteuid().as_raw(), getegid().as_raw()), |id| (id, id));
    fs::write(root.at("etc/passwd"), format!("function:x:{user}:{group}::/tmp:/bin/sh\n"))?;
    fs::write(root.at("etc/group"), format!("function:x:{group}:\n"))?;
    let hosts = fs::read_to_string("/etc/hosts").unwrap_or_else(|_| "127.0.0.1 localhost".to_owned());
    let own_name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    fs::write(root.at("etc/hosts"), format!("{hosts}\n127.0.0.1 {own_name}\n"))
}

/// Mounts the readable paths and covers the hidden ones, outer paths first, so that the innermost rule wins.
fn show_host(root: &Root, confinement: &Confinement) -> io::Result<()> {
    let readable = SYSTEM.split(' ').map(Path::new).chain(confinement.readable.iter().map(PathBuf::as_path));
    let readable: Vec<_> = readable.filter_map(|path| Some((path, path.canonicalize().ok()?))).collect();
    let hidden = confinement.hidden.iter().filter_map(|path| Some((path.canonicalize().ok()?, true)));
    let mut rules: Vec<_> = readable.iter().map(|(_, real)| (real.clone(), false)).chain(hidden).collect();
    rules.sort();

    let mut applied: Vec<(PathBuf, bool)> = Vec::new();
    let is_shown = |applied: &[(PathBuf, bool)], path: &Path| {
        applied.iter().rfind(|(outer, _)| path.starts_with(outer)).is_some_and(|(_, hide)| !hide)
    };
    for (path, hide) in rules {
        match (hide, is_shown(&applied, &path)) {
            (false, false) => bind(&path, &root.at(&path), READ_ONLY)?,
            (true, true) if path.is_dir() => mount_tmpfs(&root.at(&path), 4096)?,
            (true, true) => bind(Path::new("/dev/null"), &root.at(&path), READ_ONLY)?,
            _ => continue,
        }
        applied.push((path, hide));
    }
    // A path that goes through a link on the host, such as /bin, becomes a link here.
    let mut aliases: Vec<_> = readable.iter().filter(|(path, real)| path != real).collect();
    aliases.sort();
    for (path, real) in aliases {
        if !is_shown(&applied, path) {
            let link = root.at(path);
            link.parent().map_or(Ok(()), fs::create_dir_all)?;
            symlink(real, &link).step(format_args!("link {}", path.display()))?;
            applied.push((path.to_path_buf(), false));
        }
    }
    for (path, _) in applied.iter().filter(|(path, hide)| *hide && path.is_dir()) {
        restrict_mount(File::open(root.at(path))?, READ_ONLY, false)?;
    }
    Ok(())
}

fn make_owned_folder(path: &str, user: Option<u32>) -> io::Result<()> {
    fs::create_dir(path)?;
    chown(path, user, user)
}

fn mount_tmpfs(target: &Path, bytes: u64) -> io::Result<()> {
    fs::create_dir_all(target)?;
    let options = CString::new(format!("mode=755,size={bytes},nr_inodes=65536"))?;
    mount("tmpfs", target, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, &*options).step("mount a tmpfs")
}

fn bind(source: &Path, target: &Path, attributes: MountAttrFlags) -> io::Result<()> {
    if source.is_dir() {
        fs::create_dir_all(target)?;
    } else if !target.exists() {
        target.parent().map_or(Ok(()), fs::create_dir_all)?;
        File::create_new(target)?;
    }
    attach(detached(source, attributes)?, target)
}

fn detached(source: &Path, attributes: MountAttrFlags) -> io::Result<OwnedFd> {
    let flags =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    let tree = open_tree(CWD, source, flags).step(format_args!("mount {}", source.display()))?;
    restrict_mount(&tree, attributes, true)?;
    Ok(tree)
}

/// Does not follow a link at `target`.
fn attach(tree: OwnedFd, target: &Path) -> io::Result<()> {
    move_mount(tree, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
        .step(format_args!("mount on {}", target.display()))
}

fn restrict_mount(mount: impl AsFd, attributes: MountAttrFlags, recursive: bool) -> io::Result<()> {
    // The kernel's `struct mount_attr`: set, clear, propagation, user namespace.
    let change: [u64; 4] = [attributes.bits().into(), 0, 0, 0];
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let descriptor = mount.as_fd().as_raw_fd();
    // SAFETY: both pointers are valid for the call, and the size is that of `change`.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            descriptor,
            c"".as_ptr(),
            flags,
            change.as_ptr(),
            size_of_val(&change),
        )
    };
    if result < 0 {
        return Err(io::Error::last_os_error())
            .step("restrict a mount (the sandbox needs Linux 5.14 or later)");
    }
    Ok(())
}

//! Changes of a file's mode and times, which Landlock does not judge. Without a mount namespace they are
//! allowed only in the program's own folders.

use std::{
    ffi::OsStr,
    os::{
        fd::{AsRawFd, OwnedFd, RawFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{
        AtFlags, CWD, FileType, Mode, OFlags, Timespec, Timestamps, UTIME_NOW, chmod, fstat, openat,
        utimensat,
    },
    io::{Errno, Result},
};

use super::{Outcome, call::Call};
use crate::filter::SYS_FCHMODAT2;

pub fn change(call: &Call, writable: &[PathBuf]) -> Result<Outcome> {
    let [first, second, third, ..] = call.arguments;
    let (folder, path, value, flags) = match call.number {
        libc::SYS_fchmod => (call.int(0), 0, second, 0),
        libc::SYS_fchmodat => (call.int(0), second, third, 0),
        SYS_FCHMODAT2 | libc::SYS_utimensat => (call.int(0), second, third, call.int(3)),
        _ => (libc::AT_FDCWD, first, second, 0),
    };
    let text = if path == 0 { Vec::new() } else { read_path(call, path)? };
    let file = if path == 0 || text.is_empty() && flags & libc::AT_EMPTY_PATH != 0 {
        within(call.argument_descriptor(0)?, writable)?
    } else {
        let follow = if flags & libc::AT_SYMLINK_NOFOLLOW == 0 { OFlags::empty() } else { OFlags::NOFOLLOW };
        own_file(call, folder, &text, follow, writable)?
    };
    if call.number == libc::SYS_utimensat {
        utimensat(CWD, link_to(&file), &read_times(call, value)?, AtFlags::empty())?;
    } else if FileType::from_raw_mode(fstat(&file)?.st_mode) == FileType::Symlink {
        return Err(Errno::OPNOTSUPP);
    } else {
        // A set-user-ID file would be the operator's.
        chmod(link_to(&file), Mode::from_raw_mode(value as u32 & 0o1777))?;
    }
    Ok(Outcome::Done)
}

/// What `path` means to the caller, if that lies in `writable`.
pub fn own_file(
    call: &Call,
    folder: RawFd,
    path: &[u8],
    flags: OFlags,
    writable: &[PathBuf],
) -> Result<OwnedFd> {
    let path = Path::new(OsStr::from_bytes(path));
    let path = match path.strip_prefix("/proc/self") {
        Ok(rest) => Path::new("/proc").join(call.thread.as_raw_pid().to_string()).join(rest),
        Err(_) => path.to_owned(),
    };
    let is_relative_to_folder = folder != libc::AT_FDCWD && path.is_relative();
    let folder = if is_relative_to_folder { call.descriptor(folder)? } else { call.working_folder()? };
    within(openat(folder, path, flags | OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?, writable)
}

/// A path that leads to this very file, whatever is renamed meanwhile.
pub fn link_to(file: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// The folders themselves are the server's.
fn within(file: OwnedFd, writable: &[PathBuf]) -> Result<OwnedFd> {
    let place = std::fs::read_link(link_to(&file)).map_err(|_| Errno::ACCESS)?;
    writable
        .iter()
        .any(|folder| place.starts_with(folder) && place != *folder)
        .then_some(file)
        .ok_or(Errno::ACCESS)
}

fn read_path(call: &Call, address: u64) -> Result<Vec<u8>> {
    let mut bytes = call.read_some(address, libc::PATH_MAX as usize)?;
    bytes.truncate(bytes.iter().position(|byte| *byte == 0).ok_or(Errno::NAMETOOLONG)?);
    Ok(bytes)
}

fn read_times(call: &Call, address: u64) -> Result<Timestamps> {
    let mut times = [Timespec { tv_sec: 0, tv_nsec: UTIME_NOW }; 2];
    if address != 0 {
        let bytes = call.read(address, 32)?;
        for (time, [seconds, nanoseconds]) in times.iter_mut().zip(bytes.as_chunks().0.as_chunks().0) {
            *time =
                Timespec { tv_sec: i64::from_ne_bytes(*seconds), tv_nsec: i64::from_ne_bytes(*nanoseconds) };
        }
    }
    Ok(Timestamps { last_access: times[0], last_modification: times[1] })
}

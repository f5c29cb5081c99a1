//! Shares installed libraries, such as Flask, among data folders, to save each test the download.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

pub fn cache(scratch: &Path) -> PathBuf {
    scratch.join("libraries")
}

/// Copies those that `to` lacks. A library's name changes with its content. On failure the server installs its own.
pub fn copy(from: &Path, to: &Path) {
    for entry in fs::read_dir(from).into_iter().flatten().flatten() {
        let target = to.join(entry.file_name());
        if !entry.file_name().to_string_lossy().starts_with("libraries-") || target.exists() {
            continue;
        }
        // Hard links where the two folders share a file system.
        for flags in ["-al", "-a"] {
            let Ok(staging) = fs::create_dir_all(to).and_then(|()| tempfile::tempdir_in(to)) else { return };
            let copy = staging.path().join("copy");
            let done = Command::new("cp").arg(flags).arg(entry.path()).arg(&copy).output();
            if done.is_ok_and(|done| done.status.success()) {
                let _ = fs::rename(copy, &target);
                break;
            }
        }
    }
}

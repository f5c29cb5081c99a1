//! Laying out a build's source.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use crate::{
    enclosing,
    place::place_code,
    unpack::{Limits, UnpackError},
};

const MAX_SCRIPT_BYTES: u64 = 1 << 20;

/// Makes `target` from the archive, ready for the command, with what an enclosing folder holds at its top.
///
/// Returns that folder. The build's result goes back into it, since an entry point may name it.
pub fn place_source(
    archive: &Path,
    target: &Path,
    program: &str,
    arguments: &[String],
    limits: Limits,
) -> Result<PathBuf, UnpackError> {
    place_code(archive, target, false, limits)?;
    if !target.is_dir() {
        return Ok(PathBuf::new());
    }
    let folder = enclosing::of_source(target, program, arguments);
    if !folder.as_os_str().is_empty() {
        let outer = target.with_extension("outer");
        fs::rename(target, &outer)?;
        fs::rename(outer.join(&folder), target)?;
        fs::remove_dir_all(outer)?;
    }
    // Only compared with what the walk finds, so it cannot lead out of the source.
    let program = program.contains('/').then(|| target.join(program));
    let mut waiting = vec![target.to_owned()];
    while let Some(parent) = waiting.pop() {
        for child in fs::read_dir(parent)? {
            let child = child?;
            let (path, kind) = (child.path(), child.file_type()?);
            let is_program = program.as_ref() == Some(&path);
            if kind.is_dir() {
                waiting.push(path);
            } else if kind.is_file() && (is_program || path.extension().is_some_and(|it| it == "sh")) {
                make_runnable(&path, is_program)?;
            }
        }
    }
    Ok(folder)
}

/// Windows records no execute bit, and its editors add a byte order mark and carriage returns.
fn make_runnable(path: &Path, is_program: bool) -> io::Result<()> {
    let metadata = fs::metadata(path)?;
    fs::set_permissions(path, Permissions::from_mode(metadata.permissions().mode() | 0o111))?;
    if metadata.len() > MAX_SCRIPT_BYTES {
        return Ok(());
    }
    let original = fs::read(path)?;
    if original.contains(&0) {
        return Ok(());
    }
    let text = original.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&original);
    let mut lines = text.split_inclusive(|byte| *byte == b'\n').peekable();
    let is_from_windows = lines.peek().is_some_and(|line| line.ends_with(b"\r\n"));
    // A shell runs a script without this line, but the kernel does not.
    let mut script =
        if is_program && !text.starts_with(b"#!") { b"#!/bin/sh\n".to_vec() } else { Vec::new() };
    for line in lines {
        match line.strip_suffix(b"\r\n").filter(|_| is_from_windows) {
            Some(line) => script.extend(line.iter().chain(b"\n")),
            None => script.extend(line),
        }
    }
    if script == original { Ok(()) } else { fs::write(path, script) }
}

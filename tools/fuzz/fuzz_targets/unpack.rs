//! Input: a zip, or lines from which one is made, as checksums stop most changes to a zip early.
//! A line is `NAME` for a file, `NAME/` for a folder, or `NAME>TARGET` for a link.

#![no_main]

use std::{
    fs,
    io::{Cursor, Write},
    path::Path,
};

use meitner_packaging::unpack::{Limits, unpack};
use zip::{CompressionMethod, ZipWriter, write::SimpleFileOptions};

const LIMITS: Limits =
    Limits { archive_bytes: 1 << 20, unpacked_bytes: 1 << 20, entries: 64, meter: &|_, _| Ok(()) };
/// Folders around the root, so that what escapes lands where it is seen.
const NEST: &str = "a/b/c/d/e/f";

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let sandbox = tempfile::tempdir().unwrap();
    let top = sandbox.path().canonicalize().unwrap();
    let root = top.join(NEST).join("root");
    fs::create_dir_all(top.join(NEST)).unwrap();
    let archive = if input.starts_with(b"PK") { input.to_vec() } else { zip_of(input, &top) };

    let result = unpack(Cursor::new(archive), &root, LIMITS);

    assert_eq!(root.exists(), result.is_ok());
    for folder in root.ancestors().skip(1).take_while(|folder| folder.starts_with(&top)) {
        for entry in folder.read_dir().unwrap() {
            let path = entry.unwrap().path();
            assert!(root.starts_with(&path) && !path.is_symlink(), "{path:?} is outside the root");
        }
    }
    if result.is_ok() {
        assert!(bytes_inside(&root, &root) <= LIMITS.unpacked_bytes);
    }
});

/// `@` stands for the temporary folder's absolute path.
fn zip_of(lines: &[u8], top: &Path) -> Vec<u8> {
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for line in String::from_utf8_lossy(lines).replace('@', &top.to_string_lossy()).lines() {
        // An entry that the writer refuses, such as a repeated one, is left out.
        if let Some((name, target)) = line.split_once('>') {
            let _ = zip.add_symlink(name, target, options);
        } else if zip.start_file(line, options).is_ok() {
            zip.write_all(b"x").unwrap();
        }
    }
    zip.finish().map(Cursor::into_inner).unwrap_or_default()
}

/// Also checks that no link leads out.
fn bytes_inside(folder: &Path, root: &Path) -> u64 {
    let size = |path: &Path| {
        if path.is_symlink() {
            assert!(!path.canonicalize().is_ok_and(|target| !target.starts_with(root)), "{path:?} leads out");
            0
        } else if path.is_dir() {
            bytes_inside(path, root)
        } else {
            path.metadata().unwrap().len()
        }
    };
    folder.read_dir().unwrap().map(|entry| size(&entry.unwrap().path())).sum()
}

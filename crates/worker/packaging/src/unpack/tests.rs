use std::{io::Cursor, path::PathBuf};

use tempfile::TempDir;
use zip::{ZipWriter, write::SimpleFileOptions};

use super::*;
use crate::pack::pack;

/// Content that starts with `->` makes a link, and with `#!` a set-user-ID program.
fn zip_of(entries: &[(&str, &str)]) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, content) in entries {
        let mode = if content.starts_with("#!") { 0o4750 } else { 0o644 };
        let options = SimpleFileOptions::default().unix_permissions(mode);
        if let Some(target) = content.strip_prefix("->") {
            zip.add_symlink(name, target, options).unwrap();
        } else {
            zip.start_file(name, options).unwrap();
            zip.write_all(content.as_bytes()).unwrap();
        }
    }
    zip.finish().unwrap().into_inner()
}

fn unpacked(zip: &[u8], limits: Limits) -> Result<(TempDir, PathBuf), String> {
    let folder = tempfile::tempdir().unwrap();
    let target = folder.path().join("code");
    let result = unpack(Cursor::new(zip), &target, limits);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), usize::from(result.is_ok()));
    result.map(|_| (folder, target)).map_err(|error| error.to_string())
}

const ORDINARY: &[(&str, &str)] = &[
    ("node_modules/.bin/tool", "->../tool/./run"),
    ("node_modules/tool/run", "#!/bin/sh"),
    ("from\\windows\\", ""),
    ("from\\windows\\é.txt", "text"),
    ("__MACOSX/._main.py", "fork"),
    ("./main.py", "code"),
];

#[test]
fn zips_from_all_systems_unpack_with_their_links_and_modes() {
    let (_folder, root) = unpacked(&zip_of(ORDINARY), Limits::default()).unwrap();
    let read = |path| fs::read_to_string(root.join(path)).unwrap();
    assert_eq!(
        ["node_modules/.bin/tool", "from/windows/é.txt", "main.py"].map(read),
        ["#!/bin/sh", "text", "code"]
    );
    assert_eq!(
        fs::metadata(root.join("node_modules/tool/run")).unwrap().permissions().mode() & 0o7777,
        0o750
    );
    assert!(!root.join("__MACOSX").exists());
}

#[test]
fn what_leaves_the_root_is_refused_by_name() {
    let cases: [(&[_], _); 9] = [
        (&[("../up", "")], "\"../up\" has a path that leaves"),
        (&[("a\\..\\..\\up", "")], "has a path that leaves"),
        (&[("/absolute", "")], "has a path that leaves"),
        (&[("C:\\drive", "")], "has a path that leaves"),
        (&[("link", "->/absolute")], "link \"link\" points to \"/absolute\""),
        (&[("a/link", "->../..")], "outside the archive"),
        (&[("here", "->."), ("up", "->here/..")], "link \"up\""),
        (&[("here", "->."), ("here/up", "->..")], "same path"),
        (&[("link", "->."), ("link/file", "")], "same path"),
    ];
    for (entries, cause) in cases {
        let refusal = unpacked(&zip_of(entries), Limits::default()).unwrap_err();
        assert!(refusal.contains(cause), "{entries:?}: {refusal}");
    }
}

#[test]
fn each_limit_holds() {
    let zip = zip_of(&[("a/b/c", &"x".repeat(1000))]);
    let exact =
        Limits { archive_bytes: zip.len() as u64, unpacked_bytes: 1000, entries: 3, ..Limits::default() };
    unpacked(&zip, exact).unwrap();
    for (limits, cause) in [
        (Limits { archive_bytes: 10, ..exact }, "over the limit of 10"),
        (Limits { unpacked_bytes: 999, ..exact }, "999 bytes"),
        (Limits { entries: 2, ..exact }, "2 entries"),
    ] {
        assert!(unpacked(&zip, limits).unwrap_err().contains(cause), "{cause}");
    }
}

#[test]
fn cut_off_and_damaged_zips_leave_nothing() {
    let zip = zip_of(ORDINARY);
    for cut in [&zip[..4], &zip[..zip.len() / 2], &zip[..zip.len() - 10]] {
        assert!(is_zip(&mut Cursor::new(cut)).unwrap());
        assert!(unpacked(cut, Limits::default()).unwrap_err().contains("cut off"));
    }
    assert!(!is_zip(&mut Cursor::new("PK")).unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    let damage = |_: &u32| {
        let mut damaged = zip.clone();
        (0..3).for_each(|_| damaged[random.usize(..zip.len())] = random.u8(..));
        unpacked(&damaged, Limits::default()).is_err()
    };
    assert!((0..300).filter(damage).count() > 100);
}

#[test]
fn packing_gives_the_same_bytes_whatever_the_order_and_times() {
    let repack = |entries: &[_], seconds| {
        let (folder, root) = unpacked(&zip_of(entries), Limits::default()).unwrap();
        let time = std::time::UNIX_EPOCH + std::time::Duration::from_secs(seconds);
        File::open(root.join("main.py")).unwrap().set_modified(time).unwrap();
        pack(&root, Path::new(""), &folder.path().join("zip"), false, Limits::default()).unwrap();
        fs::read(folder.path().join("zip")).unwrap()
    };
    let packed = repack(ORDINARY, 1_000_000_000);
    assert_eq!(packed, repack(&ORDINARY.iter().rev().copied().collect::<Vec<_>>(), 1_500_000_000));
    let (_folder, root) = unpacked(&packed, Limits::default()).unwrap();
    assert!(root.join("node_modules/.bin/tool").is_symlink());
    assert_eq!(
        fs::metadata(root.join("node_modules/.bin/tool")).unwrap().permissions().mode() & 0o777,
        0o755
    );
}

#[test]
fn a_long_list_of_entries_is_refused_before_it_is_all_read() {
    let names: Vec<_> = (0..200).map(|number| number.to_string()).collect();
    let zip = zip_of(&names.iter().map(|name| (name.as_str(), "")).collect::<Vec<_>>());
    let (mut reader, folder) = (Cursor::new(&zip), tempfile::tempdir().unwrap());
    let result =
        unpack(&mut reader, &folder.path().join("code"), Limits { entries: 10, ..Limits::default() });
    assert!(matches!(result, Err(UnpackError::TooManyEntries(10))));
    let list_start = zip.windows(4).position(|bytes| bytes == b"PK\x01\x02").unwrap();
    let list_read = reader.position() as usize - list_start;
    assert!(list_read < (zip.len() - list_start) / 2, "{list_read}");
}

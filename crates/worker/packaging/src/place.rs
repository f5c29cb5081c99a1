//! Putting code, Secrets and ConfigMaps where Fission's environments look for them.

use std::{
    fs::{self, File, Permissions},
    io::{self, BufReader, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use crate::{
    files::Files,
    unpack::{Limits, UnpackError, Unpacked, is_zip, unpack},
};

/// Folders below an instance's root.
pub const USERFUNC: &str = "userfunc";
pub const SECRETS: &str = "secrets";
pub const CONFIGS: &str = "configs";
pub const PODINFO: &str = "etc/podinfo";

/// Where the code lies below `root`, for an Environment's `spec.version`.
pub fn code_path(root: &Path, environment_version: i64) -> PathBuf {
    root.join(USERFUNC).join(if environment_version < 2 { "user" } else { "deployarchive" })
}

/// Makes `target`, which must not exist: a folder from a zip, else or with `keep_archive` a copy of the file.
pub fn place_code(
    archive: &Path,
    target: &Path,
    keep_archive: bool,
    limits: Limits,
) -> Result<Unpacked, UnpackError> {
    let mut file = File::open(archive)?;
    if !keep_archive && is_zip(&mut file)? {
        return unpack(BufReader::new(file), target, limits);
    }
    let size = file.metadata()?.len();
    if size > limits.archive_bytes {
        return Err(UnpackError::TooLarge { size, limit: limits.archive_bytes });
    }
    (limits.meter)(size, 1)?;
    let mut copy = File::create_new(target)?;
    // A single file may be a program, and carries no mode of its own.
    let copied =
        io::copy(&mut file, &mut copy).and_then(|_| copy.set_permissions(Permissions::from_mode(0o755)));
    if copied.is_err() {
        let _ = fs::remove_file(target);
    }
    copied?;
    Ok(Unpacked { bytes: size, entries: 1 })
}

/// Writes `<root>/secrets/<namespace>/<name>/<key>`, and the same below `configs`.
///
/// Any user may read them, since an image chooses its own; those folders are private to the instance.
pub fn place_files(root: &Path, namespace: &str, secrets: &Files, config_maps: &Files) -> io::Result<()> {
    for (folder, objects) in [(SECRETS, secrets), (CONFIGS, config_maps)] {
        for (name, files) in objects {
            let object = subfolder(&subfolder(&root.join(folder), namespace)?, name)?;
            for (key, content) in files {
                write_readable(&object.join(file_name(key)?), content)?;
            }
        }
    }
    Ok(())
}

/// Writes the two files that the downward API gives a pod.
pub fn place_podinfo(folder: &Path, name: &str, namespace: &str) -> io::Result<()> {
    write_readable(&folder.join("name"), name.as_bytes())?;
    write_readable(&folder.join("namespace"), namespace.as_bytes())
}

fn write_readable(path: &Path, content: &[u8]) -> io::Result<()> {
    // Replacing the file, not opening it, never writes through a link.
    let mut file = match File::create_new(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            fs::remove_file(path)?;
            File::create_new(path)?
        }
        other => other?,
    };
    file.write_all(content)?;
    file.set_permissions(Permissions::from_mode(0o644))
}

fn subfolder(parent: &Path, name: &str) -> io::Result<PathBuf> {
    let path = parent.join(file_name(name)?);
    if !fs::symlink_metadata(&path).is_ok_and(|found| found.is_dir()) {
        fs::create_dir_all(parent)?;
        fs::create_dir(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o755))?;
    }
    Ok(path)
}

fn file_name(name: &str) -> io::Result<&str> {
    if matches!(name, "" | "." | "..") || name.contains(['/', '\0']) {
        let message = format!("{name:?} cannot be a file name; use letters, digits, '-', '_' and '.'");
        return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
    }
    Ok(name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pack::pack;

    #[test]
    fn a_zip_is_unpacked_unless_it_is_to_be_kept() {
        let folder = tempfile::tempdir().unwrap();
        let [file, zip, unpacked, kept] =
            ["file", "zip", "unpacked", "kept"].map(|name| folder.path().join(name));
        fs::write(&file, "code").unwrap();
        pack(&file, Path::new(""), &zip, false, Limits::default()).unwrap();
        place_code(&zip, &unpacked, false, Limits::default()).unwrap();
        place_code(&zip, &kept, true, Limits::default()).unwrap();
        assert_eq!(fs::read(unpacked.join("file")).unwrap(), b"code");
        assert_eq!(fs::read(kept).unwrap(), fs::read(zip).unwrap());
    }

    #[test]
    fn a_key_cannot_be_a_path() {
        let folder = tempfile::tempdir().unwrap();
        let objects = [("db".to_owned(), [("../key".to_owned(), "value".into())].into())].into();
        let error = place_files(folder.path(), "shop", &objects, &Files::new()).unwrap_err();
        assert!(error.to_string().contains("\"../key\" cannot be a file name"), "{error}");
    }
}

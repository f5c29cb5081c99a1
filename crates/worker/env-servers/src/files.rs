//! The embedded copy of `environments/`.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ring::digest;

macro_rules! embed {
    ($($path:literal),* $(,)?) => {
        &[$(($path, include_str!(concat!("../../../../environments/", $path)))),*]
    };
}

const FILES: &[(&str, &str)] = embed![
    "binary/build",
    "go/build",
    "go/generate/main.go",
    "go/go.mod",
    "go/server/server.go",
    "node/body.mjs",
    "node/build",
    "node/hang-up.mjs",
    "node/invoke.mjs",
    "node/load.mjs",
    "node/media-types.mjs",
    "node/package.json",
    "node/reach.mjs",
    "node/relay.mjs",
    "node/request.mjs",
    "node/response.mjs",
    "node/result.mjs",
    "node/server.mjs",
    "node/warm-up.cjs",
    "python-fastapi/build",
    "python-fastapi/libraries.txt",
    "python-fastapi/server.py",
    "python/build",
    "python/install_dependencies.py",
    "python/libraries.txt",
    "python/meitner_env/__init__.py",
    "python/meitner_env/aliases.py",
    "python/meitner_env/calling.py",
    "python/meitner_env/dependencies.py",
    "python/meitner_env/fastapi_app.py",
    "python/meitner_env/flask_app.py",
    "python/meitner_env/forking.py",
    "python/meitner_env/forwarded.py",
    "python/meitner_env/hang_ups.py",
    "python/meitner_env/loading.py",
    "python/meitner_env/overlap.py",
    "python/meitner_env/relaying.py",
    "python/meitner_env/results.py",
    "python/meitner_env/serving.py",
    "python/meitner_env/warming.py",
    "python/meitner_env/websocket.py",
    "python/meitner_env/wire.py",
    "python/server.py",
];

/// Writes the files, unless they are there, to a folder in `dir` that is named by their content.
pub(crate) fn write(dir: &Path) -> io::Result<PathBuf> {
    let root = dir.join(fingerprint(FILES.iter().flat_map(|(path, text)| [*path, *text])));
    if root.is_dir() {
        return Ok(root);
    }
    let staging = tempfile::tempdir_in(dir)?;
    for (name, text) in FILES {
        let path = staging.path().join(name);
        fs::create_dir_all(path.parent().unwrap_or(dir))?;
        fs::write(&path, text)?;
        if text.starts_with("#!") {
            fs::set_permissions(&path, Permissions::from_mode(0o755))?;
        }
    }
    publish(staging.path(), &root)?;
    Ok(root)
}

/// Moves a finished folder into place. Losing the race to another process is success.
pub(crate) fn publish(staging: &Path, target: &Path) -> io::Result<()> {
    fs::set_permissions(staging, Permissions::from_mode(0o755))?;
    fs::rename(staging, target).or_else(|error| if target.is_dir() { Ok(()) } else { Err(error) })
}

pub(crate) fn text(name: &str) -> Option<&'static str> {
    FILES.iter().find(|(path, _)| *path == name).map(|(_, text)| *text)
}

pub(crate) fn fingerprint<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    let mut hash = digest::Context::new(&digest::SHA256);
    for part in parts {
        hash.update(part.as_bytes());
        hash.update(&[0]);
    }
    hex::encode(&hash.finish().as_ref()[..6])
}

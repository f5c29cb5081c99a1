//! Image layers: folders made without Docker, packed as reproducible tar files.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::shell::{Run, command, target};

pub struct Layer {
    /// Its file in [`folder`].
    pub file: String,
    pub digest: String,
}

pub fn folder() -> PathBuf {
    target("images")
}

/// Makes a layer of what `fill` puts in an empty root. With a `cache_key`, it is kept until that text changes.
pub fn make(name: &str, cache_key: Option<&str>, fill: impl FnOnce(&Path) -> Result<()>) -> Result<Layer> {
    let file = format!("{name}.tar");
    let (tar, stamp) = (folder().join(&file), folder().join(format!("{name}.key")));
    if cache_key.is_none() || fs::read_to_string(&stamp).ok().as_deref() != cache_key {
        let root = folder().join(format!("{name}.root"));
        let _ = fs::remove_dir_all(&root);
        fs::create_dir_all(&root)?;
        fill(&root).with_context(|| format!("cannot make the layer {name}"))?;
        let mut pack = command("tar");
        pack.args(["--sort=name", "--owner=0", "--group=0", "--numeric-owner", "--mode=a+rX"]);
        pack.arg("--mtime=@1700000000").arg("-C").arg(&root).arg("-cf").arg(&tar).arg(".").read()?;
        fs::remove_dir_all(&root)?;
        fs::write(&stamp, cache_key.unwrap_or_default())?;
    }
    let sum = command("sha256sum").arg(&tar).read()?;
    Ok(Layer { file, digest: format!("sha256:{}", sum.split(' ').next().unwrap_or_default()) })
}

/// Debian packages with their dependencies, of this machine's release so that its binaries run there.
pub fn extract_debian(root: &Path, packages: &str) -> Result<()> {
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let suite = release.lines().find_map(|line| line.strip_prefix("VERSION_CODENAME="));
    let suite = suite.filter(|_| release.lines().any(|line| line == "ID=debian")).unwrap_or("stable");
    let mut extract = command("mmdebstrap");
    extract.args(["--quiet", "--variant=extract", "--aptopt=Acquire::Retries \"5\""]);
    extract.arg(format!("--include={packages}")).arg(suite).arg(root).run()?;
    for unused in ["usr/share/doc", "usr/share/man", "usr/share/locale", "var/cache", "var/lib/apt", "dev"] {
        let _ = fs::remove_dir_all(root.join(unused));
    }
    // What the packages' install scripts would have made.
    let mut bundle = Vec::new();
    for certificate in fs::read_dir(root.join("usr/share/ca-certificates/mozilla"))? {
        bundle.extend(fs::read(certificate?.path())?);
    }
    write(root, "etc/ssl/certs/ca-certificates.crt", &bundle)?;
    write(root, "etc/passwd", b"root:x:0:0::/root:/bin/sh\nnonroot:x:65532:65532::/tmp:/bin/sh\n")?;
    write(root, "etc/group", b"root:x:0:\nnonroot:x:65532:\n")?;
    fs::create_dir_all(root.join("tmp"))?;
    command("chmod").arg("1777").arg(root.join("tmp")).read().map(drop)
}

pub fn write(root: &Path, path: &str, content: &[u8]) -> Result<()> {
    let path = root.join(path);
    fs::create_dir_all(path.parent().unwrap_or(root))?;
    Ok(fs::write(path, content)?)
}

/// Copies a file or a folder to `path` in the layer.
pub fn copy(root: &Path, from: impl AsRef<Path>, path: &str) -> Result<()> {
    let path = root.join(path);
    fs::create_dir_all(path.parent().unwrap_or(root))?;
    command("cp").arg("-RLT").arg(from.as_ref()).arg(path).read().map(drop)
}

//! Which files go into an archive, and under which names.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use super::{PackError, at};
use crate::patterns::{Ignore, go_glob};

/// Files and folders by their name in the archive.
pub(super) type Entries = BTreeMap<String, PathBuf>;

pub(super) struct Selection {
    pub entries: Entries,
    pub unmatched: Vec<String>,
}

pub(super) fn select(root: &Path, include: &[String], exclude: &[String]) -> Result<Selection, PackError> {
    let root = if root.as_os_str().is_empty() { Path::new(".") } else { root };
    let mut ignore = Ignore::default();
    for pattern in exclude {
        ignore.add(pattern).map_err(|reason| PackError::BadPattern { pattern: pattern.clone(), reason })?;
    }
    let real_root = root.canonicalize().map_err(at(root))?;
    let mut walk = Walk { root, real_root, ignore, entries: Entries::new(), open_folders: Vec::new() };
    let mut unmatched = Vec::new();
    for pattern in include {
        let matches = expand(root, pattern)?;
        if matches.is_empty() {
            unmatched.push(pattern.clone());
        }
        for path in matches {
            // `.` and `..` have no name of their own: their contents go to the top.
            let nameless = path.file_name().is_none() || Path::new(pattern) == Path::new(".");
            let name = if nameless { "" } else { base_name(&path)? };
            walk.add(&path, name.to_owned())?;
        }
    }
    if !walk.entries.values().any(|path| path.is_file()) {
        return Err(PackError::NoMatch { patterns: format!("{include:?}"), root: root.to_owned() });
    }
    Ok(Selection { entries: walk.entries, unmatched })
}

fn expand(root: &Path, pattern: &str) -> Result<Vec<PathBuf>, PackError> {
    if pattern.is_empty() {
        return Ok(Vec::new());
    }
    // A real name such as `[id].js` wins over its reading as a pattern.
    if root.join(pattern).exists() {
        return Ok(vec![root.join(pattern)]);
    }
    let mut paths = vec![root.to_owned()];
    for component in Path::new(pattern).components() {
        let part = component.as_os_str().to_string_lossy();
        if !matches!(component, Component::Normal(_)) || !part.contains(['*', '?', '[', '\\']) {
            paths.iter_mut().for_each(|path| path.push(component));
            continue;
        }
        let glob =
            go_glob(&part).map_err(|reason| PackError::BadPattern { pattern: pattern.to_owned(), reason })?;
        let mut matches = Vec::new();
        for folder in paths.iter().filter(|path| path.is_dir()) {
            let children = children(folder)?.into_iter();
            matches
                .extend(children.filter(|child| child.file_name().is_some_and(|name| glob.is_match(name))));
        }
        paths = matches;
    }
    paths.retain(|path| path.symlink_metadata().is_ok());
    Ok(paths)
}

fn children(folder: &Path) -> Result<Vec<PathBuf>, PackError> {
    crate::sorted_children(folder).map_err(at(folder))
}

fn base_name(path: &Path) -> Result<&str, PackError> {
    let name = path.file_name().and_then(|name| name.to_str());
    name.ok_or_else(|| PackError::Unpackable {
        path: path.to_owned(),
        problem: "has a name that is not UTF-8",
    })
}

struct Walk<'a> {
    root: &'a Path,
    real_root: PathBuf,
    ignore: Ignore,
    entries: Entries,
    /// The real paths of the folders being walked, outermost first.
    open_folders: Vec<PathBuf>,
}

impl Walk<'_> {
    fn add(&mut self, path: &Path, name: String) -> Result<(), PackError> {
        let from_root = path.strip_prefix(self.root).unwrap_or(path);
        if self.ignore.hides(from_root, path.is_dir()) {
            return Ok(());
        }
        let refuse = |problem| Err(PackError::Unpackable { path: path.to_owned(), problem });
        if path.is_symlink() && !path.exists() {
            return refuse("is a link to nothing");
        }
        let real = path.canonicalize().map_err(at(path))?;
        // Links are followed, but one deep in a tree must not publish a file from elsewhere unnoticed.
        if self
            .open_folders
            .first()
            .is_some_and(|top| !real.starts_with(top) && !real.starts_with(&self.real_root))
        {
            return refuse("is a link that leads out of the project");
        }
        if self.open_folders.contains(&real) {
            return refuse("is a link to a folder that holds it");
        }
        if !real.is_file() && !real.is_dir() {
            return refuse("is neither a file nor a folder");
        }
        if let Some(first) = self.entries.get(&name)
            && !(first.is_dir() && real.is_dir())
            && first.canonicalize().map_err(at(first))? != real
        {
            return Err(PackError::SameName { name, first: first.clone(), second: path.to_owned() });
        }
        if real.is_dir() {
            self.open_folders.push(real);
            for child in children(path)? {
                let separator = if name.is_empty() { "" } else { "/" };
                self.add(&child, format!("{name}{separator}{}", base_name(&child)?))?;
            }
            self.open_folders.pop();
        }
        if !name.is_empty() {
            self.entries.insert(name, path.to_owned());
        }
        Ok(())
    }
}

//! Code that lies in one enclosing folder, as `--src folder` and Finder's zips leave it.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// The enclosing folders below `root` that `entry_point` does not name. Its code is loaded from there.
pub fn of_deployment(root: &Path, entry_point: &str) -> PathBuf {
    // Python's default module is `main`, which may be a package.
    let entry_point =
        if entry_point.contains(['.', '/']) { entry_point.to_owned() } else { format!("main.{entry_point}") };
    descend(root, |folder, name| leads_through(&entry_point, folder, name))
}

/// The enclosing folders below `root` that the command does not name. It runs in there.
pub(crate) fn of_source(root: &Path, program: &str, arguments: &[String]) -> PathBuf {
    descend(root, |folder, name| {
        if program.contains('/') && !program.starts_with('/') {
            return leads_through(program, folder, name);
        }
        let mut words = arguments.iter().flat_map(|word| word.split('='));
        words.any(|word| word.trim_start_matches("./") == name || leads_through(word, folder, name))
    })
}

fn descend(root: &Path, is_named: impl Fn(&Path, &str) -> bool) -> PathBuf {
    let mut inner = PathBuf::new();
    while let Some(name) = lone_folder(&root.join(&inner))
        && !is_named(&root.join(&inner).join(&name), &name)
    {
        inner.push(name);
    }
    inner
}

/// A link is not a folder here.
fn lone_folder(parent: &Path) -> Option<String> {
    let mut children = fs::read_dir(parent).ok()?;
    let only = children.next()?.ok().filter(|_| children.next().is_none())?;
    only.file_type().ok()?.is_dir().then(|| only.file_name().into_string().ok())?
}

/// Whether a path or a dotted name starts with the folder's `name` and means that folder.
/// In `hello/hello.py`, the entry point `hello.main` means the file.
fn leads_through(reference: &str, folder: &Path, name: &str) -> bool {
    let Some(rest) = reference.trim_start_matches("./").trim_start_matches('/').strip_prefix(name) else {
        return false;
    };
    let holds = |stem: &str| {
        let mut children = fs::read_dir(folder).into_iter().flatten().flatten().map(|child| child.path());
        children.any(|child| [child.file_name(), child.file_stem()].contains(&Some(stem.as_ref())))
    };
    let Some(inside) = rest.strip_prefix(['.', '/']) else { return false };
    let next = match inside.split_once(['.', '/']) {
        Some((next, _)) => next,
        None if rest.starts_with('.') => "__init__",
        None => inside,
    };
    holds(next) || !holds(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(files: &str) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for path in files.split(' ').map(|file| root.path().join(file)) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        root
    }

    #[test]
    fn a_folder_is_entered_unless_the_entry_point_names_it() {
        for (files, entry_point, expected) in [
            ("app/main.py", "", "app"),
            ("app/app/main.py", "main.main", "app/app"),
            ("app/main.py other.py", "", ""),
            ("main/main.py", "", "main"),
            ("main/__init__.py", "", ""),
            ("app/main.py", "app", "app"),
            ("app/main.py", "app.main.handler", ""),
            ("app/main.py", "apple.main", "app"),
            ("app/__init__.py app/app.py", "app.handler", ""),
            ("app/app.py app/main.py", "app.main", "app"),
            ("app/app/views.py app/setup.py", "app.views.handler", "app"),
            ("app/app/views.py app/setup.py", "app.app.views.handler", ""),
            ("v1.2/run.sh", "./v1.2/run.sh", ""),
            ("run/run.sh", "run.sh", "run"),
        ] {
            assert_eq!(
                of_deployment(tree(files).path(), entry_point),
                Path::new(expected),
                "{files} {entry_point}"
            );
        }
    }

    #[test]
    fn a_folder_is_entered_unless_the_command_names_it() {
        for (command, expected) in [
            ("build", "build"),
            ("./build.sh build", "build"),
            ("sh build.sh", "build"),
            ("./build/build.sh", ""),
            ("sh build/build.sh", ""),
            ("make --directory=build", ""),
        ] {
            let (program, arguments) = crate::build_command::split(command).unwrap();
            let root = tree("build/build.sh");
            assert_eq!(of_source(root.path(), &program, &arguments), Path::new(expected), "{command}");
        }
    }
}

//! File name patterns: Go's globs for `include`, gitignore lines for `exclude` and `.specignore`.

use std::path::{Component, Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};

/// A glob with `*`, `?` and `[..]`, in which braces are plain characters.
pub(crate) fn go_glob(pattern: &str) -> Result<GlobMatcher, String> {
    let pattern = pattern.replace('{', r"\{").replace('}', r"\}");
    let glob = GlobBuilder::new(&pattern).literal_separator(true).backslash_escape(true).build();
    glob.map(|glob| glob.compile_matcher()).map_err(|error| error.kind().to_string())
}

#[derive(Default)]
pub(crate) struct Ignore(Vec<Line>);

struct Line {
    glob: GlobMatcher,
    negated: bool,
    folders_only: bool,
}

impl Ignore {
    pub fn add(&mut self, line: &str) -> Result<(), String> {
        let line = line.trim_end();
        if line.is_empty() || line.starts_with('#') {
            return Ok(());
        }
        let pattern = line.strip_prefix('!').unwrap_or(line).trim_end_matches('/');
        let glob = if pattern.contains('/') {
            go_glob(pattern.trim_start_matches("./").trim_start_matches('/'))?
        } else {
            go_glob(&format!("**/{pattern}"))?
        };
        self.0.push(Line { glob, negated: line.starts_with('!'), folders_only: line.ends_with('/') });
        Ok(())
    }

    /// Whether the relative `path`, or a folder that holds it, is ignored.
    pub fn hides(&self, path: &Path, is_folder: bool) -> bool {
        let path: PathBuf = path.components().filter(|part| *part != Component::CurDir).collect();
        path.ancestors().enumerate().filter(|(_, path)| path.file_name().is_some()).any(|(depth, path)| {
            let applies =
                |line: &&Line| (is_folder || depth > 0 || !line.folders_only) && line.glob.is_match(path);
            self.0.iter().rev().find(applies).is_some_and(|line| !line.negated)
        })
    }
}

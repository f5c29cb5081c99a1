//! As much of Markdown as the tests need.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::REPOSITORY;

pub struct Page {
    /// From the repository's root.
    pub path: PathBuf,
    pub parts: Vec<Part>,
}

pub enum Part {
    /// A line outside code blocks.
    Text(String),
    Code {
        language: String,
        lines: Vec<String>,
    },
}

impl Page {
    pub fn all() -> Vec<Self> {
        let files = ["", "docs", "tools/fuzz"].into_iter().flat_map(|folder| {
            let entries = fs::read_dir(Path::new(REPOSITORY).join(folder)).unwrap();
            entries.map(move |entry| Path::new(folder).join(entry.unwrap().file_name()))
        });
        files.filter(|path| path.extension().is_some_and(|it| it == "md")).map(Self::read).collect()
    }

    /// Panics if the code fences are not balanced.
    pub fn read(path: PathBuf) -> Self {
        let text = fs::read_to_string(Path::new(REPOSITORY).join(&path)).unwrap();
        let (mut parts, mut open) = (Vec::new(), None);
        for (number, line) in (1..).zip(text.lines()) {
            match (line.trim().strip_prefix("```"), &mut open) {
                (Some(language), None) if !language.contains([' ', '`']) => {
                    open = Some((language, Vec::new()))
                }
                (Some(""), Some((language, lines))) => {
                    parts.push(Part::Code { language: (*language).to_owned(), lines: std::mem::take(lines) });
                    open = None;
                }
                _ if line.contains("```") => panic!("{}:{number}: a stray code fence", path.display()),
                (_, Some((_, lines))) => lines.push(line.to_owned()),
                (_, None) => parts.push(Part::Text(line.trim().to_owned())),
            }
        }
        assert!(open.is_none(), "{}: a code fence is not closed", path.display());
        Self { path, parts }
    }

    pub fn text(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().filter_map(|part| match part {
            Part::Text(line) => Some(line.as_str()),
            Part::Code { .. } => None,
        })
    }
}

use std::path::{Path, PathBuf};

pub use meitner_api_client::BoxError;

/// An error or a warning about a place in a spec file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}:{line}: {message}", file.display())]
pub struct Diagnostic {
    pub file: PathBuf,
    /// From 1.
    pub line: u64,
    pub message: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Nothing was changed.
    #[error("{}", .0.iter().map(Diagnostic::to_string).collect::<Vec<_>>().join("\n"))]
    Invalid(Vec<Diagnostic>),
    #[error("{path} is not a spec folder; run `meitner spec init --specdir {path}`, or name another with --specdir", path = .0.display())]
    NoFolder(PathBuf),
    #[error("{} exists already; to start again, delete it first", .0.display())]
    Initialized(PathBuf),
    #[error("{path} has no DeploymentConfig with a uid, so it owns nothing; run `meitner spec init --specdir {path}`", path = .0.display())]
    NoOwner(PathBuf),
    #[error("cannot write the spec: {0}")]
    Unwritable(String),
    #[error("cannot use {}: {error}", path.display())]
    Io { path: PathBuf, error: std::io::Error },
    #[error("cannot upload archive {archive}: {error}")]
    Upload { archive: String, error: BoxError },
    #[error("cannot {what}: {message}")]
    Api { what: String, code: Option<u16>, message: String },
    #[error("{cause}\n{done} of {planned} changes were made; run the command again to make the rest")]
    Interrupted { cause: Box<Error>, done: usize, planned: usize },
}

impl From<Diagnostic> for Error {
    fn from(problem: Diagnostic) -> Self {
        Self::Invalid(vec![problem])
    }
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        move |error| Self::Io { path: path.to_owned(), error }
    }

    pub(crate) fn unless_empty(problems: Vec<Diagnostic>) -> Result<(), Self> {
        if problems.is_empty() { Ok(()) } else { Err(Self::Invalid(problems)) }
    }
}

//! What can go wrong with an archive, in words for its owner.

use axum::http::StatusCode;
use meitner_backend::{Problem, Reason};
use meitner_limits::NoRoom;

#[derive(Debug, thiserror::Error)]
pub enum ArchiveError {
    #[error(
        "archive {0} is not found in this namespace's store; upload the code again, or after a restore have the operator run `meitner archive attach -A`"
    )]
    NotFound(String),
    #[error("namespace {0} is not found; `meitner tenant enable {0}` makes it")]
    NoNamespace(String),
    #[error("the archive is larger than the limit of {0} bytes")]
    TooLarge(u64),
    #[error(
        "the namespace's archives would pass its limit meitner/max-archive-bytes ({0}); delete some, or have it raised"
    )]
    OverQuota(u64),
    #[error("{}", NoRoom::OverShare)]
    OverShare,
    #[error("the upload stalled, and others needed its room; try again")]
    Evicted,
    #[error("too many uploads are under way for this namespace; try again in a moment")]
    Busy,
    #[error(
        "the checksum should be {expected} but the content's is {actual}; correct the checksum or the file"
    )]
    Checksum { expected: String, actual: String },
    #[error("the transfer broke off: {0}")]
    Transfer(String),
    #[error("{0}")]
    Source(String),
    #[error("the archive store failed: {0}{cure}", cure = if is_disk_full(.0) { "; free some space on the server's disk" } else { "" })]
    Io(#[from] std::io::Error),
    #[error("the archive store failed: {0}")]
    Backend(String),
}

fn is_disk_full(error: &std::io::Error) -> bool {
    matches!(error.kind(), std::io::ErrorKind::StorageFull | std::io::ErrorKind::QuotaExceeded)
}

impl ArchiveError {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::NotFound(_) | Self::NoNamespace(_) => StatusCode::NOT_FOUND,
            Self::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::OverQuota(_) | Self::Busy | Self::Evicted => StatusCode::TOO_MANY_REQUESTS,
            Self::Checksum { .. } | Self::Transfer(_) | Self::Source(_) => StatusCode::BAD_REQUEST,
            Self::OverShare => StatusCode::INSUFFICIENT_STORAGE,
            Self::Io(error) if is_disk_full(error) => StatusCode::INSUFFICIENT_STORAGE,
            Self::Io(_) | Self::Backend(_) => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }
}

impl From<NoRoom> for ArchiveError {
    fn from(refusal: NoRoom) -> Self {
        match refusal {
            NoRoom::OverShare => Self::OverShare,
            NoRoom::DiskFull => Self::Io(refusal.into()),
        }
    }
}

impl From<ArchiveError> for Problem {
    fn from(error: ArchiveError) -> Self {
        let reason = match error {
            ArchiveError::Checksum { .. } => Reason::ChecksumMismatch,
            ArchiveError::NotFound(_) => Reason::ArchiveNotFound,
            ArchiveError::TooLarge(_) | ArchiveError::OverQuota(_) | ArchiveError::OverShare => {
                Reason::ArchiveTooLarge
            }
            _ => Reason::FetchFailed,
        };
        Self::new(reason, error.to_string())
    }
}

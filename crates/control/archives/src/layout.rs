//! The keys in the store.
//!
//! | Key | Holds |
//! |---|---|
//! | `v1/NAMESPACE/UID/SHA256` | An archive. With the UID, a later namespace of that name inherits nothing |
//! | `v1/NAMESPACE/UID/_.ID` | An upload without a namespace, which this one has claimed |
//! | `v1/_/unclaimed/_.ID` | One that is not claimed yet |
//! | `v1/_/_/ID` | One to release 0.1, which any number of namespaces may have used |
//! | `marks/v1/NAMESPACE/UID/cluster.UID` | Nothing. The namespace was seen in that cluster |
//! | `marks/v1/NAMESPACE/UID/unused.FILE` | Nothing. No pass has found the archive needed since this was written |
//! | `marks/claimed/v1/ID` | Nothing. `v1/_/_/ID` went to all namespaces that named it, and is closed to others |

use std::{collections::BTreeMap, fmt};

use crate::{ArchiveError, ArchiveId, Archives, backend::Entry};

pub const ARCHIVES: &str = "v1";
pub const MARKS: &str = "marks/v1";
/// No namespace can be named so.
pub const NO_NAMESPACE: &str = "_";

/// One life of one namespace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Folder {
    pub namespace: String,
    pub uid: String,
}

impl Folder {
    pub fn new(namespace: &str, uid: &str) -> Self {
        Self { namespace: namespace.to_owned(), uid: uid.to_owned() }
    }

    pub fn unclaimed() -> Self {
        Self::new(NO_NAMESPACE, "unclaimed")
    }

    pub fn legacy() -> Self {
        Self::new(NO_NAMESPACE, "_")
    }

    pub fn prefix(&self) -> String {
        format!("{ARCHIVES}/{self}")
    }

    /// `None` for another namespace's archive.
    pub fn key(&self, id: &ArchiveId) -> Option<String> {
        let start = match &id.namespace {
            Some(namespace) if *namespace != self.namespace => return None,
            None if *self != Self::legacy() => "_.",
            _ => "",
        };
        Some(format!("{}/{start}{}", self.prefix(), id.digest))
    }

    /// `None` for a file that is no archive, such as a copy that a crash cut off.
    pub fn id(&self, entry: &Entry) -> Option<ArchiveId> {
        let name = entry.name();
        let digest = ArchiveId::parse(name.strip_prefix("_.").unwrap_or(name))?.digest;
        let is_scoped = digest == name && self.namespace != NO_NAMESPACE;
        Some(ArchiveId { namespace: is_scoped.then(|| self.namespace.clone()), digest })
    }

    pub fn cluster_mark(&self, cluster: &str) -> String {
        format!("{MARKS}/{self}/cluster.{cluster}")
    }

    pub fn unused_mark(&self, entry: &Entry) -> String {
        format!("{MARKS}/{self}/unused.{}", entry.name())
    }
}

pub fn claimed_mark(id: &ArchiveId) -> String {
    format!("marks/claimed/v1/{id}")
}

impl fmt::Display for Folder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.namespace, self.uid)
    }
}

impl Archives {
    /// What is under [`ARCHIVES`] or [`MARKS`].
    pub(crate) async fn folders(&self, root: &str) -> Result<BTreeMap<Folder, Vec<Entry>>, ArchiveError> {
        let mut folders = BTreeMap::<_, Vec<_>>::new();
        for entry in self.0.backend.list(root).await? {
            let parts: Vec<_> = entry.key.strip_prefix(root).unwrap_or_default().split('/').collect();
            if let ["", namespace, uid, _] = parts[..] {
                folders.entry(Folder::new(namespace, uid)).or_default().push(entry);
            }
        }
        Ok(folders)
    }
}

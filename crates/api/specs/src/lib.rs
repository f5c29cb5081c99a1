//! Spec folders: reading, writing, validating and applying them.
//!
//! [`Specs::read`] a folder, [`Specs::place`] it in a namespace, then [`Specs::validate`], [`apply`],
//! [`list`] or [`destroy`] it. [`init`] and [`save`] write one.

mod apply;
mod document;
mod error;
mod folder;
pub mod pack;
mod patterns;
pub mod plan;
mod read;
mod requests;
mod validate;
mod write;
mod yaml;

use std::io;
use std::path::{Path, PathBuf};

pub use apply::{Applied, ApplyOptions, Uploader, apply, destroy, list};
pub use error::{BoxError, Diagnostic, Error};
pub use folder::{ARCHIVE_SCHEME, ArchiveSpec, DeploymentConfig, Key, Origin, SPEC_KINDS, SpecObject, Specs};
pub use validate::Report;
pub use write::{init, save, to_yaml};

fn sorted_children(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut children = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    children.sort();
    Ok(children)
}

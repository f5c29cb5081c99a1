//! A single machine's data as one tar file: a note of the format, then the data folder's lasting files.

use std::{
    fs::{self, File},
    io::{BufReader, BufWriter, ErrorKind, Read},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use meitner_embedded::{DATABASE, DataDir, Embedded};

pub(crate) const ARCHIVES: &str = "archives";
const FORMAT_ENTRY: &str = "meitner-backup";
const FORMAT: &str = "1";
/// Written last, so that a backup cut off between two files is told from a whole one.
const END_ENTRY: &str = "meitner-backup-end";

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Works while a server runs. The file is private, and appears only when it is whole.
pub fn back_up(data_dir: &Path, file: &Path) -> Result<()> {
    ensure!(
        data_dir.join(DATABASE).exists(),
        "{} holds no data; name the server's folder with --data-dir",
        data_dir.display()
    );
    let cannot_write = || format!("cannot write {}", file.display());
    let work = tempfile::tempdir_in(folder_of(file)).with_context(cannot_write)?;
    // The database first: each archive that it names was stored before.
    meitner_embedded::backup(data_dir, &work.path().join(DATABASE))?;
    let draft = tempfile::NamedTempFile::new_in(work.path())?;
    let mut tar = tar::Builder::new(BufWriter::new(draft.as_file()));
    append_note(&mut tar, FORMAT_ENTRY)?;
    tar.append_path_with_name(work.path().join(DATABASE), DATABASE).with_context(cannot_write)?;
    append_files(&mut tar, data_dir, Path::new("")).with_context(cannot_write)?;
    append_note(&mut tar, END_ENTRY)?;
    tar.into_inner()?
        .into_inner()
        .map_err(|error| error.into_error())
        .and_then(File::sync_all)
        .with_context(cannot_write)?;
    draft.persist(file).map(drop).with_context(cannot_write)
}

fn append_note(tar: &mut tar::Builder<impl std::io::Write>, name: &str) -> std::io::Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_size(FORMAT.len() as u64);
    header.set_mode(0o600);
    tar.append_data(&mut header, name, FORMAT.as_bytes())
}

fn append_files(
    tar: &mut tar::Builder<impl std::io::Write>,
    root: &Path,
    folder: &Path,
) -> std::io::Result<()> {
    for entry in root.join(folder).read_dir()? {
        let entry = entry?;
        let (name, kind) = (folder.join(entry.file_name()), entry.file_type()?);
        let is_passing =
            [DATABASE, "."].iter().any(|start| entry.file_name().to_string_lossy().starts_with(start));
        if kind.is_dir() && name.starts_with(ARCHIVES) {
            append_files(tar, root, &name)?;
        } else if kind.is_file() && !is_passing {
            match File::open(entry.path()) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                file => tar.append_file(name, &mut file?)?,
            }
        }
    }
    Ok(())
}

/// Makes a new data folder. It never writes over one, and leaves nothing if the backup is damaged.
pub async fn restore(file: &Path, data_dir: &Path) -> Result<()> {
    let is_free = data_dir.read_dir().map_or(!data_dir.exists(), |mut entries| entries.next().is_none());
    ensure!(
        is_free,
        "{} is not empty; restore into a new folder with --data-dir, and start the server on that",
        data_dir.display()
    );
    let cannot_write = || format!("cannot write {}", data_dir.display());
    fs::create_dir_all(folder_of(data_dir)).with_context(cannot_write)?;
    let draft = tempfile::tempdir_in(folder_of(data_dir)).with_context(cannot_write)?;
    unpack(file, draft.path()).with_context(|| format!("cannot restore from {}", file.display()))?;
    Embedded::open(&DataDir::open(draft.path())?)?.close().await;
    fs::rename(draft.path(), data_dir).with_context(cannot_write)?;
    Ok(File::open(folder_of(data_dir))?.sync_all()?)
}

fn unpack(file: &Path, folder: &Path) -> Result<()> {
    const FOREIGN: &str = "it is not a file that `meitner backup` wrote";
    let mut tar = tar::Archive::new(BufReader::new(File::open(file)?));
    let mut entries = tar.entries()?;
    let first =
        entries.next().and_then(Result::ok).filter(|entry| *entry.path_bytes() == *FORMAT_ENTRY.as_bytes());
    let mut format = String::new();
    first.context(FOREIGN)?.take(16).read_to_string(&mut format).context(FOREIGN)?;
    ensure!(
        format == FORMAT,
        "it has format {format:?}, and this Meitner reads {FORMAT}; use a newer Meitner"
    );
    for entry in entries {
        let mut entry = entry.context("it is cut off or damaged")?;
        if *entry.path_bytes() == *END_ENTRY.as_bytes() {
            return Ok(());
        }
        ensure!(entry.header().entry_type().is_file() && entry.unpack_in(folder)?, FOREIGN);
        File::open(folder.join(entry.path()?))?.sync_all()?;
    }
    anyhow::bail!("it is cut off")
}

//! A single machine's data as one tar file: a note of the format, then the data folder's lasting files.

use std::{
    fs::{self, File},
    io::{self, BufReader, BufWriter, ErrorKind, Read},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Component, Path},
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};
use meitner_local_apiserver::{DATABASE, DataDir, LocalApiServer};
use ring::digest;

pub(crate) const ARCHIVES: &str = "archives";
const FORMAT_ENTRY: &str = "meitner-backup";
const FORMAT: &str = "1";
/// Comes last and holds a checksum, so that a backup that is cut off or damaged is told from a whole one.
const END_ENTRY: &str = "meitner-backup-end";

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Adds what passes through it to a checksum.
struct HashingReader<'a, R>(R, &'a mut digest::Context);

impl<R: Read> Read for HashingReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.update(&buffer[..count]);
        Ok(count)
    }
}

/// Works while a server runs. The file is private, and appears only when it is whole.
pub fn back_up(data_dir: &Path, file: &Path) -> Result<()> {
    ensure!(
        data_dir.join(DATABASE).exists(),
        "{} holds no data; name the server's folder with --data-dir",
        data_dir.display()
    );
    ensure!(
        !file.exists() || is_replaceable(file),
        "{} exists and is no backup; choose another name",
        file.display()
    );
    let cannot_write = || format!("cannot write {}", file.display());
    let work = private_folder_beside(file).with_context(cannot_write)?;
    // The database first: each archive that it names was stored before.
    let database = work.path().join(DATABASE);
    meitner_local_apiserver::backup(data_dir, &database)?;
    let draft = tempfile::NamedTempFile::new_in(work.path()).with_context(cannot_write)?;
    let write = || {
        let tar = tar::Builder::new(BufWriter::new(draft.as_file()));
        let mut packer = Packer { tar, sum: digest::Context::new(&digest::SHA256) };
        packer.add_note(FORMAT_ENTRY, FORMAT)?;
        packer.add_file(Path::new(DATABASE), File::open(&database)?)?;
        packer.add_folder(data_dir, Path::new(""))?;
        packer.add_note(END_ENTRY, &hex::encode(packer.sum.clone().finish()))?;
        packer.tar.into_inner()?.into_inner()?.sync_all()
    };
    write().with_context(cannot_write)?;
    draft.persist(file).with_context(cannot_write)?;
    Ok(File::open(folder_of(file))?.sync_all()?)
}

/// An earlier backup, or an empty file such as `mktemp` makes.
fn is_replaceable(file: &Path) -> bool {
    let mut start = Vec::new();
    file.is_file()
        && File::open(file)
            .and_then(|file| file.take(FORMAT_ENTRY.len() as u64).read_to_end(&mut start))
            .is_ok()
        && (start.is_empty() || start == FORMAT_ENTRY.as_bytes())
}

fn private_folder_beside(path: &Path) -> io::Result<tempfile::TempDir> {
    tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o700)).tempdir_in(folder_of(path))
}

struct Packer<'a> {
    tar: tar::Builder<BufWriter<&'a File>>,
    /// Of the files' names and contents.
    sum: digest::Context,
}

fn header(size: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header.set_mode(0o600);
    header
}

impl Packer<'_> {
    fn add_note(&mut self, name: &str, text: &str) -> io::Result<()> {
        self.tar.append_data(&mut header(text.len() as u64), name, text.as_bytes())
    }

    fn add_file(&mut self, name: &Path, file: File) -> io::Result<()> {
        let metadata = file.metadata()?;
        let mut header = header(metadata.len());
        // The pruner goes by an archive's age.
        header.set_mtime(metadata.mtime().try_into().unwrap_or_default());
        self.sum.update(name.as_os_str().as_encoded_bytes());
        self.tar.append_data(&mut header, name, HashingReader(file.take(metadata.len()), &mut self.sum))
    }

    fn add_folder(&mut self, root: &Path, folder: &Path) -> io::Result<()> {
        for entry in root.join(folder).read_dir()? {
            let entry = entry?;
            let (name, kind) = (folder.join(entry.file_name()), entry.file_type()?);
            let is_passing =
                [DATABASE, "."].iter().any(|start| entry.file_name().to_string_lossy().starts_with(start));
            if kind.is_dir() && name.starts_with(ARCHIVES) {
                self.add_folder(root, &name)?;
            } else if kind.is_file() && !is_passing {
                match File::open(entry.path()) {
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    file => self.add_file(&name, file?)?,
                }
            }
        }
        Ok(())
    }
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
    let draft = private_folder_beside(data_dir).with_context(cannot_write)?;
    unpack(file, draft.path()).with_context(|| format!("cannot restore from {}", file.display()))?;
    LocalApiServer::open(&DataDir::open(draft.path())?)?.close().await;
    fs::rename(draft.path(), data_dir).with_context(cannot_write)?;
    Ok(File::open(folder_of(data_dir))?.sync_all()?)
}

fn unpack(file: &Path, folder: &Path) -> Result<()> {
    const FOREIGN: &str = "it is not a file that `meitner backup` wrote";
    const DAMAGED: &str = "it is cut off or damaged; use another backup";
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
    let mut sum = digest::Context::new(&digest::SHA256);
    for entry in entries {
        let mut entry = entry.context(DAMAGED)?;
        let name = entry.path()?.into_owned();
        if name == Path::new(END_ENTRY) {
            let mut written = Vec::new();
            entry.take(64).read_to_end(&mut written)?;
            ensure!(written == hex::encode(sum.finish()).as_bytes(), DAMAGED);
            return Ok(());
        }
        let stays_inside = name.components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(entry.header().entry_type().is_file() && stays_inside, FOREIGN);
        let path = folder.join(&name);
        fs::create_dir_all(folder_of(&path))?;
        let mut copy = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        sum.update(name.as_os_str().as_encoded_bytes());
        io::copy(&mut HashingReader(&mut entry, &mut sum), &mut copy)?;
        let modified = UNIX_EPOCH.checked_add(Duration::from_secs(entry.header().mtime()?));
        copy.set_modified(modified.context(DAMAGED)?)?;
        for written in path.ancestors().take_while(|it| it.starts_with(folder)) {
            File::open(written)?.sync_all()?;
        }
    }
    anyhow::bail!(DAMAGED)
}

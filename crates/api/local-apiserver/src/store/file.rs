//! The database file: its schema, the checks before it is used, and copies of it.

use std::path::Path;

use rusqlite::backup::{Backup, StepResult};
use rusqlite::{Connection, ErrorCode, OpenFlags};
use tempfile::NamedTempFile;

use crate::data_dir::persist;
use crate::reserve::has_bytes;
use crate::{DataDir, Error};

/// The database's name inside the data folder.
pub const DATABASE: &str = "resources.db";

const FORMAT: u32 = MIGRATIONS.len() as u32;
const APPLICATION_ID: u32 = u32::from_be_bytes(*b"Meit");
/// Each leads to the next format, starting from an empty file. A released one never changes.
const MIGRATIONS: [&str; 2] = [SCHEMA, NAMED_CREDENTIALS];
const SCHEMA: &str = "
    CREATE TABLE objects (
        kind TEXT NOT NULL, namespace TEXT NOT NULL, name TEXT NOT NULL,
        revision INTEGER NOT NULL, facets TEXT NOT NULL, body BLOB NOT NULL,
        UNIQUE (kind, namespace, name)
    ) STRICT;
    CREATE INDEX event_age ON objects (revision) WHERE kind = 'events';
    CREATE TABLE credentials (hash BLOB PRIMARY KEY, namespace TEXT NOT NULL, uid TEXT NOT NULL) STRICT;
    CREATE INDEX credential_namespace ON credentials (namespace);
    CREATE TABLE clock (revision INTEGER NOT NULL) STRICT;
    INSERT INTO clock VALUES (1);
";
/// Times are Unix milliseconds. Older tokens get the default name, and no expiry.
const NAMED_CREDENTIALS: &str = "
    ALTER TABLE credentials ADD COLUMN name TEXT NOT NULL DEFAULT '';
    ALTER TABLE credentials ADD COLUMN created INTEGER;
    ALTER TABLE credentials ADD COLUMN expires INTEGER;
    UPDATE credentials SET name = 'token-' || lower(hex(substr(hash, 1, 6)));
";

/// Opens the database for writing, once it is known to be sound.
pub(super) fn open_writer(folder: &DataDir) -> Result<Connection, Error> {
    let path = folder.path().join(DATABASE);
    if !path.exists() {
        create(folder, &path)?;
    }
    verify(&path)?;
    let open = || {
        let db = Connection::open(&path)?;
        db.pragma_update(None, "synchronous", if folder.is_temporary() { "OFF" } else { "FULL" })?;
        // A file from before `auto_vacuum` must be rewritten once. If that fails, the next start tries again.
        let size = path.metadata().map_or(u64::MAX, |file| file.len());
        if db.pragma_query_value(None, "auto_vacuum", |row| row.get::<_, u32>(0))? == 0
            && has_bytes(folder.path(), size.saturating_mul(3))
        {
            _ = db.execute_batch("PRAGMA auto_vacuum = INCREMENTAL; VACUUM;");
        }
        db.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 8388608; PRAGMA cache_spill = OFF;
             PRAGMA temp_store = MEMORY; PRAGMA secure_delete = FAST;",
        )?;
        migrate(&db)?;
        db.set_prepared_statement_cache_capacity(32);
        Ok(db)
    };
    open().map_err(|error| classify(&path, &error))
}

/// All steps or none, so that after a failure the older Meitner still opens the file.
fn migrate(db: &Connection) -> rusqlite::Result<()> {
    let found: u32 = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if found == FORMAT {
        return Ok(());
    }
    let steps: String = MIGRATIONS.into_iter().skip(found as usize).collect();
    db.execute_batch(&format!("BEGIN; {steps} PRAGMA user_version = {FORMAT}; COMMIT;"))
}

/// Gives the pages of deleted objects back to the disk, and lets the next write reuse the log's space.
pub(super) fn shrink(db: &Connection) -> rusqlite::Result<()> {
    // In small steps, since each needs room in the log. Later calls do what is left.
    const STEPS: usize = 256;
    for _ in 0..STEPS {
        let is_folded = |row: &rusqlite::Row| Ok(row.get::<_, i64>(1)? == row.get::<_, i64>(2)?);
        if !db.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], is_folded)? {
            break;
        }
        // It gives a row for each page that it frees.
        let mut step = db.prepare("PRAGMA incremental_vacuum(256)")?;
        if step.query_map([], |_| Ok(()))?.collect::<Result<Vec<()>, _>>()?.is_empty() {
            break;
        }
    }
    Ok(())
}

pub(super) fn open_reader(path: &Path) -> rusqlite::Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let db = Connection::open_with_flags(path, flags)?;
    db.pragma_update(None, "cache_size", -512)?;
    Ok(db)
}

/// The file appears whole or not at all, so an empty one is damage and never a fresh start.
fn create(folder: &DataDir, path: &Path) -> Result<(), Error> {
    if folder.path().join(format!("{DATABASE}-wal")).metadata().is_ok_and(|log| log.len() > 0) {
        return Err(Error::damaged(path, "it is missing, but its -wal file is there"));
    }
    let image = || -> Result<Vec<u8>, Box<dyn std::error::Error>> {
        let draft = NamedTempFile::new_in(folder.path())?;
        let schema = MIGRATIONS.concat();
        Connection::open(draft.path())?.execute_batch(&format!(
            "PRAGMA auto_vacuum = INCREMENTAL; PRAGMA synchronous = OFF; PRAGMA application_id = {APPLICATION_ID};
             PRAGMA user_version = {FORMAT}; BEGIN; {schema} COMMIT; PRAGMA journal_mode = WAL;"
        ))?;
        Ok(std::fs::read(draft.path())?)
    };
    folder.write(DATABASE, &image().map_err(|error| Error::unusable(path, error))?).map(drop)
}

/// Reads only, so that a refused file stays as it was.
fn verify(path: &Path) -> Result<Connection, Error> {
    let failed = |error| classify(path, &error);
    let db = open_reader(path).map_err(failed)?;
    let number = |name| db.pragma_query_value(None, name, |row| row.get::<_, u32>(0)).map_err(failed);
    if number("application_id")? != APPLICATION_ID {
        return Err(Error::damaged(path, "it is not a Meitner database"));
    }
    Error::check_format(path, number("user_version")?, FORMAT)?;
    let verdict: String = db.query_row("PRAGMA quick_check(1)", [], |row| row.get(0)).map_err(failed)?;
    if verdict == "ok" { Ok(db) } else { Err(Error::damaged(path, verdict)) }
}

fn classify(path: &Path, error: &rusqlite::Error) -> Error {
    match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => Error::damaged(path, error),
        _ => Error::unusable(path, format!("{error}; check its permissions and the free space on its disk")),
    }
}

/// Copies the database of `data_dir`, as of one moment, to the private file `to`. It blocks, and works
/// whether or not a server is running. To restore, put the copy in a new data folder as [`DATABASE`].
pub fn backup(data_dir: &Path, to: &Path) -> Result<(), Error> {
    let path = data_dir.join(DATABASE);
    if !path.exists() {
        return Err(Error::unusable(data_dir, format!("it holds no {DATABASE}; check --data-dir")));
    }
    if to.metadata().is_ok_and(|existing| existing.len() > 0) {
        return Err(Error::unusable(to, "it exists already; choose a new name"));
    }
    let source = verify(&path)?;
    let copy = || -> Result<(), Box<dyn std::error::Error>> {
        let to = std::path::absolute(to)?;
        let draft = NamedTempFile::new_in(to.parent().unwrap_or(&to))?;
        let mut target = Connection::open(draft.path())?;
        // In one step, because a write between two steps would start the copy over.
        if Backup::new(&source, &mut target)?.step(-1)? != StepResult::Done {
            return Err("the database is busy; try again".into());
        }
        target.close().map_err(|(_, error)| error)?;
        Ok(persist(draft, &to)?)
    };
    copy().map_err(|error| Error::unusable(to, error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_from_before_auto_vacuum_keeps_its_rows_and_can_shrink() {
        let folder = DataDir::temporary().unwrap();
        let path = folder.path().join(DATABASE);
        let old = "PRAGMA auto_vacuum = NONE; VACUUM;
                   INSERT INTO objects VALUES ('secrets', 'default', 'a', 1, '', zeroblob(4000000))";
        open_writer(&folder).unwrap().execute_batch(old).unwrap();
        let db = open_writer(&folder).unwrap();
        assert_eq!(db.execute("DELETE FROM objects", []).unwrap(), 1);
        shrink(&db).unwrap();
        assert!(path.metadata().unwrap().len() < 100_000);
    }
}

//! Objects by kind, namespace and name, each write with the next revision. Nothing is kept in memory
//! but the newest changes, for watches.

mod changes;
mod file;
mod rows;
mod writer;

use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::{Semaphore, mpsc, oneshot};

pub(crate) use changes::{Change, ChangeLog, Subscription};
pub use file::{DATABASE, backup};
pub(crate) use rows::{Key, Rows, Version};
use writer::Job;
pub(crate) use writer::Transaction;

use crate::error::{ApiResult, StatusError};
use crate::{DataDir, Error};

const READERS: usize = 4;
const QUEUED_WRITES: usize = 256;

pub(crate) struct Store {
    pub changes: Arc<ChangeLog>,
    path: PathBuf,
    idle_readers: Arc<Mutex<Vec<Connection>>>,
    reader_slots: Arc<Semaphore>,
    jobs: Mutex<Option<mpsc::Sender<Job>>>,
    writer: Mutex<Option<JoinHandle<()>>>,
}

impl Store {
    /// Runs `prepare` as the first write, and returns what it gives.
    pub fn open<T>(
        folder: &DataDir,
        prepare: impl FnOnce(&mut Transaction) -> ApiResult<T>,
    ) -> Result<(Self, T), Error> {
        let path = folder.path().join(DATABASE);
        let failed = |error| Error::unusable(&path, error);
        let db = file::open_writer(folder)?;
        let changes = Arc::new(ChangeLog::new(Rows(&db).revision().map_err(failed)?));
        let prepared = writer::commit(&db, &changes, folder.reserve(), prepare).map_err(failed)?;
        let (jobs, queue) = mpsc::channel(QUEUED_WRITES);
        let (log, folder) = (changes.clone(), folder.clone());
        let writer = std::thread::Builder::new().name("store-writer".into()).spawn(move || {
            writer::run(db, &log, folder.reserve(), queue);
        });
        let store = Self {
            changes,
            idle_readers: Arc::default(),
            reader_slots: Arc::new(Semaphore::new(READERS)),
            jobs: Mutex::new(Some(jobs)),
            writer: Mutex::new(Some(writer.map_err(|error| Error::unusable(&path, error))?)),
            path,
        };
        Ok((store, prepared))
    }

    /// Runs `work` on one consistent snapshot.
    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(Rows) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        let slot = self.reader_slots.clone().acquire_owned().await.map_err(|_| closed())?;
        let (idle, path) = (self.idle_readers.clone(), self.path.clone());
        let read = tokio::task::spawn_blocking(move || {
            let reused = idle.lock().pop();
            let mut db = reused.map_or_else(|| file::open_reader(&path), Ok)?;
            let outcome = work(Rows(&*db.transaction()?));
            idle.lock().push(db);
            drop(slot);
            outcome
        });
        read.await.map_err(StatusError::internal)?
    }

    /// Runs `work` alone and atomically, and returns once its writes are on disk.
    pub async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Transaction) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        let (give, value) = oneshot::channel();
        let (done, committed) = oneshot::channel();
        let job = Job { work: Box::new(|tx| work(tx).map(|value| _ = give.send(value))), done };
        let jobs = self.jobs.lock().clone().ok_or_else(closed)?;
        jobs.send(job).await.map_err(|_| closed())?;
        drop(jobs);
        committed.await.map_err(|_| closed())??;
        value.await.map_err(|_| closed())
    }

    /// Finishes the work under way, refuses more, and lets go of the file.
    pub async fn close(&self) {
        let reads_over = self.reader_slots.acquire_many(READERS as u32).await;
        self.reader_slots.close();
        drop(reads_over);
        if let Some(writer) = self.stop() {
            _ = tokio::task::spawn_blocking(move || writer.join()).await;
        }
    }

    fn stop(&self) -> Option<JoinHandle<()>> {
        // Readers go first, so that the writer's close folds the log into the database.
        self.idle_readers.lock().clear();
        self.jobs.lock().take();
        self.writer.lock().take()
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        if let Some(writer) = self.stop() {
            _ = writer.join();
        }
    }
}

fn closed() -> StatusError {
    StatusError::internal("the server is shutting down")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::kinds::CONFIG_MAPS;

    #[tokio::test]
    async fn a_full_disk_fails_the_write_and_harms_nothing() {
        let (store, ()) = Store::open(&DataDir::temporary().unwrap(), |_| Ok(())).unwrap();
        let key = Key::new(&CONFIG_MAPS, "default", "a");
        let put = |bytes| {
            let key = key.clone();
            store.write(move |tx| tx.put(&key, None, &mut json!({"data": "x".repeat(bytes)})))
        };
        let allow = |pages: u32| {
            store.write(move |tx| Ok(tx.rows().0.pragma_update(None, "max_page_count", pages)?))
        };
        let stored = || {
            let key = key.clone();
            store.read(move |rows| rows.body(&key))
        };
        let small = put(10).await.unwrap();
        let mut watcher = store.changes.subscribe(&CONFIG_MAPS, "");
        allow(20).await.unwrap();
        assert!(put(1 << 20).await.unwrap_err().message.contains("free some space"));
        assert_eq!(stored().await.unwrap().unwrap(), small);
        assert!(watcher.pull().unwrap().is_none());
        allow(2000).await.unwrap();
        let large = put(1 << 20).await.unwrap();
        assert!(stored().await.unwrap().unwrap() == large);
    }
}

//! The one thread that writes. Jobs that queue up during a commit share the next one.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;
use rusqlite::{Connection, params};
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};

use super::{Change, ChangeLog, Key, Rows, Version};
use crate::Reserve;
use crate::error::{ApiResult, StatusError};
use crate::selector::Selectable;

const JOBS_PER_COMMIT: usize = 64;

type Work = Box<dyn FnOnce(&mut Transaction) -> ApiResult<()> + Send>;

pub(super) struct Job {
    pub work: Work,
    pub done: oneshot::Sender<ApiResult<()>>,
}

pub(crate) struct Transaction<'a> {
    db: &'a Connection,
    revision: i64,
    /// In a dry run, objects keep the version they have.
    dry_run: bool,
    is_disk_full: bool,
    changes: Vec<Change>,
    after_commit: Vec<Box<dyn FnOnce()>>,
}

impl<'a> Transaction<'a> {
    pub fn rows(&self) -> Rows<'a> {
        Rows(self.db)
    }

    /// For a write that adds to the store. The reserve is kept for those that do not.
    pub fn require_space(&self) -> ApiResult<()> {
        if self.is_disk_full { Err(StatusError::disk_full()) } else { Ok(()) }
    }

    /// Runs once the writes so far are on disk, before anyone is told of them.
    pub fn after_commit(&mut self, action: impl FnOnce() + 'static) {
        self.after_commit.push(Box::new(action));
    }

    /// Stores `object` in place of `old` under the next revision, and returns its JSON.
    pub fn put(&mut self, key: &Key, old: Option<Value>, object: &mut Value) -> ApiResult<Bytes> {
        self.revision += 1;
        let new = self.stamp(key, object)?;
        let selectable = serde_json::to_string(&new.selectable)?;
        let row = params![key.kind.plural, key.namespace, key.name, self.revision, selectable, &*new.body];
        self.db.prepare_cached("INSERT OR REPLACE INTO objects VALUES (?, ?, ?, ?, ?, ?)")?.execute(row)?;
        let (created, body) = (old.is_none(), new.body.clone());
        let moved = old.filter(|old| Selectable::of(key.kind, old) != new.selectable);
        let old = moved.map(|mut old| self.stamp(key, &mut old)).transpose()?;
        self.changes.push(Change { key: key.clone(), revision: self.revision, created, old, new: Some(new) });
        Ok(body)
    }

    pub fn remove(&mut self, key: &Key, mut object: Value) -> ApiResult<()> {
        self.revision += 1;
        let sql = "DELETE FROM objects WHERE kind = ? AND namespace = ? AND name = ?";
        self.db.prepare_cached(sql)?.execute([key.kind.plural, &key.namespace, &key.name])?;
        let old = Some(self.stamp(key, &mut object)?);
        self.changes.push(Change {
            key: key.clone(),
            revision: self.revision,
            created: false,
            old,
            new: None,
        });
        Ok(())
    }

    fn stamp(&self, key: &Key, object: &mut Value) -> ApiResult<Version> {
        if !self.dry_run {
            object["metadata"]["resourceVersion"] = self.revision.to_string().into();
        }
        let body = serde_json::to_vec(object)?.into_boxed_slice().into();
        Ok(Version { selectable: Selectable::of(key.kind, object), body })
    }

    /// Runs `work`, and takes its writes back if it fails or is a dry run.
    pub fn attempt<T>(
        &mut self,
        dry_run: bool,
        work: impl FnOnce(&mut Self) -> ApiResult<T>,
    ) -> ApiResult<T> {
        let (revision, changes, actions) = (self.revision, self.changes.len(), self.after_commit.len());
        self.db.prepare_cached("SAVEPOINT attempt")?.execute([])?;
        self.dry_run = dry_run;
        let outcome = work(self);
        self.dry_run = false;
        // A full disk can make SQLite roll back the whole transaction, savepoints included.
        if outcome.is_err() && self.db.is_autocommit() {
            return outcome;
        }
        if dry_run || outcome.is_err() {
            self.db.execute_batch("ROLLBACK TO attempt")?;
            self.revision = revision;
            self.changes.truncate(changes);
            self.after_commit.truncate(actions);
        }
        self.db.prepare_cached("RELEASE attempt")?.execute([])?;
        outcome
    }
}

pub(super) fn commit<T>(
    db: &Connection,
    log: &ChangeLog,
    reserve: &Reserve,
    work: impl FnOnce(&mut Transaction) -> ApiResult<T>,
) -> ApiResult<T> {
    let rollback_on_drop = db.unchecked_transaction()?;
    let revision = Rows(db).revision()?;
    let mut tx = Transaction {
        db,
        revision,
        dry_run: false,
        is_disk_full: reserve.is_disk_full(),
        changes: Vec::new(),
        after_commit: Vec::new(),
    };
    let rows_before = db.total_changes();
    let value = work(&mut tx)?;
    if tx.revision != revision {
        db.prepare_cached("UPDATE clock SET revision = ?")?.execute([tx.revision])?;
        log.announce(tx.revision);
    }
    // Nothing has reached the disk yet, as the cache does not spill.
    let loan = (db.total_changes() != rows_before).then(|| reserve.lend()).flatten();
    let committed = rollback_on_drop.commit();
    if committed.is_ok() {
        tx.after_commit.into_iter().for_each(|action| action());
        log.publish(tx.changes);
    }
    if loan.is_some() {
        _ = super::file::shrink(db);
    }
    committed?;
    Ok(value)
}

pub(super) fn run(db: Connection, log: &ChangeLog, reserve: &Reserve, mut queue: mpsc::Receiver<Job>) {
    let mut batch = Vec::new();
    let mut failing = false;
    while queue.blocking_recv_many(&mut batch, JOBS_PER_COMMIT) > 0 {
        let (works, waiters): (Vec<_>, Vec<_>) = batch.drain(..).map(|job| (job.work, job.done)).unzip();
        let outcomes =
            commit(&db, log, reserve, |tx| works.into_iter().map(|work| run_job(tx, work)).collect());
        if let (Err(error), false) = (&outcomes, std::mem::replace(&mut failing, outcomes.is_err())) {
            tracing::error!("cannot save resources: {error}");
        }
        let outcomes: Vec<_> = outcomes.unwrap_or_else(|error| vec![Err(error); waiters.len()]);
        for (waiter, outcome) in waiters.into_iter().zip(outcomes) {
            _ = waiter.send(outcome);
        }
    }
}

/// A refusal concerns one job. A failure of the store, the outer error, takes back the whole batch.
fn run_job(tx: &mut Transaction, work: Work) -> ApiResult<ApiResult<()>> {
    let outcome = catch_unwind(AssertUnwindSafe(|| tx.attempt(false, work)));
    match outcome.map_err(|_| StatusError::internal("a write panicked"))? {
        Err(error) if error.is_store_failure() => Err(error),
        outcome => Ok(outcome),
    }
}

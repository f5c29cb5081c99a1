//! Reading objects, in a snapshot or inside a write.

use bytes::Bytes;
use rusqlite::{Connection, OptionalExtension};
use serde_json::Value;

use crate::error::{ApiResult, StatusError};
use crate::kinds::Kind;
use crate::selector::{Selectable, Selector};

/// Where an object lives. The namespace is empty for kinds of cluster scope.
#[derive(Clone)]
pub(crate) struct Key {
    pub kind: &'static Kind,
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(kind: &'static Kind, namespace: &str, name: &str) -> Self {
        Self { kind, namespace: namespace.to_owned(), name: name.to_owned() }
    }

    pub fn of_namespace(name: &str) -> Self {
        Self::new(&crate::kinds::NAMESPACES, "", name)
    }

    pub fn not_found(&self) -> StatusError {
        StatusError::not_found(self.kind, &self.name)
    }
}

/// One state of an object: its JSON, and what selectors see of it.
pub(crate) struct Version {
    pub selectable: Selectable,
    pub body: Bytes,
}

#[derive(Clone, Copy)]
pub(crate) struct Rows<'a>(pub &'a Connection);

impl Rows<'_> {
    pub fn revision(self) -> ApiResult<i64> {
        Ok(self.0.prepare_cached("SELECT revision FROM clock")?.query_row([], |row| row.get(0))?)
    }

    pub fn body(self, key: &Key) -> ApiResult<Option<Vec<u8>>> {
        let sql = "SELECT body FROM objects WHERE kind = ? AND namespace = ? AND name = ?";
        let at = [key.kind.plural, &key.namespace, &key.name];
        Ok(self.0.prepare_cached(sql)?.query_row(at, |row| row.get(0)).optional()?)
    }

    pub fn object(self, key: &Key) -> ApiResult<Option<Value>> {
        Ok(self.body(key)?.map(|body| serde_json::from_slice(&body)).transpose()?)
    }

    /// Calls `visit` with the name and JSON of each match, in order. An empty namespace means all.
    pub fn scan(
        self,
        kind: &Kind,
        namespace: &str,
        selector: &Selector,
        mut visit: impl FnMut(&str, &[u8]) -> ApiResult<()>,
    ) -> ApiResult<()> {
        let (filter, values) = match (kind.namespaced && namespace.is_empty(), selector.exact_name()) {
            (true, _) => ("", vec![kind.plural]),
            (false, None) => ("AND namespace = ?", vec![kind.plural, namespace]),
            (false, Some(name)) => ("AND namespace = ? AND name = ?", vec![kind.plural, namespace, name]),
        };
        let sql = format!(
            "SELECT name, facets, body FROM objects WHERE kind = ? {filter} ORDER BY namespace, name"
        );
        let mut statement = self.0.prepare_cached(&sql)?;
        let mut rows = statement.query(rusqlite::params_from_iter(values))?;
        while let Some(row) = rows.next()? {
            let column = |index| row.get_ref(index)?.as_bytes().map_err(StatusError::internal);
            if selector.is_empty() || selector.matches(&serde_json::from_slice(column(1)?)?) {
                visit(&String::from_utf8_lossy(column(0)?), column(2)?)?;
            }
        }
        Ok(())
    }

    pub fn keys(self, kind: &'static Kind, namespace: &str, selector: &Selector) -> ApiResult<Vec<Key>> {
        let mut keys = Vec::new();
        self.scan(kind, namespace, selector, |name, _| {
            keys.push(Key::new(kind, namespace, name));
            Ok(())
        })?;
        Ok(keys)
    }

    /// How many objects a namespace holds, and their bytes.
    pub fn usage(self, namespace: &str) -> ApiResult<(i64, i64)> {
        let sql =
            "SELECT count(*), coalesce(sum(length(body)), 0) FROM objects WHERE kind = ? AND namespace = ?";
        let mut statement = self.0.prepare_cached(sql)?;
        crate::kinds::namespaced().try_fold((0, 0), |(objects, bytes), kind| {
            let add =
                |row: &rusqlite::Row| Ok((objects + row.get::<_, i64>(0)?, bytes + row.get::<_, i64>(1)?));
            Ok(statement.query_row([kind.plural, namespace], add)?)
        })
    }

    /// The Events that are not among the `keep` most recently written, in one namespace or in all.
    pub fn events_beyond(self, keep: u32, namespace: Option<&str>) -> ApiResult<Vec<Key>> {
        let filter = if namespace.is_some() { "AND namespace = ?" } else { "" };
        let sql = format!(
            "SELECT namespace, name FROM objects WHERE kind = 'events' {filter}
             ORDER BY revision DESC LIMIT -1 OFFSET {keep}"
        );
        let kind = &crate::kinds::EVENTS;
        let key = |row: &rusqlite::Row| Ok(Key { kind, namespace: row.get(0)?, name: row.get(1)? });
        let mut statement = self.0.prepare_cached(&sql)?;
        Ok(statement.query_map(rusqlite::params_from_iter(namespace), key)?.collect::<Result<_, _>>()?)
    }
}

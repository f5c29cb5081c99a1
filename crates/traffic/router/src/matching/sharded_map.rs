//! A map that is read without a lock and changed one key at a time.

use std::sync::Arc;

use arc_swap::ArcSwapOption;

const SHARDS: u64 = 8192;

type Shard<V> = ArcSwapOption<Vec<(u64, V)>>;

/// Keys are hashes already. A change copies one shard, a handful of entries even with 100,000 keys.
/// Writes must not be concurrent.
pub(crate) struct ShardedMap<V> {
    shards: Box<[Shard<V>]>,
}

impl<V> Default for ShardedMap<V> {
    fn default() -> Self {
        Self { shards: (0..SHARDS).map(|_| ArcSwapOption::empty()).collect() }
    }
}

impl<V: Clone> ShardedMap<V> {
    fn shard(&self, key: u64) -> &Shard<V> {
        &self.shards[(key % SHARDS) as usize]
    }

    pub fn read<R>(&self, key: u64, read: impl FnOnce(&V) -> R) -> Option<R> {
        let shard = self.shard(key).load();
        shard.as_ref()?.iter().find(|(known, _)| *known == key).map(|(_, value)| read(value))
    }

    pub fn set(&self, key: u64, value: Option<V>) {
        let old = self.shard(key).load_full();
        let others = old.iter().flat_map(|entries| entries.iter()).filter(|(known, _)| *known != key);
        let entries: Vec<_> = others.cloned().chain(value.map(|value| (key, value))).collect();
        self.shard(key).store((!entries.is_empty()).then(|| Arc::new(entries)));
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.shards.iter().all(|shard| shard.load().is_none())
    }
}

//! Room for uploads whose signature is not checked yet, since it covers the body.
//!
//! Anyone can start one under any namespace's name, so no upload waits or is refused for another's sake.
//! When room runs out, those that have gone longest without filling a [`UNIT`] are evicted.

use std::{collections::HashMap, ops::Range};

use meitner_limits::headroom;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::ArchiveError;

/// Each upload counts in whole units, which bounds their number too.
const UNIT: u64 = 1 << 20;
const MAX_UNITS: u64 = 1024;

#[derive(Default)]
pub struct Unverified(Mutex<State>);

#[derive(Default)]
struct State {
    clock: u64,
    entries: HashMap<u64, Entry>,
}

struct Entry {
    bytes: u64,
    /// When it began its present unit.
    progressed: u64,
    evicted: CancellationToken,
}

pub struct Upload<'a> {
    pool: &'a Unverified,
    id: u64,
    pub evicted: CancellationToken,
}

impl Unverified {
    pub fn begin(&self) -> Upload<'_> {
        let (mut state, evicted) = (self.0.lock(), CancellationToken::new());
        state.clock += 1;
        let id = state.clock;
        state.entries.insert(id, Entry { bytes: 0, progressed: id, evicted: evicted.clone() });
        state.evict(u64::MAX);
        Upload { pool: self, id, evicted }
    }
}

impl State {
    fn evict(&mut self, max_bytes: u64) {
        loop {
            let running = || self.entries.values().filter(|entry| !entry.evicted.is_cancelled());
            let (bytes, units) =
                running().fold((0, 0), |(bytes, units), it| (bytes + it.bytes, units + it.bytes / UNIT + 1));
            match running().min_by_key(|entry| entry.progressed) {
                Some(stalled) if bytes > max_bytes || units > MAX_UNITS => stalled.evicted.cancel(),
                _ => return,
            }
        }
    }
}

impl Upload<'_> {
    /// Makes room for the bytes `range` of the body. Together, all uploads get one tenant's share of the disk.
    pub fn grow(&self, range: Range<u64>, free_bytes: u64) -> Result<(), ArchiveError> {
        let mut state = self.pool.0.lock();
        // Evicted uploads count here, since their files are still on the disk.
        let held: u64 = state.entries.values().map(|entry| entry.bytes).sum();
        let max_bytes = headroom(0, free_bytes.saturating_add(held));
        if range.end > max_bytes {
            return Err(ArchiveError::OverShare);
        }
        state.clock += 1;
        let now = state.clock;
        if let Some(entry) = state.entries.get_mut(&self.id) {
            entry.bytes = range.end;
            if range.end / UNIT > range.start / UNIT {
                entry.progressed = now;
            }
        }
        state.evict(max_bytes);
        Ok(())
    }
}

impl Drop for Upload<'_> {
    fn drop(&mut self) {
        self.pool.0.lock().entries.remove(&self.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn evicted(uploads: &[Upload]) -> usize {
        uploads.iter().filter(|upload| upload.evicted.is_cancelled()).count()
    }

    #[test]
    fn an_upload_that_goes_on_outlasts_any_number_that_trickle() {
        let pool = Unverified::default();
        let (steady, mut trickling) = (pool.begin(), Vec::<Upload>::new());
        for unit in 0..3 {
            trickling.extend((0..500).map(|_| pool.begin()));
            steady.grow(unit * UNIT..(unit + 1) * UNIT, u64::MAX).unwrap();
            trickling.iter().step_by(50).for_each(|upload| upload.grow(unit..unit + 1, u64::MAX).unwrap());
        }
        assert!(!steady.evicted.is_cancelled());
        assert_eq!(evicted(&trickling), 1500 + 4 - 1024);
        drop((steady, trickling));
        assert!(pool.0.lock().entries.is_empty());
    }

    #[test]
    fn stalled_uploads_give_way_on_a_small_disk() {
        let pool = Unverified::default();
        let uploads = [pool.begin(), pool.begin(), pool.begin()];
        uploads[0].grow(0..3 * UNIT, 12 * UNIT).unwrap();
        uploads[1].grow(0..3 * UNIT, 9 * UNIT).unwrap();
        uploads[2].grow(0..UNIT, 6 * UNIT).unwrap();
        uploads[2].grow(UNIT..2 * UNIT, 5 * UNIT).unwrap();
        assert_eq!((evicted(&uploads[..1]), evicted(&uploads)), (1, 1));
        assert!(matches!(uploads[2].grow(2 * UNIT..7 * UNIT, 4 * UNIT), Err(ArchiveError::OverShare)));
    }
}

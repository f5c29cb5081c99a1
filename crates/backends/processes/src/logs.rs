//! One tenant's function logs, in memory and bounded.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream, stream::BoxStream};
use meitner_backend::{LogLine, LogQuery};
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

const FUNCTION_BYTES: usize = 1 << 20;
const TENANT_BYTES: usize = 8 << 20;
/// How long a log outlasts the function's last instance.
const RETENTION: Duration = Duration::from_secs(3600);
const LINES_PER_SECOND: u32 = 2000;
const LAST_LINES: usize = 10;
const LAST_LINE_CHARACTERS: usize = 400;

#[derive(Default)]
pub struct LogStore {
    logs: Mutex<Logs>,
    changed: watch::Sender<()>,
}

#[derive(Default)]
struct Logs {
    functions: HashMap<String, FunctionLog>,
    bytes: usize,
    last_number: u64,
}

#[derive(Default)]
struct FunctionLog {
    lines: VecDeque<(u64, LogLine)>,
    bytes: usize,
    instances: usize,
    last_used: Option<Instant>,
}

impl FunctionLog {
    /// Returns the bytes freed.
    fn shrink_to(&mut self, limit: usize) -> usize {
        let before = self.bytes;
        while self.bytes > limit
            && let Some((_, line)) = self.lines.pop_front()
        {
            self.bytes -= weight(&line);
        }
        before - self.bytes
    }
}

fn weight(line: &LogLine) -> usize {
    line.text.len() + line.instance.len() + 128
}

impl LogStore {
    pub fn query(self: &Arc<Self>, query: LogQuery) -> BoxStream<'static, LogLine> {
        let changed = self.changed.subscribe();
        let (first, seen) = self.lines_after(&query.function, 0, query.tail);
        if !query.follow {
            return stream::iter(first).boxed();
        }
        // Held weakly, so that the stream ends with the tenant.
        let start = (Arc::downgrade(self), changed, query.function, seen);
        let later = stream::unfold(start, |(store, mut changed, function, seen)| async move {
            changed.changed().await.ok()?;
            let (lines, seen) = store.upgrade()?.lines_after(&function, seen, usize::MAX);
            Some((stream::iter(lines), (store, changed, function, seen)))
        });
        stream::iter(first).chain(later.flatten()).boxed()
    }

    /// The function need not have had an instance.
    pub fn note(&self, function: &str, text: &str) {
        self.logs.lock().functions.entry(function.to_owned()).or_default().last_used = Some(Instant::now());
        let line = LogLine::note(text);
        self.push(function, &line.instance, line.text);
    }

    pub fn expire(&self) {
        let Logs { functions, bytes, .. } = &mut *self.logs.lock();
        functions.retain(|_, log| {
            log.instances > 0 || log.last_used.is_some_and(|left| left.elapsed() < RETENTION)
        });
        *bytes = functions.values().map(|log| log.bytes).sum();
    }

    fn lines_after(&self, function: &str, seen: u64, most: usize) -> (Vec<LogLine>, u64) {
        let logs = self.logs.lock();
        let lines = logs.functions.get(function).map(|log| {
            let start = log.lines.partition_point(|(number, _)| *number <= seen);
            log.lines
                .range(start.max(log.lines.len().saturating_sub(most))..)
                .map(|(_, line)| line.clone())
                .collect()
        });
        (lines.unwrap_or_default(), logs.last_number)
    }

    fn push(&self, function: &str, instance: &str, text: String) {
        let line = LogLine { time: jiff::Timestamp::now(), instance: instance.to_owned(), text };
        let Logs { functions, bytes, last_number } = &mut *self.logs.lock();
        let Some(log) = functions.get_mut(function) else { return };
        *last_number += 1;
        *bytes += weight(&line);
        log.bytes += weight(&line);
        log.lines.push_back((*last_number, line));
        *bytes -= log.shrink_to(FUNCTION_BYTES);
        // Evicts from the largest log.
        while *bytes > TENANT_BYTES
            && let Some(largest) = functions.values_mut().max_by_key(|log| log.bytes)
        {
            *bytes -= largest.shrink_to(largest.bytes / 2);
            largest.lines.shrink_to_fit();
        }
        self.changed.send_replace(());
    }
}

/// One instance's log writer. Until a function claims it, it keeps only its last lines.
pub struct InstanceLog {
    store: Arc<LogStore>,
    instance: String,
    state: Mutex<WriterState>,
}

struct WriterState {
    function: Option<String>,
    last_lines: VecDeque<String>,
    second_began: Instant,
    lines_this_second: u32,
}

impl InstanceLog {
    pub fn new(store: Arc<LogStore>, instance: String) -> Self {
        let state = WriterState {
            function: None,
            last_lines: VecDeque::new(),
            second_began: Instant::now(),
            lines_this_second: 0,
        };
        Self { store, instance, state: Mutex::new(state) }
    }

    /// False if a function has claimed the instance before.
    pub fn claim(&self, function: &str) -> bool {
        let mut state = self.state.lock();
        if state.function.is_some() {
            return false;
        }
        state.function = Some(function.to_owned());
        self.store.logs.lock().functions.entry(function.to_owned()).or_default().instances += 1;
        for line in &state.last_lines {
            self.store.push(function, &self.instance, line.clone());
        }
        true
    }

    pub fn write(&self, text: &str) {
        let mut state = self.state.lock();
        if state.last_lines.len() == LAST_LINES {
            state.last_lines.pop_front();
        }
        state.last_lines.push_back(text.chars().take(LAST_LINE_CHARACTERS).collect());
        if state.second_began.elapsed() >= Duration::from_secs(1) {
            (state.second_began, state.lines_this_second) = (Instant::now(), 0);
        }
        state.lines_this_second = state.lines_this_second.saturating_add(1);
        let Some(function) = &state.function else { return };
        if state.lines_this_second <= LINES_PER_SECOND {
            self.store.push(function, &self.instance, text.to_owned());
        } else if state.lines_this_second == LINES_PER_SECOND + 1 {
            let notice =
                format!("meitner: over {LINES_PER_SECOND} lines in a second; the rest of them are dropped");
            self.store.push(function, &self.instance, notice);
        }
    }

    pub fn last_lines(&self) -> String {
        self.state.lock().last_lines.make_contiguous().join("\n")
    }
}

impl Drop for InstanceLog {
    fn drop(&mut self) {
        let mut logs = self.store.logs.lock();
        if let Some(log) =
            self.state.get_mut().function.as_ref().and_then(|name| logs.functions.get_mut(name))
        {
            log.instances -= 1;
            log.last_used = Some(Instant::now());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claimed(store: &Arc<LogStore>, function: &str) -> InstanceLog {
        let log = InstanceLog::new(store.clone(), "instance".to_owned());
        assert!(log.claim(function));
        log
    }

    fn texts(store: &LogStore, function: &str) -> Vec<String> {
        store.lines_after(function, 0, usize::MAX).0.into_iter().map(|line| line.text).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn following_spans_instances_and_ends_with_the_store() {
        let store = Arc::new(LogStore::default());
        claimed(&store, "f").write("too old");
        claimed(&store, "f").write("first");
        let mut lines =
            store.query(LogQuery { function: "f".into(), tail: 1, follow: true }).map(|line| line.text);
        claimed(&store, "other").write("not ours");
        claimed(&store, "f").write("second");
        assert_eq!(lines.by_ref().take(2).collect::<Vec<_>>().await, ["first", "second"]);
        drop(store);
        assert_eq!(lines.next().await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_is_cut_with_a_notice_and_logs_expire_after_their_last_instance() {
        let store = Arc::new(LogStore::default());
        let log = claimed(&store, "f");
        (0..5000).for_each(|_| log.write("x"));
        tokio::time::advance(2 * RETENTION).await;
        log.write("calm");
        drop(log);
        store.expire();
        let kept = texts(&store, "f");
        assert!(kept.len() == 2002 && kept[2000].contains("dropped") && kept[2001] == "calm");
        tokio::time::advance(RETENTION).await;
        store.expire();
        assert!(texts(&store, "f").is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn noisy_functions_give_way_to_a_quiet_one() {
        let store = Arc::new(LogStore::default());
        claimed(&store, "quiet").write("kept");
        for number in 0..12 {
            let log = claimed(&store, &number.to_string());
            (0..100).for_each(|_| log.write(&"x".repeat(16_000)));
        }
        assert_eq!(texts(&store, "quiet"), ["kept"]);
        let sizes: Vec<_> = (0..12).map(|number| texts(&store, &number.to_string()).concat().len()).collect();
        assert!(
            sizes.iter().all(|size| *size <= FUNCTION_BYTES) && sizes.iter().sum::<usize>() <= TENANT_BYTES
        );
    }
}

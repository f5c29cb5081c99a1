//! The output of builds under way.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use futures::{StreamExt, stream::BoxStream};
use meitner_backend::Progress;
use meitner_tenancy::Tenant;
use parking_lot::Mutex;
use tokio::sync::watch;

const LONGEST_LINE: usize = 4 << 10;
const BYTES_IN_MEMORY: usize = 1 << 20;
const BYTES_IN_STATUS: usize = 64 << 10;

/// The lines so far and then live, ending with the build. `None` if no build of the Package runs here.
pub fn live_log(tenant: &Tenant, package: &str) -> Option<BoxStream<'static, String>> {
    Some(follow(tenant.get::<Logs>()?.0.lock().get(package)?.subscribe()))
}

/// One tenant's, by Package.
#[derive(Default)]
pub struct Logs(Mutex<HashMap<String, watch::Sender<Lines>>>);

#[derive(Default)]
struct Lines {
    latest: VecDeque<String>,
    bytes: usize,
    dropped: usize,
    has_ended: bool,
}

fn weight(line: &str) -> usize {
    line.len() + size_of::<String>()
}

fn gap(count: usize) -> String {
    format!("[{count} lines left out]")
}

impl Lines {
    fn push(&mut self, line: &str) {
        let kept = &line[..line.floor_char_boundary(LONGEST_LINE)];
        let line = if kept.len() < line.len() { format!("{kept} [cut]") } else { line.to_owned() };
        self.bytes += weight(&line);
        self.latest.push_back(line);
        while self.bytes > BYTES_IN_MEMORY
            && let Some(oldest) = self.latest.pop_front()
        {
            self.bytes -= weight(&oldest);
            self.dropped += 1;
        }
    }
}

fn follow(lines: watch::Receiver<Lines>) -> BoxStream<'static, String> {
    futures::stream::unfold((lines, 0), |(mut lines, next)| async move {
        let (line, next) = {
            let has_news = |now: &Lines| now.has_ended || next < now.dropped + now.latest.len();
            let now = lines.wait_for(has_news).await.ok()?;
            match next.checked_sub(now.dropped) {
                Some(index) => (now.latest.get(index)?.clone(), next + 1),
                None => (gap(now.dropped - next), now.dropped),
            }
        };
        Some((line, (lines, next)))
    })
    .boxed()
}

/// One build's log. It can be followed until this is dropped.
pub struct Log {
    logs: Arc<Logs>,
    package: String,
    lines: watch::Sender<Lines>,
}

impl Log {
    pub fn open(logs: &Arc<Logs>, package: &str) -> Self {
        let lines = watch::Sender::default();
        logs.0.lock().insert(package.to_owned(), lines.clone());
        Self { logs: logs.clone(), package: package.to_owned(), lines }
    }

    pub fn writer(&self) -> Progress {
        let lines = self.lines.clone();
        Arc::new(move |text| {
            let text = text.trim_end_matches(['\r', '\n']);
            lines.send_modify(|lines| text.split('\n').for_each(|line| lines.push(line)));
        })
    }

    /// As much of the end as a status may hold.
    pub fn tail(&self) -> String {
        let lines = self.lines.borrow();
        let mut bytes = 0;
        let fits = |line: &&String| {
            bytes += line.len() + 1;
            bytes <= BYTES_IN_STATUS
        };
        let first = lines.latest.len() - lines.latest.iter().rev().take_while(fits).count();
        let gap = Some(lines.dropped + first).filter(|&count| count > 0).map(gap);
        gap.iter().chain(lines.latest.range(first..)).flat_map(|line| [line, "\n"]).collect()
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.lines.send_modify(|lines| lines.has_ended = true);
        self.logs.0.lock().remove(&self.package);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_flood_keeps_its_end_and_says_what_is_missing() {
        let log = Log::open(&Arc::default(), "shop");
        let (write, follower) = (log.writer(), follow(log.lines.subscribe()));
        (0..100_000).for_each(|number| write(&format!("line {number}\r\n")));
        write(&"é".repeat(LONGEST_LINE));
        let tail = log.tail();
        assert!(tail.len() < BYTES_IN_STATUS + 100 && tail.contains("\nline 99999\né"));
        assert!(tail.starts_with(&gap(100_001 - (tail.lines().count() - 1))) && tail.ends_with("é [cut]\n"));
        drop(log);
        let lines: Vec<_> = follower.collect().await;
        assert!(lines.len() < 50_000);
        assert_eq!(lines[0], gap(100_001 - (lines.len() - 1)));
    }
}

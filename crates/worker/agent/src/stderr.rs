//! Standard error for a process that serves. A thread does the writing, so a reader that stalls holds up
//! nobody: lines that do not fit in the queue are dropped and counted.

use std::{
    collections::VecDeque,
    io::{self, ErrorKind, Write},
    sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

const QUEUE_BYTES: usize = 512 << 10;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
pub const DROPPED: &str = "log lines were dropped, because standard error did not take them";

static STDERR: LazyLock<Arc<Queue>> = LazyLock::new(|| Queue::start(io::stderr()));

pub fn write_line(line: String) {
    STDERR.push(line);
}

/// Waits, for a bounded time, until all lines so far are written. Call it before the process exits.
pub fn flush() {
    STDERR.flush(FLUSH_TIMEOUT);
}

pub fn dropped_lines() -> u64 {
    STDERR.state().dropped
}

/// Sets how the line is made that tells how many were dropped.
pub fn set_notice(notice: fn(u64) -> String) {
    STDERR.state().notice = notice;
}

struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    lines: VecDeque<String>,
    /// Of `lines`, and of the one being written.
    bytes: usize,
    dropped: u64,
    notice: fn(u64) -> String,
}

impl Queue {
    fn start(output: impl Write + Send + 'static) -> Arc<Self> {
        let notice = |count| format!("{count} {DROPPED}");
        let state = Mutex::new(State { lines: VecDeque::new(), bytes: 0, dropped: 0, notice });
        let queue = Arc::new(Self { state, changed: Condvar::new() });
        let shared = queue.clone();
        // It ends with the process. Without it, lines are dropped.
        let _ = std::thread::Builder::new().name("stderr".to_owned()).spawn(move || shared.drain_to(output));
        queue
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn push(&self, mut line: String) {
        line.push('\n');
        let mut state = self.state();
        if state.bytes + line.len() > QUEUE_BYTES {
            state.dropped += 1;
            return;
        }
        state.bytes += line.len();
        state.lines.push_back(line);
        self.changed.notify_all();
    }

    fn flush(&self, timeout: Duration) {
        drop(self.changed.wait_timeout_while(self.state(), timeout, |state| state.bytes > 0));
    }

    fn drain_to(&self, mut output: impl Write) {
        let mut reported = 0;
        loop {
            let state = self.changed.wait_while(self.state(), |state| state.lines.is_empty());
            let line = state.unwrap_or_else(PoisonError::into_inner).lines.pop_front().unwrap_or_default();
            let is_written = write_whole(&mut output, &line);
            let (dropped, notice) = {
                let mut state = self.state();
                state.dropped += u64::from(!is_written);
                (state.dropped, state.notice)
            };
            if is_written
                && dropped > reported
                && write_whole(&mut output, &(notice(dropped - reported) + "\n"))
            {
                reported = dropped;
            }
            self.state().bytes -= line.len();
            self.changed.notify_all();
        }
    }
}

/// Also waits on a pipe that the parent process made non-blocking, where `write_all` would cut the line.
fn write_whole(output: &mut impl Write, line: &str) -> bool {
    let mut rest = line.as_bytes();
    while !rest.is_empty() {
        match output.write(rest) {
            Ok(count @ 1..) => rest = &rest[count..],
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                std::thread::sleep(Duration::from_millis(10));
            }
            _ => return false,
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn each_line_is_written_whole_or_counted() {
        const LINES: u64 = 20_000;
        for is_non_blocking in [false, true] {
            let (reader, writer) = io::pipe().unwrap();
            rustix::io::ioctl_fionbio(&writer, is_non_blocking).unwrap();
            let (queue, text) = (Queue::start(writer), "x".repeat(99));
            (0..LINES).for_each(|_| queue.push(text.clone()));
            queue.flush(Duration::from_millis(1));
            let (mut lines, mut written, mut reported) = (BufReader::new(reader).lines(), 0, 0);
            while written + reported < LINES {
                let line = lines.next().unwrap().unwrap();
                assert!(line == text || line.ends_with(DROPPED), "{line}");
                match line.split_once(' ') {
                    Some((count, _)) => reported += count.parse::<u64>().unwrap(),
                    None => written += 1,
                }
            }
            assert!(reported > 0 && reported == queue.state().dropped);
        }
    }
}

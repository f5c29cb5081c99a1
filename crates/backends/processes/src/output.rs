//! Reading a process's output as lines, at a bounded cost.

use std::time::Duration;

use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader},
    time::{Instant, sleep_until},
};

const MAX_LINE_BYTES: u64 = 16 << 10;
/// A process that writes more than this in a period waits for the next.
const PERIOD: Duration = Duration::from_millis(100);
const BYTES_PER_PERIOD: usize = 512 << 10;
/// Makes short lines count for the work that they cause.
const BYTES_PER_LINE: usize = 128;

/// Calls `take` for each line until the output ends. A longer line comes in pieces.
pub async fn read_lines(output: impl AsyncRead + Unpin, take: impl Fn(&str)) {
    let mut output = BufReader::new(output);
    let mut line = Vec::new();
    let (mut period_end, mut spent) = (Instant::now(), 0);
    while let Ok(count @ 1..) = (&mut output).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await {
        take(String::from_utf8_lossy(&line).trim_end_matches(['\r', '\n']));
        line.clear();
        spent += count + BYTES_PER_LINE;
        if spent >= BYTES_PER_PERIOD {
            sleep_until(period_end).await;
            (period_end, spent) = (Instant::now() + PERIOD, 0);
        }
        // Buffered lines never touch the socket, so nothing else would make this task yield.
        tokio::task::consume_budget().await;
    }
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn long_lines_are_split_and_floods_are_slowed() {
        let (lengths, started) = (Mutex::new(Vec::new()), Instant::now());
        let output = [b"a\r\n".as_slice(), &vec![b'x'; 2 << 20], b"end"].concat();
        read_lines(output.as_slice(), |line| lengths.lock().push(line.len())).await;
        assert_eq!(*lengths.lock(), [[1].as_slice(), &[16 << 10; 128], &[3]].concat());
        assert_eq!(started.elapsed(), 3 * PERIOD);
    }
}

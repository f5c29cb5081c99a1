//! Polling, with a deadline.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

pub const TIMEOUT: Duration = Duration::from_secs(120);

/// Polls often, for a wait that is timed. The pause grows with the wait, so that it adds about 2% at most.
pub fn until_timed(what: &str, holds: impl FnMut() -> Result<bool>) -> Result<()> {
    poll(what, Duration::from_micros(100), holds)
}

/// Polls seldom, for a wait that is not timed.
pub fn until(what: &str, holds: impl FnMut() -> Result<bool>) -> Result<()> {
    poll(what, Duration::from_millis(25), holds)
}

fn poll(what: &str, least_pause: Duration, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !holds()? {
        ensure!(start.elapsed() < TIMEOUT, "gave up waiting until {what}");
        sleep(least_pause.max(start.elapsed() / 50));
    }
    Ok(())
}

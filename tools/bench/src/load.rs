//! The shapes of load. Each has a bound in count and in time, and checks every answer.

use std::{
    collections::BTreeMap,
    sync::{
        Barrier,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};

use crate::wire::{Call, Client};

/// The times of right answers, and the others by cause.
#[derive(Default)]
pub struct Tally {
    pub times: Vec<Duration>,
    pub failures: BTreeMap<String, u64>,
    pub times_to_fail: Vec<Duration>,
}

impl Tally {
    pub fn add(&mut self, outcome: Result<()>, since: Instant) {
        match outcome {
            Ok(()) => self.times.push(since.elapsed()),
            Err(error) => {
                *self.failures.entry(error.to_string()).or_default() += 1;
                self.times_to_fail.push(since.elapsed());
            }
        }
    }

    pub fn merge(&mut self, other: Tally) {
        self.times.extend(other.times);
        self.times_to_fail.extend(other.times_to_fail);
        for (cause, count) in other.failures {
            *self.failures.entry(cause).or_default() += count;
        }
    }

    pub fn failed(&self) -> u64 {
        self.failures.values().sum()
    }

    /// In milliseconds.
    pub fn percentile(&self, percent: usize) -> Result<f64> {
        percentile(&self.times, percent).map_err(|_| anyhow!("no answer was right: {:?}", self.failures))
    }
}

/// In milliseconds, by nearest rank.
pub fn percentile(times: &[Duration], percent: usize) -> Result<f64> {
    let mut sorted = times.to_vec();
    sorted.sort_unstable();
    let time = sorted.get((sorted.len() * percent).div_ceil(100).saturating_sub(1));
    Ok(time.ok_or_else(|| anyhow!("nothing was timed"))?.as_secs_f64() * 1e3)
}

/// Makes all the calls at the same moment, each on a connection of its own.
pub fn at_once(calls: &[&Call]) -> Result<Tally> {
    let (tally, _) = crowd(calls, |client, call, start, tally| tally.add(client.check(call), start))?;
    Ok(tally)
}

/// Each client calls again as soon as it has an answer. Also returns how long that went on.
pub fn flat_out(call: &Call, clients: usize, count: usize, limit: Duration) -> Result<(Tally, Duration)> {
    let taken = AtomicUsize::new(0);
    crowd(&vec![call; clients], |client, call, start, tally| {
        while start.elapsed() < limit && taken.fetch_add(1, Relaxed) < count {
            let sent = Instant::now();
            let outcome = client.check(call);
            let pause = outcome.is_err();
            tally.add(outcome, sent);
            if pause {
                thread::sleep(Duration::from_millis(10));
            }
        }
    })
}

/// Calls arrive at a fixed rate and are timed from when they were due, so a stall counts for every call it holds up.
pub fn at_rate(call: &Call, per_second: u32, length: Duration, clients: usize) -> Result<Tally> {
    const GRACE: Duration = Duration::from_secs(5);
    let taken = AtomicUsize::new(0);
    let (tally, _) = crowd(&vec![call; clients], |client, call, start, tally| {
        loop {
            let offset = Duration::from_secs(taken.fetch_add(1, Relaxed) as u64) / per_second;
            if offset >= length {
                return;
            }
            thread::sleep(offset.saturating_sub(start.elapsed()));
            let in_time = start.elapsed() < length + GRACE;
            let outcome = if in_time { client.check(call) } else { Err(anyhow!("not sent in time")) };
            tally.add(outcome, start + offset);
        }
    })?;
    Ok(tally)
}

/// Runs `work` on a thread and a connection per call, from a common start.
fn crowd(
    calls: &[&Call],
    work: impl Fn(&mut Client, &Call, Instant, &mut Tally) + Sync,
) -> Result<(Tally, Duration)> {
    let clients = calls.iter().map(|call| Client::to(&call.address)).collect::<Result<Vec<_>>>()?;
    let (ready, start) = (Barrier::new(calls.len()), std::sync::OnceLock::new());
    let tallies = on_threads(clients.into_iter().zip(calls), |(mut client, call)| {
        let mut tally = Tally::default();
        ready.wait();
        work(&mut client, call, *start.get_or_init(Instant::now), &mut tally);
        Ok(tally)
    })?;
    let took = start.get_or_init(Instant::now).elapsed();
    let mut all = Tally::default();
    tallies.into_iter().for_each(|tally| all.merge(tally));
    Ok((all, took))
}

pub fn on_threads<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(joined).collect()
    })
}

pub fn joined<R>(thread: thread::ScopedJoinHandle<'_, R>) -> R {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

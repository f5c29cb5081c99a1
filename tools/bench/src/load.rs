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

use crate::client::{Call, Client};

/// The times of right answers, and the others by cause.
#[derive(Default)]
pub struct CallStats {
    pub times: Vec<Duration>,
    pub failures: BTreeMap<String, u64>,
    pub times_to_fail: Vec<Duration>,
}

impl CallStats {
    pub fn add(&mut self, result: Result<()>, since: Instant) {
        match result {
            Ok(()) => self.times.push(since.elapsed()),
            Err(error) => {
                *self.failures.entry(error.to_string()).or_default() += 1;
                self.times_to_fail.push(since.elapsed());
            }
        }
    }

    pub fn merge(&mut self, other: CallStats) {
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
pub fn at_once(calls: &[&Call]) -> Result<CallStats> {
    let (stats, _) = run_clients(calls, |client, call, start, stats| stats.add(client.check(call), start))?;
    Ok(stats)
}

/// Each client calls again as soon as it has an answer. Also returns how long that went on.
pub fn closed_loop(
    call: &Call,
    clients: usize,
    count: usize,
    limit: Duration,
) -> Result<(CallStats, Duration)> {
    let taken = AtomicUsize::new(0);
    run_clients(&vec![call; clients], |client, call, start, stats| {
        while start.elapsed() < limit && taken.fetch_add(1, Relaxed) < count {
            let sent = Instant::now();
            let result = client.check(call);
            let pause = result.is_err();
            stats.add(result, sent);
            if pause {
                thread::sleep(Duration::from_millis(10));
            }
        }
    })
}

/// Calls arrive at a fixed rate and are timed from when they were due, so a stall counts for every call it holds up.
pub fn at_rate(call: &Call, per_second: u32, length: Duration, clients: usize) -> Result<CallStats> {
    const GRACE: Duration = Duration::from_secs(5);
    let taken = AtomicUsize::new(0);
    let (stats, _) = run_clients(&vec![call; clients], |client, call, start, stats| {
        loop {
            let offset = Duration::from_secs(taken.fetch_add(1, Relaxed) as u64) / per_second;
            if offset >= length {
                return;
            }
            thread::sleep(offset.saturating_sub(start.elapsed()));
            let in_time = start.elapsed() < length + GRACE;
            let result = if in_time { client.check(call) } else { Err(anyhow!("not sent in time")) };
            stats.add(result, start + offset);
        }
    })?;
    Ok(stats)
}

/// Runs `work` on a thread and a connection per call, from a common start.
fn run_clients(
    calls: &[&Call],
    work: impl Fn(&mut Client, &Call, Instant, &mut CallStats) + Sync,
) -> Result<(CallStats, Duration)> {
    let clients = calls.iter().map(|call| Client::to(&call.address)).collect::<Result<Vec<_>>>()?;
    let (ready, start) = (Barrier::new(calls.len()), std::sync::OnceLock::new());
    let per_client = on_threads(clients.into_iter().zip(calls), |(mut client, call)| {
        let mut stats = CallStats::default();
        ready.wait();
        work(&mut client, call, *start.get_or_init(Instant::now), &mut stats);
        Ok(stats)
    })?;
    let took = start.get_or_init(Instant::now).elapsed();
    let mut all = CallStats::default();
    per_client.into_iter().for_each(|stats| all.merge(stats));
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

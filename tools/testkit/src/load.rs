//! Steady calls in the background.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread::JoinHandle,
    time::Duration,
};

use crate::{Router, check, eventually, in_background};

const PAUSE: Duration = Duration::from_millis(10);
const FAILURES_KEPT: usize = 10;

#[derive(Clone, Debug, Default)]
pub struct CallStats {
    pub answered: usize,
    pub failed: usize,
    /// How often each body came with a success.
    pub bodies: BTreeMap<String, usize>,
    /// Those of the failures, with 0 for no answer.
    pub statuses: BTreeSet<u16>,
    pub first_failures: Vec<String>,
}

/// One caller, who makes one call after another until dropped.
pub struct Load {
    stats: Arc<Mutex<CallStats>>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Load {
    /// Returns after the first call.
    pub async fn start(router_url: &str, host: &str, path: &str) -> Self {
        let (stats, stop) = (Arc::new(Mutex::new(CallStats::default())), Arc::new(AtomicBool::new(false)));
        let (router, host, path) = (Router::new(router_url), host.to_owned(), path.to_owned());
        let (counted, stopped) = (stats.clone(), stop.clone());
        let thread = in_background(async move {
            while !stopped.load(Ordering::Relaxed) {
                let answer = router.get(&host, &path).await;
                counted.lock().unwrap().count(answer);
                tokio::time::sleep(PAUSE).await;
            }
        });
        let load = Self { stats, stop, thread: Some(thread) };
        load.more_calls(1).await;
        load
    }

    pub fn stats(&self) -> CallStats {
        self.stats.lock().unwrap().clone()
    }

    pub async fn more_calls(&self, count: usize) {
        let calls = |stats: &CallStats| stats.answered + stats.failed;
        let goal = calls(&self.stats()) + count;
        eventually("more calls", async || check(self.stats(), |stats| calls(stats) >= goal)).await;
    }

    pub async fn sees(&self, body: &str) {
        let what = format!("the answer {body:?}");
        eventually(&what, async || check(self.stats(), |stats| stats.bodies.contains_key(body))).await;
    }

    /// Lets the call in flight end.
    pub async fn stop(mut self) -> CallStats {
        self.stop.store(true, Ordering::Relaxed);
        let thread = self.thread.take().unwrap();
        tokio::task::spawn_blocking(|| thread.join().unwrap()).await.unwrap();
        self.stats()
    }

    /// Stops after a few more calls, and asserts that none ever failed.
    pub async fn stop_without_failure(self) -> CallStats {
        self.more_calls(5).await;
        let stats = self.stop().await;
        assert_eq!(stats.failed, 0, "{stats:#?}");
        stats
    }
}

impl CallStats {
    fn count(&mut self, answer: crate::Answer) {
        if answer.is_ok() {
            self.answered += 1;
            *self.bodies.entry(answer.body).or_default() += 1;
            return;
        }
        self.failed += 1;
        self.statuses.insert(answer.status);
        if self.first_failures.len() < FAILURES_KEPT {
            self.first_failures.push(format!("{} {}", answer.status, answer.body));
        }
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}

//! Waiting for a state, not for a time.

use std::{
    fmt::Debug,
    time::{Duration, Instant},
};

/// How long a test waits for anything.
pub fn default_timeout() -> Duration {
    Duration::from_secs(if crate::cluster_kubeconfig().is_some() { 180 } else { 60 })
}

/// Polls until `poll` gives `Ok`. Its last `Err` says in the panic how things stood.
///
/// A poll may ignore only what is expected on the way. One that makes a call must panic at any other failure.
pub async fn eventually<T>(what: &str, poll: impl AsyncFnMut() -> Result<T, String>) -> T {
    eventually_within(default_timeout(), what, poll).await
}

pub async fn eventually_within<T>(
    limit: Duration,
    what: &str,
    mut poll: impl AsyncFnMut() -> Result<T, String>,
) -> T {
    let start = Instant::now();
    loop {
        let is_last = start.elapsed() > limit;
        match poll().await {
            Ok(value) => return value,
            Err(state) => assert!(!is_last, "waited {limit:?} for {what}; last state: {state}"),
        }
        tokio::time::sleep((start.elapsed() / 5).clamp(Duration::from_millis(5), Duration::from_millis(250)))
            .await;
    }
}

/// A poll's result: the state if it `is_reached`, else its description.
pub fn check<T: Debug>(state: T, is_reached: impl FnOnce(&T) -> bool) -> Result<T, String> {
    if is_reached(&state) { Ok(state) } else { Err(format!("{state:?}")) }
}

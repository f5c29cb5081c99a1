//! Drives a real `meitner serve`, or a cluster that runs Meitner, from outside. Every failure panics.
//!
//! ```text
//! let platform = setup!().start_or_join().await; // or .args([..]).start(), or .join_cluster()
//! let shop = platform.tenant("shop").await;
//! shop.environment("python", 1).await;
//! shop.function("hello", "python", "def main(): return 'hi'", "").await;
//! assert_eq!(shop.call("/hello").await.ok(), "hi");
//! ```
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod api;
mod calls;
mod cgroup;
mod command;
mod languages;
mod latch;
mod libraries;
mod load;
mod metrics;
mod platform;
mod server;
mod setup;
mod tenant;
mod wait;

pub use api::{Api, is_ready, path};
pub use calls::{Answer, Router};
pub use cgroup::{SmallCgroup, has_systemd};
pub use command::Output;
pub use languages::LANGUAGES;
pub use latch::Latch;
pub use load::{CallStats, Load};
pub use metrics::Metrics;
pub use platform::Platform;
pub use server::Server;
pub use setup::Setup;
pub use tenant::{Tenant, zip};
pub use wait::{check, default_timeout, eventually, eventually_within};

/// The [`Setup`] of the `meitner` binary that Cargo built for this test.
#[macro_export]
macro_rules! setup {
    () => {
        $crate::Setup::new(env!("CARGO_BIN_EXE_meitner"), env!("CARGO_TARGET_TMPDIR"))
    };
}

/// The kubeconfig of the cluster to test, if one is named.
pub fn cluster_kubeconfig() -> Option<std::path::PathBuf> {
    std::env::var_os("MEITNER_TEST_KUBECONFIG").filter(|path| !path.is_empty()).map(Into::into)
}

/// Runs work on a thread and a runtime of its own.
fn in_background<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> std::thread::JoinHandle<T> {
    std::thread::spawn(|| {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
    })
}

//! Noticing that the disk is full, and that it has room again.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use meitner_local_apiserver::{DISK_FULL, Reserve, is_disk_full};

const INTERVAL: Duration = Duration::from_secs(1);

/// Holds the latest finding, so that no probe waits for a disk.
pub struct Disk {
    folders: Vec<PathBuf>,
    reserve: Option<Reserve>,
    is_full: AtomicBool,
}

impl Disk {
    /// For the disks of `folders`, and that of the data folder if it has a `reserve`.
    pub fn new(folders: Vec<PathBuf>, reserve: Option<Reserve>) -> Arc<Self> {
        Arc::new(Self { folders, reserve, is_full: AtomicBool::new(false) })
    }

    /// With its cure.
    pub fn problem(&self) -> Option<&'static str> {
        self.is_full.load(Relaxed).then_some(DISK_FULL)
    }

    pub async fn keep_checked(self: &Arc<Self>) {
        loop {
            let disk = self.clone();
            let _ = tokio::task::spawn_blocking(move || disk.check()).await;
            tokio::time::sleep(INTERVAL).await;
        }
    }

    fn check(&self) {
        self.reserve.iter().for_each(Reserve::top_up);
        let is_full =
            self.reserve.iter().any(Reserve::is_disk_full) || self.folders.iter().any(|it| is_disk_full(it));
        match (self.is_full.swap(is_full, Relaxed), is_full) {
            (false, true) => tracing::error!("{DISK_FULL}"),
            (true, false) => tracing::info!("the disk has room again"),
            _ => {}
        }
    }
}

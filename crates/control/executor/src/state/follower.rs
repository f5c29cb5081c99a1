//! What a follower still has to tell the leader.

use std::{collections::HashSet, time::Duration};

use tokio::time::Instant;

use crate::{UseReport, work_queue::Name};

#[derive(Default)]
pub struct Follower {
    last_report: Option<Instant>,
    /// The leader did not get the latest report, so the next one waits for its time.
    has_failed: bool,
    pub released: Vec<String>,
    pub faulty: Vec<String>,
    /// The functions whose Deployments it has used.
    pub deployments: HashSet<Name>,
}

impl Follower {
    pub fn release(&mut self, instance: &str, is_faulty: bool) {
        self.released.push(instance.to_owned());
        self.faulty.extend(is_faulty.then(|| instance.to_owned()));
    }

    /// `None` while there is nothing to tell.
    pub fn report_due(&self, holds_any: bool, interval: Duration, now: Instant) -> Option<Instant> {
        // A release goes out at once, as the leader may be waiting to start another instance.
        let is_urgent = !self.released.is_empty() && !self.has_failed;
        let due = self.last_report.filter(|_| !is_urgent).map_or(now, |last| last + interval);
        (holds_any || !self.released.is_empty() || !self.deployments.is_empty()).then_some(due)
    }

    /// Its own part of the next report, and the time of the one before.
    pub fn begin_report(&mut self, replica: &str, now: Instant) -> (UseReport, Option<Instant>) {
        let report = UseReport {
            replica: replica.to_owned(),
            released: self.released.clone(),
            faulty: self.faulty.clone(),
            deployments: self.deployments.drain().map(|name| name.to_string()).collect(),
            ..UseReport::default()
        };
        (report, self.last_report.replace(now))
    }

    /// Takes the releases that the leader has noted, or `None` if the report failed.
    pub fn end_report(&mut self, noted: Option<&[String]>) {
        self.has_failed = noted.is_none();
        for names in [&mut self.released, &mut self.faulty] {
            names.retain(|name| !noted.unwrap_or_default().contains(name));
        }
    }
}

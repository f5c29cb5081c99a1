//! One run's results, as they are saved.

use std::{collections::BTreeMap, fs, path::Path, time::Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::{load::CallStats, procfs, scenarios::Scenario};

const FORMAT: u32 = 1;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Platform {
    Fission,
    Meitner,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    Cluster,
    Machine,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Server {
    /// Fission's
    Stock,
    /// Meitner's
    Ours,
}

/// What a run measures: a column of the table.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Subject {
    pub platform: Platform,
    pub place: Place,
    pub server: Server,
}

impl Subject {
    pub fn title(self) -> &'static str {
        match (self.platform, self.place, self.server) {
            (Platform::Fission, _, Server::Stock) => "Fission",
            (Platform::Fission, _, Server::Ours) => "Fission, our server",
            (_, Place::Cluster, Server::Stock) => "Meitner, stock server",
            (_, Place::Cluster, Server::Ours) => "Meitner, our server",
            (_, Place::Machine, _) => "Meitner, one machine",
        }
    }

    pub fn slug(self) -> String {
        self.title().to_lowercase().replace(',', "").replace(' ', "-")
    }
}

#[derive(Serialize, Deserialize)]
pub struct Run {
    format: u32,
    pub subject: Subject,
    pub hardware: String,
    pub quick: bool,
    pub scenarios: BTreeMap<String, Record>,
}

/// What one scenario found.
#[derive(Default, Serialize, Deserialize)]
pub struct Record {
    pub figures: BTreeMap<String, f64>,
    pub right_answers: usize,
    pub failures: BTreeMap<String, u64>,
    /// Why it did not finish.
    pub broke: Option<String>,
}

impl Record {
    /// A rate of no answers is no figure; the failures say why.
    pub fn set(&mut self, figure: &str, value: f64) {
        if value.is_finite() {
            self.figures.insert(figure.to_owned(), value);
        }
    }

    pub fn count(&mut self, stats: &CallStats) {
        self.right_answers += stats.times.len();
        for (cause, count) in &stats.failures {
            *self.failures.entry(cause.clone()).or_default() += count;
        }
    }

    /// Counts the answers, and sets `figure` to a percentile of their times.
    pub fn time(&mut self, figure: &str, stats: &CallStats, percent: usize) -> Result<()> {
        self.count(stats);
        self.set(figure, stats.percentile(percent)?);
        Ok(())
    }
}

impl Run {
    pub fn new(subject: Subject, quick: bool) -> Self {
        Self { format: FORMAT, subject, hardware: procfs::hardware(), quick, scenarios: BTreeMap::new() }
    }

    /// A scenario that breaks keeps what it had found, and does not stop the others.
    pub fn record(&mut self, scenario: Scenario, run: impl FnOnce(&mut Record) -> Result<()>) {
        let (mut record, start) = (Record::default(), Instant::now());
        record.broke = run(&mut record).err().map(|error| format!("{error:#}"));
        let result = record.broke.as_deref().unwrap_or("done");
        eprintln!("{scenario}: {result} ({:.1} s)", start.elapsed().as_secs_f64());
        self.scenarios.insert(scenario.to_string(), record);
    }

    pub fn figure(&self, name: &str) -> Option<f64> {
        self.scenarios.values().find_map(|record| record.figures.get(name).copied())
    }

    pub fn save(&self, file: &Path) -> Result<()> {
        let text = serde_json::to_string_pretty(self)? + "\n";
        fs::create_dir_all(file.parent().unwrap_or(file))
            .and_then(|()| fs::write(file, text))
            .with_context(|| format!("cannot write {}", file.display()))
    }

    pub fn read(file: &Path) -> Result<Self> {
        let read = || {
            let run: Self = serde_json::from_str(fs::read_to_string(file)?.trim_start_matches('\u{feff}'))?;
            let format = run.format;
            ensure!(format == FORMAT, "its format is {format}, not {FORMAT}; run the benchmark again");
            Ok(run)
        };
        read().with_context(|| format!("cannot read {}", file.display()))
    }
}

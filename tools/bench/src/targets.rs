//! The rows of the table, and what Meitner aims for. Speeds vary between machines, so nearly all targets are ratios.

use self::{Against::*, Applies::*, Bound::*};
use crate::results::{Place, Platform, Run, Server, Subject};

pub struct Row {
    pub figure: &'static str,
    pub title: &'static str,
    pub unit: &'static str,
    /// The figure for the same work with no platform.
    pub baseline: Option<&'static str>,
    pub targets: &'static [Target],
}

pub struct Target(Applies, Bound, Against);

enum Applies {
    Always,
    Machine,
    Cluster,
    ClusterWith(Server),
}

enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

enum Against {
    /// The bound is in the row's unit.
    Nothing,
    Fission,
    /// Another figure of the same run, and its name in a sentence.
    Own(&'static str, &'static str),
    /// Twice the neighbour's quiet p99, plus the generator's own.
    P99Budget,
}

const fn row(
    figure: &'static str,
    title: &'static str,
    unit: &'static str,
    targets: &'static [Target],
) -> Row {
    Row { figure, title, unit, baseline: None, targets }
}

impl Row {
    const fn with_baseline(mut self, baseline: &'static str) -> Self {
        self.baseline = Some(baseline);
        self
    }
}

const COLD: Against = Own("cold", "a cold start");

#[rustfmt::skip]
pub const ROWS: &[Row] = &[
    row("cold", "Cold start from the pool, p50", "ms", &[
        Target(ClusterWith(Server::Stock), AtMost(1.0 / 7.0), Fission),
        Target(ClusterWith(Server::Ours), AtMost(1.0 / 20.0), Fission),
        Target(Machine, AtMost(10.0), Own("warm-latency", "a warm call")),
    ]).with_baseline("bare-load"),
    row("cold-secrets", "Cold start with 5 Secrets and 5 ConfigMaps, p50", "ms", &[
        Target(Always, AtMost(1.3), COLD),
    ]).with_baseline("bare-load"),
    row("burst-one", "10 first calls at once to one function, p95", "ms", &[
        Target(Cluster, AtMost(1.0 / 50.0), Fission),
        Target(Always, AtMost(5.0), COLD),
    ]),
    row("burst-many", "10 first calls at once to 10 functions, p50", "ms", &[
        Target(Cluster, AtMost(0.5), Fission),
        Target(Machine, AtMost(10.0), COLD),
    ]).with_baseline("bare-start"),
    row("newdeploy", "newdeploy from zero, p50", "ms", &[
        Target(Always, AtMost(1.3), Own("bare-start", "a bare start")),
    ]).with_baseline("bare-start"),
    row("warm-latency", "Warm call at 200 per second, p50", "ms", &[]).with_baseline("nginx-latency"),
    row("warm-cpu", "CPU per warm request, 16 clients", "µs", &[
        Target(Always, AtMost(1.1), Own("nginx-cpu", "nginx's")),
    ]).with_baseline("nginx-cpu"),
    row("warm-rate", "Warm requests, 1 client", "per s", &[
        Target(Always, AtLeast(0.9), Own("nginx-rate", "nginx's")),
    ]).with_baseline("nginx-rate"),
    row("overload-rate", "500 clients, concurrency 20: rate", "per s", &[Target(Cluster, AtLeast(3.0), Fission)]),
    row("overload-p99", "500 clients, concurrency 20: p99", "ms", &[Target(Cluster, AtMost(1.0 / 20.0), Fission)]),
    row("overload-errors", "500 clients, concurrency 20: errors", "%", &[Target(Always, AtMost(0.0), Nothing)]),
    row("idle-memory", "Idle control plane, PSS", "MiB", &[Target(Cluster, AtMost(1.0 / 6.0), Fission)]),
    row("label-route", "Label to route, p50", "ms", &[
        Target(Cluster, AtMost(1.0 / 6.0), Fission),
    ]).with_baseline("label-event"),
    row("label-answer", "Label to first answer, p50", "ms", &[
        Target(Cluster, AtMost(0.5), Fission),
        Target(Machine, AtMost(1.0 / 20.0), Fission),
    ]).with_baseline("bare-start"),
    row("unlabel-404", "Label removal to 404, p50", "ms", &[]).with_baseline("label-event"),
    row("start", "Cold start by a fork, p50", "ms", &[
        Target(Machine, AtMost(1.1), Own("start-without-rule", "one without the address rule")),
    ]).with_baseline("start-without-rule"),
    row("connection", "A function's own connection, p50", "ms", &[]).with_baseline("host-connection"),
    row("connection-cost", "The address rule's part in that", "ms", &[Target(Machine, AtMost(0.3), Nothing)]),
    row("download", "A function's own download", "MiB/s", &[
        Target(Machine, AtLeast(0.5), Own("host-download", "the host's")),
    ]).with_baseline("host-download"),
    row("neighbour-quiet", "Neighbour when quiet, p99", "ms", &[]).with_baseline("generator-p99"),
    row("neighbour-noisy", "Neighbour under noise, p99", "ms", &[Target(Always, AtMost(1.0), P99Budget)]),
    row("neighbour-failures", "Neighbour under noise: failed", "calls", &[Target(Always, AtMost(0.0), Nothing)]),
    row("tenants", "Idle tenants", "count", &[
        Target(Cluster, AtLeast(1_000.0), Nothing),
        Target(Machine, AtLeast(10_000.0), Nothing),
    ]),
    row("tenant-memory", "Memory per idle tenant", "KiB", &[Target(Always, AtMost(64.0), Nothing)]),
    row("tenant-first", "Label to route of the first tenants, p50", "ms", &[]),
    row("tenant-last", "Label to route of the last tenants, p50", "ms", &[
        Target(Always, AtMost(2.0), Own("tenant-first", "the first")),
    ]),
];

impl Target {
    pub fn applies_to(&self, subject: Subject) -> bool {
        subject.platform == Platform::Meitner
            && match self.0 {
                Always => true,
                Machine => subject.place == Place::Machine,
                Cluster => subject.place == Place::Cluster,
                ClusterWith(server) => subject.place == Place::Cluster && subject.server == server,
            }
    }

    /// Such as "1/9.1 of Fission's (target 1/7, met)". Nothing if the figure to compare with was not measured.
    pub fn evaluate(&self, value: f64, run: &Run, fission: Option<&Run>, row: &Row) -> Option<String> {
        let (base, name) = match self.2 {
            Nothing => (1.0, None),
            Fission => (fission?.figure(row.figure)?, Some("Fission's")),
            Own(figure, name) => (run.figure(figure)?, Some(name)),
            P99Budget => {
                (2.0 * run.figure("neighbour-quiet")? + run.figure("generator-p99")?, Some("the p99 budget"))
            }
        };
        let ratio = Some(value / base).filter(|ratio| ratio.is_finite())?;
        let (bound, met) = match self.1 {
            AtMost(bound) => (bound, ratio <= bound),
            AtLeast(bound) => (bound, ratio >= bound),
        };
        let met = if met { "met" } else { "**missed**" };
        Some(match name {
            Some(name) if ratio <= 0.5 => {
                format!("{} of {name} (target {}, {met})", factor(ratio), factor(bound))
            }
            Some(name) => format!("{} × {name} (target {}, {met})", factor(ratio), factor(bound)),
            None => format!("target {}, {met}", number(bound)),
        })
    }
}

fn factor(ratio: f64) -> String {
    if ratio > 0.0 && ratio <= 0.5 { format!("1/{}", number(1.0 / ratio)) } else { number(ratio) }
}

/// About three digits, without trailing zeros.
pub fn number(value: f64) -> String {
    let decimals = match value.abs() {
        100.0.. => return format!("{value:.0}"),
        10.0.. => 1,
        size if size > 0.0 && size < 0.01 => 5,
        _ => 2,
    };
    format!("{value:.decimals$}").trim_end_matches('0').trim_end_matches('.').to_owned()
}

//! What is measured.

mod cold;
mod neighbour;
mod network;
mod tenants;
mod warm;

use std::fmt;

use anyhow::Result;
use clap::ValueEnum;

use crate::{Options, results::Record, testbed::Testbed};

const POOL: usize = 3;

/// In the order in which they run: memory before anything has grown it, and last what leaves the most behind.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Scenario {
    /// The control plane's memory before any work
    IdleMemory,
    /// A first call, from a full pool
    ColdStart,
    /// The same with 5 Secrets and 5 ConfigMaps
    ColdSecrets,
    /// 10 first calls at once to one function
    BurstOne,
    /// 10 first calls at once to 10 functions
    BurstMany,
    /// A first call to a `newdeploy` function with no instance
    Newdeploy,
    /// The baselines of the above: a bare pod or process starting, and its server loading
    Bare,
    /// Latency, rate and CPU of warm calls, beside nginx
    Warm,
    /// On one machine, a function's own connections and downloads, beside the host's
    Network,
    /// 500 clients of a function with a `concurrency` of 20
    Overload,
    /// From the label to the route and the first answer, and from its removal to 404
    Onboarding,
    /// A tenant's latency while another floods, crashes and logs
    NoisyNeighbour,
    /// Memory and onboarding time with thousands of tenants
    IdleTenants,
}

pub fn chosen(named: &[Scenario]) -> impl Iterator<Item = Scenario> {
    Scenario::value_variants().iter().copied().filter(|scenario| named.is_empty() || named.contains(scenario))
}

impl Scenario {
    /// Fission has no limits per tenant, and no pool of 0 that answers.
    pub fn runs_on_fission(self) -> bool {
        !matches!(self, Self::Network | Self::NoisyNeighbour | Self::IdleTenants)
    }

    pub fn run(self, testbed: &Testbed, options: &Options, record: &mut Record) -> Result<()> {
        let scenario = match self {
            Self::IdleMemory => tenants::idle_memory,
            Self::ColdStart => cold::plain,
            Self::ColdSecrets => cold::with_secrets,
            Self::BurstOne => cold::burst_to_one,
            Self::BurstMany => cold::burst_to_many,
            Self::Newdeploy => cold::newdeploy,
            Self::Bare => cold::bare,
            Self::Warm => warm::beside_nginx,
            Self::Network => network::beside_the_host,
            Self::Overload => warm::overload,
            Self::Onboarding => tenants::onboarding,
            Self::NoisyNeighbour => neighbour::noisy,
            Self::IdleTenants => tenants::idle,
        };
        scenario(&Bench { testbed, options }, record)
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

struct Bench<'a> {
    testbed: &'a Testbed,
    options: &'a Options,
}

impl Bench<'_> {
    /// How much to do: with `--quick`, on a cluster, or on one machine.
    fn size<T>(&self, quick: T, cluster: T, machine: T) -> T {
        match (self.options.quick, self.testbed.is_cluster()) {
            (true, _) => quick,
            (_, true) => cluster,
            _ => machine,
        }
    }
}

//! The benchmark: `cargo xtask bench -- --help`. docs/performance.md describes the method.

mod api;
mod baseline;
mod chart;
mod client;
mod load;
mod procfs;
mod report;
mod results;
mod scenarios;
mod targets;
mod tenant;
mod testbed;
mod wait;

use std::{path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};

use crate::{
    results::{Place, Platform, Run, Server, Subject},
    scenarios::Scenario,
    testbed::Testbed,
};

/// Measures Meitner on this machine, or a platform on the test cluster.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench", args_conflicts_with_subcommands = true)]
struct Options {
    #[command(subcommand)]
    mode: Option<Mode>,
    /// What to run [default: all]
    scenarios: Vec<Scenario>,
    /// Use tiny counts: shows that everything runs, and gives no usable figures
    #[arg(long)]
    quick: bool,
    /// Where to write the results [default: target/bench/SUBJECT.json]
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// How many idle tenants to make [default: 10000, on a cluster 1000]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(40..=20_000))]
    tenants: Option<u16>,
    /// How long the overload lasts [default: 10, on a cluster 30]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=60))]
    overload_seconds: Option<u64>,
    /// The server to start on this machine
    #[arg(long, value_name = "FILE", env = "MEITNER_BINARY")]
    binary: Option<PathBuf>,

    /// Install Meitner on a test cluster of its own, measure it there, and delete that cluster (needs root)
    #[arg(long, conflicts_with = "kubeconfig", help_heading = "Cluster")]
    cluster: bool,
    /// Measure the platform that is installed on this test cluster; run inside `cargo xtask cluster exec`
    #[arg(long, value_name = "FILE", help_heading = "Cluster")]
    kubeconfig: Option<PathBuf>,
    /// [default: meitner]
    #[arg(long, requires = "kubeconfig", help_heading = "Cluster")]
    platform: Option<Platform>,
    /// The namespace of the control plane [default: the platform's name]
    #[arg(long, requires = "kubeconfig", help_heading = "Cluster")]
    namespace: Option<String>,
    /// As http://IP:PORT [default: the Service `router` in that namespace]
    #[arg(long, value_name = "URL", requires = "kubeconfig", help_heading = "Cluster")]
    router_url: Option<String>,
    /// The Python environment's image
    #[arg(long, default_value = "ghcr.io/fission/python-env:latest", help_heading = "Cluster")]
    image: String,
    /// Whose Python server that image holds [default: the platform's own]
    #[arg(long, requires = "kubeconfig", help_heading = "Cluster")]
    server: Option<Server>,
}

#[derive(Subcommand)]
enum Mode {
    /// Merge the results of several runs into the tables and charts of docs/performance.md, and check the targets
    Report {
        /// Of two runs of one subject, the later file's figures count
        #[arg(required = true)]
        results: Vec<PathBuf>,
        #[arg(long, value_name = "FOLDER", default_value = "target/bench")]
        out: PathBuf,
    },
}

fn main() -> Result<()> {
    #[allow(deprecated, reason = "the provider that the server uses")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let options = Options::parse();
    match &options.mode {
        Some(Mode::Report { results, out }) => report::write(results, out),
        None if options.cluster => on_a_new_cluster(),
        None => measure(&options),
    }
}

fn measure(options: &Options) -> Result<()> {
    procfs::raise_descriptor_limit()?;
    let platform = options.platform.unwrap_or(Platform::Meitner);
    let own_server = if platform == Platform::Fission { Server::Stock } else { Server::Ours };
    let subject = Subject {
        place: if options.kubeconfig.is_some() { Place::Cluster } else { Place::Machine },
        platform,
        server: options.server.unwrap_or(own_server),
    };
    let mut run = Run::new(subject, options.quick);
    let file = options.json.clone().unwrap_or_else(|| format!("target/bench/{}.json", subject.slug()).into());
    for scenario in scenarios::chosen(&options.scenarios) {
        if platform == Platform::Fission && !scenario.runs_on_fission() {
            eprintln!("{scenario}: left out, as Fission lacks what it measures");
            continue;
        }
        // On one machine each scenario gets a new server, so that none pays for what another left.
        let testbed = Testbed::open(options, subject)?;
        run.record(scenario, |record| scenario.run(&testbed, options, record));
        run.save(&file)?;
    }
    println!("\n{}\nResults are in {}", report::summary(std::slice::from_ref(&run)), file.display());
    let broken: Vec<_> = run.scenarios.iter().filter(|(_, record)| record.broke.is_some()).collect();
    ensure!(broken.is_empty(), "{} of the scenarios did not finish", broken.len());
    Ok(())
}

fn on_a_new_cluster() -> Result<()> {
    let xtask = |arguments: &[&str]| {
        let mut command = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
        // A name of its own spares the cluster that the tests use.
        command.env("CLUSTER_NAME", "meitner-bench").env_remove("CLUSTER_STATE");
        command.args(["xtask", "cluster"]).args(arguments);
        command
    };
    let run = |command: &mut Command| {
        ensure!(command.status().context("cannot run cargo")?.success(), "{command:?} failed");
        Ok(())
    };
    let result = run(&mut xtask(&["install", "--environments", "python"])).and_then(|()| {
        let with_kubeconfig = r#"exec "$0" --kubeconfig "$KUBECONFIG" "$@""#;
        let mut inside = xtask(&["exec", "--", "sh", "-c", with_kubeconfig]);
        inside.arg(std::env::current_exe()?);
        run(inside.args(std::env::args_os().skip(1).filter(|argument| argument != "--cluster")))
    });
    result.and(run(&mut xtask(&["down"])))
}

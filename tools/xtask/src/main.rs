//! Repository tasks, the same on a laptop and in CI: `cargo xtask --help`.

mod cargo;
mod chaos;
mod cluster;
mod images;
mod layers;
mod lint;
mod shell;
mod test;
mod tools;
mod vm;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::shell::Run;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run the tests, fetching the programs that they need into target/tools
    Test {
        /// Then run the cluster tests too, on a test cluster of their own (needs root)
        #[arg(long)]
        cluster: bool,
        /// Instead run the sandbox's tests, or those with NAME in theirs, under systemd and cgroup v2 in qemu
        #[arg(long, value_name = "NAME", conflicts_with = "cluster")]
        vm: Option<Option<String>>,
    },
    /// Check formatting, lints and types in every language
    Lint,
    /// Write all images to target/images/images.tar, without Docker
    Images(images::Options),
    /// Work with the one-node test cluster (needs root)
    #[command(subcommand)]
    Cluster(ClusterTask),
    /// Check the promises of docs/reliability.md with faults on the test cluster (needs root)
    Chaos(chaos::Options),
    /// Measure speed and memory; takes the options of the benchmark program (`-- --help`)
    Bench {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        options: Vec<String>,
    },
}

#[derive(Subcommand)]
enum ClusterTask {
    /// Start it
    Up,
    /// Start it, build and load the images, and install the chart in namespace `meitner`
    Install {
        #[command(flatten)]
        images: images::Options,
        /// A value for the chart, as for `helm --set`
        #[arg(long = "set", value_name = "KEY=VALUE")]
        values: Vec<String>,
    },
    /// Run a command on the node's network, with KUBECONFIG set and kubectl on the PATH
    Exec {
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Run only the cluster tests, on a test cluster of their own
    Test,
    /// Stop it and delete its state
    Down,
}

fn main() -> Result<()> {
    let exec_dir = std::env::current_dir()?;
    let task = Task::parse();
    std::env::set_current_dir(shell::root())?;
    match task {
        Task::Test { vm: Some(filter), .. } => vm::run_tests(filter.as_deref()),
        Task::Test { cluster, .. } => {
            test::on_one_machine()?;
            if cluster { test::on_a_cluster() } else { Ok(()) }
        }
        Task::Lint => lint::all(),
        Task::Images(options) => images::build(&options).map(|archive| println!("{}", archive.display())),
        Task::Cluster(ClusterTask::Up) => cluster::up(),
        Task::Cluster(ClusterTask::Install { images, values }) => {
            cluster::up_with(&images)?;
            cluster::install_chart(&values)
        }
        Task::Cluster(ClusterTask::Exec { command }) => {
            let status = cluster::exec().args(command).current_dir(exec_dir).status()?;
            std::process::exit(status.code().unwrap_or(1))
        }
        Task::Cluster(ClusterTask::Test) => test::on_a_cluster(),
        Task::Cluster(ClusterTask::Down) => cluster::down(),
        Task::Chaos(options) => chaos::on_a_cluster(&options),
        Task::Bench { options } => {
            let built = cargo::build(&["--release", "--package", "meitner", "--package", "bench"])?;
            shell::command(built.path("bench")?)
                .env("MEITNER_BINARY", built.path("meitner")?)
                .args(options)
                .run()
        }
    }
}

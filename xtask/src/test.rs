//! The test suites.

use anyhow::Result;

use crate::{
    cargo::{self, Built},
    cluster, images,
    shell::{Run, command},
    tools,
};

pub fn on_one_machine() -> Result<()> {
    tools::for_tests()?;
    command("cargo").args(["test", "--workspace", "--no-fail-fast", "--", "--quiet"]).run()
}

pub fn on_a_cluster() -> Result<()> {
    let built = cargo::build_for_tests()?;
    let archive = images::build(&images::Options::for_tests(built.binaries()?))?;
    cluster::down()?;
    cluster::up()?;
    let outcome = cluster::import(&archive).and_then(|()| run_cluster_suites(&built));
    if outcome.is_err() {
        cluster::show_state();
    }
    outcome.and(cluster::down())
}

fn run_cluster_suites(built: &Built) -> Result<()> {
    let kubeconfig = cluster::kubeconfig()?;
    let run = |suite: &str, package: &str| {
        let mut tests = cluster::exec();
        tests.arg(built.path(suite)?).arg("--test-threads=2");
        tests.env("MEITNER_TEST_KUBECONFIG", &kubeconfig).current_dir(package).run()
    };
    cluster::install_chart(&["watchScope=cluster".to_owned()])?;
    run("contract", "crates/embedded")?;
    run("scenarios", "crates/meitner")?;
    // It changes the chart's values itself, to cover both watch scopes.
    run("cluster", "crates/meitner")
}

//! The test suites.

use std::path::PathBuf;

use anyhow::Result;

use crate::{
    cargo::{self, Built},
    chaos, cluster, images,
    shell::{Run, command, root, target},
    tools,
};

pub fn on_one_machine() -> Result<()> {
    tools::for_tests()?;
    command("cargo").args(["test", "--workspace", "--no-fail-fast", "--", "--quiet"]).run()
}

pub fn on_a_cluster() -> Result<()> {
    let built = cargo::build_for_tests()?;
    let images = images::Options::for_tests(built.binaries()?);
    cluster::install_programs()?;
    let archive = images::build(&images)?;
    cluster::down()?;
    cluster::up()?;
    let outcome = cluster::import(&archive).and_then(|()| run_cluster_suites(&built));
    if outcome.is_err() {
        cluster::show_state();
    }
    outcome.and(cluster::down())
}

fn run_cluster_suites(built: &Built) -> Result<()> {
    let (kubeconfig, wheels) = (cluster::kubeconfig()?, fetch_wheels()?);
    let run = |suite: &str, package: &str, filters: &[&str]| {
        let mut tests = cluster::exec();
        tests.arg(built.path(suite)?).arg("--test-threads=2").args(filters);
        tests
            .env("MEITNER_TEST_CLUSTER_SCRIPT", root().join(cluster::SCRIPT))
            .env("MEITNER_TEST_WHEELS", &wheels);
        tests.env("MEITNER_TEST_KUBECONFIG", &kubeconfig).current_dir(package).run()
    };
    cluster::install_chart(&["watchScope=cluster".to_owned()])?;
    run("contract", "crates/api/local-apiserver", &["objects::", "watches::"])?;
    run("scenarios", "crates/meitner", &[])?;
    // It changes the chart's values itself, to cover both watch scopes.
    run("cluster", "crates/meitner", &["--nocapture"])?;
    chaos::run_short(built)
}

/// For the test of a build, since the node cannot reach a package index.
fn fetch_wheels() -> Result<PathBuf> {
    let folder = target("tools/wheels");
    let mut pip = command("python3");
    pip.args(["-m", "pip", "download", "--quiet", "--disable-pip-version-check", "--only-binary=:all:"]);
    pip.args(["-r", "examples/python-dependency/requirements.txt", "--dest"]).arg(&folder).run()?;
    Ok(folder)
}

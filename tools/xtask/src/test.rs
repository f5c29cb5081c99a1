//! The test suites.

use std::path::PathBuf;

use anyhow::Result;

use crate::{
    cargo::{self, Built},
    chaos, cluster, images,
    shell::{Run, command, target},
    tools,
};

pub fn on_one_machine() -> Result<()> {
    tools::for_tests()?;
    command("cargo").args(["test", "--workspace", "--no-fail-fast", "--", "--quiet"]).run()
}

pub fn on_a_cluster() -> Result<()> {
    let built = cargo::build_for_tests()?;
    let images = images::Options::for_tests(built.binaries()?);
    cluster::run_tests(&images, false, || run_cluster_suites(&built))
}

fn run_cluster_suites(built: &Built) -> Result<()> {
    let wheels = fetch_wheels()?;
    let run = |suite: &str, package: &str, arguments: &[&str]| {
        let mut tests = cluster::suite(built.path(suite)?)?;
        tests.args(arguments).env("MEITNER_TEST_WHEELS", &wheels).current_dir(package).run()
    };
    cluster::install_chart(&["watchScope=cluster".to_owned()])?;
    run("contract", "crates/api/local-apiserver", &["--test-threads=2", "objects::", "watches::"])?;
    run("scenarios", "crates/meitner", &["--test-threads=2"])?;
    // These mostly wait for pods. They set the chart's values themselves, to cover both watch scopes.
    run("cluster", "crates/meitner", &["--test-threads=5"])?;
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

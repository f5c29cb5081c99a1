//! Programs that tests and lints need. Missing ones are fetched into `target/tools`.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};

use crate::shell::{Run, command, is_installed, target};

/// Each program with the conda-forge package that has it.
const FROM_CONDA: [(&str, &str); 4] =
    [("kubectl", "kubernetes-client=1.34"), ("weed", "seaweedfs"), ("go", "go-nocgo"), ("node", "nodejs")];

pub fn for_tests() -> Result<()> {
    ensure!(is_installed("python3"), "the tests need python3 with pip on the PATH");
    from_conda(&FROM_CONDA)?;
    from_debian("promtool", "prometheus")?;
    from_debian("docker-registry", "docker-registry")?;
    // Only root runs the test that makes a LAN.
    if !is_installed("ip") && command("id").arg("-u").read()?.trim() == "0" {
        install("iproute2")?;
    }
    browser()?;
    node_packages()
}

pub fn for_lints() -> Result<()> {
    from_debian("shellcheck", "shellcheck")?;
    let python = target("tools/python");
    if !python.join("bin/mypy").exists() {
        command("python3").args(["-m", "venv"]).arg(&python).run()?;
        command(python.join("bin/pip"))
            .args(["install", "--quiet", "-r", "tools/xtask/lint-requirements.txt"])
            .run()?;
    }
    node_packages()
}

fn node_packages() -> Result<()> {
    command("npm").args(["ci", "--silent", "--no-audit", "--no-fund"]).run()
}

/// Chromium needs too many libraries to be unpacked by itself, so this one takes root.
fn browser() -> Result<()> {
    if is_installed("chromium") || std::env::var_os("CHROMIUM").is_some() {
        return Ok(());
    }
    install("chromium")
        .context("the console's test needs a browser: install chromium, or name one in the variable CHROMIUM")
}

/// Takes root.
pub fn install(package: &str) -> Result<()> {
    let _ = command("apt-get").args(["update", "-qq"]).run();
    let mut install = command("apt-get");
    install.args(["install", "-y", "-qq", "--no-install-recommends", package]);
    install.env("DEBIAN_FRONTEND", "noninteractive").read().map(drop)
}

fn from_conda(programs: &[(&str, &str)]) -> Result<()> {
    let (missing, packages): (Vec<&str>, Vec<&str>) =
        programs.iter().filter(|(program, _)| !is_installed(program)).copied().unzip();
    if missing.is_empty() {
        return Ok(());
    }
    ensure!(
        is_installed("micromamba"),
        "the tests need {} on the PATH; install them, or micromamba, with which they are fetched for you",
        missing.join(", ")
    );
    let prefix = target("tools/conda");
    let verb = if prefix.join("conda-meta").exists() { "install" } else { "create" };
    command("micromamba").args([verb, "-y", "-q", "-c", "conda-forge", "-p"]).arg(prefix).args(packages).run()
}

fn from_debian(program: &str, package: &str) -> Result<()> {
    if is_installed(program) {
        return Ok(());
    }
    update_package_lists()?;
    unpack(&[package], &target("tools/debian"))
        .with_context(|| format!("install {program} and run this again"))
}

/// With package lists of our own: the machine's may be missing or stale, and only root can update them.
pub fn apt(program: &str) -> Command {
    let (mut apt, downloads) = (command(program), target("tools/downloads"));
    apt.arg("-qq").arg(format!("-oDir::State::Lists={}", downloads.join("lists").display()));
    apt.args(["-oDir::Cache::pkgcache=", "-oDir::Cache::srcpkgcache=", "-oAPT::Sandbox::User=root"]);
    apt.current_dir(downloads);
    apt
}

pub fn update_package_lists() -> Result<()> {
    fs::create_dir_all(target("tools/downloads/lists/partial"))?;
    // One unreachable source must not stop the download; if it matters, the download says so.
    let _ = apt("apt-get").arg("update").run();
    Ok(())
}

pub fn unpack(packages: &[&str], into: &Path) -> Result<()> {
    apt("apt-get").arg("download").args(packages).run()?;
    fs::create_dir_all(into)?;
    for entry in fs::read_dir(target("tools/downloads"))? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "deb") {
            command("dpkg-deb").arg("-x").arg(&path).arg(into).run()?;
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

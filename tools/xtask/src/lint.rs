//! Formatting, lints and types, for every language in the repository.

use anyhow::{Result, ensure};

use crate::{
    shell::{Run, command, target},
    tools,
};

pub fn all() -> Result<()> {
    tools::for_lints()?;
    command("cargo").args(["fmt", "--all", "--check"]).run()?;
    // The fuzz targets are a workspace of their own.
    command("cargo").args(["fmt", "--manifest-path=tools/fuzz/Cargo.toml", "--check"]).run()?;
    let python_tool = |name: &str| command(target("tools/python/bin").join(name));
    python_tool("ruff").arg("check").run()?;
    python_tool("mypy").run()?;
    command("npx").args(["eslint", "."]).run()?;
    command("npx").arg("tsc").run()?;
    for module in files("*/go.mod")? {
        let folder = module.trim_end_matches("go.mod");
        command("go").args(["vet", "./..."]).current_dir(folder).run()?;
    }
    let scripts = [files("*.sh")?, files("./environments/*/build")?].concat();
    command("shellcheck")
        .args([".ci/run", "tools/xtask/testcluster", "tools/xtask/vm/init", "tools/xtask/vm/run-tests"])
        .args(scripts)
        .run()?;
    let locked = std::fs::read_to_string("Cargo.lock")?;
    ensure!(
        !locked.contains("aws-lc"),
        "a dependency pulls in aws-lc; turn its default features off and use ring"
    );
    // `--all-targets` leaves out the suites that `cargo test` does not run, even if they are named beside it.
    for targets in [&["--all-targets"][..], &["--test=cluster", "--test=chaos", "--test=fission_cli"]] {
        command("cargo")
            .args(["clippy", "--locked", "--workspace"])
            .args(targets)
            .args(["--", "--deny", "warnings"])
            .run()?;
    }
    Ok(())
}

/// Not asked of git, so that it works in an unpacked release too.
fn files(pattern: &str) -> Result<Vec<String>> {
    let prune = ". ( -name target -o -name node_modules -o -name .git ) -prune -o -type f -path";
    let found = command("find").args(prune.split(' ')).args([pattern, "-print"]).read()?;
    Ok(found.lines().map(str::to_owned).collect())
}

//! Building, and finding what was built.

use std::{collections::HashMap, path::PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell::{Run, command};

/// Executables by target name. Those that only run a target's unit tests are left out.
pub struct Built(HashMap<String, PathBuf>);

impl Built {
    pub fn path(&self, target: &str) -> Result<&PathBuf> {
        self.0.get(target).with_context(|| format!("cargo built nothing named {target}"))
    }

    /// The folder of `meitner` and `meitner-agent`.
    pub fn binaries(&self) -> Result<PathBuf> {
        Ok(self.path("meitner")?.with_file_name(""))
    }
}

pub fn build(arguments: &[&str]) -> Result<Built> {
    let mut cargo = command("cargo");
    cargo.args(["build", "--message-format=json-render-diagnostics"]).args(arguments);
    Ok(Built(cargo.read()?.lines().filter_map(executable).collect()))
}

/// The binaries and the cluster's suites, with the features that `cargo test --workspace` uses, so nothing builds twice.
pub fn build_for_tests() -> Result<Built> {
    let suites = ["--test=contract", "--test=scenarios", "--test=cluster", "--test=chaos"];
    build(&[&["--workspace", "--bins"][..], &suites].concat())
}

fn executable(message: &str) -> Option<(String, PathBuf)> {
    let message: Value = serde_json::from_str(message).ok()?;
    if message["profile"]["test"] == true && message["target"]["kind"][0] != "test" {
        return None;
    }
    Some((message["target"]["name"].as_str()?.to_owned(), message["executable"].as_str()?.into()))
}

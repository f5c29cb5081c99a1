//! The direction of dependencies between crates. Dev-dependencies do not count.
#![allow(clippy::unwrap_used)]

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    process::Command,
};

use serde_json::Value;

/// Each group, its folders, and the other groups that it may depend on. The first folder that matches counts.
#[rustfmt::skip]
const GROUPS: &[(&str, &[&str], &[&str])] = &[
    ("worker",   &["crates/worker"],   &[]),
    ("api",      &["crates/api"],      &[]),
    // The part of `control/` that all subscribers build on.
    ("tenancy",  &["crates/control/tenancy", "crates/control/limits"], &["api"]),
    ("traffic",  &["crates/traffic"],  &["api", "tenancy"]),
    ("events",   &["crates/events"],   &["api", "tenancy", "traffic"]),
    ("backends", &["crates/backends"], &["api", "tenancy", "traffic", "worker"]),
    ("control",  &["crates/control"],  &["api", "tenancy", "traffic", "worker", "backends"]),
    ("cli",      &["crates/cli"],      &["api", "tenancy", "traffic", "events"]),
    ("server",   &["crates/server"],   &["api", "tenancy", "traffic", "worker", "backends", "control", "events"]),
    ("binaries", &["crates/meitner"],  &["worker", "cli", "server"]),
    ("tools",    &["tools"],           &[]),
];

/// Nothing in this folder may depend on that package, even indirectly.
const FORBIDDEN: &[(&str, &str)] = &[
    ("crates/worker", "kube"),
    ("crates/worker", "kube-core"),
    ("crates/worker", "k8s-openapi"),
    ("crates/control/tenancy", "meitner-resources"),
    ("crates/control/archives", "meitner-agent"),
    ("crates/backends/pods", "meitner-control-api"),
    ("crates/events/triggers", "meitner-router"),
];

struct Package {
    name: String,
    /// From the repository's root. `None` for a package from a registry.
    manifest: Option<String>,
    dependencies: Vec<String>,
}

impl Package {
    fn is_in(&self, folder: &str) -> bool {
        self.manifest.as_ref().is_some_and(|manifest| Path::new(manifest).starts_with(folder))
    }

    /// Its group, and those that it may depend on.
    fn group(&self) -> (&str, &[&str]) {
        let found = GROUPS.iter().find(|(_, folders, _)| folders.iter().any(|folder| self.is_in(folder)));
        let (group, _, allowed) = found.unwrap_or_else(|| panic!("{} is in none of GROUPS", self.name));
        (group, allowed)
    }
}

/// By package ID.
fn packages() -> BTreeMap<String, Package> {
    let arguments = ["metadata", "--format-version=1", "--locked", "--filter-platform=host-tuple"];
    let output = Command::new(env!("CARGO")).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let root = text(&metadata["workspace_root"]) + "/";
    let read = |node: &Value| {
        let package = items(&metadata["packages"]).find(|package| package["id"] == node["id"]).unwrap();
        let manifest =
            package["source"].is_null().then(|| text(&package["manifest_path"]).replacen(&root, "", 1));
        let counts = |edge: &&Value| items(&edge["dep_kinds"]).any(|kind| kind["kind"] != "dev");
        let dependencies = items(&node["deps"]).filter(counts).map(|edge| text(&edge["pkg"])).collect();
        (text(&node["id"]), Package { name: text(&package["name"]), manifest, dependencies })
    };
    items(&metadata["resolve"]["nodes"]).map(read).collect()
}

fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().unwrap().iter()
}

#[test]
fn groups_depend_only_on_those_below_them() {
    let packages = packages();
    let mut violations = Vec::new();
    for package in packages.values().filter(|package| package.manifest.is_some()) {
        let (group, allowed) = package.group();
        for dependency in
            package.dependencies.iter().map(|id| &packages[id]).filter(|it| it.manifest.is_some())
        {
            let (other, _) = dependency.group();
            if other != group && !allowed.contains(&other) {
                violations.push(format!("{} ({group}) -> {} ({other})", package.name, dependency.name));
            }
        }
    }
    assert!(violations.is_empty(), "GROUPS does not allow {violations:#?}");
}

#[test]
fn no_forbidden_package_is_reached() {
    let packages = packages();
    let mut violations = Vec::new();
    for (folder, forbidden) in FORBIDDEN {
        let starts = packages.values().filter(|package| package.is_in(folder));
        let mut pending: Vec<_> = starts.map(|package| (package, package.name.clone())).collect();
        let exists = packages.values().any(|package| package.name == *forbidden);
        assert!(exists && !pending.is_empty(), "the rule for {folder} and {forbidden} is stale");
        let mut seen = BTreeSet::new();
        while let Some((package, path)) = pending.pop() {
            for id in package.dependencies.iter().filter(|id| seen.insert(*id)) {
                pending.push((&packages[id], format!("{path} -> {}", packages[id].name)));
            }
            violations.extend((package.name == *forbidden).then_some(path));
        }
    }
    assert!(violations.is_empty(), "FORBIDDEN does not allow {violations:#?}");
}

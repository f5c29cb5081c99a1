//! Which data folder `backup` saves: that of the server which the other commands talk to.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::{ArgMatches, parser::ValueSource};
use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig},
};

use crate::{
    flags::Flags,
    target::{self, LocalServer, default_data_dir},
};

/// The admin's kubeconfig, which a server writes to its data folder at each start.
const KUBECONFIG: &str = "kubeconfig";

pub async fn data_dir_of_target(matches: &ArgMatches) -> Result<PathBuf> {
    let flags = Flags::new(matches);
    let has_flag = ["kubeconfig", "kube-context"].iter().any(|name| matches.contains_id(name));
    if let Some(named) = matches.get_one::<PathBuf>("data-dir")
        && (!has_flag || matches.value_source("data-dir") == Some(ValueSource::CommandLine))
    {
        return Ok(named.clone());
    }
    let files: Vec<PathBuf> = match (flags.get::<String>("kubeconfig"), std::env::var_os("KUBECONFIG")) {
        (Some(file), _) => vec![file.into()],
        (_, Some(list)) if !list.is_empty() => std::env::split_paths(&list).collect(),
        _ => Vec::new(),
    };
    let folder_of = |file: PathBuf| Some(file.canonicalize().ok()?.parent()?.to_owned());
    let [running, last] = [LocalServer::running(), LocalServer::last()].map(|it| folder_of(it?.kubeconfig));
    if files.is_empty() && !has_flag {
        return running.map_or_else(|| only_folder(last), Ok);
    }
    let target = target::config(flags).await?;
    // The running server first: a folder and its restored copy have the same kubeconfig.
    let known = running.into_iter().chain(files.into_iter().filter_map(folder_of)).chain(last);
    for folder in known.chain([default_data_dir()]) {
        if is_folder_of(&folder, &target).await {
            return Ok(folder);
        }
    }
    bail!(
        "the kubeconfig names the server at {}, whose data folder is not known here. Run `meitner backup` on that \
         server's machine, with its --data-dir. On Kubernetes, back up the cluster's objects and the archive store",
        target.cluster_url
    )
}

/// With no server running or named, the last server's folder or the default one, unless both were used.
fn only_folder(last: Option<PathBuf>) -> Result<PathBuf> {
    let default = default_data_dir();
    let Some(last) = last else { return Ok(default) };
    if default.join(KUBECONFIG).exists()
        && default.canonicalize().context("cannot read the data folder")? != last
    {
        bail!(
            "no server runs, and both {} and {} hold data; choose one with --data-dir",
            last.display(),
            default.display()
        );
    }
    Ok(last)
}

async fn is_folder_of(folder: &Path, target: &Config) -> bool {
    // A copy of the kubeconfig may have the same name.
    let file = Kubeconfig::read_from(folder.join(KUBECONFIG)).ok().filter(|_| folder.join("format").exists());
    let Some(file) = file else { return false };
    let own = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
    own.is_ok_and(|own| own.cluster_url == target.cluster_url && own.root_cert == target.root_cert)
}

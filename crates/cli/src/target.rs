//! Which server the CLI talks to.

use std::{
    fs::File,
    net::{SocketAddr, TcpStream},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use serde::{Deserialize, Serialize};

use crate::flags::Flags;

fn user_folder(variable: &str, under_home: &str) -> Option<PathBuf> {
    let set = std::env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from);
    Some(set.or_else(|| Some(std::env::home_dir()?.join(under_home)))?.join("meitner"))
}

pub fn default_data_dir() -> PathBuf {
    user_folder("XDG_DATA_HOME", ".local/share").unwrap_or_else(|| "meitner-data".into())
}

/// A note that `meitner serve` leaves for the CLI, so that it finds the server whatever its data folder.
#[derive(Serialize, Deserialize, PartialEq)]
pub struct LocalServer {
    pub kubeconfig: PathBuf,
    pub api: SocketAddr,
}

impl LocalServer {
    fn file() -> Option<PathBuf> {
        Some(user_folder("XDG_STATE_HOME", ".local/state")?.join("local-server.v1.json"))
    }

    /// Whether or not it still runs.
    pub(crate) fn last() -> Option<Self> {
        serde_json::from_slice(&std::fs::read(Self::file()?).ok()?).ok()
    }

    pub(crate) fn running() -> Option<Self> {
        let server = Self::last()?;
        let listens = TcpStream::connect_timeout(&server.api, Duration::from_secs(1)).is_ok();
        (listens && server.kubeconfig.exists()).then_some(server)
    }

    /// Makes this the local server, unless another one runs. Says whether it is.
    pub fn announce(&self) -> std::io::Result<bool> {
        let Some(file) = Self::file() else { return Ok(false) };
        if Self::running().is_some_and(|other| other.api != self.api) {
            return Ok(false);
        }
        std::fs::create_dir_all(file.parent().unwrap_or(Path::new(".")))?;
        // Over the old note, which needs no new space on a full disk.
        let (note, file) =
            (serde_json::to_vec(self)?, File::options().create(true).write(true).truncate(false).open(file)?);
        file.write_all_at(&note, 0)?;
        file.set_len(note.len() as u64)?;
        Ok(true)
    }
}

pub async fn config(flags: Flags<'_>) -> Result<Config> {
    let options = KubeConfigOptions { context: flags.get("kube-context"), ..KubeConfigOptions::default() };
    let from_variable = std::env::var_os("KUBECONFIG").is_some_and(|value| !value.is_empty());
    let read = |path: &Path| {
        Kubeconfig::read_from(path).with_context(|| format!("cannot read the kubeconfig {}", path.display()))
    };
    let kubeconfig = if let Some(path) = flags.get::<String>("kubeconfig") {
        read(Path::new(&path))?
    } else if from_variable || options.context.is_some() {
        Kubeconfig::read().context("cannot read the kubeconfig; check $KUBECONFIG or ~/.kube/config")?
    } else if let Some(server) = LocalServer::running() {
        read(&server.kubeconfig)?
    } else if let Some(path) =
        std::env::home_dir().map(|home| home.join(".kube/config")).filter(|path| path.exists())
    {
        read(&path)?
    } else if let Ok(in_cluster) = Config::incluster() {
        return Ok(tuned(in_cluster));
    } else {
        bail!(
            "no server found. Start one with `meitner serve`, or name a cluster with --kubeconfig or $KUBECONFIG"
        );
    };
    Ok(tuned(
        Config::from_custom_kubeconfig(kubeconfig, &options).await.context("cannot use the kubeconfig")?,
    ))
}

fn tuned(mut config: Config) -> Config {
    config.connect_timeout = Some(Duration::from_secs(10));
    config
}

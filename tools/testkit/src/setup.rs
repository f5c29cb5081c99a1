//! A private copy of the program, with a home of its own.

use std::{
    ffi::{OsStr, OsString},
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

use crate::{Platform, cluster_kubeconfig};

/// Where toolchains keep themselves and their settings: a variable, and its default in the real home.
const TOOL_SETTINGS: [(&str, &str); 7] = [
    ("PYENV_ROOT", ".pyenv"),
    ("ASDF_DATA_DIR", ".asdf"),
    ("VOLTA_HOME", ".volta"),
    ("PIP_CONFIG_FILE", ".config/pip/pip.conf"),
    ("PIP_CONFIG_FILE", ".pip/pip.conf"),
    ("NPM_CONFIG_USERCONFIG", ".npmrc"),
    ("GOENV", ".config/go/env"),
];

pub struct Setup {
    /// A link of our own, so that a rebuild does not change it and a test may replace it.
    pub binary: PathBuf,
    pub data_dir: PathBuf,
    /// The flags of `serve`. Listeners that they do not name get free ports.
    pub args: Vec<String>,
    /// The server's own variables.
    pub env: Vec<(String, OsString)>,
    /// A command that takes the server's after it, and becomes the server.
    pub(crate) launcher: Vec<OsString>,
    pub(crate) scratch: PathBuf,
    folder: TempDir,
    _binary_folder: TempDir,
}

impl Setup {
    /// Use [`crate::setup!`].
    pub fn new(built: &str, scratch: &str) -> Self {
        #[allow(deprecated, reason = "the provider that the product uses")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        fs::create_dir_all(scratch).unwrap();
        let (folder, binary_folder) = (tempfile::tempdir().unwrap(), tempfile::tempdir_in(scratch).unwrap());
        let binary = binary_folder.path().join("meitner");
        fs::hard_link(built, &binary).or_else(|_| fs::copy(built, &binary).map(drop)).unwrap();
        for name in ["home", "work"] {
            fs::create_dir(folder.path().join(name)).unwrap();
        }
        let (data_dir, scratch) = (folder.path().join("data"), scratch.into());
        Self {
            binary,
            data_dir,
            args: Vec::new(),
            env: Vec::new(),
            launcher: Vec::new(),
            scratch,
            folder,
            _binary_folder: binary_folder,
        }
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    pub fn env(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.env.push((name.to_owned(), value.into()));
        self
    }

    /// Starts a server on this machine.
    pub async fn start(self) -> Platform {
        Platform::start(self).await
    }

    /// Uses the cluster that `MEITNER_TEST_KUBECONFIG` names, once Meitner answers there.
    pub async fn join_cluster(self) -> Platform {
        let kubeconfig =
            cluster_kubeconfig().expect("MEITNER_TEST_KUBECONFIG should name the cluster's kubeconfig");
        Platform::join(self, kubeconfig).await
    }

    /// The cluster if one is named, else a server on this machine.
    pub async fn start_or_join(self) -> Platform {
        if cluster_kubeconfig().is_some() { self.join_cluster().await } else { self.start().await }
    }

    /// The working folder of commands.
    pub fn work_dir(&self) -> PathBuf {
        self.folder.path().join("work")
    }

    pub fn home(&self) -> PathBuf {
        self.folder.path().join("home")
    }

    pub(crate) fn log_file(&self) -> PathBuf {
        self.folder.path().join("server.log")
    }

    /// Any program, with the temporary home and no kubeconfig.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        for (name, _) in std::env::vars_os() {
            if ["XDG_", "MEITNER_", "FISSION_", "KUBE"]
                .iter()
                .any(|start| name.to_string_lossy().starts_with(start))
            {
                command.env_remove(name);
            }
        }
        for (name, default) in TOOL_SETTINGS {
            let path = std::env::home_dir().map(|home| home.join(default)).filter(|path| path.exists());
            command.envs(path.filter(|_| std::env::var_os(name).is_none()).map(|path| (name, path)));
        }
        command.env("HOME", self.home()).current_dir(self.work_dir());
        command
    }

    /// `meitner serve`, for a test of a start that fails.
    pub fn serve_command(&self) -> Command {
        let words: Vec<&OsStr> =
            self.launcher.iter().map(AsRef::as_ref).chain([self.binary.as_os_str()]).collect();
        let mut command = self.command(words[0]);
        command
            .args(&words[1..])
            .arg("serve")
            .arg("--data-dir")
            .arg(&self.data_dir)
            .args(&self.args)
            .envs(self.env.iter().cloned());
        for listener in ["--listen", "--api-listen", "--admin-listen"] {
            if !self.args.iter().any(|flag| flag.split('=').next() == Some(listener)) {
                command.args([listener, "127.0.0.1:0"]);
            }
        }
        command
    }

    /// Writes a file in the working folder.
    pub fn write(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.work_dir().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }
}

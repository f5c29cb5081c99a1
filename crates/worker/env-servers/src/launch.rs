//! The command lines that start a server or a build on this machine.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::toolchain::{self, Toolchain, holds_private_files};
use crate::{Error, Kind, SERVER_COMMAND, files, index_settings};

const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
const TRUST_VARIABLES: [&str; 4] =
    ["NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "SSL_CERT_DIR", "SSL_CERT_FILE"];

/// A process to start with a cleared environment.
#[derive(Clone)]
pub struct Launch {
    pub program: PathBuf,
    pub args: Vec<OsString>,
    /// Includes `PATH`. The caller adds `HOME` and what the contract names. A build's may hold the
    /// host's passwords, which must not reach a tenant.
    pub env: Vec<(String, String)>,
    /// Files and folders that exist and that a sandbox must show at the same paths, besides the system's.
    pub read_only_paths: Vec<PathBuf>,
}

/// The servers, written to disk. Cheap to clone.
#[derive(Clone)]
pub struct Servers(Arc<Installed>);

struct Installed {
    dir: PathBuf,
    files: PathBuf,
    /// Asked for at the start: once an upgrade has replaced the file, the system names a deleted one.
    program: PathBuf,
    kinds: HashMap<Kind, Resolved>,
}

/// Only successes are kept, so a tool that is installed later is found.
#[derive(Default)]
pub(crate) struct Resolved {
    toolchain: Mutex<Option<Toolchain>>,
    server: Mutex<Option<Launch>>,
    build: Mutex<Option<Launch>>,
    pub installing: tokio::sync::Mutex<()>,
}

fn once<T: Clone>(slot: &Mutex<Option<T>>, make: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    let mut slot = slot.lock();
    match &*slot {
        Some(value) => Ok(value.clone()),
        None => Ok(slot.insert(make()?).clone()),
    }
}

impl Servers {
    /// Writes the embedded files under `dir`, where installed libraries are kept too.
    pub fn install(dir: impl AsRef<Path>) -> io::Result<Servers> {
        std::fs::create_dir_all(&dir)?;
        let dir = dir.as_ref().canonicalize()?;
        let files = files::write(&dir)?;
        let kinds = Kind::ALL.into_iter().map(|kind| (kind, Resolved::default())).collect();
        Ok(Servers(Arc::new(Installed { dir, files, program: std::env::current_exe()?, kinds })))
    }

    /// How to start the server. The first call for a kind blocks while it asks the interpreter.
    ///
    /// The result holds before and after [`Servers::install_libraries`], and a server that already
    /// runs finds the libraries when it is specialized.
    pub fn launch(&self, kind: Kind) -> Result<Launch, Error> {
        once(&self.resolved(kind).server, || {
            let mut launch = match kind {
                Kind::Python | Kind::PythonFastapi => self.python_server(kind)?,
                Kind::Node => self.interpreted_server(kind, &[], "server.mjs")?,
                Kind::Go | Kind::Binary => builtin_server(kind, &self.0.program),
            };
            launch.pass_on(
                TRUST_VARIABLES.iter().filter_map(|name| Some((name.to_string(), std::env::var(name).ok()?))),
            );
            Ok(launch)
        })
    }

    /// How to run the built-in build. Its `PATH` has `build` and the toolchain, so a Package's own command
    /// can replace `program`. The caller adds `SRC_PKG`, `DEPLOY_PKG` and a writable `HOME` and `TMPDIR`.
    /// The first call for a kind blocks while it asks the package manager for its settings.
    pub fn build_launch(&self, kind: Kind) -> Result<Launch, Error> {
        once(&self.resolved(kind).build, || {
            let toolchain = self.toolchain(kind)?;
            let scripts = self.files_of(kind);
            let path = [Some(scripts.as_path()), toolchain.as_ref().map(Toolchain::bin)];
            let mut launch = Launch::new(scripts.join("build"), path.into_iter().flatten());
            launch.read_only_paths.push(self.0.dir.clone());
            launch.read_only_paths.extend(toolchain.iter().flat_map(Toolchain::folders));
            launch.pass_on(index_settings::of_host(kind, toolchain.as_ref()));
            Ok(launch)
        })
    }

    fn python_server(&self, kind: Kind) -> Result<Launch, Error> {
        let launch = self.interpreted_server(kind, &["-usB"], "server.py")?;
        let modules = self.files_of(Kind::Python).join("meitner_env");
        if !modules.join("__pycache__").exists() {
            // Instances cannot write bytecode. Without it they only start more slowly.
            let _ =
                toolchain::output_of(Command::new(&launch.program).args(["-ISm", "compileall"]).arg(modules));
        }
        Ok(launch)
    }

    fn interpreted_server(&self, kind: Kind, flags: &[&str], script: &str) -> Result<Launch, Error> {
        let probe = if kind == Kind::Node { toolchain::NODE } else { toolchain::PYTHON };
        let toolchain = once(&self.resolved(kind).toolchain, || probe.run())?;
        let mut launch = Launch::new(toolchain.program.clone(), [toolchain.bin()]);
        launch.args.extend(flags.iter().map(OsString::from));
        launch.args.push(self.files_of(kind).join(script).into());
        if let Some((libraries, _)) = self.libraries(kind)? {
            launch.env.push(("MEITNER_LIBRARIES".to_owned(), libraries.to_string_lossy().into_owned()));
        }
        launch.read_only_paths.push(self.0.dir.clone());
        launch.read_only_paths.extend(toolchain.folders());
        Ok(launch)
    }

    /// Where the kind's libraries are once installed, and the text that lists them.
    pub(crate) fn libraries(&self, kind: Kind) -> Result<Option<(PathBuf, &'static str)>, Error> {
        let list =
            files::text(&format!("{kind}/libraries.txt")).or(files::text(&format!("{kind}/package.json")));
        let Some(list) = list else { return Ok(None) };
        let version = self.toolchain(kind)?.map(|toolchain| toolchain.version).unwrap_or_default();
        let name = format!("libraries-{kind}-{}", files::fingerprint([list, &version]));
        Ok(Some((self.0.dir.join(name), list)))
    }

    fn toolchain(&self, kind: Kind) -> Result<Option<Toolchain>, Error> {
        let probe = match kind {
            Kind::Python | Kind::PythonFastapi => toolchain::PYTHON,
            Kind::Node => toolchain::NODE,
            Kind::Go => toolchain::GO,
            Kind::Binary => return Ok(None),
        };
        once(&self.resolved(kind).toolchain, || probe.run()).map(Some)
    }

    fn files_of(&self, kind: Kind) -> PathBuf {
        self.0.files.join(kind.name())
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.0.dir
    }

    pub(crate) fn resolved(&self, kind: Kind) -> &Resolved {
        &self.0.kinds[&kind]
    }
}

fn builtin_server(kind: Kind, program: &Path) -> Launch {
    let mut launch = Launch::new(program.to_owned(), []);
    launch.args = vec![SERVER_COMMAND.into(), kind.name().into()];
    launch.read_only_paths.push(program.to_owned());
    launch
}

impl Launch {
    fn new<'a>(program: PathBuf, path: impl IntoIterator<Item = &'a Path>) -> Launch {
        let folders: Vec<_> =
            path.into_iter().map(Path::to_string_lossy).chain([SYSTEM_PATH.into()]).collect();
        let env = vec![("PATH".to_owned(), folders.join(":")), ("LANG".to_owned(), "C.UTF-8".to_owned())];
        Launch { program, args: Vec::new(), env, read_only_paths: Vec::new() }
    }

    /// Adds the host's settings, and shows the certificates and local indexes that they name.
    fn pass_on(&mut self, settings: impl IntoIterator<Item = (String, String)>) {
        for (name, value) in settings {
            for path in value.split([' ', ',']).map(|word| Path::new(word.trim_start_matches("file://"))) {
                let shown = self.read_only_paths.iter().any(|shown| path.starts_with(shown));
                if path.is_absolute() && path.exists() && !shown && !holds_private_files(path) {
                    self.read_only_paths.push(path.to_owned());
                }
            }
            self.env.push((name, value));
        }
    }
}

//! Running builds in the builder container, which needs nothing of ours but a shell.
//!
//! That container runs [`builder_command`], a loop that executes each script that appears in the shared volume.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::{
    fs::File,
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader},
    sync::Mutex,
    task::spawn_blocking,
    time::sleep,
};

use crate::{
    session::Reporter,
    wire::{self, Build, Report},
};
use meitner_packaging::{build_command, pack::pack, source::place_source, unpack::Limits};

/// The shared volume, below the root.
pub const PACKAGES: &str = "packages";
const MAX_LINE_BYTES: u64 = 8 << 10;

/// The builder container's command.
pub fn builder_command(packages: &Path) -> [String; 3] {
    let job = quote(&packages.join("job").to_string_lossy());
    // A shell handles a signal only between commands, or in `wait`.
    let script = format!(
        "trap exit TERM; while :; do \
         if [ -f {job} ]; then mv {job} {job}.sh; sh {job}.sh & wait $!; else sleep 0.1 || sleep 1; fi; done"
    );
    ["sh".into(), "-c".into(), script]
}

pub(crate) struct Builder {
    packages: PathBuf,
    /// How many builds there have been. Held during a build.
    builds: Mutex<u64>,
}

/// The files of one build.
#[derive(Clone)]
struct BuildFiles {
    folder: PathBuf,
    previous: PathBuf,
}

impl Builder {
    pub fn new(root: &Path) -> Self {
        Self { packages: root.join(PACKAGES), builds: Mutex::new(0) }
    }

    pub async fn build(
        &self,
        build: Build,
        source: &mut (impl AsyncRead + Unpin),
        reporter: &Reporter,
    ) -> io::Result<()> {
        let mut builds = self.builds.lock().await;
        let folder = |number: u64| self.packages.join(number.to_string());
        let job = BuildFiles { previous: folder(*builds), folder: folder(*builds + 1) };
        *builds += 1;
        fs::create_dir(&job.folder)?;
        wire::copy(source, &mut File::create(job.file("archive")).await?, build.size).await?;
        if let Err(why) = self.run(&job, build, reporter).await {
            return reporter.send(&Report::BuildFailed(why.to_string())).await;
        }
        let mut result = File::open(job.file("result")).await?;
        let size = result.metadata().await?.len();
        let mut writer = reporter.0.lock().await;
        wire::write(&mut *writer, &wire::encode(&Report::Built { size })?).await?;
        wire::copy(&mut result, &mut *writer, size).await
    }

    async fn run(&self, job: &BuildFiles, build: Build, reporter: &Reporter) -> io::Result<()> {
        let (program, arguments) = build_command::split(&build.command).map_err(io::Error::other)?;
        let (prepared, command) = (job.clone(), (program.clone(), arguments.clone()));
        let enclosing = spawn_blocking(move || prepared.prepare(&command.0, &command.1)).await??;
        fs::write(job.file("script"), job.script(&program, &arguments))?;
        fs::rename(job.file("script"), self.packages.join("job"))?;
        match job.follow(reporter).await?.trim() {
            "0" => {}
            "127" => {
                return Err(io::Error::other(format!(
                    "the build command {program:?}, or a program that it runs, is not in the builder image; \
                     check buildcmd and builder.command"
                )));
            }
            status => {
                let message = format!("the build command {program:?} ended with status {status:.8}");
                return Err(io::Error::other(message));
            }
        }
        let (built, result) = (job.deploy(), job.file("result"));
        let packed =
            spawn_blocking(move || pack(&built, &enclosing, &result, build.keep_archive, Limits::default()));
        packed.await?.map_err(io::Error::other)
    }
}

impl BuildFiles {
    fn file(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// Unique in the pod, because the Go script copies it into GOPATH under its own name.
    fn source(&self) -> PathBuf {
        self.file(&format!("source-{}", self.folder.file_name().unwrap_or_default().display()))
    }

    fn deploy(&self) -> PathBuf {
        self.file("deploy")
    }

    /// Returns the source's enclosing folder.
    fn prepare(&self, program: &str, arguments: &[String]) -> io::Result<PathBuf> {
        let enclosing =
            place_source(&self.file("archive"), &self.source(), program, arguments, Limits::default())
                .map_err(io::Error::other)?;
        fs::remove_file(self.file("archive"))?;
        fs::write(self.file("log"), "")?;
        open_to_all(&self.folder)?;
        Ok(enclosing)
    }

    /// The two containers may run as different users, so the builder's side opens up and clears away its own files.
    fn script(&self, program: &str, arguments: &[String]) -> String {
        let path = |path: &Path| quote(&path.to_string_lossy());
        let (source, deploy) = (path(&self.source()), path(&self.deploy()));
        let (log, status) = (path(&self.file("log")), path(&self.file("status")));
        let working = path(&if self.source().is_dir() { self.source() } else { self.folder.clone() });
        let previous = path(&self.previous);
        let words = arguments.iter().fold(quote(program), |line, word| format!("{line} {}", quote(word)));
        format!(
            "rm -rf {previous}\n\
             (cd {working} && export SRC_PKG={source} DEPLOY_PKG={deploy} && exec {words}) </dev/null >>{log} 2>&1\n\
             status=$?\n\
             chmod -R a+rX {deploy} 2>/dev/null\n\
             umask 022\n\
             echo $status >{status}.tmp && mv {status}.tmp {status} || kill $PPID\n"
        )
    }

    /// Sends the log as it grows, and returns the exit status.
    async fn follow(&self, reporter: &Reporter) -> io::Result<String> {
        let mut log = BufReader::new(File::open(self.file("log")).await?);
        let mut line = Vec::new();
        loop {
            // Read before the log, so that no line written before the end is missed.
            let status = fs::read_to_string(self.file("status")).ok();
            loop {
                let left = MAX_LINE_BYTES - line.len() as u64;
                let at_end = (&mut log).take(left).read_until(b'\n', &mut line).await? == 0;
                let whole = line.ends_with(b"\n") || line.len() as u64 == MAX_LINE_BYTES;
                if whole || (at_end && status.is_some() && !line.is_empty()) {
                    let text = String::from_utf8_lossy(&line).trim_end_matches(['\r', '\n']).to_owned();
                    reporter.send(&Report::Log(text)).await?;
                    line.clear();
                }
                if at_end {
                    break;
                }
            }
            match status {
                Some(status) => return Ok(status),
                None => sleep(Duration::from_millis(50)).await,
            }
        }
    }
}

/// Builds write into their source, as whichever user the image names.
fn open_to_all(path: &Path) -> io::Result<()> {
    let metadata = fs::symlink_metadata(path)?;
    if metadata.is_symlink() {
        return Ok(());
    }
    let mode = if metadata.permissions().mode() & 0o100 == 0 { 0o666 } else { 0o777 };
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    if metadata.is_dir() {
        for entry in fs::read_dir(path)? {
            open_to_all(&entry?.path())?;
        }
    }
    Ok(())
}

fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

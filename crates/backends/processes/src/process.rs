//! Starting supervisors, and following each until it and all below it are gone.

use std::{
    collections::BTreeMap,
    io,
    os::{fd::OwnedFd, unix::net::UnixStream as StdUnixStream},
    path::PathBuf,
    pin::pin,
    sync::Arc,
    time::Duration,
};

use meitner_backend::Progress;
use meitner_sandbox::protocol::{Exit, Placement, Plan, Report, encode};
use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{UnixStream, unix::pipe},
    process::{Child, Command},
    sync::{mpsc, watch},
    task::JoinSet,
    time::timeout,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    blocking,
    cgroups::{ProgramGroup, Shortage},
    folders,
    folders::Scratch,
    network::{self, Access},
    output::read_lines,
};

/// How long a supervisor that was told to stop gets before it is killed.
const STOP_TIMEOUT: Duration = Duration::from_secs(30);
/// Outside a sandbox, a stray process may keep the output open.
const OUTPUT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
pub struct Status {
    /// Its process ID, once it has started.
    pub supervisor: Option<u32>,
    pub listening: bool,
    pub placed: Option<Result<(), String>>,
    /// Set once no process is left and all output has been read.
    pub exit: Option<Exit>,
    /// Set with `exit` if that came from a lack of memory.
    pub shortage: Option<Shortage>,
}

pub struct Ending {
    pub exit: Exit,
    pub shortage: Option<Shortage>,
}

pub struct Spawn {
    pub plan: Plan,
    /// The plan's folder, kept until the processes are gone.
    pub folder: Arc<Scratch>,
    /// The plan's cgroup, likewise.
    pub cgroup: Option<Arc<ProgramGroup>>,
    /// What the program may reach through its broker, if it has one.
    pub access: Option<Access>,
    /// Tells apart those who start processes in one namespace.
    pub owner: u64,
    pub output: Progress,
}

#[derive(Clone)]
struct Control {
    owner: u64,
    stop: CancellationToken,
    status: watch::Receiver<Status>,
}

/// Dropping it ends the processes.
pub struct Process {
    control: Control,
    commands: mpsc::Sender<Vec<u8>>,
    _stop: DropGuard,
}

impl Process {
    pub fn status(&self) -> Status {
        self.control.status.borrow().clone()
    }

    /// The status once `reached` holds or the process has ended.
    pub fn until<F>(&self, reached: F) -> impl Future<Output = Status> + use<F>
    where
        F: Fn(&Status) -> bool,
    {
        let mut status = self.control.status.clone();
        async move {
            let found = status.wait_for(|status| reached(status) || status.exit.is_some()).await;
            found.map_or(Status { exit: Some(Exit::Stopped), ..Status::default() }, |status| status.clone())
        }
    }

    pub fn ended(&self) -> impl Future<Output = Ending> + use<> {
        let status = self.until(|_| false);
        async {
            let Status { exit, shortage, .. } = status.await;
            Ending { exit: exit.unwrap_or(Exit::Stopped), shortage }
        }
    }

    /// `None` if the process ended first.
    pub async fn place(&self, placement: &Placement) -> Option<Result<(), String>> {
        self.commands.send(encode(placement).ok()?).await.ok()?;
        self.until(|status| status.placed.is_some()).await.placed
    }

    pub async fn stop(&self) {
        self.control.stop.cancel();
        self.ended().await;
    }
}

/// Completes a sentence that starts with the program.
pub fn describe(exit: &Exit, shortage: Option<Shortage>) -> String {
    if let Some(shortage) = shortage {
        return format!("ran out of memory {}", shortage.limit());
    }
    match exit {
        Exit::NotStarted(why) => format!("could not start: {why}"),
        Exit::Exited(code) => format!("exited with code {code}"),
        Exit::Signalled(signal) => match signal_name(*signal) {
            Some(name) => format!("was killed by signal {signal} ({name})"),
            None => format!("was killed by signal {signal}"),
        },
        Exit::Stopped => "was stopped".to_owned(),
    }
}

fn signal_name(number: i32) -> Option<&'static str> {
    let names = [
        (Signal::ABORT, "SIGABRT"),
        (Signal::BUS, "SIGBUS"),
        (Signal::FPE, "SIGFPE"),
        (Signal::ILL, "SIGILL"),
        (Signal::KILL, "SIGKILL"),
        (Signal::SEGV, "SIGSEGV"),
        (Signal::SYS, "SIGSYS"),
        (Signal::TERM, "SIGTERM"),
    ];
    names.into_iter().find(|(signal, _)| signal.as_raw() == number).map(|(_, name)| name)
}

/// By namespace, then by folder. Each entry is removed by the task that follows it.
type Running = Arc<Mutex<BTreeMap<(String, String), Control>>>;

pub struct Supervisors {
    program: PathBuf,
    running: Running,
    tasks: Mutex<JoinSet<()>>,
}

impl Supervisors {
    pub fn new(program: PathBuf) -> Self {
        Self { program, running: Running::default(), tasks: Mutex::default() }
    }

    pub fn count(&self) -> usize {
        self.running.lock().len()
    }

    /// A failure to start shows as the process's exit.
    pub fn spawn(&self, job: Spawn) -> Process {
        let (status, watched) = watch::channel(Status::default());
        let (commands, taken) = mpsc::channel(1);
        let control = Control { owner: job.owner, stop: CancellationToken::new(), status: watched };
        let key = (job.plan.namespace.clone(), job.folder.id.clone());
        self.running.lock().insert(key.clone(), control.clone());

        let (program, running, stop) = (self.program.clone(), self.running.clone(), control.stop.clone());
        let mut tasks = self.tasks.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn(async move {
            let cgroup = job.cgroup.clone();
            let exit = follow(program, job, taken, &status, stop).await;
            let exit = exit.unwrap_or_else(|error| Exit::NotStarted(error.to_string()));
            let shortage = match cgroup.filter(|_| exit != Exit::Exited(0)) {
                Some(cgroup) => blocking(move || cgroup.shortage()).await.unwrap_or_default(),
                None => None,
            };
            running.lock().remove(&key);
            status.send_modify(|status| (status.exit, status.shortage) = (Some(exit), shortage));
        });
        Process { _stop: control.stop.clone().drop_guard(), control, commands }
    }

    /// Ends a namespace's processes, or those of one owner in it, and returns when they are gone.
    pub async fn stop(&self, namespace: &str, owner: Option<u64>) {
        let chosen: Vec<Control> = (self.running.lock().range((namespace.to_owned(), String::new())..))
            .take_while(|((found, _), _)| found == namespace)
            .filter(|(_, control)| owner.is_none_or(|owner| owner == control.owner))
            .map(|(_, control)| control.clone())
            .collect();
        chosen.iter().for_each(|control| control.stop.cancel());
        for mut control in chosen {
            let _ = control.status.wait_for(|status| status.exit.is_some()).await;
        }
    }
}

async fn follow(
    program: PathBuf,
    job: Spawn,
    mut commands: mpsc::Receiver<Vec<u8>>,
    status: &watch::Sender<Status>,
    stop: CancellationToken,
) -> io::Result<Exit> {
    let folder = job.folder.clone();
    let title = [job.plan.namespace.clone(), job.plan.name.clone()];
    let (gateway, theirs) = job.plan.is_brokered().then(network::channel).transpose()?.unzip();
    let (mut child, mut socket, output) = blocking(move || launch(program, title, &folder, theirs)).await??;
    status.send_modify(|status| status.supervisor = child.id());
    let (reports, mut writer) = socket.split();
    let plan = encode(&job.plan)?;

    let send_commands = async {
        let write = async {
            writer.write_all(&plan).await?;
            while let Some(command) = commands.recv().await {
                writer.write_all(&command).await?;
            }
            io::Result::Ok(())
        };
        stop.run_until_cancelled(write).await;
        // The end of its input is what tells a supervisor to stop.
        let _ = writer.shutdown().await;
        tokio::time::sleep(STOP_TIMEOUT).await;
    };
    let open_sockets = async {
        if let Some((gateway, access)) = gateway.zip(job.access.as_ref()) {
            // Its end also ends a broker's wait for an answer.
            stop.run_until_cancelled(access.serve(gateway, &*job.output)).await;
        }
        std::future::pending().await
    };
    let supervise = async {
        let reported = tokio::select! {
            exit = read_reports(reports, status) => exit,
            () = send_commands => None,
            () = open_sockets => None,
        };
        if reported.is_none() {
            let _ = child.start_kill();
        }
        let child_status = child.wait().await?;
        Ok(reported.unwrap_or_else(|| match std::os::unix::process::ExitStatusExt::signal(&child_status) {
            Some(signal) => Exit::Signalled(signal),
            None => Exit::NotStarted(format!("its supervisor ended with {child_status}")),
        }))
    };
    let (mut supervise, mut read) = (pin!(supervise), pin!(read_lines(output, |line| (job.output)(line))));
    tokio::select! {
        exit = &mut supervise => {
            let _ = timeout(OUTPUT_TIMEOUT, read).await;
            exit
        }
        () = &mut read => supervise.await,
    }
}

async fn read_reports(
    reports: tokio::net::unix::ReadHalf<'_>,
    status: &watch::Sender<Status>,
) -> Option<Exit> {
    let mut lines = BufReader::with_capacity(512, reports).lines();
    loop {
        match serde_json::from_str(&lines.next_line().await.ok()??).ok()? {
            Report::Entered => {}
            Report::Listening => status.send_modify(|status| status.listening = true),
            Report::Placed(placed) => status.send_modify(|status| status.placed = Some(placed)),
            Report::Ended(exit) => return Some(exit),
        }
    }
}

/// The `title` only tells a reader of `ps` whose process this is.
fn launch(
    program: PathBuf,
    title: [String; 2],
    folder: &Scratch,
    gateway: Option<OwnedFd>,
) -> io::Result<(Child, UnixStream, pipe::Receiver)> {
    folders::create_private(&folder.path)?;
    let (ours, theirs) = StdUnixStream::pair()?;
    ours.set_nonblocking(true)?;
    let (output, writer) = io::pipe()?;
    let (socket, output) = (UnixStream::from_std(ours)?, pipe::Receiver::from_owned_fd(output.into())?);
    let child = Command::new(&program)
        .arg0("meitner")
        .arg(meitner_sandbox::COMMAND)
        .args(title)
        .env_clear()
        .current_dir("/")
        .stdin(OwnedFd::from(theirs))
        .stdout(writer.try_clone()?)
        .stderr(gateway.unwrap_or_else(|| writer.into()))
        .spawn()
        .map_err(|error| {
            io::Error::new(error.kind(), format!("cannot run {}: {error}", program.display()))
        })?;
    Ok((child, socket, output))
}

//! The process outside the sandbox: it takes commands, reports, and cleans up.
#![allow(unsafe_code)]

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, PipeReader, Read, Write},
    os::fd::{AsFd, AsRawFd, OwnedFd, RawFd},
};

use rustix::process::Pid;
use serde::de::DeserializeOwned;

use crate::{
    Context, Isolator,
    broker::{Broker, Surroundings},
    cgroup::Cgroup,
    confined::Confined,
    init,
    landlocked::{self, Landlocked},
    protocol::{Exit, Plan, Report, encode},
    unconfined::Unconfined,
};

pub fn supervise() -> io::Result<()> {
    close_inherited_descriptors();
    // Leaves the server's terminal, so the program cannot type into it and Ctrl-C lets requests drain.
    rustix::process::setsid().step("start a session")?;
    let mut server = Channel(BufReader::new(File::from(io::stdin().as_fd().try_clone_to_owned()?)));
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    let plan: Plan = server.receive()?;
    let exit = run(&plan, &mut server).unwrap_or_else(|error| Exit::NotStarted(error.to_string()));
    // Without a root of its own the folder holds Secrets, and the server may no longer be there to remove it.
    if !plan.has_own_root() && !plan.keep_folder {
        let _ = fs::remove_dir_all(&plan.folder);
    }
    let _ = server.send(&Report::Ended(exit));
    Ok(())
}

fn run(plan: &Plan, server: &mut Channel) -> io::Result<Exit> {
    Cgroup::open_all(&plan.supervisor_cgroups)?.iter().try_for_each(Cgroup::join)?;
    let (ready, ready_writer) = io::pipe()?;
    let (reports, report_writer) = io::pipe()?;
    let gateway = plan.is_brokered().then(|| io::stderr().as_fd().try_clone_to_owned()).transpose()?;
    rustix::stdio::dup2_stderr(io::stdout())?;
    let mut isolator = isolator_for(plan)?;
    let (broker, handover) = broker_for(plan, gateway)?.unzip();
    // SAFETY: this process has one thread, so the child may go on as any program would.
    let forked = unsafe { libc::fork() };
    if forked < 0 {
        return Err(io::Error::last_os_error()).step("start a process");
    }
    let Some(init) = Pid::from_raw(forked) else {
        drop((ready, reports, broker));
        // SAFETY: init never returns, so `server` is neither used nor dropped in this process.
        unsafe { libc::close(server.descriptor()) };
        init::run(plan, isolator, handover, ready_writer, report_writer)
    };
    drop((ready_writer, report_writer, handover));
    // A broken socket means the same as a closed one.
    let exit = relay(server, &*isolator, broker, ready, reports).unwrap_or(Exit::Stopped);
    isolator.end(init);
    Ok(exit)
}

fn isolator_for(plan: &Plan) -> io::Result<Box<dyn Isolator + '_>> {
    match &plan.confinement {
        None => Ok(Box::new(Unconfined::new(plan)?)),
        Some(confinement) if confinement.method.has_own_root() => {
            Ok(Box::new(Confined::new(plan, confinement)?))
        }
        Some(confinement) => Ok(Box::new(Landlocked::new(plan, confinement)?)),
    }
}

/// Called in the program's namespaces, if it has any.
fn broker_for(plan: &Plan, gateway: Option<OwnedFd>) -> io::Result<Option<(Broker, OwnedFd)>> {
    let Some((confinement, gateway)) = plan.confinement.as_ref().zip(gateway) else { return Ok(None) };
    let surroundings = match plan.has_own_root() {
        true => Surroundings::Namespaces { user: confinement.user },
        false => Surroundings::Host { writable: landlocked::writable(plan, confinement) },
    };
    Broker::new(gateway, surroundings).map(Some)
}

/// Serves both sides until one of them ends.
fn relay(
    server: &mut Channel,
    isolator: &dyn Isolator,
    mut broker: Option<Broker>,
    ready: PipeReader,
    reports: PipeReader,
) -> io::Result<Exit> {
    let mut init = Channel(BufReader::new(File::from(OwnedFd::from(reports))));
    let mut ready = Some(ready);
    loop {
        let ready_descriptor = ready.as_ref().map_or(-1, AsRawFd::as_raw_fd);
        let [from_init, from_program, from_server] = if init.has_buffered() || server.has_buffered() {
            [init.has_buffered(), false, server.has_buffered()]
        } else {
            wait_readable([init.descriptor(), ready_descriptor, server.descriptor()], broker.as_mut())?
        };
        if from_init {
            match init.receive() {
                Ok(Report::Ended(exit)) => return Ok(exit),
                Ok(_) => {}
                Err(_) => return Ok(Exit::Signalled(libc::SIGKILL)),
            }
        }
        if from_program
            && let Some(mut pipe) = ready.take()
            && pipe.read(&mut [0])? == 1
        {
            server.send(&Report::Listening)?;
        }
        if from_server {
            let placed = isolator.place(&server.receive()?);
            server.send(&Report::Placed(placed.map_err(|error| error.to_string())))?;
        }
    }
}

/// Both ends are our own code, which writes whole lines.
struct Channel(BufReader<File>);

impl Channel {
    fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = Vec::new();
        self.0.read_until(b'\n', &mut line)?;
        Ok(serde_json::from_slice(&line)?)
    }

    fn send(&self, report: &Report) -> io::Result<()> {
        self.0.get_ref().write_all(&encode(report)?)
    }

    fn has_buffered(&self) -> bool {
        !self.0.buffer().is_empty()
    }

    fn descriptor(&self) -> RawFd {
        self.0.get_ref().as_raw_fd()
    }
}

/// Waits until one of `own` can be read, and serves the broker meanwhile. Negative descriptors are passed over.
fn wait_readable(own: [RawFd; 3], broker: Option<&mut Broker>) -> io::Result<[bool; 3]> {
    let (interests, timeout) = broker.as_deref().map(Broker::interests).unzip();
    let all = own.map(|fd| (fd, libc::POLLIN)).into_iter().chain(interests.into_iter().flatten());
    let mut watched: Vec<_> = all.map(|(fd, events)| libc::pollfd { fd, events, revents: 0 }).collect();
    let milliseconds = timeout.flatten().map_or(-1, |timeout| timeout.as_millis().min(60_000) as i32 + 1);
    // SAFETY: the pointer and the length describe `watched`.
    while unsafe { libc::poll(watched.as_mut_ptr(), watched.len() as libc::nfds_t, milliseconds) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    let readable = [0, 1, 2].map(|index| watched[index].revents != 0);
    watched.retain(|one| one.revents != 0);
    broker.into_iter().for_each(|broker| broker.serve(&watched));
    Ok(readable)
}

/// Whatever started the server may have left it descriptors, which the program must not get.
fn close_inherited_descriptors() {
    let listed = fs::read_dir("/dev/fd").into_iter().flatten().flatten();
    let open: Vec<RawFd> = listed.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|descriptor| *descriptor > 2) {
        // SAFETY: nothing in this process owns a descriptor yet.
        unsafe { libc::close(descriptor) };
    }
}

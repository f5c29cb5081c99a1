//! The first process in the sandbox: it starts the program, reaps orphans, and says how the program ended.
#![allow(unsafe_code)]

use std::{
    io::{self, PipeWriter, Write},
    os::fd::{AsRawFd, OwnedFd},
    process::Command,
};

use rustix::{
    io::{Errno, FdFlags, fcntl_setfd},
    process::{Pid, WaitOptions, wait},
};

use crate::{
    Context, Isolator,
    protocol::{Exit, Plan, READY_VARIABLE, Report, encode},
};

pub fn run(
    plan: &Plan,
    mut isolator: Box<dyn Isolator + '_>,
    broker: Option<OwnedFd>,
    ready: PipeWriter,
    mut reports: PipeWriter,
) -> ! {
    let exit = enter(&mut *isolator, broker, &mut reports)
        .and_then(|()| isolator.fork_from_zygote(ready).unwrap_or_else(|ready| wait_for(start(plan, ready)?)))
        .unwrap_or_else(|error| Exit::NotStarted(error.to_string()));
    let _ = encode(&Report::Ended(exit)).and_then(|line| reports.write_all(&line));
    // SAFETY: ends the process without running destructors, which are the supervisor's to run.
    unsafe { libc::_exit(0) }
}

fn enter(isolator: &mut dyn Isolator, broker: Option<OwnedFd>, reports: &mut PipeWriter) -> io::Result<()> {
    // Signals to "my process group" then stop short of the supervisor.
    rustix::process::setsid()?;
    isolator.enter(broker)?;
    // After `enter`, because a change of user clears it.
    die_with_parent()?;
    // Fails if the supervisor died before that took hold.
    reports.write_all(&encode(&Report::Entered)?)
}

fn start(plan: &Plan, ready: PipeWriter) -> io::Result<Pid> {
    fcntl_setfd(&ready, FdFlags::empty())?;
    std::env::set_current_dir(&plan.working_folder)
        .step(format_args!("enter {}", plan.working_folder.display()))?;
    let mut command = Command::new(&plan.program);
    command.args(&plan.arguments).env_clear().envs(&plan.variables);
    command.env(READY_VARIABLE, ready.as_raw_fd().to_string());
    // SAFETY: the hook makes one system call.
    unsafe { std::os::unix::process::CommandExt::pre_exec(&mut command, die_with_parent) };
    let child = command.spawn().step(format_args!("run {}", plan.program.display()))?;
    Ok(Pid::from_child(&child))
}

fn die_with_parent() -> io::Result<()> {
    Ok(rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?)
}

fn wait_for(program: Pid) -> io::Result<Exit> {
    loop {
        match wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == program => {
                let exited = Exit::Exited(status.exit_status().unwrap_or(1));
                return Ok(status.terminating_signal().map_or(exited, Exit::Signalled));
            }
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

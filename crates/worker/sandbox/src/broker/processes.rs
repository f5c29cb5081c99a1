//! Signals, limits and scheduling. Without a PID namespace they are allowed only among the program's own
//! processes, which all descend from the supervisor.

use rustix::{
    io::{Errno, Result},
    process::{Pid, getpid},
};

use super::{Outcome, call::Call};
use crate::unconfined::{all_processes, group_of, parent_of};

const MAX_DEPTH: usize = 4096;

/// The process is named in a register, which cannot change.
pub fn judge(call: &Call) -> Result<Outcome> {
    let target = match call.int(0) {
        -1 => return Err(Errno::PERM),
        // A group lies within one session, so any member stands for all.
        group @ ..0 => all_processes().find(|it| group_of(*it).is_some_and(|it| -it.as_raw_pid() == group)),
        process => Pid::from_raw(process),
    };
    let target = target.ok_or(Errno::SRCH)?;
    let mut ancestors =
        std::iter::successors(Some(parent_of(target).ok_or(Errno::SRCH)?), |it| parent_of(*it));
    let is_own = ancestors.by_ref().take(MAX_DEPTH).any(|ancestor| ancestor == getpid());
    is_own.then_some(Outcome::Proceed).ok_or(Errno::PERM)
}

//! Signals, limits and scheduling. Without a PID namespace they are allowed only among the program's own
//! processes, which all descend from the supervisor.

use rustix::{
    io::{Errno, Result},
    process::{Pid, getpid},
};

use super::{Outcome, call::Call};
use crate::unconfined::parent_of;

const MAX_DEPTH: usize = 4096;

/// The process is named in a register, which cannot change.
pub fn judge(call: &Call) -> Result<Outcome> {
    // A group is judged by its leader, and -1, which means all, by the system's first process.
    let target = call.int(0).checked_abs().and_then(Pid::from_raw).ok_or(Errno::INVAL)?;
    let mut ancestors =
        std::iter::successors(Some(parent_of(target).ok_or(Errno::SRCH)?), |it| parent_of(*it));
    let is_own = ancestors.by_ref().take(MAX_DEPTH).any(|ancestor| ancestor == getpid());
    is_own.then_some(Outcome::Proceed).ok_or(Errno::PERM)
}

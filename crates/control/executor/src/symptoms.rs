//! What to tell a function's owner when its code misbehaves.

use std::time::Duration;

use meitner_backend::{Problem, Reason};
use meitner_dispatch::Outcome;
use meitner_resources::{ExecutorType, Function};

fn command(verb: &str, function: &Function, flags: &str) -> String {
    let is_container = verb == "update" && function.executor_type() == ExecutorType::Container;
    let verb = if is_container { "update-container" } else { verb };
    let (namespace, name) = (function.namespace(), function.name());
    format!("meitner fn {verb} -n {namespace} --name {name} {flags}").trim_end().to_owned()
}

pub fn is_of_loading(problem: &Problem) -> bool {
    matches!(problem.reason, Reason::LoadFailed | Reason::LoadTimedOut)
}

/// Whether the code or its limit is to blame, as opposed to whoever deleted a pod.
pub fn is_of_dying(problem: &Problem) -> bool {
    matches!(problem.reason, Reason::Crashed | Reason::OutOfMemory)
}

pub fn loading(function: &Function, so_far: Duration) -> Problem {
    let message = format!(
        "its code has been loading for {} s, of the {} s allowed: what runs at import has not returned. \
         See what it prints",
        so_far.as_secs(),
        function.specialization_timeout().as_secs()
    );
    Problem::new(Reason::Loading, message).cured_by(command("logs", function, "-f"))
}

pub fn load_timed_out(function: &Function) -> Problem {
    let limit = function.specialization_timeout().as_secs();
    let message = format!(
        "loading its code timed out after {limit} s. Move what waits from the import into the handler, \
         or allow more time"
    );
    let flag = format!("--specializationtimeout {}", limit.saturating_mul(2));
    Problem::new(Reason::LoadTimedOut, message).cured_by(command("update", function, &flag))
}

/// `cause` is the backend's account of how an instance ended.
pub fn died(function: &Function, cause: Problem) -> Problem {
    if cause.reason != Reason::Crashed {
        return cause;
    }
    let is_container = function.executor_type() == ExecutorType::Container;
    let flag = if is_container { "--image IMAGE" } else { "--code FILE" };
    cause.continued(". Mend what ends the process, and deploy it").cured_by(command("update", function, flag))
}

pub fn crash_loop(function: &Function, latest: Option<&Problem>) -> Problem {
    match latest {
        Some(latest) => Problem {
            reason: Reason::CrashLoop,
            message: format!("its instances keep ending: {latest}"),
            cure: latest.cure.clone(),
        },
        None => Problem::new(
            Reason::CrashLoop,
            "its instances keep ending or breaking off calls. See what they print",
        )
        .cured_by(command("logs", function, "")),
    }
}

pub fn calls_failing(function: &Function, how: Outcome) -> Problem {
    let what = match how {
        Outcome::ServerError(status) => format!("the function answered with status {status}"),
        Outcome::TimedOut => return calls_timing_out(function),
        _ => "the instance refused the connection or broke off".to_owned(),
    };
    Problem::new(Reason::CallsFailing, format!("its latest calls all failed: {what}. See what it printed"))
        .cured_by(command("logs", function, ""))
}

fn calls_timing_out(function: &Function) -> Problem {
    let (limit, flag) = match &function.spec.streaming {
        Some(streaming) => (streaming.idle_timeout(), "--streamingidletimeout"),
        None => (function.timeout(), "--fntimeout"),
    };
    let seconds = limit.as_secs();
    let message =
        format!("its latest calls all timed out. Make it answer within {seconds} s, or allow more time");
    let flag = format!("{flag} {}", seconds.saturating_mul(2));
    Problem::new(Reason::CallsTimingOut, message).cured_by(command("update", function, &flag))
}

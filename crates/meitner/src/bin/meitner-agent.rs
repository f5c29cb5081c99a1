//! What runs in pods: the sidecar, and the Go and binary environment servers.

use std::process::ExitCode;

fn main() -> ExitCode {
    let mut arguments = std::env::args_os().skip(1);
    match arguments.next().as_ref().and_then(|command| command.to_str()) {
        Some("sidecar") => meitner_agent::run(arguments),
        Some(meitner_env_servers::SERVER_COMMAND) => meitner_env_servers::run_builtin(arguments),
        _ => {
            eprintln!("meitner-agent is started by Meitner, inside function pods. You want `meitner`.");
            ExitCode::from(2)
        }
    }
}

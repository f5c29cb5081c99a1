//! One module for each group of commands.

pub mod archive;
mod canary;
mod console;
mod credentials;
mod environment;
mod function;
mod function_runs;
mod function_settings;
mod package;
mod pod_resources;
mod route;
mod server;
pub mod spec;
pub mod tenant;
mod triggers;

use anyhow::{Result, bail};
use clap::Command;
pub use server::print_completion;

use crate::session::Session;

pub fn all() -> Vec<Command> {
    let mut all = vec![
        tenant::command(),
        environment::command(),
        function::command(),
        package::command(),
        route::command(),
    ];
    all.extend(triggers::commands());
    all.extend([canary::command(), archive::command(), spec::command(), console::command()]);
    all.extend(server::commands());
    all
}

pub async fn run(path: &[&str], session: &Session<'_>) -> Result<()> {
    match *path {
        ["tenant", verb] => tenant::run(verb, session).await,
        ["environment", verb] => environment::run(verb, session).await,
        ["function", verb] => function::run(verb, session).await,
        ["package", verb] => package::run(verb, session).await,
        ["httptrigger", verb] => route::run(verb, session).await,
        ["timetrigger", verb] => triggers::run_timer(verb, session).await,
        ["watch", verb] => triggers::run_watch(verb, session).await,
        ["mqtrigger", verb] => triggers::run_queue(verb, session).await,
        ["canary", verb] => canary::run(verb, session).await,
        ["archive", verb] => archive::run(verb, session).await,
        ["spec", verb] => spec::run(verb, session).await,
        ["console"] => console::run(session).await,
        ["top"] => server::top(session).await,
        ["token", _] => server::log_in(session).await,
        ["check"] => server::check(session).await,
        ["version"] => server::version(session).await,
        [name, ..] => {
            bail!("`{name}` is not supported; `meitner check` and `meitner fn describe` say what is wrong")
        }
        [] => bail!("name a command; `meitner --help` lists them"),
    }
}

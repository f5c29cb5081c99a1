//! The client commands, with Fission's names, flags and defaults.

#[macro_use]
mod output;

mod api;
mod code;
mod commands;
mod control;
mod data_folder;
mod dependents;
mod flags;
mod objects;
mod readiness;
mod session;
mod target;

use anyhow::Result;
use clap::{ArgMatches, Command};
pub use data_folder::data_dir_of_target;
pub use target::{LocalServer, default_data_dir};

use crate::{
    flags::{Flags, number, text},
    session::Session,
};

/// The command tree, without `serve` and the other commands of the server.
pub fn command() -> Command {
    let namespace_aliases = [
        "ns",
        "fnNamespace",
        "fns",
        "envNamespace",
        "envns",
        "pkgNamespace",
        "pkgns",
        "triggerNamespace",
        "triggerns",
        "canaryNamespace",
        "canaryns",
    ];
    let globals = [
        text("namespace", "The tenant's namespace").short('n').aliases(namespace_aliases),
        text("kubeconfig", "The kubeconfig file to use"),
        text("kube-context", "The context to use in the kubeconfig"),
        text("meitner-namespace", "Where Meitner is installed in the cluster")
            .env("MEITNER_NAMESPACE")
            .default_value(meitner_control_api::DEFAULT_NAMESPACE),
        number("verbosity", "0 hides warnings and progress, 2 shows each request")
            .short('v')
            .default_value("1"),
    ];
    Command::new("meitner")
        .about("Serverless functions for many tenants")
        .version(env!("CARGO_PKG_VERSION"))
        .subcommand_required(true)
        .arg_required_else_help(true)
        .args(globals.map(|flag| flag.global(true).help_heading("Global options")))
        .subcommands(commands::all())
}

/// Runs what `matches` asks for. `whole_command` is only used to write shell completions.
pub async fn run(whole_command: Command, matches: &ArgMatches) -> Result<()> {
    let mut path = Vec::new();
    let mut leaf = matches;
    while let Some((name, inner)) = leaf.subcommand() {
        path.push(name);
        leaf = inner;
    }
    let flags = Flags::new(leaf);
    output::set_verbosity(flags.number("verbosity"));
    if path == ["completion"] {
        commands::print_completion(whole_command, flags);
        return Ok(());
    }
    commands::run(&path, &Session::new(flags)).await
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_command_tree_is_consistent() {
        super::command().debug_assert();
    }
}

//! The `meitner` command.

use std::{io::Write, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, value_parser};
use meitner_agent::stderr;
use meitner_cli::LocalServer;
use meitner_server::{Listening, Locations, Options, backup};

/// What the chart's pre-delete hook runs.
const UNINSTALL_HOOK: &str = "__uninstall";

fn main() -> ExitCode {
    // The server starts itself again in these two ways. They must come before any thread exists.
    let mut arguments = std::env::args_os().skip(1);
    match arguments.next().as_ref().and_then(|command| command.to_str()) {
        Some(meitner_sandbox::COMMAND) => return meitner_sandbox::run(),
        Some(meitner_env_servers::SERVER_COMMAND) => return meitner_env_servers::run_builtin(arguments),
        _ => {}
    }
    let matches = command().get_matches();
    let outcome = run(&matches);
    let message = outcome.as_ref().err().map(|error| format!("Error: {error:#}"));
    if matches.subcommand_name() == Some("serve") {
        message.into_iter().for_each(stderr::write_line);
        stderr::flush();
    } else if let Some(message) = message {
        let _ = writeln!(std::io::stderr(), "{message}");
    }
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn command() -> Command {
    let data_dir = Arg::new("data-dir")
        .long("data-dir")
        .value_name("FOLDER")
        .env("MEITNER_DATA_DIR")
        .value_parser(value_parser!(PathBuf))
        .help("Where the server keeps its state [default: ~/.local/share/meitner]");
    let file = Arg::new("FILE").required(true).value_parser(value_parser!(PathBuf));
    meitner_cli::command().subcommands([
        Options::augment_args(Command::new("serve").arg(&data_dir)).about("Run the server").display_order(0),
        Command::new("backup").about("Save a server's data to a file, also while it runs").arg(&file).arg(
            data_dir
                .clone()
                .help("The server's data folder [default: that of the server which the CLI talks to]"),
        ),
        Command::new("restore").about("Make a new data folder from a backup").args([&file, &data_dir]),
        Command::new(UNINSTALL_HOOK).hide(true).arg(Arg::new("NAMESPACE").required(true)),
    ])
}

fn run(matches: &ArgMatches) -> Result<()> {
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange; docs/architecture.md says why we use it"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut builder = match matches.subcommand_name() {
        Some("serve") => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let runtime = builder.enable_all().build()?;
    let outcome = runtime.block_on(dispatch(matches));
    runtime.shutdown_timeout(std::time::Duration::from_secs(2));
    outcome
}

async fn dispatch(matches: &ArgMatches) -> Result<()> {
    let path = |flags: &ArgMatches, name| flags.get_one::<PathBuf>(name).cloned();
    let data_dir = |flags| path(flags, "data-dir").unwrap_or_else(meitner_cli::default_data_dir);
    match matches.subcommand() {
        Some(("serve", flags)) => {
            let text = |name| flags.get_one::<String>(name).cloned();
            let locations = Locations {
                data_dir: data_dir(flags),
                kubeconfig: text("kubeconfig").map(PathBuf::from),
                kube_context: text("kube-context"),
                namespace: std::env::var("POD_NAMESPACE")
                    .ok()
                    .or(text("meitner-namespace"))
                    .unwrap_or_default(),
            };
            meitner_server::serve(Options::from_arg_matches(flags)?, locations, announce).await
        }
        Some(("backup", flags)) => {
            let from = meitner_cli::data_dir_of_target(flags).await?;
            let to = path(flags, "FILE").unwrap_or_default();
            backup::back_up(&from, &to)?;
            Ok(writeln!(std::io::stdout(), "Saved {} to {}", from.display(), to.display())?)
        }
        Some(("restore", flags)) => {
            let (from, to) = (path(flags, "FILE").unwrap_or_default(), data_dir(flags));
            backup::restore(&from, &to).await?;
            Ok(writeln!(
                std::io::stdout(),
                "Restored. Start the server: meitner serve --data-dir {}",
                to.display()
            )?)
        }
        Some((UNINSTALL_HOOK, flags)) => {
            let namespace = flags.get_one::<String>("NAMESPACE").cloned().unwrap_or_default();
            let tenants = meitner_server::uninstall(&namespace).await?;
            Ok(writeln!(std::io::stdout(), "Removed the pods of {tenants} tenants")?)
        }
        _ => meitner_cli::run(command(), matches).await,
    }
}

fn announce(listening: &Listening) {
    let Listening { functions, api, admin, kubeconfig } = listening;
    let mut text = format!(
        "  functions   http://{functions}\n  api         https://{api}\n  admin       http://{admin}\n"
    );
    if let Some(kubeconfig) = kubeconfig {
        text += &format!("  kubeconfig  {}\n", kubeconfig.display());
        if !(LocalServer { kubeconfig: kubeconfig.clone(), api: *api }).announce().unwrap_or(false) {
            text += "The CLI finds this server only if KUBECONFIG names that file.\n";
        }
    }
    // After the log's first lines, and in one write, so that no later line gets into it.
    stderr::flush();
    text += concat!("Meitner ", env!("CARGO_PKG_VERSION"), " is ready.\n");
    let _ = std::io::stdout().write_all(text.as_bytes());
}

//! Commands about the server as a whole: `version`, `check`, `top`, `token` and `completion`.

use std::{
    collections::BTreeMap,
    io::IsTerminal,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use clap::{Arg, Command, value_parser};
use clap_complete::Shell;
use meitner_control_api::{FunctionActivity, Version};
use meitner_resources::{API_VERSION, KINDS};
use serde_json::{Value, json};

use crate::{
    api::found,
    control::Route,
    flags::{Flags, group, number, output_format, switch, text, verb},
    output,
    session::Session,
};

pub fn commands() -> [Command; 6] {
    let login = [
        text("username", "The router's user").required(true),
        text("password", "Its password").required(true),
        text("authuri", "The path of the login").env("FISSION_AUTH_URI").default_value("/auth/login"),
        text("router-url", "Where the router is [default: asked of the server]").env("FISSION_ROUTER_URL"),
    ];
    let top = [
        switch("all-namespaces", "Of every tenant").short('A'),
        number("count", "Stop after this many tables [default: never on a terminal, else 1]"),
    ];
    [
        verb("top", "Show what functions are doing now", top),
        group("token", &[], "Tokens for a router that asks for a login")
            .subcommand(verb("create", "Log in", login)),
        verb(
            "check",
            "Check that the server works",
            [switch("pre", "Only check that the cluster can take Meitner")],
        ),
        verb(
            "version",
            "Show the versions",
            [switch("client-only", "Do not ask the server"), output_format()],
        ),
        verb(
            "completion",
            "Print a shell's completion script",
            [Arg::new("shell").required(true).value_parser(value_parser!(Shell))],
        ),
        crate::flags::unsupported("support"),
    ]
}

pub fn print_completion(mut command: Command, flags: Flags) {
    let mut script = Vec::new();
    clap_complete::generate(flags.get("shell").unwrap_or(Shell::Bash), &mut command, "meitner", &mut script);
    output::write(&script);
}

async fn server_version(session: &Session<'_>) -> Result<Version> {
    session.control().await?.get(&Route::server("/version", "")).await
}

pub async fn version(session: &Session<'_>) -> Result<()> {
    let mut versions = json!({"client": {"meitner": {"Version": env!("CARGO_PKG_VERSION")}}});
    if !session.flags.is_on("client-only") {
        match server_version(session).await {
            Ok(server) => versions["server"] = json!({"meitner": {"Version": server.version}}),
            Err(error) => warn!("{error:#}"),
        }
    }
    output::structured(if session.flags.text("output") == "json" { "json" } else { "yaml" }, &versions)
        .map(drop)
}

pub async fn check(session: &Session<'_>) -> Result<()> {
    let api = session.api().await?;
    let version: Value = api.get("/version").await?;
    say!("ok  the resource API answers ({})", version["gitVersion"].as_str().unwrap_or_default());
    if session.flags.is_on("pre") {
        let minor: u32 =
            version["minor"].as_str().unwrap_or_default().trim_end_matches('+').parse().unwrap_or(0);
        ensure!(minor >= 30, "Meitner needs Kubernetes 1.30 or later");
        return Ok(());
    }
    let served = found(api.get::<Value>(&format!("/apis/{API_VERSION}")).await)?.unwrap_or_default();
    let is_served = |plural: &str| {
        served["resources"].as_array().is_some_and(|all| all.iter().any(|it| it["name"] == plural))
    };
    let missing: Vec<&str> =
        KINDS.iter().map(|kind| kind.plural).filter(|plural| !is_served(plural)).collect();
    ensure!(
        missing.is_empty(),
        "the cluster has no CRDs for {}; install Meitner's chart",
        missing.join(", ")
    );
    say!("ok  all {API_VERSION} kinds are served");
    let server = server_version(session).await?;
    say!("ok  Meitner {} answers", server.version);
    if server.version != env!("CARGO_PKG_VERSION") {
        warn!("this CLI is version {}", env!("CARGO_PKG_VERSION"));
    }
    let route = Route::server("/problems", &session.namespace().await?);
    let problems = found(session.control().await?.get::<Vec<String>>(&route).await)?;
    if let Some(problems) = problems {
        ensure!(problems.is_empty(), "{}", problems.join("\n"));
        say!("ok  its disk has room");
    }
    let tenants = super::tenant::list(session).await?;
    let failed: Vec<&str> =
        tenants.iter().filter(|it| it.phase == "Failed").map(|it| it.name.as_str()).collect();
    ensure!(
        failed.is_empty(),
        "these tenants have failed: {}; see `meitner tenant status NAME`",
        failed.join(", ")
    );
    say!("ok  no tenant has failed ({} in all)", tenants.len());
    Ok(())
}

pub async fn log_in(session: &Session<'_>) -> Result<()> {
    let flags = session.flags;
    let router = match flags.get::<String>("router-url") {
        Some(url) => url,
        None => {
            server_version(session).await?.router_url.context("say where the router is, with --router-url")?
        }
    };
    let url = format!("{}{}", router.trim_end_matches('/'), flags.text("authuri"));
    let credentials = json!({"username": flags.text("username"), "password": flags.text("password")});
    let request =
        crate::code::web_client(&url)?.post(&url).json(&credentials).timeout(Duration::from_secs(30));
    let response = request.send().await.with_context(|| format!("cannot reach the router at {url}"))?;
    match response.status().as_u16() {
        200 | 201 => {}
        401 => bail!("the router does not know this user name and password"),
        404 | 405 => {
            bail!("the router has no login at {url}; it gets one when JWT_SIGNING_KEY is set for the server")
        }
        status => bail!("the router answered the login with status {status}"),
    }
    say!("{}", response.json::<Value>().await?["accesstoken"].as_str().context("the router sent no token")?);
    Ok(())
}

type Sample = BTreeMap<(String, String), FunctionActivity>;

async fn sample(session: &Session<'_>) -> Result<Sample> {
    let all = session.flags.is_on("all-namespaces");
    let tenants = if all { super::tenant::names(session).await? } else { vec![session.namespace().await?] };
    let mut sample = Sample::new();
    for tenant in tenants {
        let activity = session.control().await?.activity(&tenant).await;
        let activity = if all { found(activity)?.unwrap_or_default() } else { activity? };
        sample.extend(activity.functions.into_iter().map(|it| ((tenant.clone(), it.name.clone()), it)));
    }
    Ok(sample)
}

/// Of the instances in both samples: a new one's time includes that of its start, which may be long past.
fn cpu_cores_between(before: &FunctionActivity, now: &FunctionActivity, seconds: f64) -> Option<f64> {
    let earlier: BTreeMap<_, _> =
        before.instances.iter().filter_map(|it| Some((&it.name, it.usage?.cpu_seconds?))).collect();
    now.instances.iter().try_fold(0.0, |sum, it| {
        let since =
            |time: f64| earlier.get(&it.name).map_or(0.0, |earlier| (time - earlier).max(0.0) / seconds);
        Some(sum + it.usage?.cpu_cores.or(it.usage?.cpu_seconds.map(since))?)
    })
}

pub async fn top(session: &Session<'_>) -> Result<()> {
    let is_terminal = std::io::stdout().is_terminal();
    let (mut before, mut since) = (sample(session).await?, Instant::now());
    for _ in 0..session.flags.get("count").unwrap_or(if is_terminal { i64::MAX } else { 1 }) {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let now = sample(session).await?;
        let seconds = std::mem::replace(&mut since, Instant::now()).elapsed().as_secs_f64();
        let row = |(key, now): (&(String, String), &FunctionActivity)| {
            let before = before.get(key).cloned().unwrap_or_default();
            let calls = now.calls.saturating_sub(before.calls);
            let cells = vec![
                key.0.clone(),
                key.1.clone(),
                format!("{:.1}", calls as f64 / seconds),
                format!("{:.1}", now.errors.saturating_sub(before.errors) as f64 / seconds),
                format!("{:.1}", (now.seconds - before.seconds).max(0.0) * 1000.0 / calls.max(1) as f64),
                now.instances.iter().map(|instance| instance.in_flight).sum::<usize>().to_string(),
                now.queued.to_string(),
                now.instances.len().to_string(),
                now.cold_starts.to_string(),
                output::mebibytes(now.instances.iter().map(|it| Some(it.usage?.memory_bytes)).sum()),
                cpu_cores_between(&before, now, seconds)
                    .map_or("-".to_owned(), |cores| format!("{:.0}m", cores * 1000.0)),
            ];
            (std::cmp::Reverse(calls), cells)
        };
        let mut rows: Vec<_> = now.iter().map(row).collect();
        rows.sort();
        if is_terminal {
            output::write(b"\x1b[H\x1b[2J");
        }
        let headings = [
            "TENANT",
            "FUNCTION",
            "CALLS/S",
            "ERRORS/S",
            "MEAN_MS",
            "IN_FLIGHT",
            "QUEUED",
            "INSTANCES",
            "COLD_STARTS",
            "MEMORY",
            "CPU",
        ];
        output::table(&headings, rows.into_iter().map(|(_, cells)| cells));
        before = now;
    }
    Ok(())
}

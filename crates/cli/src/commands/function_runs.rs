//! `meitner fn test`, `logs`, `pods` and `describe`: a function as it runs.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Command;
use futures::TryStreamExt;
use http::{Method, Request};
use meitner_control_api::{
    ANSWER_HEADER, Answer, CALL_HEADER, Call, Health, InstanceView, Link, LogEntry, decode_header,
    encode_header,
};
use meitner_resources::Function;

use crate::{
    api::found,
    control::{self, Route},
    flags::{self, Flags, number, output_format, repeated, split_pair, switch, text, verb},
    objects::{self, Object},
    output,
    output::printable,
    readiness,
    session::Session,
};

const LOG_DATABASE_FLAGS: [&str; 4] = ["request-id", "trace-id", "level", "pod-namespace"];

pub fn commands() -> [Command; 4] {
    let log_database = || text("dbtype", "Only `kubernetes`: Meitner reads no log database").hide(true);
    let test = [
        flags::name(),
        text("method", "The HTTP method").default_value("GET"),
        repeated("header", "A header NAME:VALUE").short('H'),
        text("body", "The request's body").short('b'),
        repeated("query", "A query parameter KEY=VALUE").short('q'),
        text("subpath", "The path that the function sees").default_value("/"),
        text("timeout", "How long to wait, such as 30s [default: the function's timeout]").short('t'),
        log_database(),
    ];
    let logs = [
        flags::name(),
        switch("follow", "Go on printing new lines").short('f'),
        switch("detail", "Show each line's time and instance").short('d'),
        number("recordcount", "How many of the latest lines to show").default_value("20"),
        text("pod", "Only the lines of this instance"),
        switch("reverse", "Newest first").short('r').conflicts_with("follow"),
        switch("all-pods", "Always on").hide(true),
        log_database(),
    ];
    [
        verb("test", "Call a function, without a route", test),
        verb("log", "Show what its instances printed", logs)
            .visible_alias("logs")
            .args(LOG_DATABASE_FLAGS.map(|flag| text(flag, "Not supported").hide(true))),
        verb("pods", "List its instances", [flags::name()]).visible_aliases(["pod", "po"]),
        verb(
            "describe",
            "Follow it from tenant to instance, and mark the first broken link",
            [flags::name(), output_format()],
        ),
    ]
}

fn refuse_log_databases(flags: Flags) -> Result<()> {
    let why = "is not supported: Meitner reads logs from the instances, not from a log database";
    ensure!(flags.get::<String>("dbtype").is_none_or(|it| it == "kubernetes"), "--dbtype {why}");
    flags.refuse(&LOG_DATABASE_FLAGS, why)
}

fn call(flags: Flags) -> Result<Call> {
    let mut query = form_urlencoded::Serializer::new(String::new());
    for parameter in flags.all("query") {
        let (key, value) = parameter.split_once('=').unwrap_or((&parameter, ""));
        query.append_pair(key, value);
    }
    let mut path = format!("/{}", flags.text("subpath").trim_start_matches('/'));
    if flags.given("query") {
        path.push(if path.contains('?') { '&' } else { '?' });
        path.push_str(&query.finish());
    }
    let header = |header: &String| {
        split_pair("header", header, ':').map(|(name, value)| (name, value.trim().to_owned()))
    };
    let headers = flags.all("header").iter().map(header).collect::<Result<_>>()?;
    Ok(Call { method: flags.text("method").to_ascii_uppercase(), path, headers })
}

pub async fn test(session: &Session<'_>) -> Result<()> {
    refuse_log_databases(session.flags)?;
    let limit = if session.flags.get::<String>("timeout").is_some_and(|it| !it.starts_with('-')) {
        objects::duration(session.flags, "timeout")?
    } else {
        Duration::ZERO
    };
    if limit.is_zero() {
        return invoke(session).await;
    }
    tokio::time::timeout(limit, invoke(session))
        .await
        .context("the function did not answer within --timeout")?
}

async fn invoke(session: &Session<'_>) -> Result<()> {
    let (flags, name) = (session.flags, session.flags.text("name"));
    let (function, what) = (objects::fetch::<Function>(session, &name).await?, format!("function '{name}'"));
    let (namespace, control) = (session.namespace().await?, session.control().await?);
    let call = encode_header(&call(flags)?);
    let request =
        || Ok(Request::post("/").header(CALL_HEADER, &call).body(control::whole(flags.text("body")))?);
    let route = Route::function(&namespace, &name, "/invoke");
    let response =
        readiness::with_progress(session, &function.path(), &what, control.send(&route, request)).await?;
    let answer =
        response.headers().get(ANSWER_HEADER).and_then(|header| decode_header::<Answer>(header.as_bytes()));
    let answer = answer.context("the server's answer lacks the function's status")?;
    if answer.status >= 500 {
        readiness::warn_of(&what, &function.to_json(), &["FieldsHonored"]);
    }
    if let Some(cause) = answer.cause {
        bail!("function '{name}' could not answer (status {}): {}", answer.status, printable(&cause));
    }
    let mut body = control::chunks(response);
    let mut ends_a_line = true;
    while let Some(chunk) = body.try_next().await.context("the function's answer broke off")? {
        ends_a_line = chunk.last().map_or(ends_a_line, |&last| last == b'\n');
        output::write(&chunk);
    }
    if !ends_a_line && std::io::IsTerminal::is_terminal(&std::io::stdout()) {
        output::write(b"\n");
    }
    if answer.status < 400 {
        return Ok(());
    }
    if let Ok(response) =
        control.call(Method::GET, &Route::function(&namespace, &name, "/logs?tail=30")).await
    {
        let mut lines = control::lines(response);
        while let Ok(Some(line)) = lines.try_next().await {
            progress!("  | {}", serde_json::from_str::<LogEntry>(&line)?.text);
        }
    }
    bail!("function '{name}' answered with status {}", answer.status)
}

pub async fn logs(session: &Session<'_>) -> Result<()> {
    let (flags, name) = (session.flags, session.flags.text("name"));
    refuse_log_databases(flags)?;
    objects::fetch::<Function>(session, &name).await?;
    let query = format!("/logs?tail={}&follow={}", flags.number("recordcount"), flags.is_on("follow"));
    let route = Route::function(&session.namespace().await?, &name, &query);
    let mut lines = control::lines(session.control().await?.call(Method::GET, &route).await?);
    let mut held_back = Vec::new();
    while let Some(line) = lines.try_next().await? {
        let entry: LogEntry = serde_json::from_str(&line)?;
        if flags.get::<String>("pod").is_some_and(|pod| pod != entry.instance) {
            continue;
        }
        let detail = flags.is_on("detail").then(|| format!("{:.3} {} ", entry.time, entry.instance));
        let line = printable(&(detail.unwrap_or_default() + &entry.text));
        if flags.is_on("reverse") { held_back.push(line) } else { say!("{line}") }
    }
    held_back.iter().rev().for_each(|line| say!("{line}"));
    Ok(())
}

/// Takes each function's name with its instances.
pub fn print_instances<'a>(functions: impl Iterator<Item = (&'a str, &'a Vec<InstanceView>)>) {
    let functions: Vec<_> = functions.collect();
    let mut usages = functions.iter().flat_map(|(_, instances)| instances.iter().filter_map(|it| it.usage));
    let cpu = if usages.any(|usage| usage.cpu_cores.is_some()) { "CPU" } else { "CPU_TIME" };
    let rows = functions.into_iter().flat_map(|(function, instances)| {
        instances.iter().map(move |it| {
            let (in_flight, age) = (it.in_flight.to_string(), format!("{}s", it.age_seconds));
            let memory = output::mebibytes(it.usage.map(|usage| usage.memory_bytes));
            let cpu = match it.usage.map(|usage| (usage.cpu_seconds, usage.cpu_cores)) {
                Some((Some(seconds), _)) => format!("{seconds:.2}s"),
                Some((_, Some(cores))) => format!("{:.0}m", cores * 1000.0),
                _ => "-".to_owned(),
            };
            vec![it.name.clone(), function.to_owned(), format!("{:?}", it.state), in_flight, age, memory, cpu]
        })
    });
    output::table(&["NAME", "FUNCTION", "STATE", "IN_FLIGHT", "AGE", "MEMORY", cpu], rows);
}

pub async fn pods(session: &Session<'_>) -> Result<()> {
    let name = session.flags.text("name");
    objects::fetch::<Function>(session, &name).await?;
    let activity = session.control().await?.activity(&session.namespace().await?).await?;
    print_instances(
        activity.functions.iter().filter(|it| it.name == name).map(|it| (it.name.as_str(), &it.instances)),
    );
    Ok(())
}

pub async fn describe(session: &Session<'_>) -> Result<()> {
    let (namespace, name) = (session.namespace().await?, session.flags.text("name"));
    let route = Route::function(&namespace, &name, "/diagnosis");
    let links = found(session.control().await?.get::<Vec<Link>>(&route).await)?;
    let links = links.unwrap_or_else(|| vec![Link::no_tenant(&namespace)]);
    let first_broken = links.iter().position(|link| link.health == Health::Broken);
    if !output::structured(&session.flags.text("output"), &links)? {
        for (index, link) in links.iter().enumerate() {
            print_link(link, first_broken == Some(index));
        }
    }
    ensure!(first_broken.is_none(), "function '{name}' does not work");
    Ok(())
}

fn print_link(link: &Link, is_first_broken: bool) {
    const INDENT: &str = "\n                    ";
    let (colour, mark) = match link.health {
        Health::Fine => ("32", "ok    "),
        Health::Notice => ("33", "note  "),
        Health::Broken if is_first_broken => ("1;31", "BROKEN"),
        Health::Broken => ("2", "waits "),
    };
    let mut text = format!("{}: {}", link.name, link.detail.trim_end());
    if let Some(cure) = link.cure.as_ref().filter(|_| is_first_broken || link.health == Health::Notice) {
        text.push_str(&format!("\nCure: {cure}"));
    }
    let mark = output::paint(colour, mark, &std::io::stdout());
    say!("{mark}  {:<12}{}", link.kind, printable(&text).replace('\n', INDENT));
}

//! `meitner tenant kubeconfig`

use anyhow::{Result, ensure};
use clap::{Arg, builder::NonEmptyStringValueParser};
use http::Method;
use jiff::Timestamp;
use meitner_control_api::{CredentialView, IssuedCredential};

use crate::{
    api::segment,
    control::{Route, read_json},
    flags::{output_format, switch, text},
    output,
    session::Session,
};

pub fn flags() -> [Arg; 5] {
    [
        // An unset shell variable must not turn into "all".
        text("name", "The credential's name, such as its holder's")
            .value_name("CREDENTIAL")
            .value_parser(NonEmptyStringValueParser::new()),
        text("expires", "Its lifetime, such as 12h, 30d or 1y, or `never` [default: 90d]")
            .value_name("LIFETIME")
            .conflicts_with_all(["list", "revoke"]),
        switch("list", "List the credentials instead").conflicts_with_all(["name", "revoke"]),
        switch("revoke", "Revoke the credential that --name names instead, or without --name all"),
        output_format().help("The format of --list"),
    ]
}

pub async fn run(session: &Session<'_>, tenant: &str) -> Result<()> {
    if session.flags.is_on("list") {
        return list(session, tenant).await;
    }
    ensure!(!session.flags.given("output"), "--output is only for --list; leave it out");
    if session.flags.is_on("revoke") { revoke(session, tenant).await } else { issue(session, tenant).await }
}

async fn issue(session: &Session<'_>, tenant: &str) -> Result<()> {
    let given = ["name", "expires"].map(|flag| Some((flag, session.flags.get::<String>(flag)?)));
    let query =
        form_urlencoded::Serializer::new(String::new()).extend_pairs(given.into_iter().flatten()).finish();
    let route = Route::tenant(tenant, &format!("/credentials?format=json&{query}"));
    let issued: IssuedCredential =
        read_json(session.control().await?.call(Method::POST, &route).await?).await?;
    output::write(issued.kubeconfig.as_bytes());
    let CredentialView { name, expires, .. } = issued.credential;
    progress!("credential '{name}' of '{tenant}' expires: {}", time_or(expires, "never"));
    Ok(())
}

async fn list(session: &Session<'_>, tenant: &str) -> Result<()> {
    let all: Vec<CredentialView> =
        session.control().await?.get(&Route::tenant(tenant, "/credentials")).await?;
    if !output::structured(&session.flags.text("output"), &all)? {
        let row = |it: CredentialView| {
            let state = if it.expired { "expired" } else { "valid" };
            vec![it.name, state.to_owned(), time_or(it.created, "unknown"), time_or(it.expires, "never")]
        };
        output::table(&["NAME", "STATE", "CREATED", "EXPIRES"], all.into_iter().map(row));
    }
    Ok(())
}

async fn revoke(session: &Session<'_>, tenant: &str) -> Result<()> {
    let (rest, done) = match session.flags.get::<String>("name") {
        Some(name) => {
            (format!("/{}", segment(&name)), format!("credential '{name}' of '{tenant}' is revoked"))
        }
        None => (String::new(), format!("all credentials of '{tenant}' are revoked")),
    };
    let route = Route::tenant(tenant, &format!("/credentials{rest}"));
    session.control().await?.call(Method::DELETE, &route).await?;
    say!("{done}");
    Ok(())
}

fn time_or(time: Option<Timestamp>, otherwise: &str) -> String {
    time.map_or_else(|| otherwise.to_owned(), |time| format!("{time:.0}"))
}

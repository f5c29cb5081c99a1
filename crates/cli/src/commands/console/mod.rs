//! `meitner console`: serves the page on loopback, and asks the server on its behalf with the user's kubeconfig.

mod files;
mod guard;
mod relay;
mod sign_in;

use std::{net::Ipv4Addr, process::Stdio, sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use axum::middleware::{from_fn, from_fn_with_state};
use clap::{Command, value_parser};
use meitner_listener::{Limits, TowerToHyperService};
use ring::rand::{SystemRandom, generate};

use crate::{
    api::Api,
    control::Control,
    flags::{switch, text, verb},
    session::Session,
    target,
};

pub fn command() -> Command {
    let port = text("port", "The port on 127.0.0.1 [default: a free one]");
    verb(
        "console",
        "Open the web console",
        [port.value_name("N").value_parser(value_parser!(u16)), switch("no-open", "Only print its address")],
    )
}

pub async fn run(session: &Session<'_>) -> Result<()> {
    let flags = session.flags;
    let port = flags.get::<u16>("port").unwrap_or_default();
    let listener = meitner_listener::bind((Ipv4Addr::LOCALHOST, port).into(), "the console (--port)")?;
    let config = target::config(flags).await?;
    let control = Control::new(&config, Api::new(&config)?, flags.text("meitner-namespace"))?;
    let upstream = relay::Upstream { control, own_namespace: session.namespace().await? };
    // A missing server is better told in the terminal than in a page.
    upstream.version().await?;

    let (token, code, address) = (Arc::<str>::from(new_secret()?), new_secret()?, listener.local_addr());
    let browser_url = format!("http://{address}/#code={code}");
    let router = relay::routes(upstream)
        .route_layer(from_fn_with_state(token.clone(), guard::require_token))
        .merge(sign_in::routes(code, token.clone()))
        .merge(files::routes())
        .layer(from_fn(guard::confine));
    say!("http://{address}/#token={token}");
    progress!("Whoever has this address acts with your rights. Ctrl-C ends the console.");

    // Log tails never end by themselves, so there is nothing to drain.
    let limits = Limits { drain_timeout: Duration::ZERO, max_connections: 256, ..Limits::default() };
    let stop = async { drop(tokio::signal::ctrl_c().await) };
    let serve = listener.with_limits(limits).serve(|_| TowerToHyperService::new(router.clone()), stop);
    let open = async {
        if !flags.is_on("no-open") && !open_browser(&browser_url).await {
            warn!("cannot start a browser; paste the address into one");
        }
        std::future::pending().await
    };
    tokio::select! { () = serve => Ok(()), never = open => never }
}

fn new_secret() -> Result<String> {
    let random = generate::<[u8; 24]>(&SystemRandom::new());
    Ok(hex::encode(random.map_err(|_| anyhow!("the system gives no random bytes"))?.expose()))
}

/// May last for as long as the browser runs.
async fn open_browser(url: &str) -> bool {
    let mut opener =
        tokio::process::Command::new(if cfg!(target_os = "macos") { "open" } else { "xdg-open" });
    // In a group of its own, so that Ctrl-C here does not end the browser.
    opener.arg(url).process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    opener.status().await.is_ok_and(|status| status.success())
}

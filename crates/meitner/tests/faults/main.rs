//! Crashes, full disks and churn lose nothing. Each test runs a server of its own on this machine.
//! `docs/reliability.md` has the commands for larger sizes.
#![allow(clippy::unwrap_used)]

mod backup;
mod churn;
mod disk;
mod disk_shares;
mod ledger;
mod output;
mod stopping;
mod store;
mod upgrade;

use meitner_testkit::{Platform, Tenant};

/// How large a test is: the variable's value, or what is quick enough for every run.
fn size(variable: &str, default: usize) -> usize {
    std::env::var(variable).map_or(default, |value| value.parse().expect(variable))
}

/// A tenant whose function at `/hello` answers `hello`.
async fn greeter<'a>(platform: &'a Platform, prefix: &str) -> Tenant<'a> {
    let tenant = platform.tenant(prefix).await;
    tenant.environment("binary", 0).await;
    tenant.function("hello", "binary", "#!/bin/sh\nprintf hello\n", "").await;
    tenant
}

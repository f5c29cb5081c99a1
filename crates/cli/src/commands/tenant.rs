//! `meitner tenant`

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{Arg, Command};
use http::Method;
use meitner_control_api::{LimitView, TenantView};
use meitner_limits::{EGRESS_ANNOTATION, Egress, HOSTS_ANNOTATION, Limit, parse_hosts};
use meitner_resources::{FissionTenant, check_label};
use serde_json::{Map, Value, json};

use super::credentials;
use crate::{
    api::{self, Api, found, segment, status_code},
    control::Route,
    flags::{group, output_format, switch, text, verb},
    objects::no_wait_flag,
    output::{self, printable},
    readiness::Poller,
    session::Session,
};

const MANAGED_LABEL: &str = "fission.io/managed";
const ENABLED_LABEL: &str = "fission.io/enabled";
const WAIT_TIMEOUT: Duration = Duration::from_secs(180);
/// A failed subscriber is retried, and often works at the second try.
const FAILURE_GRACE: Duration = Duration::from_secs(20);

pub fn command() -> Command {
    let named = |name, about| verb(name, about, [Arg::new("NAME").help("The namespace; -n works too")]);
    let placement =
        ["function-namespace", "builder-namespace"].map(|flag| text(flag, "Not supported").hide(true));
    let limits = Limit::ALL.map(|limit| {
        let help = match limit {
            Limit::ArchiveBytes | Limit::Memory => {
                "A size such as 2Gi, `unlimited`, or `default` for the server's"
            }
            Limit::Cpu => "Cores, such as 1.5 or 500m, `unlimited`, or `default` for the server's",
            _ => "A number, `unlimited`, or `default` for the server's",
        };
        text(limit.name(), help).value_name("N")
    });
    group("tenant", &[], "Namespaces whose functions run").subcommands([
        named("enable", "Make a namespace a tenant, creating it if need be")
            .args(placement)
            .arg(no_wait_flag()),
        named("disable", "Stop all that runs for it; its objects stay")
            .args([switch("force", "Not needed: nothing is deleted").hide(true), no_wait_flag()]),
        named("status", "Show its state, and its use beside its limits").arg(output_format()),
        verb("list", "List the tenants", [output_format()]),
        named("set", "Change its limits")
            .args(limits)
            .arg(text("hosts", "The hosts that it owns, with commas; `default` for none"))
            .arg(text(
                "egress",
                "All that its code may reach beyond the default, as HOST:PORT or CIDR, with commas; \
                 `none` closes all else, and `default` removes the grants",
            )),
        named("kubeconfig", "Print, list or revoke credentials for this namespace alone (one machine)")
            .args(credentials::flags()),
    ])
}

pub async fn run(verb: &str, session: &Session<'_>) -> Result<()> {
    let flags = session.flags;
    if verb == "list" {
        return print_list(&flags.text("output"), &list(session).await?);
    }
    let name = flags.get::<String>("NAME").or(flags.get("namespace")).context("name the tenant")?;
    ensure!(
        flags.get::<String>("namespace").is_none_or(|other| other == name),
        "NAME and -n differ; give one of them"
    );
    check_label(&name).map_err(anyhow::Error::msg)?;
    match verb {
        "enable" => enable(session, &name).await,
        "disable" => disable(session, &name).await,
        "status" => print_status(
            &flags.text("output"),
            &session.control().await?.get(&Route::tenant(&name, "")).await?,
        ),
        "set" => set(session, &name).await,
        _ => credentials::run(session, &name).await,
    }
}

pub async fn list(session: &Session<'_>) -> Result<Vec<TenantView>> {
    session.control().await?.get(&Route::server("/tenants", &session.namespace().await?)).await
}

pub async fn names(session: &Session<'_>) -> Result<Vec<String>> {
    Ok(list(session).await?.into_iter().map(|tenant| tenant.name).collect())
}

fn namespace_path(name: &str) -> String {
    format!("/api/v1/namespaces/{}", segment(name))
}

pub async fn is_labelled(session: &Session<'_>, name: &str) -> bool {
    let Ok(api) = session.api().await else { return false };
    let namespace: Value = api.get(&namespace_path(name)).await.unwrap_or_default();
    [MANAGED_LABEL, ENABLED_LABEL].iter().any(|label| namespace["metadata"]["labels"][label] == "true")
}

async fn view(session: &Session<'_>, name: &str) -> Result<Option<TenantView>> {
    found(session.control().await?.get(&Route::tenant(name, "")).await)
}

/// Makes the namespace a tenant, creating it if need be, and returns it.
pub async fn label(api: &Api, name: &str, install_namespace: &str) -> Result<Value> {
    ensure!(
        !name.starts_with("kube-") && name != install_namespace,
        "namespace {name} is reserved; choose another name"
    );
    let labelled = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": {MANAGED_LABEL: "true"}}});
    let namespace = match found(api.patch(&namespace_path(name), &labelled).await)? {
        Some(namespace) => namespace,
        None => match api.send(Method::POST, "/api/v1/namespaces", Some(&labelled)).await {
            Err(error) if status_code(&error) == Some(409) => {
                api.patch(&namespace_path(name), &labelled).await?
            }
            created => created?,
        },
    };
    ensure!(
        namespace["metadata"]["deletionTimestamp"].is_null(),
        "namespace {name} is being deleted; try again when it is gone"
    );
    Ok(namespace)
}

async fn enable(session: &Session<'_>, name: &str) -> Result<()> {
    let (flags, api) = (session.flags, session.api().await?);
    if let Some(flag) = flags
        .first_given(&["function-namespace", "builder-namespace"])
        .filter(|flag| flags.text(flag) != name)
    {
        bail!("--{flag} is not supported: a tenant's instances run in its own namespace");
    }
    let namespace = label(api, name, &flags.text("meitner-namespace")).await?;
    if flags.is_on("no-wait") {
        say!("namespace '{name}' labelled");
        return Ok(());
    }
    let mut poller = Poller::new(WAIT_TIMEOUT);
    loop {
        let tenant = view(session, name).await?.filter(|tenant| tenant.uid == namespace["metadata"]["uid"]);
        let phase = tenant.as_ref().map_or("not seen by the server", |tenant| &tenant.phase);
        if phase == "Active" {
            say!("tenant '{name}' is active");
            return Ok(());
        }
        if phase == "Failed" && poller.elapsed() > FAILURE_GRACE || !poller.wait().await {
            let subscribers = tenant.iter().flat_map(|tenant| &tenant.subscribers);
            let errors: String = subscribers
                .filter_map(|it| Some(format!("\n  {}: {}", it.name, it.error.as_ref()?)))
                .collect();
            bail!("tenant '{name}' is {phase}; the server keeps trying{}", printable(&errors));
        }
    }
}

/// Removes all that makes the namespace a tenant, and says whether it exists.
pub async fn unlabel(api: &Api, name: &str) -> Result<bool> {
    let unlabelled = json!({"metadata": {"labels": {MANAGED_LABEL: null, ENABLED_LABEL: null}}});
    let exists = found(api.patch(&namespace_path(name), &unlabelled).await)?.is_some();
    let declarations = found(api.list::<FissionTenant>(&FissionTenant::KIND, "").await)?.unwrap_or_default();
    for declaration in declarations.iter().filter(|declaration| declaration.spec.namespace == name) {
        let path = api::object(&FissionTenant::KIND, "", declaration.name());
        found(api.delete(&path).await)?;
    }
    Ok(exists)
}

async fn disable(session: &Session<'_>, name: &str) -> Result<()> {
    if !unlabel(session.api().await?, name).await? {
        warn!("there is no namespace {name}");
    }
    if session.flags.is_on("no-wait") {
        say!("namespace '{name}' unlabelled");
        return Ok(());
    }
    let mut poller = Poller::new(WAIT_TIMEOUT);
    while let Some(tenant) = view(session, name).await? {
        if tenant.phase == "Removed" {
            warn!("the server's removal strategy is track-only, so its functions keep running");
            break;
        }
        ensure!(
            !tenant.sources.iter().any(|source| source == meitner_control_api::SOURCE_FLAG),
            "namespace {name} stays a tenant because the server's --tenant flag lists it; start the server without that"
        );
        ensure!(
            poller.wait().await,
            "tenant '{name}' is still {}; see `meitner tenant status {name}`",
            tenant.phase
        );
    }
    say!("tenant '{name}' is disabled");
    Ok(())
}

async fn set(session: &Session<'_>, name: &str) -> Result<()> {
    let mut annotations = Map::new();
    let mut expected = Vec::new();
    let given = |flag| {
        session
            .flags
            .get::<String>(flag)
            .map(|value| Some(value).filter(|it| !it.eq_ignore_ascii_case("default")))
    };
    for limit in Limit::ALL {
        let Some(value) = given(limit.name()) else { continue };
        if let Some(value) = &value {
            expected.push((limit, limit.parse(value)?));
        }
        annotations.insert(limit.annotation().to_owned(), value.into());
    }
    let mut changed = Vec::from_iter((!annotations.is_empty()).then_some("limits"));
    if let Some(hosts) = given("hosts") {
        changed.push("hosts");
        hosts.as_deref().map(parse_hosts).transpose()?;
        annotations.insert(HOSTS_ANNOTATION.to_owned(), hosts.into());
    }
    let mut egress = None;
    if let Some(text) = given("egress") {
        egress = Some(Egress::parse(text.as_deref().unwrap_or_default())?.to_string());
        annotations.insert(EGRESS_ANNOTATION.to_owned(), text.into());
        changed.push("egress");
    }
    ensure!(!changed.is_empty(), "give a limit to change, such as --max-instances 20");
    if expected.iter().any(|(limit, _)| limit.quota_name().is_some()) {
        // A server lists only the limits that it holds.
        let held = view(session, name).await?.map(|tenant| tenant.limits).unwrap_or_default();
        let not_held = |limit: Limit| !held.is_empty() && held.iter().all(|it| it.name != limit.name());
        for (limit, max) in expected.extract_if(.., |(limit, _)| not_held(*limit)) {
            if let Some(refusal) = max.and_then(|max| limit.refusal_on_a_cluster(name, max)) {
                bail!(refusal);
            }
        }
    }
    let patch = json!({"metadata": {"annotations": annotations}});
    session.api().await?.patch(&namespace_path(name), &patch).await?;
    let in_force = |tenant: TenantView| {
        egress.as_ref().is_none_or(|egress| *egress == tenant.egress)
            && expected
                .iter()
                .all(|&(limit, max)| tenant.limits.iter().any(|it| it.name == limit.name() && it.max == max))
    };
    let mut poller = Poller::new(WAIT_TIMEOUT);
    while !view(session, name).await?.is_none_or(in_force) {
        ensure!(poller.wait().await, "the limits are stored, but the server has not taken them up");
    }
    say!("{} of '{name}' changed", changed.join(" and "));
    Ok(())
}

fn print_list(format: &str, tenants: &[TenantView]) -> Result<()> {
    if !output::structured(format, &tenants)? {
        let row = |tenant: &TenantView| {
            let error = tenant.subscribers.iter().find_map(|subscriber| subscriber.error.clone());
            vec![
                tenant.name.clone(),
                tenant.phase.clone(),
                tenant.sources.join(","),
                error.unwrap_or_default(),
            ]
        };
        output::table(&["NAME", "PHASE", "SOURCE", "ERROR"], tenants.iter().map(row));
    }
    Ok(())
}

fn print_status(format: &str, tenant: &TenantView) -> Result<()> {
    if output::structured(format, tenant)? {
        return Ok(());
    }
    say!("Tenant {} is {} ({})", tenant.name, tenant.phase, tenant.sources.join(", "));
    say!("Hosts: {}", printable(&tenant.hosts.join(", ")));
    say!("Egress: {}\n", if tenant.egress.is_empty() { "default" } else { &tenant.egress });
    let subscribers = tenant
        .subscribers
        .iter()
        .map(|it| vec![it.name.clone(), it.state.clone(), it.error.clone().unwrap_or_default()]);
    output::table(&["SUBSCRIBER", "STATE", "ERROR"], subscribers);
    say!("");
    let row = |it: &LimitView| {
        let limit = Limit::ALL.into_iter().find(|limit| limit.name() == it.name);
        let format = |value: u64| match limit {
            Some(limit @ (Limit::Memory | Limit::Cpu)) => limit.format(value),
            _ => value.to_string(),
        };
        let used =
            if limit == Some(Limit::Memory) { output::mebibytes(Some(it.used)) } else { format(it.used) };
        vec![it.name.clone(), used, it.max.map_or("unlimited".to_owned(), format)]
    };
    output::table(&["LIMIT", "USED", "MAX"], tenant.limits.iter().map(row));
    tenant.problems.iter().for_each(|problem| say!("! {}", printable(problem)));
    say!("");
    let took = |seconds: Option<f64>| {
        seconds.map(|seconds| format!("{:.1} ms", seconds * 1000.0)).unwrap_or_default()
    };
    let events = tenant
        .events
        .iter()
        .map(|it| vec![format!("{:.0}", it.time), it.text.clone(), took(it.took_seconds)]);
    output::table(&["TIME", "EVENT", "TOOK"], events);
    Ok(())
}

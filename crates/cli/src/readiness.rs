//! Waiting until what a command stored works, so that scripts need no `sleep`.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use futures::TryStreamExt;
use http::Method;
use meitner_api_client::Condition;
use meitner_control_api::TenantView;
use meitner_resources::{Function, HttpTrigger, MessageQueueTrigger, Package};
use serde_json::Value;

use crate::{
    api::{found, segment, status_code},
    control::{self, Route},
    objects::Object,
    output::printable,
    session::Session,
};

/// Long enough for an image pull; a build that prints its log is followed for as long as it runs.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(600);
/// A first condition comes in milliseconds if any controller is there to write it.
const FIRST_CONDITION_TIMEOUT: Duration = Duration::from_secs(60);

/// Reasons for which an object is not ready yet.
const IN_PROGRESS: &[&str] = &["Starting", "Progressing", "BuildPending", "BuildRunning", "InProgress"];
/// Reasons that only warn: a script's next commands may well cure them, or Fission's CLI lets them pass.
const TOLERATED: &[&str] = &[
    "FunctionNotFound",
    "CallFailed",
    "NotReached",
    "SecretNotFound",
    "ConfigMapNotFound",
    "EnvironmentNotFound",
    "RouteConflict",
    "KindNotServed",
    "NotActedOn",
];

/// Polls quickly at first, then twice a second, until a timeout.
pub struct Poller {
    started: Instant,
    limit: Duration,
}

impl Poller {
    pub fn new(limit: Duration) -> Self {
        Self { started: Instant::now(), limit }
    }

    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    /// False once the time is up.
    pub async fn wait(&mut self) -> bool {
        let elapsed = self.elapsed();
        tokio::time::sleep((elapsed / 8).clamp(Duration::from_millis(3), Duration::from_millis(500))).await;
        elapsed < self.limit
    }
}

/// `True`, or the reason why not.
pub fn summary(condition: &Condition) -> String {
    if condition.is_true() { "True".to_owned() } else { condition.reason.clone() }
}

/// The condition, unless it speaks of an older generation.
pub fn condition(object: &Value, type_: &str) -> Option<Condition> {
    let conditions = object["status"]["conditions"].as_array()?;
    let found =
        conditions.iter().find(|it| it["type"].as_str().is_some_and(|it| it.eq_ignore_ascii_case(type_)))?;
    let observed = found["observedGeneration"].as_i64().unwrap_or(i64::MAX);
    (observed >= object["metadata"]["generation"].as_i64().unwrap_or(0)).then(|| found.clone().into())
}

/// Whether anything will act on the namespace's objects. If not, it warns; it fails if the server
/// is in trouble, or if `--wait` cannot be honoured.
pub async fn is_served(session: &Session<'_>, namespace: &str) -> Result<bool> {
    let Err(error) = session.control().await?.get::<TenantView>(&Route::tenant(namespace, "")).await else {
        return Ok(true);
    };
    // The label may be so new that the server has not seen it.
    if status_code(&error) == Some(404) && crate::commands::tenant::is_labelled(session, namespace).await {
        return Ok(true);
    }
    // No tenant, or no rights to ask: storing objects needs neither.
    let is_harmless = matches!(status_code(&error), Some(403 | 404)) && !session.flags.is_on("wait");
    if !is_harmless && !session.flags.is_on("no-wait") {
        return Err(error.context("the objects are stored, but cannot be waited for (--no-wait only stores)"));
    }
    warn!("{error:#}");
    Ok(false)
}

pub async fn should_wait(session: &Session<'_>) -> Result<bool> {
    Ok(is_served(session, &session.namespace().await?).await? && !session.flags.is_on("no-wait"))
}

/// Waits for an object that the command has just stored.
pub async fn wait_if_wanted<K: Object>(session: &Session<'_>, object: &K) -> Result<()> {
    if should_wait(session).await? {
        wait_until_ready(session, object).await?;
    }
    Ok(())
}

pub async fn wait_until_ready<K: Object>(session: &Session<'_>, object: &K) -> Result<()> {
    let namespace = object.meta().namespace.clone().unwrap_or_default();
    if K::KIND.kind == MessageQueueTrigger::KIND.kind {
        return Ok(());
    }
    if K::KIND.kind == Function::KIND.kind {
        let generation = object.meta().generation.unwrap_or_default();
        return prepare(session, &namespace, object.name(), generation).await;
    }
    wait_for_ready_condition::<K>(session, &namespace, object.name()).await
}

/// Waits for the condition `Ready`, showing a build's log on the way.
pub async fn wait_for_ready_condition<K: Object>(
    session: &Session<'_>,
    namespace: &str,
    name: &str,
) -> Result<()> {
    let what = format!("{} '{name}'", K::NOUN);
    let mut poller = Poller::new(WAIT_TIMEOUT);
    let (mut last_message, mut log_shown) = (String::new(), false);
    loop {
        let stored: Value = session.api().await?.get(&crate::api::object(K::KIND, namespace, name)).await?;
        // `rebuild` sets the state without a new generation, so the old condition still stands for a moment.
        let is_building = matches!(stored["status"]["buildstatus"].as_str(), Some("pending" | "running"));
        match condition(&stored, "Ready") {
            _ if is_building && log_shown => {}
            _ if is_building => {
                log_shown = follow_build(session, namespace, name).await.unwrap_or(false);
                if log_shown {
                    poller = Poller::new(WAIT_TIMEOUT);
                }
            }
            Some(seen) if seen.is_true() || seen.reason == "InProgress" => {
                if let Some(caveats) = caveats(&stored) {
                    caveats.iter().for_each(|caveat| warn!("{what}: {caveat}"));
                    return Ok(());
                }
            }
            // Functions and triggers reach the server by different watches.
            Some(seen)
                if seen.reason == "FunctionNotFound"
                    && poller.elapsed() < FIRST_CONDITION_TIMEOUT
                    && functions_exist(session, namespace, &stored["spec"]).await? => {}
            Some(seen) if seen.status.is_none() || IN_PROGRESS.contains(&seen.reason.as_str()) => {
                print_progress(&poller, &mut last_message, &what, seen.message);
            }
            Some(seen) => {
                let log = stored["status"]["buildlog"].as_str().filter(|_| !log_shown).unwrap_or_default();
                if !log.is_empty() {
                    progress!("{}", log.trim_end());
                }
                return fail_or_warn(&what, &seen.reason, &seen.message);
            }
            None if poller.elapsed() > FIRST_CONDITION_TIMEOUT => {
                bail!(
                    "{what} is stored, but the server has not looked at it; see `meitner tenant status {namespace}`"
                )
            }
            None => {}
        }
        if !poller.wait().await {
            bail!("{what} is stored, but still not ready after {} s. {last_message}", WAIT_TIMEOUT.as_secs());
        }
    }
}

/// What a route that answers still lacks. `None` until the server has reported on its Ingress.
fn caveats(stored: &Value) -> Option<Vec<String>> {
    if stored["kind"] != HttpTrigger::KIND.kind {
        return Some(Vec::new());
    }
    let mut conditions = Vec::from_iter(condition(stored, "RouteAdmitted"));
    let is_admitted = conditions.iter().all(|admission| admission.is_true());
    if stored["spec"]["createingress"] == true || stored["spec"]["routeConfig"].is_object() {
        let exposed = condition(stored, "Exposed");
        conditions.push(exposed.filter(|seen| !is_admitted || seen.reason != "RouteNotAdmitted")?);
    }
    Some(conditions.into_iter().filter(|seen| !seen.is_true()).map(|seen| seen.message).collect())
}

/// Whether every function that a trigger's or a rollout's spec names is stored.
async fn functions_exist(session: &Session<'_>, namespace: &str, spec: &Value) -> Result<bool> {
    let reference = &spec["functionref"];
    let weighted = reference["functionweights"].as_object().into_iter().flat_map(|weights| weights.keys());
    let named = [&reference["name"], &spec["newfunction"], &spec["oldfunction"]].map(Value::as_str);
    for name in named.into_iter().flatten().chain(weighted.map(String::as_str)).filter(|it| !it.is_empty()) {
        let path = crate::api::object(&Function::KIND, namespace, name);
        if found(session.api().await?.get::<Value>(&path).await)?.is_none() {
            return Ok(false);
        }
    }
    Ok(true)
}

fn print_progress(poller: &Poller, last_message: &mut String, what: &str, message: String) {
    if poller.elapsed() > Duration::from_secs(1) && *last_message != message {
        progress!("{what}: {message}");
        *last_message = message;
    }
}

fn fail_or_warn(what: &str, reason: &str, message: &str) -> Result<()> {
    if !TOLERATED.contains(&reason) {
        bail!("{what} is stored, but does not work: {}", printable(message));
    }
    warn!("{what} is stored, but: {message}");
    Ok(())
}

/// Has the server load the function once, and shows what that is waiting for.
async fn prepare(session: &Session<'_>, namespace: &str, name: &str, generation: i64) -> Result<()> {
    let (what, path) = (format!("function '{name}'"), crate::api::object(&Function::KIND, namespace, name));
    let route = Route::function(namespace, name, &format!("/prepare?generation={generation}"));
    let control = session.control().await?;
    let prepared = async {
        let mut poller = Poller::new(FIRST_CONDITION_TIMEOUT);
        loop {
            match found(control.call(Method::POST, &route).await)? {
                Some(answer) => return control::read_json::<meitner_control_api::Prepared>(answer).await,
                None if poller.wait().await => {}
                None => bail!(meitner_control_api::not_a_tenant(namespace)),
            }
        }
    };
    tokio::select! {
        prepared = prepared => match prepared?.problem {
            Some(problem) => fail_or_warn(&what, &problem.reason, &problem.message),
            None => Ok(()),
        },
        () = show_progress(session, &path, &what, |_| true) => bail!("{what} is stored, but still not ready; see `meitner fn describe -n {namespace} --name {name}`"),
    }
}

/// Shows why an object is not `Ready`, for the reasons that `matters` picks. Ends after [`WAIT_TIMEOUT`].
async fn show_progress(session: &Session<'_>, path: &str, what: &str, matters: fn(&str) -> bool) {
    let (mut poller, mut last_message) = (Poller::new(WAIT_TIMEOUT), String::new());
    tokio::time::sleep(Duration::from_secs(1)).await;
    while poller.wait().await {
        let stored = async { session.api().await?.get::<Value>(path).await };
        let seen = stored.await.ok().and_then(|stored| condition(&stored, "Ready"));
        if let Some(seen) = seen.filter(|seen| !seen.is_true() && matters(&seen.reason)) {
            print_progress(&poller, &mut last_message, what, seen.message);
        }
    }
}

/// Does `work`, and meanwhile shows what the object is waiting for.
pub async fn with_progress<T>(
    session: &Session<'_>,
    path: &str,
    what: &str,
    work: impl Future<Output = T>,
) -> T {
    let mut work = std::pin::pin!(work);
    let is_waiting = |reason: &str| ["Starting", "Loading", "BuildPending"].contains(&reason);
    tokio::select! {
        done = &mut work => done,
        () = show_progress(session, path, what, is_waiting) => work.await,
    }
}

/// Warns of each of these conditions that is false, in one line.
pub fn warn_of(what: &str, object: &Value, types: &[&str]) {
    for seen in
        types.iter().filter_map(|type_| condition(object, type_)).filter(|it| it.status == Some(false))
    {
        let mut lines = seen.message.trim().lines();
        let gist = if seen.message.starts_with("Traceback") { lines.next_back() } else { lines.next() };
        warn!("{what}: {}", gist.unwrap_or(&seen.reason));
    }
}

/// Prints a build's log to its end, or that it is queued. False if there is no such build.
pub async fn follow_build(session: &Session<'_>, namespace: &str, package: &str) -> Result<bool> {
    let (path, what) =
        (crate::api::object(&Package::KIND, namespace, package), format!("package '{package}'"));
    with_progress(session, &path, &what, print_build_log(session, namespace, package)).await
}

async fn print_build_log(session: &Session<'_>, namespace: &str, package: &str) -> Result<bool> {
    let route = Route::tenant(namespace, &format!("/packages/{}/log", segment(package)));
    let Some(response) = found(session.control().await?.call(Method::GET, &route).await)? else {
        return Ok(false);
    };
    let mut lines = control::lines(response);
    while let Some(line) = lines.try_next().await? {
        if session.flags.is_on("follow") { say!("{}", printable(&line)) } else { progress!("  | {line}") }
    }
    Ok(true)
}

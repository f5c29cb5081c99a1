//! Why a function does or does not work: the chain from its tenant to its instances.

use std::{collections::BTreeMap, time::Duration};

use axum::Json;
use meitner_backend::{Problem, Reason};
use meitner_control_api::{Health, Link};
use meitner_executor::{Death, FunctionSnapshot, PoolSnapshot};
use meitner_limits::{Limit, TenantLimits};
use meitner_resources::{BuildStatus, Environment, ExecutorType, Function, ObjectRef, Package, Violation};
use meitner_router::{Metrics, RouteStatus, TenantRouter};
use meitner_tenancy::{Phase, Record};
use rustix::io::Errno;
use serde_json::Value;

use super::{JsonResult, access::Authorized};
use crate::seams::Principal;

const LOG_LINES: usize = 10;
const EXECUTOR_TIMEOUT: Duration = Duration::from_secs(20);
/// At 0, each of these stops every call.
const CALL_LIMITS: [Limit; 3] = [Limit::Instances, Limit::InFlight, Limit::RequestsPerSecond];
const ARCHIVE_REASONS: [Reason; 6] = [
    Reason::PackageInvalid,
    Reason::PackageEmpty,
    Reason::ChecksumMismatch,
    Reason::ArchiveNotFound,
    Reason::ArchiveTooLarge,
    Reason::FetchFailed,
];

pub async fn diagnose(access: Authorized) -> JsonResult<Vec<Link>> {
    let (platform, tenant, name) = (&access.platform, access.tenant()?, &access.name);
    let record = platform.tenancy.record(tenant.name()).ok_or_else(|| access.no_tenant())?;
    let (workloads, router) = (platform.executor.workloads(&tenant), TenantRouter::of(&tenant));
    let mut chain = Chain {
        namespace: tenant.name(),
        is_operator: access.principal == Principal::Operator,
        links: Vec::new(),
    };
    chain.tenant(&record, &TenantLimits::of(&tenant, &platform.default_limits));
    let mut routes = router.routes();
    routes.retain(|route| route.functions.contains(name));
    let stored = access.get(&Function::KIND, name).await?;
    // A route to a missing function is broken too, but is not the cause.
    if stored.is_some() {
        chain.routes(name, &routes);
    }
    let asked = async { (workloads.function(name).await.unwrap_or_default(), workloads.pools().await) };
    let (running, pools) = tokio::time::timeout(EXECUTOR_TIMEOUT, asked)
        .await
        .map_err(|_| anyhow::anyhow!("the tenant's executor does not answer; tell the operator"))?;
    let Some(function) = chain.function(name, stored, &running) else {
        return Ok(Json(chain.links));
    };
    if function.executor_type() != ExecutorType::Container {
        let (package, environment) = (function.package_name(), function.environment_name());
        let stored_environment = access.get(&Environment::KIND, environment).await?;
        let pool = pools.into_iter().find(|pool| pool.environment == environment);
        chain.package(package, access.get(&Package::KIND, package).await?, running.problem.as_ref());
        chain.environment(environment, stored_environment, pool.unwrap_or_default());
    }
    chain.instances(name, &running, statuses(name, &router.metrics()));
    Ok(Json(chain.links))
}

/// How many of a function's calls ended with each status.
fn statuses(function: &str, traffic: &Metrics) -> BTreeMap<u16, u64> {
    let mut statuses = BTreeMap::new();
    for calls in traffic.calls_of(function) {
        *statuses.entry(calls.code).or_default() += calls.count;
    }
    statuses
}

/// Output of the user's program, set off from our own words.
fn quoted(lines: &[&str]) -> String {
    lines.iter().map(|line| format!("\n| {line}")).collect()
}

/// Our own first line, and the program's output below it.
fn with_output(problem: &Problem) -> String {
    let cause = problem.cause();
    let mut lines = cause.lines();
    lines.next().unwrap_or_default().to_owned() + &quoted(&lines.collect::<Vec<_>>())
}

/// A reason names the step that failed, so only the system's own words tell this.
fn is_disk_full(problem: &Problem) -> bool {
    [Errno::NOSPC, Errno::DQUOT].iter().any(|error| problem.headline().contains(&error.to_string()))
}

enum Finding {
    Fine(String),
    Notice(String, Option<String>),
    /// The cause and the cure.
    Broken(String, String),
}

use Finding::{Broken, Fine, Notice};

struct Chain<'a> {
    namespace: &'a str,
    is_operator: bool,
    links: Vec<Link>,
}

impl Chain<'_> {
    fn add(&mut self, kind: &str, name: &str, finding: Finding) {
        let (health, detail, cure) = match finding {
            Fine(detail) => (Health::Fine, detail, None),
            Notice(detail, cure) => (Health::Notice, detail, cure),
            Broken(detail, cure) => (Health::Broken, detail, Some(cure)),
        };
        self.links.push(Link { kind: kind.to_owned(), name: name.to_owned(), health, detail, cure });
    }

    /// A command line about the object `name`.
    fn command(&self, command: &str, name: &str, rest: &str) -> String {
        format!("meitner {command} -n {} --name {name} {rest}", self.namespace).trim_end().to_owned()
    }

    fn by_operator(&self, command: String) -> String {
        if self.is_operator { command } else { format!("ask the operator to run `{command}`") }
    }

    fn disk_full(&self, problem: &Problem) -> Finding {
        let who = if self.is_operator { "" } else { "ask the operator to " };
        Broken(problem.to_string(), format!("{who}free some space on the server's disk"))
    }

    fn ignored(&self, kind: &str, name: &str, warnings: &[String]) -> Finding {
        Notice(warnings.join("\n"), Some(format!("kubectl edit {kind} -n {} {name}", self.namespace)))
    }

    /// The object, or a broken link if it is missing or unreadable.
    fn read<K>(
        &mut self,
        [kind, command, flags]: [&str; 3],
        name: &str,
        stored: Option<Value>,
        read: fn(Value) -> Result<K, Violation>,
    ) -> Option<K> {
        let finding = match stored.map(read) {
            Some(Ok(object)) => return Some(object),
            Some(Err(violation)) => {
                Broken(violation.to_string(), format!("kubectl edit {kind} -n {} {name}", self.namespace))
            }
            None => Broken("does not exist".to_owned(), self.command(command, name, flags)),
        };
        self.add(kind, name, finding);
        None
    }

    fn tenant(&mut self, record: &Record, limits: &TenantLimits) {
        let closed = CALL_LIMITS.into_iter().find(|limit| limits.get(*limit) == Some(0));
        let finding = match (record.phase, closed) {
            (Phase::Failed, _) => Broken(
                record.failure(),
                "it is retried until the cause goes; tell the operator if it stays".to_owned(),
            ),
            (_, Some(limit)) => Broken(
                format!("its limit {} is 0", limit.annotation()),
                self.by_operator(format!("meitner tenant set {} --{} NUMBER", record.name, limit.name())),
            ),
            (Phase::Active, None) => Fine(record.phase.to_string()),
            (phase, None) => Notice(phase.to_string(), None),
        };
        self.add("tenant", &record.name, finding);
    }

    fn routes(&mut self, function: &str, routes: &[RouteStatus]) {
        if routes.is_empty() {
            let cure =
                self.command("route create", function, &format!("--function {function} --url /{function}"));
            self.add("route", "none", Notice("only triggers and `fn test` reach it".to_owned(), Some(cure)));
        }
        let is_reached = routes.iter().any(|route| route.live);
        for route in routes {
            let target = format!("{} {}{}", route.methods.join(","), route.host, route.path);
            let cure = self.command("route update", &route.name, "...");
            let finding = match (route.live, route.admitted) {
                (true, true) => Fine(target),
                _ if is_reached => Notice(format!("{target}: {}", route.message), Some(cure)),
                _ => Broken(format!("{target}: {}", route.message), cure),
            };
            self.add("route", &route.name, finding);
        }
    }

    fn function(
        &mut self,
        name: &str,
        stored: Option<Value>,
        running: &FunctionSnapshot,
    ) -> Option<Function> {
        let problem = running.problem.as_ref();
        let words = ["function", "fn create", "--env ENVIRONMENT --code FILE"];
        let function = self.read(words, name, stored, Function::from_json)?;
        let (violations, executor) = (function.validate(), function.executor_type());
        let create = |kind: &str, references: &[ObjectRef], cause: String| {
            let missing = references.iter().find(|it| cause.contains(&format!("{:?}", it.name)));
            let (namespace, name) = (self.namespace, missing.map_or("NAME", |it| &it.name));
            Broken(cause, format!("kubectl create {kind} -n {namespace} {name} --from-literal KEY=VALUE"))
        };
        let finding = match problem.map(|problem| (&problem.reason, problem.to_string())) {
            _ if !violations.is_empty() => {
                Broken(Violation::join(&violations), self.command("fn update", name, "..."))
            }
            Some((Reason::SecretNotFound, cause)) => create("secret generic", &function.spec.secrets, cause),
            Some((Reason::ConfigMapNotFound, cause)) => create("configmap", &function.spec.configmaps, cause),
            // For other functions, it is the environment that needs one.
            Some((Reason::NeedsCluster, cause)) if executor == ExecutorType::Container => {
                Broken(cause, "run Meitner on Kubernetes, or give the function code".to_owned())
            }
            _ if !running.warnings.is_empty() => self.ignored("function", name, &running.warnings),
            _ => Fine(format!("{}, timeout {} s", executor.as_str(), function.timeout().as_secs())),
        };
        self.add("function", name, finding);
        Some(function)
    }

    fn package(&mut self, name: &str, stored: Option<Value>, problem: Option<&Problem>) {
        let words = ["package", "pkg create", "--env ENVIRONMENT --code FILE"];
        let Some(package) = self.read(words, name, stored, Package::from_json) else { return };
        let has_source = !package.spec.source.is_empty();
        let update =
            self.command("pkg update", name, if has_source { "--src ARCHIVE" } else { "--deploy ARCHIVE" });
        let unbuilt = |state: &str, rest: String, cure| match package.spec.deployment.is_empty() {
            true => Broken(format!("{state}{rest}"), cure),
            false => Notice(format!("{state}, and the last good build serves{rest}"), Some(cure)),
        };
        let of_archive = problem.filter(|problem| ARCHIVE_REASONS.contains(&problem.reason));
        let finding = match (of_archive, package.build_status()) {
            (Some(problem), _) if is_disk_full(problem) => self.disk_full(problem),
            (Some(problem), _) => Broken(problem.to_string(), update),
            (None, Some(BuildStatus::Failed)) => {
                let condition = package.status.condition("BuildSucceeded");
                let (reason, why) = condition.map_or(("", ""), |it| (&it.reason, &it.message));
                let log: Vec<&str> =
                    package.status.build_log.lines().filter(|line| !why.contains(line)).collect();
                let log = quoted(&log[log.len().saturating_sub(LOG_LINES)..]);
                let environment = &package.spec.environment.name;
                let cure = match Reason::from(reason) {
                    Reason::NoBuilder => self.command("env update", environment, "--builder IMAGE"),
                    Reason::EnvironmentNotFound => {
                        self.command("env create", environment, "--image IMAGE --builder IMAGE")
                    }
                    _ => update,
                };
                unbuilt("the build failed", format!(": {why}{log}"), cure)
            }
            (None, Some(BuildStatus::Pending | BuildStatus::Running)) => {
                let state = package.queued_because().unwrap_or("it is being built");
                unbuilt(state, String::new(), self.command("pkg log", name, "-f"))
            }
            (None, _) if has_source => Fine("built".to_owned()),
            (None, _) => Fine("needs no build".to_owned()),
        };
        self.add("package", name, finding);
    }

    fn environment(&mut self, name: &str, stored: Option<Value>, pool: PoolSnapshot) {
        let words = ["environment", "env create", "--image IMAGE"];
        let Some(environment) = self.read(words, name, stored, Environment::from_json) else { return };
        let finding = match (pool.problem, pool.progress) {
            (Some(problem), _) => {
                let flags = if matches!(problem.reason, Reason::UnknownImage | Reason::ImagePullFailed) {
                    "--image IMAGE"
                } else {
                    "..."
                };
                Broken(
                    problem.cause(),
                    problem.cure.unwrap_or_else(|| self.command("env update", name, flags)),
                )
            }
            (None, Some(progress)) => Notice(progress, None),
            (None, None) if !pool.warnings.is_empty() => self.ignored("environment", name, &pool.warnings),
            (None, None) => {
                Fine(format!("{}, {} of {} warm", environment.spec.runtime.image, pool.warm.len(), pool.size))
            }
        };
        self.add("environment", name, finding);
    }

    /// Only a notice: calls that still fail are the executor's to report.
    fn failed_calls(&self, function: &str, mut statuses: BTreeMap<u16, u64>) -> Option<Finding> {
        let all: u64 = statuses.values().sum();
        statuses.retain(|status, _| *status == 429 || *status >= 500);
        let (commonest, _) = statuses.iter().max_by_key(|(_, count)| **count)?;
        let (meaning, cure) = match commonest {
            429 => (" (over a limit)", format!("meitner tenant status {}", self.namespace)),
            504 => (" (timeout)", self.command("fn update", function, "--fntimeout SECONDS")),
            _ => ("", self.command("fn logs", function, "")),
        };
        let (failed, mostly) =
            (statuses.values().sum::<u64>(), if statuses.len() > 1 { ", mostly" } else { "" });
        let detail =
            format!("{failed} of {all} calls so far failed{mostly} with status {commonest}{meaning}");
        Some(Notice(detail, Some(cure)))
    }

    fn instances(&mut self, function: &str, running: &FunctionSnapshot, statuses: BTreeMap<u16, u64>) {
        let is_blocked = self.links.iter().any(|link| link.health == Health::Broken && link.kind != "route");
        let in_flight: usize = running.instances.iter().map(|instance| instance.in_flight).sum();
        let slow_load = running.slow_load.as_ref().map(|slow| Notice(slow.cause(), slow.cure.clone()));
        let death = running.death.as_ref().map(|Death { problem, ago }| {
            Notice(format!("{} s ago: {}", ago.as_secs(), with_output(problem)), problem.cure.clone())
        });
        let notice = slow_load.or(death).or_else(|| self.failed_calls(function, statuses));
        let finding = match (&running.problem, &running.progress, notice) {
            (Some(_), ..) | (_, None, _) if is_blocked && running.instances.is_empty() => Broken(
                "cannot start before that is fixed".to_owned(),
                "mend the first broken link".to_owned(),
            ),
            (Some(problem @ Problem { cure: Some(cure), .. }), ..) => {
                Broken(with_output(problem), cure.clone())
            }
            (Some(problem), ..) if problem.reason == Reason::LoadFailed => {
                let cause = quoted(&problem.message.lines().collect::<Vec<_>>());
                let cure = self.command("fn update", function, "[--code FILE] [--entrypoint NAME]");
                Broken(format!("the code does not load:{cause}"), cure)
            }
            (Some(problem), ..) => Broken(problem.to_string(), self.command("fn logs", function, "")),
            (None, Some(progress), _) => Notice(progress.clone(), None),
            (None, None, Some(notice)) => notice,
            _ if !running.instances.is_empty() => {
                Fine(format!("{in_flight} in flight, {} queued", running.waiting))
            }
            _ if running.cold_starts == 0 => Fine("the code is untried; the first call loads it".to_owned()),
            _ => Fine("the next call starts one".to_owned()),
        };
        let name = match &running.instances[..] {
            [] => "none".to_owned(),
            [only] => only.name.clone(),
            [first, others @ ..] => format!("{} and {} more", first.name, others.len()),
        };
        self.add("instance", &name, finding);
    }
}

#[cfg(test)]
mod tests {
    use meitner_archives::ArchiveError;

    use super::*;

    #[test]
    fn a_full_disk_is_the_operators_to_cure() {
        let cure = |error: Errno, is_operator| {
            let mut chain = Chain { namespace: "shop", is_operator, links: Vec::new() };
            let package = serde_json::to_value(Package::default()).ok();
            chain.package("code", package, Some(&ArchiveError::Io(error.into()).into()));
            chain.links.remove(0).cure.unwrap()
        };
        assert_eq!(cure(Errno::NOSPC, true), "free some space on the server's disk");
        assert_eq!(cure(Errno::DQUOT, false), "ask the operator to free some space on the server's disk");
        assert_eq!(cure(Errno::IO, false), "meitner pkg update -n shop --name code --deploy ARCHIVE");
    }
}

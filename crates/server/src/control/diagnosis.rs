//! Why a function does or does not work: the chain from its tenant to its instances.

use axum::Json;
use meitner_executor::{FunctionSnapshot, PoolSnapshot};
use meitner_protocol::{Health, Link};
use meitner_resources::{BuildStatus, Environment, ExecutorType, Function, Package, Violation};
use meitner_router::{RouteStatus, TenantRouter};
use meitner_runtime::Problem;
use meitner_tenancy::{Phase, Record};
use serde_json::Value;

use super::{Answer, access::Allowed};

const LOG_LINES: usize = 10;

pub async fn diagnose(allowed: Allowed) -> Answer<Vec<Link>> {
    let (platform, tenant) = (&allowed.platform, allowed.tenant()?);
    let record = platform.tenancy.record(tenant.name()).ok_or_else(|| allowed.no_tenant())?;
    let workloads = platform.executor.workloads(&tenant);
    let mut chain = Chain { namespace: tenant.name(), links: Vec::new() };
    chain.tenant(&record);
    let mut routes = TenantRouter::of(&tenant).routes();
    routes.retain(|route| route.functions.contains(&allowed.name));
    let stored = allowed.get(&Function::KIND, &allowed.name).await?;
    // A route to a missing function is broken too, but is not the cause.
    if stored.is_some() {
        chain.routes(&allowed.name, &routes);
    }
    let running = workloads.function(&allowed.name).await.unwrap_or_default();
    let Some(function) = chain.function(&allowed.name, stored, running.problem.as_ref()) else {
        return Ok(Json(chain.links));
    };
    if function.executor_type() != ExecutorType::Container {
        let (package, environment) = (function.package_name(), function.environment_name());
        let stored_environment = allowed.get(&Environment::KIND, environment).await?;
        let pool = workloads.pools().await.into_iter().find(|pool| pool.environment == environment);
        chain.package(package, allowed.get(&Package::KIND, package).await?, running.problem.as_ref());
        chain.environment(environment, stored_environment, pool.unwrap_or_default());
    }
    chain.instances(&allowed.name, &running);
    Ok(Json(chain.links))
}

struct Chain<'a> {
    namespace: &'a str,
    links: Vec<Link>,
}

fn has_reason(problem: &&Problem, reasons: &[&str]) -> bool {
    reasons.contains(&problem.reason.as_str())
}

impl Chain<'_> {
    fn add(&mut self, kind: &str, name: &str, health: Health, detail: impl ToString, cure: Option<String>) {
        self.links.push(Link {
            kind: kind.to_owned(),
            name: name.to_owned(),
            health,
            detail: detail.to_string(),
            cure,
        });
    }

    fn command(&self, command: &str, rest: &str) -> Option<String> {
        Some(format!("meitner {command} -n {} {rest}", self.namespace))
    }

    /// The object, or a broken link if it is missing or unreadable.
    fn read<K>(
        &mut self,
        [kind, command]: [&str; 2],
        name: &str,
        stored: Option<Value>,
        read: fn(Value) -> Result<K, Violation>,
    ) -> Option<K> {
        match stored.map(read) {
            Some(Ok(object)) => return Some(object),
            Some(Err(violation)) => {
                self.add(kind, name, Health::Broken, violation, Some("correct that field".to_owned()))
            }
            None => self.add(
                kind,
                name,
                Health::Broken,
                "does not exist",
                self.command(&format!("{command} create"), &format!("--name {name} ...")),
            ),
        }
        None
    }

    fn tenant(&mut self, record: &Record) {
        match record.phase {
            Phase::Active => self.add("tenant", &record.name, Health::Fine, record.phase, None),
            Phase::Failed => {
                let cure = "it is retried until the cause goes; tell the operator if it stays".to_owned();
                self.add("tenant", &record.name, Health::Broken, record.failure(), Some(cure));
            }
            phase => self.add("tenant", &record.name, Health::Notice, phase, None),
        }
    }

    fn routes(&mut self, function: &str, routes: &[RouteStatus]) {
        if routes.is_empty() {
            let cure = self.command("route create", &format!("--function {function} --url /{function}"));
            self.add("route", "none", Health::Notice, "only triggers and `fn test` reach it", cure);
        }
        for route in routes {
            let target = format!("{} {}{}", route.methods.join(","), route.host, route.path);
            let cure = self.command("route update", &format!("--name {} ...", route.name));
            match (route.live, route.admitted) {
                (true, true) => self.add("route", &route.name, Health::Fine, target, None),
                (true, false) => self.add(
                    "route",
                    &route.name,
                    Health::Notice,
                    format!("{target}: {}", route.message),
                    cure,
                ),
                (false, _) => self.add(
                    "route",
                    &route.name,
                    Health::Broken,
                    format!("{target}: {}", route.message),
                    cure,
                ),
            }
        }
    }

    fn function(&mut self, name: &str, stored: Option<Value>, problem: Option<&Problem>) -> Option<Function> {
        let function = self.read(["function", "fn"], name, stored, Function::from_json)?;
        let violations = function.validate();
        let update = self.command("fn update", &format!("--name {name} ..."));
        if !violations.is_empty() {
            self.add("function", name, Health::Broken, Violation::join(&violations), update);
        } else if let Some(problem) =
            problem.filter(|it| has_reason(it, &["SecretNotFound", "ConfigMapNotFound"]))
        {
            let kind = if problem.reason == "SecretNotFound" { "secret generic" } else { "configmap" };
            self.add(
                "function",
                name,
                Health::Broken,
                problem,
                Some(format!("kubectl create {kind} -n {} NAME ...", self.namespace)),
            );
        } else if let Some(problem) = problem.filter(|it| has_reason(it, &["NeedsCluster"])) {
            self.add(
                "function",
                name,
                Health::Broken,
                problem,
                Some("run Meitner on Kubernetes, or give the function code".to_owned()),
            );
        } else {
            let detail =
                format!("{}, timeout {} s", function.executor_type().as_str(), function.timeout().as_secs());
            self.add("function", name, Health::Fine, detail, None);
        }
        Some(function)
    }

    fn package(&mut self, name: &str, stored: Option<Value>, problem: Option<&Problem>) {
        let Some(package) = self.read(["package", "pkg"], name, stored, Package::from_json) else { return };
        let update = self.command("pkg update", &format!("--name {name} ..."));
        let has_code = !package.spec.deployment.is_empty();
        let (health, still) =
            if has_code { (Health::Notice, "; the last good build serves") } else { (Health::Broken, "") };
        let of_archive = [
            "PackageInvalid",
            "PackageEmpty",
            "ChecksumMismatch",
            "ArchiveNotFound",
            "ArchiveTooLarge",
            "FetchFailed",
        ];
        match (problem.filter(|it| has_reason(it, &of_archive)), package.build_status()) {
            (Some(problem), _) => self.add("package", name, Health::Broken, problem, update),
            (None, Some(BuildStatus::Failed)) => {
                let why =
                    package.status.condition("BuildSucceeded").map_or("", |condition| &condition.message);
                let log: Vec<&str> = package.status.build_log.lines().filter(|line| *line != why).collect();
                let log = log[log.len().saturating_sub(LOG_LINES)..].join("\n");
                self.add("package", name, health, format!("the build failed{still}: {why}\n{log}"), update);
            }
            (None, Some(BuildStatus::Pending | BuildStatus::Running)) => {
                self.add(
                    "package",
                    name,
                    health,
                    format!("is being built{still}"),
                    self.command("pkg log", &format!("--name {name} -f")),
                );
            }
            (None, _) if package.spec.source.is_empty() => {
                self.add("package", name, Health::Fine, "needs no build", None)
            }
            (None, _) => self.add("package", name, Health::Fine, "is built", None),
        }
    }

    fn environment(&mut self, name: &str, stored: Option<Value>, pool: PoolSnapshot) {
        let Some(environment) = self.read(["environment", "env"], name, stored, Environment::from_json)
        else {
            return;
        };
        match (pool.problem, pool.progress) {
            (Some(problem), _) => self.add(
                "environment",
                name,
                Health::Broken,
                problem,
                self.command("env update", &format!("--name {name} ...")),
            ),
            (None, Some(progress)) => self.add("environment", name, Health::Notice, progress, None),
            (None, None) => {
                let detail =
                    format!("{}, {} of {} warm", environment.spec.runtime.image, pool.warm.len(), pool.size);
                self.add("environment", name, Health::Fine, detail, None);
            }
        }
    }

    fn instances(&mut self, function: &str, running: &FunctionSnapshot) {
        let count = running.instances.len().to_string();
        match (&running.problem, &running.progress) {
            (Some(problem), _) if problem.reason == Problem::LOAD_FAILED => {
                let cure =
                    self.command("fn update", &format!("--name {function} --code FILE (or --entrypoint)"));
                self.add("instance", &count, Health::Broken, problem, cure);
            }
            (Some(problem), _) => self.add(
                "instance",
                &count,
                Health::Broken,
                problem,
                self.command("fn logs", &format!("--name {function}")),
            ),
            (None, Some(progress)) => self.add("instance", &count, Health::Notice, progress, None),
            (None, None) if running.instances.is_empty() => {
                self.add("instance", &count, Health::Fine, "the next call starts one", None)
            }
            (None, None) => {
                let in_flight: usize = running.instances.iter().map(|instance| instance.in_flight).sum();
                self.add(
                    "instance",
                    &count,
                    Health::Fine,
                    format!("{in_flight} calls in flight, {} queued", running.waiting),
                    None,
                );
            }
        }
    }
}

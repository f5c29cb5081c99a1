//! What to do next for one Package. No I/O.

use std::sync::Arc;

use meitner_backend::{Problem, Reason};
use meitner_resources::{Archive, BuildStatus, Environment, Package, PackageStatus, Violation};
use serde_json::Value;

use crate::{
    record::{self, BuildState, Record},
    status::DesiredStatus,
};

/// A Package as it is stored, usable or not.
pub struct StoredPackage {
    pub package: Arc<Package>,
    invalid: Option<String>,
}

impl StoredPackage {
    pub fn of(package: Arc<Package>) -> Self {
        let violations = package.validate();
        Self { invalid: (!violations.is_empty()).then(|| Violation::join(&violations)), package }
    }

    pub fn read(stored: Value) -> Self {
        match Package::from_json(stored.clone()) {
            Ok(package) => Self::of(Arc::new(package)),
            Err(violation) => {
                let package = Package {
                    metadata: serde_json::from_value(stored["metadata"].clone()).unwrap_or_default(),
                    status: serde_json::from_value(stored["status"].clone()).unwrap_or_default(),
                    ..Package::default()
                };
                Self { package: Arc::new(package), invalid: Some(violation.to_string()) }
            }
        }
    }
}

/// What is observed besides the Package.
#[derive(Default)]
pub struct Observed {
    pub environment: Option<Arc<Environment>>,
    pub max_builds: Option<u64>,
    /// The tenant runs `max_builds` builds now.
    pub is_at_limit: bool,
    /// This process's build of a Package of this name.
    pub build: Option<BuildProgress>,
    /// The archive of the last good build is no longer in the store.
    pub last_good_is_lost: bool,
}

#[derive(Clone)]
pub struct BuildProgress {
    pub package_uid: Option<String>,
    pub input: String,
    pub phase: Phase,
}

#[derive(Clone)]
pub enum Phase {
    Queued,
    Running,
    Finished { result: Arc<Result<Archive, Problem>>, log: Arc<str> },
}

#[derive(Debug, PartialEq)]
pub enum Step {
    /// Nothing is to do until something changes.
    Idle,
    Start(Arc<Environment>),
    /// Drop the build, finished or not.
    Discard,
    /// Write a build's result into the spec.
    Deploy(Archive),
    /// Write the last good build back into the spec.
    Restore(Archive),
    Report(PackageStatus),
}

pub fn decide(StoredPackage { package, invalid }: &StoredPackage, observed: &Observed) -> Step {
    let input = record::input(package);
    let is_current =
        |build: &BuildProgress| build.input == input && build.package_uid == package.metadata.uid;
    if observed.build.as_ref().is_some_and(|build| invalid.is_some() || !is_current(build)) {
        return Step::Discard;
    }
    let report = |desired: DesiredStatus, record: Option<&Record>| {
        desired.change(package, record).map_or(Step::Idle, Step::Report)
    };
    let is_requested = matches!(package.build_status(), Some(BuildStatus::Pending | BuildStatus::Running));
    let stored = Record::stored(package);
    if let Some(invalid) = invalid {
        let due = stored.filter(|_| is_requested).map(|record| Record { state: BuildState::Due, ..record });
        return report(DesiredStatus::failed(&Problem::new(Reason::Invalid, invalid)), due.as_ref());
    }
    let (source, deployment) = (&package.spec.source, &package.spec.deployment);
    if source.is_empty() {
        let desired = if deployment.is_empty() { no_code() } else { DesiredStatus::supplied() };
        return report(desired, Some(&Record { input, state: BuildState::Supplied, deployment: None }));
    }

    let mut record = stored.unwrap_or_else(|| Record::assumed(package, input.clone()));
    record.deployment.take_if(|last_good| observed.last_good_is_lost || last_good.is_empty());
    if deployment.is_empty()
        && let Some(last_good) = record.deployment
    {
        return Step::Restore(last_good);
    }
    let lacks_code = deployment.is_empty() && record.state != BuildState::Failed;
    if record.input != input || is_requested || lacks_code || observed.build.is_some() {
        (record.input, record.state) = (input, BuildState::Due);
    }
    let desired = match (record.state, observed.build.as_ref().map(|build| &build.phase)) {
        (BuildState::Succeeded, _) => DesiredStatus::succeeded(),
        (BuildState::Supplied, _) => DesiredStatus::supplied(),
        (BuildState::Failed, _) => DesiredStatus::still_failed(package),
        (BuildState::Due, Some(Phase::Finished { result, log })) => {
            return finish(package, record, result, log);
        }
        (BuildState::Due, phase) => match (builder_for(package, observed), phase) {
            (Ok(environment), None) => return Step::Start(environment),
            (Ok(_), Some(Phase::Queued)) => {
                DesiredStatus::queued(package, observed.max_builds.filter(|_| observed.is_at_limit))
            }
            (Ok(_), Some(_)) => DesiredStatus::running(),
            (Err(_), Some(_)) => return Step::Discard,
            // The build stays due, so it starts once the cause is gone.
            (Err(problem), None) => DesiredStatus::failed(&problem).with_log(&format!("{problem}\n")),
        },
    };
    report(desired, Some(&record))
}

/// The spec is written first, so that the status speaks of the generation that holds the result.
fn finish(package: &Package, record: Record, result: &Result<Archive, Problem>, log: &str) -> Step {
    let stored = &package.spec.deployment;
    let (desired, record) = match result {
        Ok(built) if (&built.url, &built.checksum.sum) != (&stored.url, &stored.checksum.sum) => {
            return Step::Deploy(built.clone());
        }
        Ok(built) => {
            let deployment = Some(built.clone());
            (DesiredStatus::succeeded(), Record { state: BuildState::Succeeded, deployment, ..record })
        }
        Err(problem) => (DesiredStatus::failed(problem), Record { state: BuildState::Failed, ..record }),
    };
    desired.with_log(log).change(package, Some(&record)).map_or(Step::Discard, Step::Report)
}

fn no_code() -> DesiredStatus {
    let message = "the Package has neither a source nor a deployment archive; give it one";
    DesiredStatus::failed(&Problem::new(Reason::NoCode, message)).with_log(&format!("{message}\n"))
}

fn builder_for(package: &Package, observed: &Observed) -> Result<Arc<Environment>, Problem> {
    let name = &package.spec.environment.name;
    let namespace = package.namespace();
    let Some(environment) = &observed.environment else {
        let message = format!("Environment {name:?} is not found; create it, and the build will start");
        return Err(Problem::new(Reason::EnvironmentNotFound, message));
    };
    if !environment.has_builder() {
        let cure = match environment.spec.version {
            ..=1 => "version 1 cannot have one, so create it again with --version 3 and --builder IMAGE"
                .to_owned(),
            _ => format!(
                "add one with `meitner env update --name {name} --builder IMAGE -n {namespace}`, or give the code with --deploy"
            ),
        };
        return Err(Problem::new(Reason::NoBuilder, format!("Environment {name:?} has no builder; {cure}")));
    }
    if observed.max_builds == Some(0) {
        let message = format!(
            "the tenant's limit meitner/max-builds is 0; the build starts once an operator raises it \
             with `meitner tenant set {namespace} --max-builds N`"
        );
        return Err(Problem::new(Reason::BuildsNotAllowed, message));
    }
    Ok(environment.clone())
}

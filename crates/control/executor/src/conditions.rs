//! What owners read in the status of Functions and Environments.

use meitner_backend::{Problem, Reason};
use meitner_resources::{BuildStatus, Function, Package, Violation};
use meitner_tenancy::Condition;

use crate::{catalog::Objects, revision};

/// Holds a failure of the code and the key of the version that failed, for the next server or leader to read.
const FAILURE_RECORDED: &str = "FailureRecorded";
const NO_FAILURE: &str = "NoFailure";

pub fn ready(problem: Option<&Problem>, progress: Option<&str>) -> Condition {
    match (problem, progress) {
        (Some(problem), _) => problem.condition("Ready"),
        (None, Some(progress)) => Condition::new("Ready", false, "Starting", progress),
        (None, None) => Condition::new("Ready", true, "Available", ""),
    }
}

pub fn package_ready(name: &str, packages: &Objects<Package>) -> Condition {
    let package = match revision::find("Package", name, packages) {
        Ok(package) => package,
        Err(obstacle) => return obstacle.problem.condition("PackageReady"),
    };
    let unfinished = matches!(
        package.build_status(),
        Some(BuildStatus::Pending | BuildStatus::Running | BuildStatus::Failed)
    );
    if package.spec.deployment.is_empty() || (unfinished && !package.spec.source.is_empty()) {
        revision::unbuilt(package).condition("PackageReady")
    } else {
        Condition::new("PackageReady", true, "PackageReady", "")
    }
}

/// False while some field has no effect here.
pub fn fields_honored(warnings: &[String]) -> Condition {
    let reason = if warnings.is_empty() { "AllFieldsHonored" } else { "FieldIgnored" };
    Condition::new("FieldsHonored", warnings.is_empty(), reason, warnings.join("; "))
}

/// Those that have no effect anywhere, then the others that this backend ignores.
pub fn warnings(mut anywhere: Vec<Violation>, mut here: Vec<Violation>) -> Vec<String> {
    here.retain(|it| anywhere.iter().all(|known| known.field != it.field));
    anywhere.append(&mut here);
    anywhere.iter().map(ToString::to_string).collect()
}

/// `None` for a function that has never failed.
pub fn record_failure(function: &Function, key: &str, failure: Option<&Problem>) -> Option<Condition> {
    let Some(Problem { reason, message, cure }) = failure else {
        let cleared = |_| Condition::new(FAILURE_RECORDED, true, NO_FAILURE, "");
        return function.status.condition(FAILURE_RECORDED).map(cleared);
    };
    let record = format!("{key} {}\n{message}", cure.as_deref().unwrap_or_default());
    Some(Condition::new(FAILURE_RECORDED, true, reason.as_str(), record))
}

pub fn recorded_failure(function: &Function, key: &str) -> Option<Problem> {
    let record = function.status.condition(FAILURE_RECORDED)?;
    let (cure, message) = record.message.strip_prefix(key)?.strip_prefix(' ')?.split_once('\n')?;
    let cure = (!cure.is_empty()).then(|| cure.to_owned());
    Some(Problem { cure, ..Problem::new(Reason::from(&*record.reason), message) })
}

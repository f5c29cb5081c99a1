//! What owners read in the status of Functions and Environments.

use meitner_resources::{BuildStatus, Package};
use meitner_runtime::Problem;
use meitner_tenancy::Condition;

use crate::{catalog::Shelf, recipe};

pub fn ready(problem: Option<&Problem>, progress: Option<&str>) -> Condition {
    match (problem, progress) {
        (Some(problem), _) => failed("Ready", problem),
        (None, Some(progress)) => Condition::new("Ready", false, "Starting", progress),
        (None, None) => Condition::new("Ready", true, "Available", ""),
    }
}

pub fn package_ready(name: &str, packages: &Shelf<Package>) -> Condition {
    let package = match recipe::find("Package", name, packages) {
        Ok(package) => package,
        Err(obstacle) => return failed("PackageReady", &obstacle.problem),
    };
    let unfinished = matches!(
        package.build_status(),
        Some(BuildStatus::Pending | BuildStatus::Running | BuildStatus::Failed)
    );
    if package.spec.deployment.is_empty() || (unfinished && !package.spec.source.is_empty()) {
        failed("PackageReady", &recipe::unbuilt(package))
    } else {
        Condition::new("PackageReady", true, "PackageReady", "")
    }
}

/// False while some field has no effect here.
pub fn fields_honored(warnings: &[String]) -> Condition {
    let reason = if warnings.is_empty() { "AllFieldsHonored" } else { "FieldIgnored" };
    Condition::new("FieldsHonored", warnings.is_empty(), reason, warnings.join("; "))
}

fn failed(type_: &str, problem: &Problem) -> Condition {
    Condition::new(type_, false, &problem.reason, &problem.message)
}

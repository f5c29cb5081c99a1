//! A Package's desired status.

use meitner_backend::{Problem, Reason};
use meitner_resources::{BuildStatus, Package, PackageStatus, StoredCondition, condition, now};

use crate::record::{self, Record};

const BUILD_SUCCEEDED: &str = "BuildSucceeded";

pub struct DesiredStatus {
    state: BuildStatus,
    reason: String,
    message: String,
    /// `None` keeps the log that is there.
    log: Option<String>,
}

pub fn was_invalid(package: &Package) -> bool {
    package
        .status
        .condition(BUILD_SUCCEEDED)
        .is_some_and(|condition| condition.reason == Reason::Invalid.as_str())
}

impl DesiredStatus {
    fn new(state: BuildStatus, reason: &str, message: &str) -> Self {
        Self { state, reason: reason.to_owned(), message: message.to_owned(), log: None }
    }

    /// `reached` is the tenant's own limit, if that is what the build waits for.
    pub fn queued(package: &Package, reached: Option<u64>) -> Self {
        let namespace = package.namespace();
        let message = match reached {
            Some(most) => format!(
                "the build is queued, because the tenant may run {most} at a time (meitner/max-builds). \
                 It starts after those before it: `meitner pkg list -n {namespace}`"
            ),
            None => "the build is queued, because the tenant's share of the server's build slots is in use. It starts when its turn comes".to_owned(),
        };
        Self::new(BuildStatus::Pending, "BuildPending", &message).with_log("")
    }

    pub fn running() -> Self {
        Self::new(BuildStatus::Running, "BuildRunning", "the build is running").with_log("")
    }

    pub fn succeeded() -> Self {
        Self::new(BuildStatus::Succeeded, "BuildSucceeded", "the build succeeded")
    }

    pub fn supplied() -> Self {
        Self::new(BuildStatus::None, "NoBuildRequired", "the deployment archive needs no build").with_log("")
    }

    pub fn failed(problem: &Problem) -> Self {
        Self::new(BuildStatus::Failed, problem.reason.as_str(), &problem.message)
    }

    /// The failure that the Package already shows.
    pub fn still_failed(package: &Package) -> Self {
        match package.status.condition(BUILD_SUCCEEDED) {
            Some(shown) if shown.status == "False" && shown.reason != Reason::Invalid.as_str() => {
                Self::new(BuildStatus::Failed, &shown.reason, &shown.message)
            }
            _ => {
                let (name, namespace) = (package.name(), package.namespace());
                let message = format!("the build failed; see `meitner pkg log --name {name} -n {namespace}`");
                Self::new(BuildStatus::Failed, "BuildFailed", &message)
            }
        }
    }

    pub fn with_log(self, log: &str) -> Self {
        Self { log: Some(log.to_owned()), ..self }
    }

    /// The status to store, or `None` if the Package has it already. Others' conditions stay.
    pub fn change(self, package: &Package, record: Option<&Record>) -> Option<PackageStatus> {
        let mut status = package.status.clone();
        let is_good = matches!(self.state, BuildStatus::Succeeded | BuildStatus::None);
        let results =
            [BUILD_SUCCEEDED, "Ready"].map(|type_| condition(type_, is_good, &self.reason, &*self.message));
        let record = record.map(|record| condition(record::CONDITION, true, "Recorded", record.message()));
        for wanted in results.into_iter().chain(record) {
            set(&mut status, StoredCondition { observed_generation: package.metadata.generation, ..wanted });
        }
        status.build_status = self.state.as_str().to_owned();
        if let Some(log) = self.log {
            status.build_log = log;
        }
        (status != package.status).then(|| PackageStatus { last_update_timestamp: Some(now()), ..status })
    }
}

fn set(status: &mut PackageStatus, mut wanted: StoredCondition) {
    let Some(old) = status.conditions.iter_mut().find(|old| old.type_ == wanted.type_) else {
        return status.conditions.push(wanted);
    };
    if old.status == wanted.status {
        wanted.last_transition_time = old.last_transition_time.clone();
    }
    *old = wanted;
}

//! What was built. It is kept in a condition, because clients that replace a Package drop annotations,
//! and Fission's CRD drops status fields that it does not know.

use meitner_resources::{Archive, BuildStatus, Package};
use serde::{Deserialize, Serialize};

use crate::status;

pub const CONDITION: &str = "BuildRecorded";
const FORMAT: &str = "v1 ";
const LONGEST_DEPLOYMENT: usize = 4096;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// See [`input`].
    pub input: String,
    /// What became of that input.
    #[serde(rename = "outcome")]
    pub state: BuildState,
    /// The last good build, which may be of an earlier input.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deployment: Option<Archive>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BuildState {
    /// A build is needed.
    Due,
    Succeeded,
    Failed,
    /// The owner brought the deployment.
    Supplied,
}

/// A digest of a build's inputs.
pub fn input(package: &Package) -> String {
    let spec = &package.spec;
    let source = meitner_archives::identity(&spec.source);
    let text = format!("{source}\n{}\n{}", spec.environment.name, spec.build_command);
    hex::encode(&ring::digest::digest(&ring::digest::SHA256, text.as_bytes()).as_ref()[..16])
}

impl Record {
    pub fn stored(package: &Package) -> Option<Self> {
        serde_json::from_str(package.status.condition(CONDITION)?.message.strip_prefix(FORMAT)?).ok()
    }

    /// For a Package that is new, or that Fission looked after: its status is trusted.
    pub fn assumed(package: &Package, input: String) -> Self {
        let deployment = &package.spec.deployment;
        let state = match package.build_status() {
            Some(BuildStatus::Succeeded) => BuildState::Succeeded,
            Some(BuildStatus::Failed) if !status::was_invalid(package) => BuildState::Failed,
            _ if deployment.is_empty() => BuildState::Due,
            _ => BuildState::Supplied,
        };
        let is_worth_keeping = state == BuildState::Succeeded
            && !deployment.is_empty()
            && serde_json::to_string(deployment).is_ok_and(|text| text.len() <= LONGEST_DEPLOYMENT);
        Self { input, state, deployment: is_worth_keeping.then(|| deployment.clone()) }
    }

    pub fn message(&self) -> String {
        format!("{FORMAT}{}", serde_json::json!(self))
    }
}

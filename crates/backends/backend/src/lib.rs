//! The seam between deciding what should run and running it, as processes or as pods.

mod builds;
mod cluster;
mod code;
mod deployments;
mod instances;
mod logs;
mod problem;

pub use builds::{BuildBackend, BuildJob, TenantBuilders};
pub use cluster::{Cluster, Discovered, Found, RevisionId};
pub use code::{Code, CodeStore, TenantCode};
pub use deployments::{Deployment, DeploymentState, Restart, Workload};
pub use instances::{Backend, Claim, Files, Instance, Template, TenantBackend, Usage};
pub use logs::{LogLine, LogQuery};
pub use problem::{Problem, Reason};

/// Told in plain words what a slow step is waiting for, such as an image pull or a library install.
pub type Progress = std::sync::Arc<dyn Fn(&str) + Send + Sync>;

//! Gives functions their instances: warm pools, a queue per revision, scaling, quotas and conditions.
//!
//! [`Executor`] is a tenancy subscriber and the router's [`Provider`](meitner_dispatch::Provider).
//! [`Workloads`] is one tenant's part of it. Inside, `queue` chooses an instance for each call, the state
//! machines in `state` decide what should run, and `driver` carries that out.

mod catalog;
mod conditions;
mod driver;
mod executor;
mod peers;
mod queue;
mod retry;
mod revision;
mod settings;
mod snapshot;
mod state;
mod symptoms;
mod work_queue;
mod workloads;

pub use executor::{Executor, Onboarded};
pub use peers::{InstanceRequest, PeerRequest, PeerResponse, Peers, UseReport};
pub use revision::POOL_IDLE_ANNOTATION;
pub use settings::Settings;
pub use snapshot::{Death, FunctionSnapshot, Histogram, PoolSnapshot};
pub use workloads::Workloads;

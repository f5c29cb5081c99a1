//! Gives functions their instances: warm pools, a queue per function, scaling, limits and conditions.
//!
//! [`Executor`] is a tenancy subscriber and the router's [`Provider`](meitner_dispatch::Provider).
//! [`Workloads`] is one tenant's part of it.

mod agenda;
mod backoff;
mod budget;
mod catalog;
mod conditions;
mod driver;
mod executor;
mod line;
mod pacing;
mod peers;
mod recent;
mod recipe;
mod seats;
mod settings;
mod snapshot;
mod symptoms;
mod workloads;

pub use executor::{Executor, Onboarded};
pub use peers::{InstanceRequest, PeerRequest, PeerResponse, Peers, UseReport};
pub use recipe::POOL_IDLE_ANNOTATION;
pub use settings::Settings;
pub use snapshot::{Death, FunctionSnapshot, Histogram, InstanceSnapshot, InstanceState, PoolSnapshot};
pub use workloads::Workloads;

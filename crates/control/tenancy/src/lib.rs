//! Which namespaces are tenants, and a clean start and stop of everything that works for them.
//!
//! Implement [`Subscriber`] and hand it to [`Tenancy::builder`]. For each tenant it gets a [`Scope`],
//! which owns its tasks and [`Feed`]s. When the tenant goes, the scope ends and nothing is left.
//!
//! ```no_run
#![doc = include_str!("../examples/census.rs")]
//! ```

#![warn(missing_docs)]

mod backoff;
mod condition;
mod context;
mod discovery;
mod election;
mod event_recorder;
mod event_watch;
mod feed;
mod fission_tenant;
mod leadership;
mod lifecycle;
mod list_watch;
mod manager;
mod object;
mod private_feed;
mod record;
mod registry;
mod report;
mod runner;
mod scope;
mod settings;
mod store;
mod subscriber;
mod tasks;
mod tenant;

pub use backoff::Backoff;
pub use election::{Election, LeaseSettings};
pub use event_watch::{EventType, EventWatch, ObjectEvent, Watched};
pub use feed::{Feed, Snapshot, Undecodable};
pub use leadership::{LeaderSwitch, Leadership};
pub use list_watch::Selector;
pub use manager::{Builder, Tenancy};
pub use meitner_api_client::{ApiError, BoxError, Condition, client};
pub use record::{Counts, LifecycleEvent, Phase, Record, Source, SubscriberRecord, SubscriberState};
pub use scope::Scope;
pub use settings::{RemovalStrategy, Settings, WatchScope};
pub use subscriber::{Stage, Subscriber};
pub use tenant::Tenant;

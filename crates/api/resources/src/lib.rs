//! The `fission.io/v1` resources: types, lenient reading, defaults, validation and CRDs. No I/O.
//!
//! Every field accepts `null`, and unknown keys survive a round trip in the `extra` map of the object
//! that held them. Build values with `..Default::default()`.

#[macro_use]
mod macros;

mod admit;
mod crds;
mod cross_field;
mod duration;
mod environment;
mod field;
mod function;
mod http_trigger;
mod kinds;
mod names;
mod package;
mod pod_safety;
pub mod schema;
mod status;
mod triggers;
mod validate;
mod violation;
mod warnings;

pub use admit::admit;
pub use crds::crds;
pub use duration::{DurationError, LONGEST_DURATION, clamped_seconds, parse_go_duration};
pub use environment::*;
pub use function::*;
pub use http_trigger::*;
pub use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
pub use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition as StoredCondition, ObjectMeta, Time};
pub use kinds::*;
pub use names::*;
pub use package::*;
pub use status::*;
pub use triggers::*;
pub use violation::Violation;

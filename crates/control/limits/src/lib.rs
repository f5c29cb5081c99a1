//! What one tenant may use, read from its Namespace's annotations, and fair sharing among tenants.

mod bucket;
mod fair_share;
mod share;
mod tenant;
mod values;

pub use fair_share::{FairShare, Permit};
pub use share::headroom;
pub use tenant::{Admission, LimitChanges, OverLimit, TenantLimits};
pub use values::{HOSTS_ANNOTATION, InvalidLimit, Limit, Limits, parse_hosts};

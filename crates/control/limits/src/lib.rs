//! What one tenant may use, read from its Namespace's annotations, and fair sharing among tenants.

mod bucket;
mod calls;
mod disk;
mod disk_account;
mod egress;
mod fair_share;
mod quota;
mod reach;
mod share;
mod tenant;
mod values;

pub use calls::Report;
pub use disk::{Disk, DiskUsage};
pub use disk_account::{Charge, DiskAccount, DiskCache, NoRoom};
pub use egress::{EGRESS_ANNOTATION, Egress, Grant, METADATA, Refusal, resolves_to};
pub use fair_share::{FairShare, Permit};
pub use reach::{Reach, reach_of};
pub use share::headroom;
pub use tenant::{Admission, LimitChanges, OverLimit, TenantLimits};
pub use values::{HOSTS_ANNOTATION, InvalidLimit, Limit, Limits, parse_hosts};

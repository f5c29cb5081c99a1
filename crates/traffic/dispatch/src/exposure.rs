//! The router's word on which routes may have an Ingress or HTTPRoute. Their conditions say the same, but
//! a tenant may be able to write those.

use std::{collections::BTreeMap, sync::Arc};

use meitner_tenancy::Tenant;
use tokio::sync::watch;

/// The verdict on one version of an HTTPTrigger that asks for such an object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExposureVerdict {
    pub uid: Option<String>,
    pub generation: Option<i64>,
    /// The host for an object that names none. `None` unless the route answers, and the tenant owns
    /// every host that it names.
    pub default_host: Option<String>,
}

/// One tenant's verdicts, by the trigger's name.
pub struct ExposureVerdicts(pub watch::Sender<BTreeMap<String, ExposureVerdict>>);

impl ExposureVerdicts {
    pub fn of(tenant: &Tenant) -> Arc<Self> {
        tenant.shared(|| Self(watch::Sender::default()))
    }
}

//! Where the system cannot keep tenants apart, only one runs code: the one with the oldest Environment.
//! So it is the same after a restart, and no other can take its place.

use std::sync::{Arc, Weak};

use meitner_backend::{Problem, Reason};
use meitner_resources::Environment;
use meitner_tenancy::Scope;
use parking_lot::Mutex;

/// When a tenant's oldest Environment was made.
type Age = Mutex<Option<jiff::Timestamp>>;

pub struct OnlyTenant {
    /// What the system lacks.
    why: String,
    tenants: Mutex<Vec<(String, Weak<Age>)>>,
    chosen: Mutex<Option<String>>,
}

impl OnlyTenant {
    pub fn new(why: String) -> Self {
        Self { why, tenants: Mutex::default(), chosen: Mutex::default() }
    }

    /// For as long as the scope lasts.
    pub fn follow(&self, scope: &Scope) {
        let (age, mut environments) = (Arc::new(Age::default()), scope.feed::<Environment>());
        let mut tenants = self.tenants.lock();
        tenants.retain(|(_, age)| age.strong_count() > 0);
        tenants.push((scope.name().to_owned(), Arc::downgrade(&age)));
        scope.spawn(async move {
            loop {
                let all = environments.next().await;
                *age.lock() =
                    all.iter().filter_map(|it| Some(it.metadata.creation_timestamp.as_ref()?.0)).min();
            }
        });
    }

    /// Refuses all but that tenant. Returns the one that it replaces, whose processes must be stopped first.
    pub fn admit(&self, namespace: &str, environment: &Environment) -> Result<Option<String>, Problem> {
        let (tenants, mut chosen) = (self.tenants.lock(), self.chosen.lock());
        let known = tenants.iter().filter_map(|(name, age)| Some(((*age.upgrade()?.lock())?, name.as_str())));
        // The feed may be behind the caller.
        let own = environment.metadata.creation_timestamp.as_ref().map(|made| (made.0, namespace));
        let oldest =
            known.chain(own).min_by_key(|&(made, name)| (made, chosen.as_deref() != Some(name), name));
        if oldest.is_some_and(|(_, name)| name != namespace) {
            let message = format!(
                "this server runs only one tenant's code, since it cannot keep tenants apart. It lacks {}. \
                 An operator who trusts all tenants can start it with --trust-tenants",
                self.why
            );
            return Err(Problem::new(Reason::NoIsolation, message));
        }
        Ok(chosen.replace(namespace.to_owned()).filter(|before| before != namespace))
    }
}

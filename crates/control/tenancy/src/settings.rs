//! What an operator can choose.

use std::{fmt, str::FromStr, time::Duration};

/// How [`Tenancy`](crate::Tenancy) behaves.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Namespaces that are tenants whenever they exist. By default, `default`.
    pub tenants: Vec<String>,
    /// The program's own namespace, which is never a tenant.
    pub own_namespace: Option<String>,
    /// How feeds are watched.
    pub watch_scope: WatchScope,
    /// What happens when a namespace stops being a tenant.
    pub removal_strategy: RemovalStrategy,
    /// How long an offboarding of the `Routes` stage may wait for requests in flight. By default, 30 s.
    pub drain_deadline: Duration,
    /// How long any other offboarding, or a clean-up, may take. By default, 60 s.
    pub offboard_deadline: Duration,
    /// How long readiness waits for the routes of the first tenants. By default, 10 s.
    pub ready_deadline: Duration,
    /// How often the leader looks for leftovers again, since a replica that lags can onboard a tenant
    /// that the leader has just removed. By default it looks once.
    pub sweep_interval: Option<Duration>,
    /// The source named in the Events that announce phases. `None` writes no Events.
    pub event_source: Option<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            tenants: vec!["default".into()],
            own_namespace: None,
            watch_scope: WatchScope::default(),
            removal_strategy: RemovalStrategy::default(),
            drain_deadline: Duration::from_secs(30),
            offboard_deadline: Duration::from_secs(60),
            ready_deadline: Duration::from_secs(10),
            sweep_interval: None,
            event_source: Some("meitner".into()),
        }
    }
}

impl Settings {
    /// Whether this namespace can never be a tenant.
    pub fn is_reserved(&self, namespace: &str) -> bool {
        namespace.starts_with("kube-") || self.own_namespace.as_deref() == Some(namespace)
    }
}

/// How feeds are watched. Subscribers cannot tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WatchScope {
    /// One watch per kind, so a tenant costs no connection.
    #[default]
    Cluster,
    /// One watch per tenant and kind, so only Namespaces and FissionTenants are read cluster-wide.
    Namespace,
}

/// What happens when a namespace stops being a tenant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RemovalStrategy {
    /// Every subscriber offboards it.
    #[default]
    DispatchRemove,
    /// Its record says `Removed`, and what runs keeps running until the namespace is deleted.
    TrackOnly,
}

/// Gives a setting the names that it has on a command line.
macro_rules! named {
    ($setting:ident: $first:ident = $first_name:literal, $second:ident = $second_name:literal) => {
        impl FromStr for $setting {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                match &*text.trim().to_ascii_lowercase() {
                    $first_name => Ok(Self::$first),
                    $second_name => Ok(Self::$second),
                    _ => Err(format!("{text:?} is not a choice; use {} or {}", $first_name, $second_name)),
                }
            }
        }

        impl fmt::Display for $setting {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.pad(match self {
                    Self::$first => $first_name,
                    Self::$second => $second_name,
                })
            }
        }
    };
}

named!(WatchScope: Cluster = "cluster", Namespace = "namespace");
named!(RemovalStrategy: DispatchRemove = "dispatch-remove", TrackOnly = "track-only");

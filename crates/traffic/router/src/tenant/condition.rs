//! The conditions of an HTTPTrigger.

use std::borrow::Cow;

use meitner_resources::Violation;
use meitner_tenancy::Condition;

use crate::{matching::RuleStatus, route::Action};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct RouteCondition {
    pub reason: &'static str,
    pub message: Cow<'static, str>,
    /// Whether it answers at an address of its tenant.
    pub live: bool,
}

impl RouteCondition {
    const ADMITTED: &str = "RouteAdmitted";

    pub fn refused(reason: &'static str, message: impl Into<Cow<'static, str>>) -> Self {
        Self { reason, message: message.into(), live: false }
    }

    pub fn invalid_spec(message: impl Into<Cow<'static, str>>) -> Self {
        Self::refused("InvalidSpec", message)
    }

    /// For a route that answers, but asks for an Ingress or HTTPRoute at a host that is not its tenant's.
    pub fn not_exposed(self, host: &str, own_address: &str) -> Self {
        let mut message = format!(
            "No Ingress or HTTPRoute is made, as this tenant does not own the host {host}. Use {own_address}, or ask an administrator to add it to meitner/hosts."
        );
        if !self.is_admitted() {
            message = format!("{message} {}", self.message);
        }
        Self { reason: "HostNotOwned", message: message.into(), live: true }
    }

    pub fn invalid(violations: &[Violation]) -> Self {
        let field = violations.first().map_or("", |first| &first.field);
        let reason = match field.split(['.', '[']).nth(1) {
            Some("corsConfig") => "InvalidCorsConfig",
            Some("ingressconfig" | "routeConfig") => "InvalidIngressConfig",
            Some("relativeurl" | "prefix") => "InvalidRouteTemplate",
            _ => "InvalidSpec",
        };
        Self::refused(reason, Violation::join(violations))
    }

    /// Of other tenants it says only that they exist.
    pub fn of(status: RuleStatus<Action>, host: Option<&str>, own_address: &str) -> Self {
        let grant = format_args!("Remove spec.host and use {own_address}, or ask an administrator");
        match status {
            RuleStatus::Served => Self { reason: Self::ADMITTED, message: "The route is served.".into(), live: true },
            RuleStatus::OwnHostsOnly => Self {
                reason: Self::ADMITTED,
                message: format!("The route takes most paths, alone or with older regex routes, so it is served only at its tenant's hosts, such as {own_address}.").into(),
                live: true,
            },
            RuleStatus::ForeignHost => Self::refused(
                "HostNotOwned",
                format!("The host {} is not this tenant's to use. {grant}.", host.unwrap_or_default()),
            ),
            RuleStatus::UngrantedHost => Self::refused(
                "HostNotOwned",
                format!("This server answers only hosts that a tenant owns. {grant} to add it to meitner/hosts."),
            ),
            RuleStatus::CatchAllOnSharedHost => Self::refused(
                "HostNotOwned",
                format!("A route that takes most paths, alone or with older regex routes, answers only at hosts that its tenant owns. {grant} to add it to meitner/hosts."),
            ),
            RuleStatus::Conflict(method, winner) => Self::refused(
                "RouteConflict",
                format!("The older route {:?} has the same path and answers {method}. Change or delete one.", winner.name),
            ),
            RuleStatus::Shadowed(method) if host.is_some() => Self::refused(
                "RouteConflict",
                format!("Another tenant answers {method} for this host and path. {grant} to grant you the host."),
            ),
            RuleStatus::Shadowed(method) => Self {
                reason: "RouteConflict",
                message: format!(
                    "Another tenant answers {method} for this path on the shared address, as it claimed the path first. This route answers at {own_address}."
                )
                .into(),
                live: true,
            },
        }
    }

    pub fn is_admitted(&self) -> bool {
        self.reason == Self::ADMITTED
    }

    pub fn conditions(&self) -> [Condition; 2] {
        [("RouteAdmitted", self.is_admitted()), ("Ready", self.live)]
            .map(|(type_, status)| Condition::new(type_, status, self.reason, self.message.clone()))
    }
}

//! The conditions that all kinds of trigger share.

use meitner_resources::{Function, FunctionRef, ObjectMeta, Violation};
use meitner_tenancy::{Condition, Scope, Snapshot};

pub(crate) const READY: &str = "Ready";
pub(crate) const DELIVERED: &str = "Delivered";

/// Why a trigger does not work.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct NotReady {
    reason: &'static str,
    message: String,
}

impl NotReady {
    pub fn new(reason: &'static str, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new("InvalidSpec", message)
    }

    /// The kind's own condition and `Ready`, both false.
    pub fn conditions(&self, own_type: &str) -> [Condition; 2] {
        [own_type, READY].map(|type_| self.condition(type_))
    }

    pub fn condition(&self, type_: &str) -> Condition {
        Condition::new(type_, false, self.reason, &self.message)
    }
}

pub(crate) fn require_valid(violations: &[Violation]) -> Result<(), NotReady> {
    if violations.is_empty() { Ok(()) } else { Err(NotReady::invalid(Violation::join(violations))) }
}

pub(crate) fn require_one_function(reference: &FunctionRef) -> Result<(), NotReady> {
    if reference.is_weighted() {
        return Err(NotReady::invalid(
            "spec.functionref.type: only HTTP triggers take weights; use type name and one function",
        ));
    }
    Ok(())
}

pub(crate) fn require_function(functions: &Snapshot<Function>, name: &str) -> Result<(), NotReady> {
    let message = || format!("there is no function {name:?} in this namespace; create it, or name another");
    functions.get(name).map(drop).ok_or_else(|| NotReady::new("FunctionNotFound", message()))
}

/// For a trigger that runs: it is ready if its function exists and its calls do not fail.
///
/// `delivered` is the stored condition, so that it survives a restart or a change of leader.
pub(crate) fn running(
    own: Condition,
    function: &Result<(), NotReady>,
    trigger: &ObjectMeta,
    delivered: Option<&meitner_resources::StoredCondition>,
) -> [Condition; 2] {
    let failing = delivered.filter(|it| it.status == "False" && it.observed_generation == trigger.generation);
    let ready = match (function, failing) {
        (Err(not_ready), _) => not_ready.condition(READY),
        (Ok(()), Some(failing)) => Condition::new(READY, false, &failing.reason, &failing.message),
        (Ok(()), None) => Condition { type_: READY.into(), ..own.clone() },
    };
    [own, ready]
}

pub(crate) fn report_undecodable<K>(scope: &Scope, objects: &Snapshot<K>, own_type: &str) {
    for object in objects.undecodable() {
        let not_ready = NotReady::invalid(format!("this object cannot be read: {}", object.error));
        scope.report_undecodable(object, not_ready.conditions(own_type));
    }
}

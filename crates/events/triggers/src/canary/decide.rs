//! What a rollout does next.

use meitner_dispatch::Totals;
use meitner_resources::{CanaryConfigSpec, HttpTrigger};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Weights {
    pub old: i64,
    pub new: i64,
}

impl Weights {
    pub const ALL_OLD: Self = Self { old: 100, new: 0 };
    pub const ALL_NEW: Self = Self { old: 0, new: 100 };

    /// `None` unless the route has a weight for both functions.
    pub fn of(route: &HttpTrigger, spec: &CanaryConfigSpec) -> Option<Self> {
        let reference = Some(&route.spec.function_ref).filter(|reference| reference.is_weighted())?;
        let weight = |function| reference.function_weights.get(function).copied();
        Some(Self { old: weight(&spec.old_function)?, new: weight(&spec.new_function)? })
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum Decision {
    Wait,
    Step(Weights),
    Succeed,
    Fail,
}

/// `seen` holds the new function's calls at these weights.
pub(super) fn decide(spec: &CanaryConfigSpec, weights: Weights, seen: Totals) -> Decision {
    if weights.new > 0 {
        match seen.errors.saturating_mul(100).checked_div(seen.calls) {
            Some(percent) if i128::from(percent) > i128::from(spec.failure_threshold) => {
                return Decision::Fail;
            }
            // With all the weight moved, only the status is left to write.
            None if weights != Weights::ALL_NEW => return Decision::Wait,
            _ => {}
        }
    }
    match weights.new.saturating_add(spec.weight_increment) {
        100.. => Decision::Succeed,
        new => Decision::Step(Weights { new, old: weights.old.saturating_sub(spec.weight_increment).max(0) }),
    }
}

pub(super) fn since(before: Totals, now: Totals) -> Totals {
    match (now.calls.checked_sub(before.calls), now.errors.checked_sub(before.errors)) {
        (Some(calls), Some(errors)) => Totals { calls, errors },
        // The route was made again, and its counts began anew.
        _ => now,
    }
}

pub(super) fn sum(a: Totals, b: Totals) -> Totals {
    Totals { calls: a.calls.saturating_add(b.calls), errors: a.errors.saturating_add(b.errors) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_waits_and_ends() {
        let step = |old, new| Decision::Step(Weights { old, new });
        for (increment, (old, new), (calls, errors), expected) in [
            (30, (100, 0), (0, 0), step(70, 30)),
            (30, (70, 30), (0, 0), Decision::Wait),
            (30, (70, 30), (1000, 109), step(40, 60)),
            (30, (70, 30), (1000, 110), Decision::Fail),
            (30, (10, 30), (1, 0), step(0, 60)),
            (30, (10, 90), (1, 0), Decision::Succeed),
            (30, (0, 100), (0, 0), Decision::Succeed),
            (i64::MAX, (70, 30), (1, 0), Decision::Succeed),
        ] {
            let spec =
                CanaryConfigSpec { weight_increment: increment, failure_threshold: 10, ..Default::default() };
            assert_eq!(decide(&spec, Weights { old, new }, Totals { calls, errors }), expected);
        }
    }

    #[test]
    fn only_calls_since_the_last_step_count() {
        let totals = |calls, errors| Totals { calls, errors };
        assert_eq!(since(totals(10, 5), totals(14, 6)), totals(4, 1));
        assert_eq!(since(totals(10, 5), totals(3, 3)), totals(3, 3));
    }
}

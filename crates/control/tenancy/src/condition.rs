//! Status conditions, and how requested ones merge into stored ones.

use serde_json::{Value, json};

use crate::Condition;

/// A condition as one subscriber wants it.
#[derive(Clone, PartialEq)]
pub(crate) struct Requested {
    pub owner: &'static str,
    pub generation: Option<i64>,
    pub condition: Condition,
}

/// The conditions to store, or `None` if `stored` has them already.
pub(crate) fn merge(mut stored: Vec<Value>, requests: &[Requested]) -> Option<Vec<Value>> {
    // Where subscribers disagree on a type, the worst status wins. Otherwise they would overwrite each other for ever.
    let rank =
        |request: &&Requested| (request.condition.status.map_or(1, |good| 2 * u8::from(good)), request.owner);
    let mut changed = false;
    for request in requests {
        let Requested { owner, generation, condition } = request;
        let winner =
            requests.iter().filter(|other| other.condition.type_ == condition.type_).min_by_key(rank);
        if winner.is_some_and(|winner| winner.owner != *owner) {
            continue;
        }
        let old = stored.iter_mut().find(|old| old["type"] == *condition.type_);
        let since = old.as_deref().filter(|old| old["status"] == condition.status_text());
        let since = since.and_then(|old| old["lastTransitionTime"].as_str()).map_or_else(now, str::to_owned);
        let mut new = json!({
            "type": condition.type_,
            "status": condition.status_text(),
            "reason": condition.reason,
            "message": condition.message,
            "lastTransitionTime": since,
        });
        if let Some(generation) = generation {
            new["observedGeneration"] = json!(generation);
        }
        match old {
            Some(old) if *old == new => continue,
            Some(old) => *old = new,
            None => stored.push(new),
        }
        changed = true;
    }
    changed.then_some(stored)
}

fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(owner: &'static str, status: bool, reason: &str) -> Requested {
        Requested { owner, generation: Some(2), condition: Condition::new("Ready", status, reason, "") }
    }

    #[test]
    fn the_transition_time_moves_with_the_status_alone() {
        let then = "2020-01-01T00:00:00Z";
        let stored = vec![
            json!({"type": "Other"}),
            json!({"type": "Ready", "status": "True", "lastTransitionTime": then}),
        ];
        let same = merge(stored.clone(), &[request("a", true, "New")]).unwrap();
        assert_eq!((&same[0], &same[1]["lastTransitionTime"]), (&stored[0], &json!(then)));
        assert_eq!(same[1]["observedGeneration"], 2);
        assert_eq!(merge(same, &[request("a", true, "New")]), None);
        assert_ne!(merge(stored, &[request("a", false, "New")]).unwrap()[1]["lastTransitionTime"], then);
    }

    #[test]
    fn the_worst_status_wins_a_disagreement() {
        let requests =
            [request("a", true, "Fine"), request("b", false, "Broken"), request("c", true, "Fine")];
        let merged = merge(vec![json!(7)], &requests).unwrap();
        assert_eq!((merged.len(), &merged[1]["reason"]), (2, &json!("Broken")));
        assert_eq!(merge(merged, &requests), None);
    }
}

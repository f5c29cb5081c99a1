//! Status conditions.

use crate::schema::Rule::KeyedBy;
use crate::{StoredCondition, Time};

/// Kubernetes allows a condition's message no more bytes than this.
const LONGEST_MESSAGE: usize = 32 * 1024;

objects! {
    /// The status of every kind but Package and CanaryConfig.
    pub struct Status {
        pub observed_generation: i64 = Optional "observedGeneration";
        pub conditions: Vec<StoredCondition> = Optional "conditions" [KeyedBy("type")];
    }
}

impl Status {
    pub fn condition(&self, type_: &str) -> Option<&StoredCondition> {
        find_condition(&self.conditions, type_)
    }
}

/// A condition that is `True` or `False` as of now.
pub fn condition(type_: &str, ok: bool, reason: &str, message: impl Into<String>) -> StoredCondition {
    let mut message = message.into();
    message.truncate(message.floor_char_boundary(LONGEST_MESSAGE));
    StoredCondition {
        last_transition_time: now(),
        message,
        observed_generation: None,
        reason: reason.to_owned(),
        status: if ok { "True" } else { "False" }.to_owned(),
        type_: type_.to_owned(),
    }
}

pub fn find_condition<'a>(conditions: &'a [StoredCondition], type_: &str) -> Option<&'a StoredCondition> {
    conditions.iter().find(|condition| condition.type_ == type_)
}

/// The present in whole seconds, which is all that the API stores.
pub fn now() -> Time {
    let now = jiff::Timestamp::now();
    Time(jiff::Timestamp::from_second(now.as_second()).unwrap_or(now))
}

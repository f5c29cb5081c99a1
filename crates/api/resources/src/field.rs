//! How each Rust type of a field is read from and written to JSON, the way Go's `encoding/json` does.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Map, Value, json};

use crate::schema::{Presence, Shape};
use crate::{ObjectMeta, Quantity, StoredCondition, Time, Violation};

pub(crate) trait Field: Sized {
    const SHAPE: Shape;
    fn read(value: Value) -> Result<Self, Violation>;
    fn write(&self) -> Value;
}

/// Removes `key` from `map` and reads it; absent and null give the zero value.
pub(crate) fn take<T: Field + Default>(map: &mut Map<String, Value>, key: &str) -> Result<T, Violation> {
    match map.remove(key) {
        None | Some(Value::Null) => Ok(T::default()),
        Some(value) => T::read(value).map_err(|violation| violation.under(key)),
    }
}

pub(crate) fn put<T>(map: &mut Map<String, Value>, key: &str, presence: Presence, value: &T)
where
    T: Field + Default + PartialEq,
{
    if presence != Presence::Optional || *value != T::default() {
        map.insert(key.to_owned(), value.write());
    }
}

pub(crate) fn mapping(value: Value) -> Result<Map<String, Value>, Violation> {
    match value {
        Value::Object(map) => Ok(map),
        Value::Null => Ok(Map::new()),
        other => Err(mismatch(Shape::Opaque, &other)),
    }
}

/// Says that `found` is not of the type `wanted`.
pub(crate) fn mismatch(wanted: Shape, found: &Value) -> Violation {
    let cure = match wanted {
        Shape::Text => "a string; put text in quotes",
        Shape::Bytes => "standard base64",
        Shape::Integer => "a whole number, without quotes or a unit",
        Shape::Boolean => "true or false, without quotes",
        Shape::Quantity => "a quantity such as 100m or 128Mi",
        Shape::Timestamp => "a time such as 2026-01-31T12:00:00Z",
        Shape::List(_) => "a list",
        Shape::Condition | Shape::Opaque | Shape::Map(_) | Shape::Object(_) => "a mapping of keys to values",
    };
    let found = match found {
        Value::Array(_) => "a list".to_owned(),
        Value::Object(_) => "a mapping".to_owned(),
        Value::String(text) if text.len() > 64 => "a long string".to_owned(),
        scalar => scalar.to_string(),
    };
    Violation::new("", format!("is {found}, but must be {cure}"))
}

macro_rules! scalar {
    ($type:ty, $shape:ident, $read:expr, $write:expr) => {
        impl Field for $type {
            const SHAPE: Shape = Shape::$shape;
            fn read(value: Value) -> Result<Self, Violation> {
                let read: fn(&Value) -> Option<Self> = $read;
                read(&value).ok_or_else(|| mismatch(Self::SHAPE, &value))
            }
            fn write(&self) -> Value {
                let write: fn(&Self) -> Value = $write;
                write(self)
            }
        }
    };
}

scalar!(String, Text, |value| value.as_str().map(str::to_owned), |text| json!(text));
scalar!(i64, Integer, Value::as_i64, |number| json!(number));
scalar!(bool, Boolean, Value::as_bool, |flag| json!(flag));
scalar!(Value, Opaque, |value| value.is_object().then(|| value.clone()), Value::clone);
scalar!(Vec<u8>, Bytes, |value| decode_base64(value.as_str()?), |bytes| STANDARD.encode(bytes).into());
scalar!(Time, Timestamp, |value| value.as_str()?.parse().ok().map(Time), |time| json!(time));
scalar!(
    Quantity,
    Quantity,
    |value| match value {
        Value::String(text) => Some(Quantity(text.clone())),
        Value::Number(number) => Some(Quantity(number.to_string())),
        _ => None,
    },
    |quantity| json!(quantity.0)
);
// A status that another controller wrote carelessly must not make the whole object unreadable.
scalar!(
    StoredCondition,
    Condition,
    |value| {
        let text = |key: &str| value[key].as_str().unwrap_or_default().to_owned();
        Some(StoredCondition {
            last_transition_time: Time(text("lastTransitionTime").parse().unwrap_or_default()),
            message: text("message"),
            observed_generation: value["observedGeneration"].as_i64(),
            reason: text("reason"),
            status: text("status"),
            type_: text("type"),
        })
    },
    |condition| json!(condition)
);

/// Line breaks are skipped, as `base64` on the command line puts them in.
pub(crate) fn decode_base64(text: &str) -> Option<Vec<u8>> {
    STANDARD.decode(text.replace(['\r', '\n'], "")).ok()
}

impl Field for ObjectMeta {
    const SHAPE: Shape = Shape::Opaque;
    fn read(value: Value) -> Result<Self, Violation> {
        for key in ["name", "namespace"] {
            if !value[key].is_null() && !value[key].is_string() {
                return Err(mismatch(Shape::Text, &value[key]).under(key));
            }
        }
        for key in ["labels", "annotations"] {
            BTreeMap::<String, String>::read(value[key].clone()).map_err(|violation| violation.under(key))?;
        }
        serde_json::from_value(value).map_err(|error| Violation::new("", error.to_string()))
    }
    fn write(&self) -> Value {
        json!(self)
    }
}

impl<T: Field> Field for Option<T> {
    const SHAPE: Shape = T::SHAPE;
    fn read(value: Value) -> Result<Self, Violation> {
        T::read(value).map(Some)
    }
    fn write(&self) -> Value {
        self.as_ref().map_or(Value::Null, T::write)
    }
}

impl<T: Field> Field for Vec<T> {
    const SHAPE: Shape = Shape::List(&T::SHAPE);
    fn read(value: Value) -> Result<Self, Violation> {
        let Value::Array(items) = value else { return Err(mismatch(Self::SHAPE, &value)) };
        // Exactly this much, as every tenant's objects stay in memory.
        let mut list = Self::with_capacity(items.len());
        for (index, item) in items.into_iter().enumerate().filter(|(_, item)| !item.is_null()) {
            list.push(T::read(item).map_err(|error| error.under(&format!("[{index}]")))?);
        }
        Ok(list)
    }
    fn write(&self) -> Value {
        self.iter().map(T::write).collect()
    }
}

impl<T: Field + Default> Field for BTreeMap<String, T> {
    const SHAPE: Shape = Shape::Map(&T::SHAPE);
    fn read(value: Value) -> Result<Self, Violation> {
        let mut entries = Self::new();
        for (key, item) in mapping(value)?.into_iter().filter(|(_, item)| !item.is_null()) {
            let item = T::read(item).map_err(|violation| violation.under(&key))?;
            entries.insert(key, item);
        }
        Ok(entries)
    }
    fn write(&self) -> Value {
        if self.is_empty() {
            return Value::Null;
        }
        Value::Object(self.iter().map(|(key, item)| (key.clone(), item.write())).collect())
    }
}

//! Reads the protobuf bodies that kubectl and client-go send for core kinds. Answers are always JSON.

use base64::prelude::{BASE64_STANDARD, Engine};
use prost::encoding::decode_varint;
use serde_json::{Map, Value, json};

use crate::shape::{Field, Shape};

enum Wire<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// The object in a Kubernetes envelope, as JSON; `None` if it is malformed.
pub(super) fn decode(body: &[u8], shape: Shape) -> Option<Value> {
    let (mut type_meta, mut raw) = (&[][..], &[][..]);
    each_field(body.strip_prefix(b"k8s\0")?, |number, wire| {
        match (number, wire) {
            (1, Wire::Bytes(bytes)) => type_meta = bytes,
            (2, Wire::Bytes(bytes)) => raw = bytes,
            _ => {}
        }
        Some(())
    })?;
    let Value::Object(mut object) = value(Wire::Bytes(raw), shape)? else { return None };
    object.extend(message(type_meta, &[(1, "apiVersion", Shape::Text), (2, "kind", Shape::Text)])?);
    Some(object.into())
}

fn message(bytes: &[u8], fields: &[Field]) -> Option<Map<String, Value>> {
    let mut object = Map::new();
    each_field(bytes, |number, wire| {
        let Some(&(_, name, shape)) = fields.iter().find(|field| field.0 == number) else { return Some(()) };
        match (shape, wire) {
            (Shape::List(item), wire) => {
                object.entry(name).or_insert(json!([])).as_array_mut()?.push(value(wire, *item)?);
            }
            (Shape::Map(item), Wire::Bytes(bytes)) => {
                let mut entry = message(bytes, &[(1, "key", Shape::Text), (2, "value", *item)])?;
                let key = entry.get("key").and_then(Value::as_str).unwrap_or_default().to_owned();
                let entries = object.entry(name).or_insert(json!({})).as_object_mut()?;
                entries.insert(key, entry.remove("value").unwrap_or_default());
            }
            (shape, wire) => _ = object.insert(name.to_owned(), value(wire, shape)?),
        }
        Some(())
    })?;
    Some(object)
}

fn value(wire: Wire, shape: Shape) -> Option<Value> {
    Some(match (shape, wire) {
        (Shape::Dropped, _) | (Shape::Time | Shape::MicroTime, Wire::Bytes([])) => Value::Null,
        (Shape::Text, Wire::Bytes(bytes)) => std::str::from_utf8(bytes).ok()?.into(),
        (Shape::Bytes, Wire::Bytes(bytes)) => BASE64_STANDARD.encode(bytes).into(),
        (Shape::Boolean, Wire::Number(number)) => (number != 0).into(),
        (Shape::Integer, Wire::Number(number)) => number.cast_signed().into(),
        (Shape::Message(fields), Wire::Bytes(bytes)) => message(bytes, fields)?.into(),
        (Shape::Time, Wire::Bytes(bytes)) => format!("{:.0}", time(bytes)?).into(),
        (Shape::MicroTime, Wire::Bytes(bytes)) => format!("{:.6}", time(bytes)?).into(),
        _ => return None,
    })
}

fn time(bytes: &[u8]) -> Option<jiff::Timestamp> {
    let parts = message(bytes, &[(1, "seconds", Shape::Integer), (2, "nanos", Shape::Integer)])?;
    let part = |name| parts.get(name).and_then(Value::as_i64).unwrap_or(0);
    jiff::Timestamp::new(part("seconds"), part("nanos").try_into().ok()?).ok()
}

fn each_field<'a>(mut rest: &'a [u8], mut visit: impl FnMut(u64, Wire<'a>) -> Option<()>) -> Option<()> {
    while !rest.is_empty() {
        let tag = decode_varint(&mut rest).ok()?;
        let wire = match tag & 7 {
            0 => Wire::Number(decode_varint(&mut rest).ok()?),
            2 => {
                let length = usize::try_from(decode_varint(&mut rest).ok()?).ok()?;
                Wire::Bytes(rest.split_off(..length)?)
            }
            _ => return None,
        };
        visit(tag >> 3, wire)?;
    }
    Some(())
}

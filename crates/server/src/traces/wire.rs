//! A Protocol Buffers message, written in its binary form or in OTLP's JSON form.

use serde_json::{Value as Json, json};

/// Each field's number, JSON name and value.
pub type Message = Vec<(u8, &'static str, Value)>;

pub enum Value {
    Text(String),
    /// Bytes that JSON has in hexadecimal.
    Id(Vec<u8>),
    Enum(u8),
    Int64(u64),
    Fixed64(u64),
    One(Message),
    Many(Vec<Message>),
}

pub fn json(message: &Message) -> Json {
    let value = |value: &Value| match value {
        Value::Text(text) => json!(text),
        Value::Id(bytes) => json!(hex::encode(bytes)),
        Value::Enum(number) => json!(number),
        Value::Int64(number) | Value::Fixed64(number) => json!(number.to_string()),
        Value::One(message) => json(message),
        Value::Many(messages) => messages.iter().map(json).collect(),
    };
    message.iter().map(|(_, name, field)| (*name, value(field))).collect()
}

pub fn binary(message: &Message) -> Vec<u8> {
    let mut out = Writer(Vec::new());
    for (field, _, value) in message {
        match value {
            Value::Text(text) => out.delimited(*field, text.as_bytes()),
            Value::Id(bytes) => out.delimited(*field, bytes),
            Value::Enum(number) => out.tag(*field, VARINT).varint((*number).into()),
            Value::Int64(number) => out.tag(*field, VARINT).varint(*number),
            Value::Fixed64(number) => out.tag(*field, FIXED_64).0.extend(number.to_le_bytes()),
            Value::One(message) => out.delimited(*field, &binary(message)),
            Value::Many(messages) => messages.iter().for_each(|it| out.delimited(*field, &binary(it))),
        }
    }
    out.0
}

const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const DELIMITED: u64 = 2;

struct Writer(Vec<u8>);

impl Writer {
    fn varint(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.0.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.0.push(number as u8);
    }

    fn tag(&mut self, field: u8, wire_type: u64) -> &mut Self {
        self.varint(u64::from(field) << 3 | wire_type);
        self
    }

    fn delimited(&mut self, field: u8, bytes: &[u8]) {
        self.tag(field, DELIMITED).varint(bytes.len() as u64);
        self.0.extend(bytes);
    }
}

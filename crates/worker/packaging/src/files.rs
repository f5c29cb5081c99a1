//! The files of Secrets or ConfigMaps, and their JSON form for `#[serde(with)]`: contents in base64.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

/// File contents by object name, then by key.
pub type Files<T = Bytes> = BTreeMap<String, BTreeMap<String, T>>;

pub fn serialize<S: Serializer>(files: &Files, serializer: S) -> Result<S::Ok, S::Error> {
    convert(files.clone(), Content).serialize(serializer)
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Files, D::Error> {
    Ok(convert(Files::deserialize(deserializer)?, |Content(bytes)| bytes))
}

fn convert<A, B>(files: Files<A>, each: fn(A) -> B) -> Files<B> {
    let object = |keys: BTreeMap<String, A>| keys.into_iter().map(|(key, it)| (key, each(it))).collect();
    files.into_iter().map(|(name, keys)| (name, object(keys))).collect()
}

struct Content(Bytes);

impl Serialize for Content {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = BASE64_STANDARD.decode(String::deserialize(deserializer)?);
        bytes.map(|bytes| Self(bytes.into())).map_err(Error::custom)
    }
}

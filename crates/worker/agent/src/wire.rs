//! What the control plane and an agent say to each other.
//!
//! A message is a format version, a length and JSON. One that names a `size` is followed by that many bytes.

use std::{collections::BTreeMap, io, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::DeserializeOwned};
use serde_json::Value;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    time::timeout,
};

const VERSION: u8 = 1;
/// The agent repeats its state this often.
pub const HEARTBEAT: Duration = Duration::from_secs(10);
/// A peer that is silent for this long is gone.
pub const SILENCE: Duration = Duration::from_secs(35);
pub const MAX_ORDER_BYTES: u32 = 64 << 20;
pub const MAX_REPORT_BYTES: u32 = 256 << 10;

/// From the control plane.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Claim(Box<Claim>),
    Build(Build),
}

/// From the agent.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// Sent first, on every change, and as a heartbeat.
    State(State),
    Log(String),
    Built {
        size: u64,
    },
    BuildFailed(String),
}

#[derive(Serialize, Deserialize)]
pub struct Claim {
    pub holder: Holder,
    pub load: Load,
    pub namespace: String,
    pub keep_archive: bool,
    pub secrets: Files,
    pub config_maps: Files,
    /// Of the code.
    pub size: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    /// Random, so that of two equal claims only one believes that it won.
    pub ticket: u64,
    pub function: String,
    pub function_uid: String,
    pub claim_key: String,
}

/// What the runtime is told.
#[derive(Clone, Serialize, Deserialize)]
pub struct Load {
    pub environment_version: i64,
    pub entry_point: String,
    pub function_metadata: Value,
    pub timeout: Duration,
}

#[derive(Serialize, Deserialize)]
pub struct Build {
    pub command: String,
    pub keep_archive: bool,
    /// Of the source.
    pub size: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    pub phase: Phase,
    pub holder: Option<Holder>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// The runtime does not listen yet.
    #[default]
    Starting,
    Warm,
    Loading,
    Loaded,
    /// The function is at fault.
    LoadFailed(String),
    /// This pod is at fault.
    Lost(String),
}

/// File contents by object name, then by key.
pub type Files = BTreeMap<String, BTreeMap<String, Content>>;

pub struct Content(pub Bytes);

impl AsRef<[u8]> for Content {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Serialize for Content {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = STANDARD.decode(String::deserialize(deserializer)?);
        bytes.map(|bytes| Self(bytes.into())).map_err(serde::de::Error::custom)
    }
}

pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let json = serde_json::to_vec(message)?;
    let length = u32::try_from(json.len()).ok().filter(|length| *length <= MAX_ORDER_BYTES);
    let length = length.ok_or_else(|| too_long(MAX_ORDER_BYTES))?;
    Ok([&[VERSION][..], &length.to_be_bytes(), &json].concat())
}

pub async fn write(writer: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    for chunk in bytes.chunks(256 << 10) {
        timeout(SILENCE, writer.write_all(chunk)).await??;
    }
    timeout(SILENCE, writer.flush()).await?
}

/// Waits without a deadline. Not cancel-safe.
pub async fn read<T: DeserializeOwned>(reader: &mut (impl AsyncRead + Unpin), limit: u32) -> io::Result<T> {
    let version = reader.read_u8().await?;
    if version != VERSION {
        let message =
            format!("the peer speaks version {version}, not {VERSION}; use the agent of this release");
        return Err(io::Error::new(io::ErrorKind::InvalidData, message));
    }
    let length = reader.read_u32().await?;
    if length > limit {
        return Err(too_long(limit));
    }
    let mut json = vec![0; length as usize];
    reader.read_exact(&mut json).await?;
    Ok(serde_json::from_slice(&json)?)
}

/// Copies exactly `size` bytes, and gives up when either side stalls.
pub async fn copy(
    reader: &mut (impl AsyncRead + Unpin),
    writer: &mut (impl AsyncWrite + Unpin),
    size: u64,
) -> io::Result<()> {
    let mut buffer = vec![0; size.min(128 << 10) as usize];
    let mut left = size;
    while left > 0 {
        buffer.truncate(left.min(128 << 10) as usize);
        timeout(SILENCE, reader.read_exact(&mut buffer)).await??;
        write(writer, &buffer).await?;
        left -= buffer.len() as u64;
    }
    Ok(())
}

fn too_long(limit: u32) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the message is over the limit of {limit} bytes"))
}

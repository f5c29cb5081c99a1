//! What the control plane and an agent say to each other.
//!
//! A message is a format version, a length and JSON. One that names a `size` is followed by that many bytes.

use std::{io, time::Duration};

use meitner_env_servers::specialize::Load;
use meitner_packaging::files::{self, Files};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    time::timeout,
};

const VERSION: u8 = 1;
/// The agent repeats its state this often.
pub const HEARTBEAT: Duration = Duration::from_secs(10);
/// A peer that is silent for this long is gone.
pub const PEER_TIMEOUT: Duration = Duration::from_secs(35);
pub const MAX_COMMAND_BYTES: u32 = 64 << 20;
pub const MAX_REPORT_BYTES: u32 = 256 << 10;

/// From the control plane.
#[derive(Serialize, Deserialize)]
pub enum Command {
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
    #[serde(with = "files")]
    pub secrets: Files,
    #[serde(with = "files")]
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

pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let json = serde_json::to_vec(message)?;
    let length = u32::try_from(json.len()).ok().filter(|length| *length <= MAX_COMMAND_BYTES);
    let length = length.ok_or_else(|| too_long(MAX_COMMAND_BYTES))?;
    Ok([&[VERSION][..], &length.to_be_bytes(), &json].concat())
}

pub async fn write(writer: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    for chunk in bytes.chunks(256 << 10) {
        timeout(PEER_TIMEOUT, writer.write_all(chunk)).await??;
    }
    timeout(PEER_TIMEOUT, writer.flush()).await?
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
        timeout(PEER_TIMEOUT, reader.read_exact(&mut buffer)).await??;
        write(writer, &buffer).await?;
        left -= buffer.len() as u64;
    }
    Ok(())
}

fn too_long(limit: u32) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the message is over the limit of {limit} bytes"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A new server adopts pods whose agent is of an earlier release.
    #[test]
    fn a_claim_keeps_its_format() {
        let timeout = json!({"secs": 120, "nanos": 0});
        let message = json!({"Claim": {
            "holder": {"ticket": 1, "function": "f", "function_uid": "u", "claim_key": "k"},
            "load": {"environment_version": 3, "entry_point": "main", "function_metadata": {}, "timeout": timeout},
            "namespace": "shop", "keep_archive": false, "size": 2,
            "secrets": {"db": {"key": "/wA="}}, "config_maps": {},
        }});
        let decoded: Command = serde_json::from_value(message.clone()).unwrap();
        assert!(matches!(&decoded, Command::Claim(claim) if claim.secrets["db"]["key"] == b"\xff\0"[..]));
        assert_eq!(json!(decoded), message);
    }
}

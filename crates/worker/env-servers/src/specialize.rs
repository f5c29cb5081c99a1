//! Telling an environment server to load a function.

use std::{path::Path, pin::pin, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, Request, StatusCode, header};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use meitner_packaging::{enclosing, place::code_path};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};

const MAX_ANSWER_BYTES: usize = 16 << 10;

/// What a server is told. It is also part of the agent's wire format.
#[derive(Clone, Serialize, Deserialize)]
pub struct Load {
    /// The Environment's `spec.version`.
    pub environment_version: i64,
    /// The Function's `spec.package.functionName`.
    pub entry_point: String,
    /// The Function's whole `metadata`.
    pub function_metadata: Value,
    /// For the caller of [`specialize`] to enforce.
    pub timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum SpecializeError {
    /// `body` is the start of the server's answer, usually a traceback.
    #[error("the environment answered {status}: {body}")]
    Refused { status: StatusCode, headers: Box<HeaderMap>, body: String },
    #[error("the environment broke off while it loaded the function: {0}")]
    Broken(String),
}

/// Loads the placed code, over a connected Unix or TCP stream.
///
/// `root` is the instance's root as the server sees it, and `code` is where this process sees the code.
pub async fn specialize(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    load: &Load,
    root: &Path,
    code: &Path,
) -> Result<(), SpecializeError> {
    let request = request(load, root, code).map_err(broken)?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(broken)?;
    let mut exchange = pin!(async {
        let (head, mut body) = sender.send_request(request).await.map_err(broken)?.into_parts();
        let mut text = Vec::new();
        while text.len() < MAX_ANSWER_BYTES
            && let Some(Ok(frame)) = body.frame().await
        {
            text.extend(frame.into_data().unwrap_or_default());
        }
        if head.status.as_u16() < 300 {
            return Ok(());
        }
        text.truncate(MAX_ANSWER_BYTES);
        let body = String::from_utf8_lossy(&text).trim().to_owned();
        Err(SpecializeError::Refused { status: head.status, headers: Box::new(head.headers), body })
    });
    tokio::select! {
        result = &mut exchange => return result,
        _ = connection => {}
    }
    // The connection may end with the answer still unread.
    exchange.await
}

fn request(load: &Load, root: &Path, code: &Path) -> http::Result<Request<Full<Bytes>>> {
    let version = load.environment_version;
    // Version 1's call names no path, so it serves only where the code is at `/userfunc`.
    let (path, content_type, body) = if version < 2 && root == Path::new("/") {
        ("/specialize", "text/plain", String::new())
    } else {
        let entry_point = if version < 2 { "" } else { &load.entry_point };
        let mut file = code_path(root, version);
        file.extend(&enclosing::of_deployment(code, entry_point));
        let body = json!({
            "filepath": file.to_string_lossy(),
            "functionName": entry_point,
            "url": "",
            "FunctionMetadata": load.function_metadata,
            "envVersion": version.max(2),
        });
        ("/v2/specialize", "application/json", body.to_string())
    };
    Request::post(path)
        .header(header::HOST, "127.0.0.1:8888")
        .header(header::CONTENT_TYPE, content_type)
        .header(header::CONTENT_LENGTH, body.len())
        .body(Full::from(body))
}

fn broken(error: impl ToString) -> SpecializeError {
    SpecializeError::Broken(error.to_string())
}

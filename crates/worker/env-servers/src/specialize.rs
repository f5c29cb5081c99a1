//! Telling an environment server to load a function.

use std::{path::Path, pin::pin};

use bytes::Bytes;
use http::{HeaderMap, Request, StatusCode, header};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};

const MAX_ANSWER_BYTES: usize = 16 << 10;

pub struct Specialize<'a> {
    /// The Environment's `spec.version`.
    pub environment_version: i64,
    /// Where the server sees the code.
    pub code_path: &'a Path,
    /// The Function's `spec.package.functionName`.
    pub entry_point: &'a str,
    /// The Function's whole `metadata`.
    pub function_metadata: &'a Value,
}

#[derive(Debug, thiserror::Error)]
pub enum SpecializeError {
    /// `body` is the start of the server's answer, usually a traceback.
    #[error("the environment answered {status}: {body}")]
    Refused { status: StatusCode, headers: Box<HeaderMap>, body: String },
    #[error("the environment broke off while it loaded the function: {0}")]
    Broken(String),
}

/// Makes the call over a connected Unix or TCP stream. The caller sets the deadline.
pub async fn specialize(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    call: &Specialize<'_>,
) -> Result<(), SpecializeError> {
    let request = request(call).map_err(broken)?;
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

fn request(call: &Specialize<'_>) -> http::Result<Request<Full<Bytes>>> {
    let (path, content_type, body) = if call.environment_version < 2 {
        ("/specialize", "text/plain", String::new())
    } else {
        let body = json!({
            "filepath": call.code_path.to_string_lossy(),
            "functionName": call.entry_point,
            "url": "",
            "FunctionMetadata": call.function_metadata,
            "envVersion": call.environment_version,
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

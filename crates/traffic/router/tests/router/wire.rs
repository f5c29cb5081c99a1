//! Either end of an HTTP connection, played by hand so that tests see the bytes.

use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

pub const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";
pub const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";

pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), future).await.expect("nothing happened for a minute")
}

pub async fn until(mut holds: impl AsyncFnMut() -> bool) {
    soon(async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(3)).await;
        }
    })
    .await;
}

pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Duplex for T {}

pub struct Wire(BufReader<Box<dyn Duplex>>);

#[derive(Debug)]
pub struct Message {
    pub head: String,
    pub body: String,
}

impl Message {
    pub fn line(&self) -> &str {
        self.head.lines().next().unwrap()
    }

    pub fn status(&self) -> u16 {
        self.head[9..12].parse().unwrap()
    }

    /// All values of a field, joined by `|`.
    pub fn field(&self, name: &str) -> String {
        let fields = self.head.lines().filter_map(|line| line.split_once(": "));
        let values: Vec<_> =
            fields.filter(|(it, _)| it.eq_ignore_ascii_case(name)).map(|(_, it)| it).collect();
        values.join("|")
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.body).unwrap()
    }

    /// Such as `500 function_error`.
    pub fn failure(&self) -> String {
        format!("{} {}", self.status(), self.json()["reason"].as_str().unwrap())
    }
}

impl Wire {
    pub fn new(stream: impl Duplex + 'static) -> Self {
        Self(BufReader::new(Box::new(stream)))
    }

    pub async fn send(&mut self, text: &str) {
        soon(self.0.write_all(text.as_bytes())).await.unwrap();
    }

    async fn line(&mut self) -> Option<String> {
        let mut line = String::new();
        (soon(self.0.read_line(&mut line)).await.ok()? > 0).then_some(line)
    }

    /// `None` if the connection closes first.
    pub async fn head(&mut self) -> Option<Message> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            head += &self.line().await?;
        }
        Some(Message { head, body: String::new() })
    }

    pub async fn bytes(&mut self, count: usize) -> String {
        let mut bytes = vec![0; count];
        soon(self.0.read_exact(&mut bytes)).await.unwrap();
        String::from_utf8(bytes).unwrap()
    }

    pub async fn chunk(&mut self) -> String {
        let size = usize::from_str_radix(self.line().await.unwrap().trim(), 16).unwrap();
        self.bytes(size + 2).await[..size].to_owned()
    }

    pub async fn try_message(&mut self) -> Option<Message> {
        let mut message = self.head().await?;
        message.body = self.bytes(message.field("content-length").parse().unwrap_or(0)).await;
        while message.field("transfer-encoding") == "chunked" {
            match self.chunk().await {
                last if last.is_empty() => break,
                chunk => message.body += &chunk,
            }
        }
        Some(message)
    }

    pub async fn message(&mut self) -> Message {
        self.try_message().await.unwrap()
    }

    /// Waits for the other side to close, and returns what it sent until then.
    pub async fn rest(&mut self) -> String {
        let mut rest = Vec::new();
        soon(self.0.read_to_end(&mut rest)).await.ok();
        String::from_utf8(rest).unwrap()
    }
}

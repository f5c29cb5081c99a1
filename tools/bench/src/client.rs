//! A lean HTTP/1.1 client: one write and, as a rule, one read per call.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    os::unix::net::UnixStream,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use httparse::Status;

const TIMEOUT: Duration = Duration::from_secs(90);
const MAX_ANSWER_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

/// A request, and the body that a right answer has.
#[derive(Clone)]
pub struct Call {
    pub address: Address,
    request: Vec<u8>,
    expected: String,
}

impl Call {
    pub fn new(address: &Address, method: &str, path: &str, json: &str, expected: &str) -> Self {
        let mut request = format!("{method} {path} HTTP/1.1\r\nHost: bench.test\r\n");
        if !json.is_empty() {
            request += &format!("Content-Type: application/json\r\nContent-Length: {}\r\n", json.len());
        }
        let request = format!("{request}\r\n{json}").into_bytes();
        Self { address: address.clone(), request, expected: expected.to_owned() }
    }

    pub fn get(address: &Address, path: &str, expected: &str) -> Self {
        Self::new(address, "GET", path, "", expected)
    }
}

trait Socket: Read + Write + Send {}
impl<T: Read + Write + Send> Socket for T {}

/// A kept-alive connection, which is opened again after it fails or is closed.
#[derive(Default)]
pub struct Client {
    socket: Option<Box<dyn Socket>>,
    received: Vec<u8>,
    body: Vec<u8>,
}

impl Client {
    /// Connects ahead, so that the first call's time is the call's alone.
    pub fn to(address: &Address) -> Result<Self> {
        Ok(Self { socket: Some(connect(address)?), ..Self::default() })
    }

    /// Fails unless the answer is 200 with the expected body.
    pub fn check(&mut self, call: &Call) -> Result<()> {
        let status = self.status(call)?;
        ensure!(status == 200, "status {status}");
        ensure!(self.body == call.expected.as_bytes(), "wrong body");
        Ok(())
    }

    pub fn status(&mut self, call: &Call) -> Result<u16> {
        let mut socket = self.socket.take().map_or_else(|| connect(&call.address), Ok)?;
        socket.write_all(&call.request)?;
        self.received.clear();
        let mut piece = [0; 2048];
        loop {
            let length = socket.read(&mut piece)?;
            self.received.extend_from_slice(&piece[..length]);
            if let Some((status, keep_alive)) = parse(&self.received, length == 0, &mut self.body)? {
                self.socket = keep_alive.then_some(socket);
                return Ok(status);
            }
            ensure!(length > 0, "closed before the answer's end");
            ensure!(self.received.len() < MAX_ANSWER_BYTES, "answer over 1 MiB");
        }
    }

    /// The start of the last answer's body, to explain a failure.
    pub fn last_body(&self) -> String {
        String::from_utf8_lossy(&self.body).chars().take(300).collect()
    }
}

fn connect(address: &Address) -> Result<Box<dyn Socket>> {
    Ok(match address {
        Address::Tcp(address) => {
            let socket = TcpStream::connect_timeout(address, Duration::from_secs(10))?;
            socket.set_nodelay(true)?;
            socket.set_read_timeout(Some(TIMEOUT))?;
            Box::new(socket)
        }
        Address::Unix(path) => {
            let socket = UnixStream::connect(path)?;
            socket.set_read_timeout(Some(TIMEOUT))?;
            Box::new(socket)
        }
    })
}

/// Once the answer is whole: its status, and whether the connection may be used again.
fn parse(received: &[u8], closed: bool, body: &mut Vec<u8>) -> Result<Option<(u16, bool)>> {
    let mut fields = [httparse::EMPTY_HEADER; 32];
    let mut head = httparse::Response::new(&mut fields);
    let Status::Complete(head_length) = head.parse(received)? else { return Ok(None) };
    let field = |name| head.headers.iter().find(|field| field.name.eq_ignore_ascii_case(name));
    let rest = &received[head_length..];
    body.clear();
    let whole = if field("transfer-encoding").is_some() {
        join_chunks(rest, body)?
    } else {
        body.extend_from_slice(rest);
        match field("content-length") {
            Some(length) => rest.len() >= str::from_utf8(length.value)?.parse()?,
            None => closed,
        }
    };
    let close = closed || field("connection").is_some_and(|field| field.value.eq_ignore_ascii_case(b"close"));
    Ok(whole.then_some((head.code.context("no status")?, !close)))
}

fn join_chunks(mut rest: &[u8], body: &mut Vec<u8>) -> Result<bool> {
    while let Status::Complete((start, size)) =
        httparse::parse_chunk_size(rest).map_err(|_| anyhow!("bad chunk size"))?
    {
        ensure!(size < MAX_ANSWER_BYTES as u64, "answer over 1 MiB");
        let end = start + size as usize;
        let (Some(chunk), Some(after)) = (rest.get(start..end), rest.get(end + 2..)) else { break };
        if size == 0 {
            return Ok(true);
        }
        body.extend_from_slice(chunk);
        rest = after;
    }
    Ok(false)
}

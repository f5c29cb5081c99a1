//! Runs a script or program once per request: the body on standard input, the answer on standard output.

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Stdio;

use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use tempfile::TempPath;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

use super::go::executable_copy;
use super::{Reply, SpecializeBody, first_bytes, text};
use crate::READY_FD_VARIABLE;

/// The exit status decides the response's status, so the output is held until then.
const MAX_OUTPUT: usize = 256 << 20;

pub(super) struct Script {
    program: OsString,
    args: Vec<OsString>,
    search_path: OsString,
    _copy: Option<TempPath>,
}

impl Script {
    pub fn find(load: &SpecializeBody) -> Result<Script, String> {
        let (file, folder) = if load.filepath.is_dir() {
            if load.entry_point.is_empty() {
                return Err("the package is a folder: name the file to run with --entrypoint".to_owned());
            }
            (load.filepath.join(load.entry_point.trim_start_matches('/')), load.filepath.as_path())
        } else {
            (load.filepath.clone(), load.filepath.parent().unwrap_or(&load.filepath))
        };
        Script::prepare(&file, folder).map_err(|error| format!("cannot load {}: {error}", file.display()))
    }

    fn prepare(file: &Path, folder: &Path) -> io::Result<Script> {
        let mut search_path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
        search_path.extend([OsStr::new(":"), folder.as_os_str(), OsStr::new(":/userfunc")]);
        let start = first_bytes(file)?;
        if start.starts_with(b"\x7fELF") {
            let copy = executable_copy(file)?;
            let program = copy.as_deref().unwrap_or(file).into();
            return Ok(Script { program, args: Vec::new(), search_path, _copy: copy });
        }
        let start = String::from_utf8_lossy(&start);
        let first_line = start.trim_start_matches('\u{feff}').lines().next().unwrap_or_default();
        let mut words =
            first_line.strip_prefix("#!").unwrap_or_default().split_whitespace().map(OsString::from);
        // Fission runs every script with sh, so one that names an absent interpreter must still work.
        let (program, mut args) = match words.next().filter(|program| Path::new(program).is_file()) {
            Some(program) => (program, words.collect()),
            None => ("/bin/sh".into(), Vec::new()),
        };
        let copy = if start.starts_with('\u{feff}') || start.contains("\r\n") {
            Some(unix_copy(file)?)
        } else {
            None
        };
        args.push(copy.as_deref().unwrap_or(file).into());
        Ok(Script { program, args, search_path, _copy: copy })
    }

    pub async fn call(&self, request: Request<Incoming>) -> Reply {
        match self.run(request).await {
            Ok(output) => {
                let content_type = HeaderValue::from_static(sniff(&output));
                let mut answer = Response::new(Full::from(output));
                answer.headers_mut().insert(header::CONTENT_TYPE, content_type);
                answer
            }
            Err(error) => {
                let message = format!("Function error: {error}");
                eprintln!("{message}");
                text(StatusCode::INTERNAL_SERVER_ERROR, message)
            }
        }
    }

    async fn run(&self, request: Request<Incoming>) -> io::Result<Vec<u8>> {
        let (head, mut body) = request.into_parts();
        let mut command = Command::new(&self.program);
        // A caller's `Proxy` header must not become the function's HTTP_PROXY.
        for (name, value) in head.headers.keys().filter_map(|name| Some((name, head.headers.get(name)?))) {
            if name != "proxy" {
                let name = format!("HTTP_{}", name.as_str().to_ascii_uppercase());
                let value = OsStr::from_bytes(value.as_bytes());
                command.env(name.replace('-', "_"), value).env(name, value);
            }
        }
        let mut child = command
            .args(&self.args)
            .env_remove(READY_FD_VARIABLE)
            .env("PATH", &self.search_path)
            .env("REQUEST_METHOD", head.method.as_str())
            .env("REQUEST_URI", head.uri.path_and_query().map_or("/", |target| target.as_str()))
            .env("CONTENT_LENGTH", body.size_hint().exact().map_or("-1".to_owned(), |size| size.to_string()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let (mut stdin, stdout) = (child.stdin.take(), child.stdout.take());
        let feed = async move {
            while let Some(frame) = body.frame().await {
                let frame = frame.map_err(io::Error::other)?;
                // A function need not read its input; the rest is drained to keep the connection.
                if let (Some(pipe), Some(data)) = (&mut stdin, frame.data_ref())
                    && pipe.write_all(data).await.is_err()
                {
                    stdin = None;
                }
            }
            Ok(())
        };
        let collect = async {
            let mut output = Vec::new();
            if let Some(stdout) = stdout {
                stdout.take(MAX_OUTPUT as u64 + 1).read_to_end(&mut output).await?;
            }
            if output.len() > MAX_OUTPUT {
                return Err(io::Error::other(format!("the output is over {} MiB", MAX_OUTPUT >> 20)));
            }
            Ok(output)
        };
        let ((), output) = tokio::try_join!(feed, collect)?;
        let status = child.wait().await?;
        if status.success() { Ok(output) } else { Err(io::Error::other(status.to_string())) }
    }
}

/// A shell takes a byte order mark and carriage returns for parts of commands.
fn unix_copy(script: &Path) -> io::Result<TempPath> {
    let text = std::fs::read(script)?;
    let mut copy = tempfile::NamedTempFile::new()?;
    for line in text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text).split(|byte| *byte == b'\n') {
        copy.write_all(&[line.strip_suffix(b"\r").unwrap_or(line), b"\n"].concat())?;
    }
    Ok(copy.into_temp_path())
}

fn sniff(output: &[u8]) -> &'static str {
    const HTML: &str = "text/html; charset=utf-8";
    const SIGNATURES: &[(&[u8], &str)] = &[
        (b"<!doctype html", HTML),
        (b"<html", HTML),
        (b"<head", HTML),
        (b"<body", HTML),
        (b"<div", HTML),
        (b"<h1", HTML),
        (b"<p>", HTML),
        (b"<table", HTML),
        (b"<?xml", "text/xml; charset=utf-8"),
        (b"%pdf-", "application/pdf"),
        (b"\x89png", "image/png"),
        (b"\xff\xd8\xff", "image/jpeg"),
        (b"gif8", "image/gif"),
        (b"pk\x03\x04", "application/zip"),
        (b"\x1f\x8b\x08", "application/x-gzip"),
    ];
    let start = output.get(..512).unwrap_or(output).trim_ascii_start().to_ascii_lowercase();
    match SIGNATURES.iter().find(|(signature, _)| start.starts_with(signature)) {
        Some((_, content_type)) => content_type,
        None if start.iter().any(|byte| matches!(byte, 0..=8 | 11 | 14..=26 | 28..=31)) => {
            "application/octet-stream"
        }
        None => "text/plain; charset=utf-8",
    }
}

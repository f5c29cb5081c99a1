//! The go and binary servers, and the part of the contract that they share.

mod binary;
mod go;
mod listener;

use std::convert::Infallible;
use std::ffi::OsStr;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Mutex, Notify};
use tokio::task::JoinSet;

use self::listener::Listener;
use crate::Kind;

const MAX_SPECIALIZE_BODY: usize = 4 << 20;

type Reply = Response<Full<Bytes>>;

/// Runs the server named by `args`, the arguments after [`crate::SERVER_COMMAND`]: `go` or `binary`.
/// Call it outside any async runtime.
pub fn run_builtin(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> ExitCode {
    let args: Vec<_> = args.into_iter().collect();
    let kind = match args.as_slice() {
        [name] if name.as_ref() == "go" => Kind::Go,
        [name] if name.as_ref() == "binary" => Kind::Binary,
        _ => {
            eprintln!("usage: {} go|binary", crate::SERVER_COMMAND);
            return ExitCode::from(2);
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    match runtime.and_then(|runtime| runtime.block_on(serve_until_signal(kind))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{kind} environment: {error}");
            ExitCode::FAILURE
        }
    }
}

/// The first process of a container gets no default action for a signal, so both are handled.
async fn serve_until_signal(kind: Kind) -> io::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let server = Arc::new(Server {
        kind,
        listener: Listener::from_environment().await?,
        loading: Mutex::default(),
        script: OnceLock::new(),
        handed_over: Notify::new(),
    });
    tokio::select! {
        result = server.serve() => result,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}

#[derive(serde::Deserialize)]
struct SpecializeBody {
    filepath: PathBuf,
    #[serde(default, rename = "functionName")]
    entry_point: String,
}

struct Server {
    kind: Kind,
    listener: Listener,
    /// Held during a load. Afterwards it holds the Go program, which accepts in our place.
    loading: Mutex<Option<go::Program>>,
    script: OnceLock<binary::Script>,
    handed_over: Notify,
}

impl Server {
    async fn serve(self: Arc<Self>) -> io::Result<()> {
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                biased;
                () = self.handed_over.notified() => break,
                Some(_) = connections.join_next() => {}
                stream = self.listener.accept() => {
                    let server = self.clone();
                    let service = service_fn(move |request| server.clone().answer(request));
                    // A connection to us would not reach the Go program.
                    let mut http = http1::Builder::new();
                    connections.spawn(http.keep_alive(self.kind != Kind::Go).serve_connection(TokioIo::new(stream), service));
                }
            }
        }
        self.listener.stop_watching();
        let program = self.loading.lock().await.take();
        match program {
            Some(program) => Err(program.wait().await),
            None => Ok(()),
        }
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Reply, Infallible> {
        if let Some(script) = self.script.get() {
            return Ok(script.call(request).await);
        }
        let outcome = match (request.method(), request.uri().path()) {
            (&Method::POST, "/specialize") => {
                self.load(SpecializeBody { filepath: "/userfunc/user".into(), entry_point: String::new() })
                    .await
            }
            (&Method::POST, "/v2/specialize") => match read_specialize(request.into_body()).await {
                Ok(load) => self.load(load).await,
                Err(cause) => {
                    return Ok(text(StatusCode::BAD_REQUEST, format!("bad specialize request: {cause}")));
                }
            },
            (_, "/healthz") => Ok(()),
            _ => Err("no function is loaded yet".to_owned()),
        };
        Ok(outcome.map_or_else(|cause| text(StatusCode::INTERNAL_SERVER_ERROR, cause), |()| Reply::default()))
    }

    async fn load(&self, load: SpecializeBody) -> Result<(), String> {
        const LOADED: &str = "a function is already loaded";
        let mut program = self.loading.lock().await;
        if self.kind == Kind::Binary {
            return self.script.set(binary::Script::find(&load)?).map_err(|_| LOADED.to_owned());
        }
        if program.is_some() || !self.listener.is_watched() {
            return Err(LOADED.to_owned());
        }
        *program = Some(go::Program::start(&load, &self.listener).await?);
        self.handed_over.notify_one();
        Ok(())
    }
}

async fn read_specialize(body: Incoming) -> Result<SpecializeBody, Box<dyn std::error::Error + Send + Sync>> {
    Ok(serde_json::from_slice(&Limited::new(body, MAX_SPECIALIZE_BODY).collect().await?.to_bytes())?)
}

fn text(status: StatusCode, message: String) -> Reply {
    let mut answer = Response::new(Full::from(message + "\n"));
    *answer.status_mut() = status;
    answer.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    answer
}

/// Enough of a file's start to tell a program from a script.
fn first_bytes(path: &std::path::Path) -> io::Result<Vec<u8>> {
    use std::io::Read;
    let mut start = Vec::new();
    std::fs::File::open(path)?.take(256).read_to_end(&mut start)?;
    Ok(start)
}

//! The agent as a container beside a function's runtime or a builder. It holds no Kubernetes token:
//! the control plane connects to it and pushes all that it needs.

mod build;
mod callbacks;
mod claim;
mod session;
pub mod stderr;
pub mod tls;
pub mod wire;

use std::{
    ffi::OsString,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
};

pub use build::{PACKAGES, builder_command};
use rustls::ServerConfig;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::watch,
};
use tokio_rustls::TlsAcceptor;

/// Mutual TLS, for the control plane.
pub const CONTROL_PORT: u16 = 8887;
/// Plain HTTP, for the runtime's callbacks and the kubelet's probe.
pub const CALLBACK_PORT: u16 = 8000;
pub const RUNTIME_PORT: u16 = 8888;
pub const READY_PATH: &str = "/ready";
/// Holds `ADDRESS TOKEN`: once the agent listens, it sends the token there in one UDP datagram.
pub const ANNOUNCE_VARIABLE: &str = "MEITNER_ANNOUNCE";
/// Where the tenant's certificate is mounted.
pub const TLS_FOLDER: &str = "/meitner/tls";
/// Below the root: a volume of the agent alone, which outlives its container.
pub const STATE_FOLDER: &str = "meitner/state";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Loads one function once. The pod is replaced if its runtime stops.
    Pool,
    /// Loads one function, and again whenever the runtime restarts.
    Deployment,
    Builder,
}

impl Mode {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pool => "pool",
            Self::Deployment => "deployment",
            Self::Builder => "builder",
        }
    }
}

pub struct Sidecar {
    pub mode: Mode,
    /// The folder that holds the pod's volumes.
    pub root: PathBuf,
    pub runtime: SocketAddr,
    pub tls: Arc<ServerConfig>,
    pub control: TcpListener,
    pub callbacks: TcpListener,
}

impl Sidecar {
    /// Serves until it is dropped.
    pub async fn serve(self) {
        let state = watch::Sender::new(wire::State::default());
        let function = claim::Loader::new(self.mode, self.root.clone(), self.runtime, state.clone());
        let work = Arc::new(match self.mode {
            Mode::Builder => session::Work::Builds(build::Builder::new(&self.root)),
            Mode::Pool | Mode::Deployment => session::Work::Function(function),
        });
        let run = async {
            if let session::Work::Function(function) = &*work {
                function.run().await;
            }
        };
        let (acceptor, states) = (TlsAcceptor::from(self.tls), state.subscribe());
        let serve = |stream| session::session(acceptor.clone(), stream, Arc::clone(&work), states.clone());
        tokio::join!(
            run,
            callbacks::serve(self.callbacks, state.subscribe()),
            session::serve_each(self.control, serve),
        );
    }
}

/// Runs until SIGTERM. `args` are the words after `sidecar`.
pub fn run(args: impl IntoIterator<Item = impl Into<OsString>>) -> ExitCode {
    let args: Vec<OsString> = args.into_iter().map(Into::into).collect();
    let modes = [Mode::Pool, Mode::Deployment, Mode::Builder];
    let Some(mode) = modes.into_iter().find(|mode| args == [mode.as_str()]) else {
        eprintln!("usage: meitner-agent sidecar pool|deployment|builder");
        return ExitCode::from(2);
    };
    let result = tokio::runtime::Builder::new_current_thread().enable_all().build().and_then(|runtime| {
        let result = runtime.block_on(serve_pod(mode));
        runtime.shutdown_background();
        result
    });
    if let Err(error) = &result {
        crate::stderr::write_line(format!("meitner-agent: {error}"));
    }
    crate::stderr::flush();
    if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

async fn serve_pod(mode: Mode) -> io::Result<()> {
    // As the container's first process, it would otherwise ignore the signal.
    let mut terminate = signal(SignalKind::terminate())?;
    let read = |name: &str| {
        let path = Path::new(TLS_FOLDER).join(name);
        std::fs::read(&path).map_err(|error| io::Error::other(format!("{}: {error}", path.display())))
    };
    let sidecar = Sidecar {
        mode,
        root: "/".into(),
        runtime: (Ipv4Addr::LOCALHOST, RUNTIME_PORT).into(),
        tls: tls::server(&read("ca.crt")?, &read("tls.crt")?, &read("tls.key")?)?,
        control: listen(CONTROL_PORT).await?,
        callbacks: listen(CALLBACK_PORT).await?,
    };
    // If it gets lost, the control plane learns the pod's address from the kubelet.
    let _ = std::env::var(ANNOUNCE_VARIABLE).map(|value| announce(&value));
    tokio::select! {
        () = sidecar.serve() => {}
        _ = terminate.recv() => {}
    }
    Ok(())
}

/// Does what [`ANNOUNCE_VARIABLE`] asks for.
pub fn announce(value: &str) -> io::Result<()> {
    let (address, token) = value.split_once(' ').ok_or(io::ErrorKind::InvalidInput)?;
    let address: SocketAddr = address.parse().map_err(io::Error::other)?;
    let any: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    UdpSocket::bind((any, 0))?.send_to(token.as_bytes(), address).map(drop)
}

/// Listens on both IP versions, where the pod has both.
async fn listen(port: u16) -> io::Result<TcpListener> {
    let addresses: [SocketAddr; 2] =
        [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
    TcpListener::bind(addresses.as_slice()).await.map_err(|error| {
        io::Error::other(format!("cannot listen on port {port}, which no other container may use: {error}"))
    })
}

//! Connections from the control plane.

use std::{io, io::ErrorKind::InvalidData, sync::Arc, time::Duration};

use tokio::{
    io::WriteHalf,
    net::{TcpListener, TcpStream},
    sync::{Mutex, watch},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use crate::{
    build::Builder,
    claim::Loader,
    wire::{self, Command, Report, State},
};

const MAX_CONNECTIONS: usize = 128;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) enum Work {
    Function(Loader),
    Builds(Builder),
}

pub(crate) struct Reporter(pub Mutex<WriteHalf<TlsStream<TcpStream>>>);

impl Reporter {
    pub async fn send(&self, report: &Report) -> io::Result<()> {
        wire::write(&mut *self.0.lock().await, &wire::encode(report)?).await
    }
}

/// Runs a task for each connection, a bounded number at a time.
pub(crate) async fn serve_each<F>(listener: TcpListener, serve: impl Fn(TcpStream) -> F)
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    let mut tasks = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if tasks.len() < MAX_CONNECTIONS => match accepted {
                Ok((stream, _)) => drop(tasks.spawn(serve(stream))),
                Err(_) => sleep(Duration::from_millis(100)).await,
            },
            Some(ended) = tasks.join_next() => {
                // A peer that merely hangs up is not worth a line.
                if let Ok(Err(error)) = ended
                    && error.kind() == InvalidData
                {
                    crate::stderr::write_line(format!("refused a connection: {error}"));
                }
            }
        }
    }
}

pub(crate) async fn session(
    acceptor: TlsAcceptor,
    stream: TcpStream,
    work: Arc<Work>,
    mut state: watch::Receiver<State>,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (mut reader, writer) = tokio::io::split(timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await??);
    let reporter = Reporter(Mutex::new(writer));
    let report = async {
        loop {
            let current = state.borrow_and_update().clone();
            if reporter.send(&Report::State(current)).await.is_err() {
                // The reading side fails too, once it has finished what it received.
                return std::future::pending().await;
            }
            let _ = timeout(wire::HEARTBEAT, state.changed()).await;
        }
    };
    let handle_commands = async {
        loop {
            match (wire::read(&mut reader, wire::MAX_COMMAND_BYTES).await?, &*work) {
                (Command::Claim(claim), Work::Function(function)) => {
                    function.claim(claim, &mut reader).await?
                }
                (Command::Build(build), Work::Builds(builder)) => {
                    builder.build(build, &mut reader, &reporter).await?;
                }
                _ => return Err(io::Error::new(InvalidData, "a command for another kind of pod")),
            }
        }
    };
    tokio::select! {
        result = report => result,
        result = handle_commands => result,
    }
}

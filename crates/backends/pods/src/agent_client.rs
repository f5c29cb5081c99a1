//! The control plane's connection to one agent.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use meitner_agent::wire::{self, Command, Holder, Phase, Report, State};
use meitner_backend::{Claim, Code, Problem, Reason};
use meitner_env_servers::specialize::Load;
use meitner_resources::Environment;
use parking_lot::Mutex;
use rustls::{ClientConfig, pki_types::ServerName};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{ReadHalf, WriteHalf},
    net::TcpStream,
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_util::task::AbortOnDropHandle;

use crate::observed::Meta;

const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
/// For unpacking the largest archive.
const UNPACK_TIMEOUT: Duration = Duration::from_secs(300);

type Writer = WriteHalf<TlsStream<TcpStream>>;

/// Connects to the agents of one tenant, and to no other's.
#[derive(Clone)]
pub(crate) struct Dialer {
    pub config: Arc<ClientConfig>,
    pub agent_name: String,
}

pub(crate) struct Connection {
    pub reader: ReadHalf<TlsStream<TcpStream>>,
    pub writer: Writer,
    pub state: State,
}

impl Dialer {
    pub async fn dial(&self, address: SocketAddr) -> io::Result<Connection> {
        let connect = async {
            let name = ServerName::try_from(self.agent_name.clone()).map_err(io::Error::other)?;
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            let stream = TlsConnector::from(Arc::clone(&self.config)).connect(name, stream).await?;
            let (mut reader, writer) = tokio::io::split(stream);
            match read_report(&mut reader).await? {
                Report::State(state) => Ok(Connection { reader, writer, state }),
                _ => Err(io::Error::new(io::ErrorKind::InvalidData, "the agent did not state what it holds")),
            }
        };
        timeout(DIAL_TIMEOUT, connect).await?
    }

    /// Keeps trying while a new pod's agent starts.
    pub async fn dial_starting(&self, address: SocketAddr) -> Result<Connection, Problem> {
        let start = Instant::now();
        loop {
            let error = match self.dial(address).await {
                Ok(connection) => return Ok(connection),
                Err(error) => error,
            };
            let (limit, cure) = match error.kind() {
                // Its image may still be on its way.
                io::ErrorKind::ConnectionRefused => (300, "Check the agent's image."),
                io::ErrorKind::InvalidData => (0, "Check the agent's image, and Secret meitner-agent."),
                _ => (10, "Check that no NetworkPolicy keeps Meitner from the tenant's pods."),
            };
            if start.elapsed() >= Duration::from_secs(limit) {
                let message = format!("Cannot reach the pod's agent: {error}. {cure}");
                return Err(Problem::new(Reason::AgentUnreachable, message));
            }
            poll_delay(start).await;
        }
    }
}

/// Sleeps between two polls, for 2% of the time waited so far. A backoff would slow cold starts.
pub(crate) async fn poll_delay(start: Instant) {
    sleep((start.elapsed() / 50).clamp(Duration::from_millis(10), Duration::from_secs(1))).await;
}

pub(crate) async fn read_report(reader: &mut ReadHalf<TlsStream<TcpStream>>) -> io::Result<Report> {
    timeout(wire::PEER_TIMEOUT, wire::read(reader, wire::MAX_REPORT_BYTES)).await?
}

/// Sends an encoded command and the code that follows it.
pub(crate) async fn send_with_code(writer: &mut Writer, mut command: Vec<u8>, code: &Code) -> io::Result<()> {
    if code.size <= 64 << 10 {
        // One write, so that a cold start wakes the agent once.
        command.extend(tokio::fs::read(&code.path).await?);
        return wire::write(writer, &command).await;
    }
    let mut file = tokio::fs::File::open(&code.path).await?;
    wire::write(writer, &command).await?;
    wire::copy(&mut file, writer, code.size).await
}

/// What an Environment says about loading code.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct LoadMode {
    pub version: i64,
    pub keep_archive: bool,
}

impl LoadMode {
    pub fn of(environment: &Environment) -> Self {
        Self { version: environment.spec.version, keep_archive: environment.spec.keep_archive }
    }
}

/// Follows an agent's state, and carries at most one claim.
pub(crate) struct AgentClient {
    state: watch::Receiver<State>,
    writer: Arc<Mutex<Option<Writer>>>,
    _follower: AbortOnDropHandle<()>,
}

impl AgentClient {
    pub fn new(dialer: Dialer, address: SocketAddr, connection: Connection) -> Self {
        let (sender, state) = watch::channel(connection.state);
        let writer = Arc::new(Mutex::new(Some(connection.writer)));
        let (slot, mut reader) = (Arc::clone(&writer), connection.reader);
        let follow = async move {
            loop {
                while let Ok(Report::State(next)) = read_report(&mut reader).await {
                    sender.send_if_modified(|state| std::mem::replace(state, next) != *state);
                }
                // A broken connection alone is no reason to give up a working pod.
                sleep(Duration::from_millis(10)).await;
                let Ok(connection) = dialer.dial(address).await else { return };
                match &mut *slot.lock() {
                    Some(writer) => *writer = connection.writer,
                    None if connection.state.holder.is_none() => return,
                    None => {}
                }
                reader = connection.reader;
                sender.send_replace(connection.state);
            }
        };
        Self { state, writer, _follower: AbortOnDropHandle::new(tokio::spawn(follow)) }
    }

    /// Closes when the agent is gone.
    pub fn state(&self) -> watch::Receiver<State> {
        self.state.clone()
    }

    /// Returns once the function is loaded.
    pub async fn claim(&self, load_mode: LoadMode, claim: &Claim) -> Result<(), Problem> {
        let lost = |why: String| Problem::new(Reason::InstanceLost, why);
        let taken = || lost("The pod was claimed already.".into());
        let ticket = fastrand::u64(..);
        let command = wire::encode(&claim_command(load_mode, claim, ticket)).map_err(|error| {
            Problem::new(Reason::LoadFailed, format!("Its Secrets and ConfigMaps are too large: {error}."))
        })?;
        let mut writer = self.writer.lock().take().ok_or_else(taken)?;
        let sent = send_with_code(&mut writer, command, &claim.code).await;
        sent.map_err(|error| lost(format!("Cannot send the code to the pod: {error}.")))?;

        let mut states = self.state();
        let settled = states.wait_for(|state| {
            let ours = state.holder.as_ref().map(|holder| holder.ticket == ticket);
            ours.is_some_and(|ours| !ours || state.phase != Phase::Loading)
        });
        let state = match timeout(claim.function.specialization_timeout() + UNPACK_TIMEOUT, settled).await {
            Ok(Ok(state)) => state.clone(),
            _ => return Err(lost("The pod's agent went away while it loaded the function.".into())),
        };
        if state.holder.is_none_or(|holder| holder.ticket != ticket) {
            return Err(taken());
        }
        failure(&state.phase).map_or(Ok(()), Err)
    }
}

pub(crate) fn failure(phase: &Phase) -> Option<Problem> {
    match phase {
        Phase::LoadFailed(why) => Some(Problem::new(Reason::LoadFailed, why)),
        Phase::Lost(why) => Some(Problem::new(Reason::InstanceLost, why)),
        _ => None,
    }
}

pub(crate) fn claim_command(load_mode: LoadMode, claim: &Claim, ticket: u64) -> Command {
    let metadata = &claim.function.metadata;
    Command::Claim(Box::new(wire::Claim {
        holder: Holder {
            ticket,
            function: metadata.name().to_owned(),
            function_uid: metadata.uid().to_owned(),
            claim_key: claim.key.clone(),
        },
        load: Load {
            environment_version: load_mode.version,
            entry_point: claim.function.entry_point().to_owned(),
            function_metadata: serde_json::json!(metadata),
            timeout: claim.function.specialization_timeout(),
        },
        namespace: metadata.namespace.clone().unwrap_or_default(),
        keep_archive: load_mode.keep_archive,
        secrets: claim.secrets.clone(),
        config_maps: claim.config_maps.clone(),
        size: claim.code.size,
    }))
}

//! Taking one claim, and keeping its function loaded.

use std::{
    fs, io,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::{
    io::AsyncRead,
    net::TcpStream,
    sync::watch,
    time::{Instant, sleep, timeout},
};

use crate::{
    Mode, STATE_FOLDER,
    wire::{self, Claim, Holder, Phase, State},
};
use meitner_env_servers::specialize::{Load, SpecializeError, specialize};
use meitner_packaging::{
    place::{code_path, place_code, place_files},
    unpack::Limits,
};

/// Well under the time that a container takes to restart.
const RESTART_POLL_INTERVAL: Duration = Duration::from_millis(200);
const SAVED_CLAIM_FILE: &str = "claim-v1.json";

/// A claim whose files are in place.
#[derive(Clone, Serialize, Deserialize)]
struct SavedClaim {
    holder: Holder,
    load: Load,
    loaded_before: bool,
}

pub(crate) struct Loader {
    mode: Mode,
    root: PathBuf,
    runtime: SocketAddr,
    state: watch::Sender<State>,
    placed: watch::Sender<Option<SavedClaim>>,
}

impl Loader {
    pub fn new(mode: Mode, root: PathBuf, runtime: SocketAddr, state: watch::Sender<State>) -> Self {
        let saved = fs::read(root.join(STATE_FOLDER).join(SAVED_CLAIM_FILE)).ok();
        let record: Option<SavedClaim> = saved.and_then(|json| serde_json::from_slice(&json).ok());
        if let Some(record) = &record {
            state.send_replace(State { phase: Phase::Loading, holder: Some(record.holder.clone()) });
        }
        Self { mode, root, runtime, state, placed: watch::Sender::new(record) }
    }

    /// Takes the claim if it is the first. The claimant learns the result from the state.
    pub async fn claim(&self, claim: Box<Claim>, code: &mut (impl AsyncRead + Unpin)) -> io::Result<()> {
        let _ = self.state.subscribe().wait_for(|state| state.phase != Phase::Starting).await;
        let won = self.state.send_if_modified(|state| {
            let free = state.holder.is_none();
            if free {
                *state = State { phase: Phase::Loading, holder: Some(claim.holder.clone()) };
            }
            free
        });
        if !won {
            return wire::copy(code, &mut tokio::io::sink(), claim.size).await;
        }
        // The archive stays beside the code under this name, where Fission's .NET server looks for it.
        let archive = code_path(&self.root, claim.load.environment_version).with_extension("tmp");
        let received = async {
            wire::copy(code, &mut tokio::fs::File::from_std(fs::File::create(&archive)?), claim.size).await
        };
        if let Err(error) = received.await {
            // The runtime has seen nothing of this claim, so the pod is still good for another.
            crate::stderr::write_line(format!("the code did not arrive: {error}"));
            let _ = fs::remove_file(&archive);
            self.state.send_replace(State { phase: Phase::Warm, holder: None });
            return Err(error);
        }
        let record =
            SavedClaim { holder: claim.holder.clone(), load: claim.load.clone(), loaded_before: false };
        let root = self.root.clone();
        match tokio::task::spawn_blocking(move || place(&root, &archive, &claim)).await? {
            Ok(()) => {
                self.save(&record);
                self.placed.send_replace(Some(record));
            }
            Err(why) => self.enter(Phase::LoadFailed(why)),
        }
        Ok(())
    }

    /// Loads the function once its files are in place, whatever becomes of the claimant's connection.
    pub async fn run(&self) {
        self.await_runtime().await;
        if self.placed.borrow().is_none() {
            self.enter(Phase::Warm);
        }
        let placed = self.placed.subscribe().wait_for(Option::is_some).await.map(|record| record.clone());
        let Ok(Some(mut record)) = placed else { return };
        // After a restart of the agent alone, the runtime still holds the function, and most refuse a second load.
        let mut may_be_loaded = record.loaded_before;
        let mut backoff = Duration::from_secs(1);
        loop {
            let phase = self.load(&record.load, may_be_loaded).await;
            may_be_loaded = false;
            let loaded = phase == Phase::Loaded;
            if loaded && !record.loaded_before {
                record.loaded_before = true;
                self.save(&record);
            }
            self.enter(phase);
            if self.mode == Mode::Pool {
                return;
            }
            if loaded {
                backoff = Duration::from_secs(1);
                while !self.refuses_connections().await {
                    sleep(RESTART_POLL_INTERVAL).await;
                }
                self.enter(Phase::Loading);
            } else {
                sleep(backoff).await;
                backoff = (backoff * 2).min(Duration::from_secs(60));
            }
            self.await_runtime().await;
        }
    }

    async fn load(&self, load: &Load, may_be_loaded: bool) -> Phase {
        let stream = match TcpStream::connect(self.runtime).await {
            Ok(stream) => stream,
            Err(error) => return Phase::Lost(format!("the runtime no longer listens: {error}")),
        };
        let _ = stream.set_nodelay(true);
        let code = code_path(&self.root, load.environment_version);
        match timeout(load.timeout, specialize(stream, load, &self.root, &code)).await {
            Ok(Ok(())) => Phase::Loaded,
            Ok(Err(SpecializeError::Refused { status, .. })) if may_be_loaded && status.is_client_error() => {
                Phase::Loaded
            }
            Ok(Err(error)) => Phase::LoadFailed(error.to_string()),
            Err(_) => Phase::LoadFailed(format!(
                "the function did not load within {} s; make it start faster, or raise SpecializationTimeout",
                load.timeout.as_secs()
            )),
        }
    }

    async fn await_runtime(&self) {
        let start = Instant::now();
        while TcpStream::connect(self.runtime).await.is_err() {
            // 1% of the time waited so far, so that polling adds little to a start.
            sleep((start.elapsed() / 100).clamp(Duration::from_millis(5), RESTART_POLL_INTERVAL)).await;
        }
    }

    /// A busy runtime leaves a connection waiting; only a stopped one refuses it.
    async fn refuses_connections(&self) -> bool {
        let result = timeout(RESTART_POLL_INTERVAL, TcpStream::connect(self.runtime)).await;
        matches!(result, Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused)
    }

    fn enter(&self, phase: Phase) {
        self.state.send_modify(|state| state.phase = phase);
    }

    /// Only a Deployment restarts the agent's container.
    fn save(&self, record: &SavedClaim) {
        if self.mode != Mode::Deployment {
            return;
        }
        let path = self.root.join(STATE_FOLDER).join(SAVED_CLAIM_FILE);
        let draft = path.with_extension("tmp");
        let saved =
            serde_json::to_vec(record).map_err(io::Error::from).and_then(|json| fs::write(&draft, json));
        if let Err(error) = saved.and_then(|()| fs::rename(&draft, &path)) {
            crate::stderr::write_line(format!("cannot record the claim in {}: {error}", path.display()));
        }
    }
}

fn place(root: &Path, archive: &Path, claim: &Claim) -> Result<(), String> {
    let target = code_path(root, claim.load.environment_version);
    // An agent that was killed half way has left part of it.
    let _ = fs::remove_dir_all(&target).or_else(|_| fs::remove_file(&target));
    place_code(archive, &target, claim.keep_archive, Limits::default()).map_err(|error| error.to_string())?;
    place_files(root, &claim.namespace, &claim.secrets, &claim.config_maps)
        .map_err(|error| format!("cannot write the function's Secrets and ConfigMaps: {error}"))
}

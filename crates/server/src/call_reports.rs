//! Replicas tell each other of tenants' calls, so that the limits on them hold for all replicas together.
//!
//! Each sends to every other, so the limits hold while there is no leader too. A new replica first sends
//! to the holder of the Lease, whose answer names the rest.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use meitner_limits::{Limits, Report, TenantLimits};
use meitner_tenancy::Tenancy;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    task::JoinSet,
    time::{Instant, MissedTickBehavior, interval},
};

use crate::peers::Leader;

pub const PATH: &str = "/peer/calls/v1";
/// How often replicas send when there is nothing to report, and look for new tenants.
const HEARTBEAT: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
pub struct Message {
    from: SocketAddr,
    tenants: Vec<(String, Report)>,
}

pub struct CallReports {
    own_address: SocketAddr,
    /// When each other replica last sent.
    heard: Mutex<BTreeMap<SocketAddr, Instant>>,
}

impl CallReports {
    pub fn new(own_address: SocketAddr) -> Self {
        Self { own_address, heard: Mutex::default() }
    }

    fn live_peers(&self) -> BTreeSet<SocketAddr> {
        let mut heard = self.heard.lock();
        heard.retain(|_, when| when.elapsed() < Report::LIFETIME);
        heard.keys().copied().collect()
    }

    /// Returns the answer: the replicas that this one hears from.
    pub fn receive(&self, message: Message, tenancy: &Tenancy, defaults: &Limits) -> BTreeSet<SocketAddr> {
        self.heard.lock().insert(message.from, Instant::now());
        for (name, report) in message.tenants {
            if let Some(tenant) = tenancy.tenant(&name) {
                TenantLimits::of(&tenant, defaults).hear(message.from, report);
            }
        }
        self.live_peers()
    }

    pub async fn keep_sending(&self, leader: &Arc<Leader>, tenancy: &Tenancy, defaults: &Limits) {
        let mut ticks = interval(Report::INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // Their timeout bounds their number.
        let mut requests = JoinSet::<BTreeSet<SocketAddr>>::new();
        let (mut tenants, mut introduced) = (Vec::new(), BTreeSet::new());
        let (mut next_heartbeat, mut was_alone) = (Instant::now(), true);
        loop {
            ticks.tick().await;
            while let Some(answer) = requests.try_join_next() {
                introduced.extend(answer.unwrap_or_default());
            }
            let mut peers = self.live_peers();
            let (replicas, is_alone) = (peers.len() + 1, peers.is_empty());
            let is_heartbeat = Instant::now() >= next_heartbeat;
            if is_heartbeat {
                next_heartbeat = Instant::now() + HEARTBEAT;
                peers.extend(std::mem::take(&mut introduced).into_iter().chain(leader.address().ok()));
                peers.remove(&self.own_address);
                // The tenants are dropped only after they have been told that this replica is alone.
                let wanted = if is_alone && was_alone { Vec::new() } else { tenancy.tenants() };
                tenants =
                    wanted.iter().map(|it| (it.name().to_owned(), TenantLimits::of(it, defaults))).collect();
            }
            was_alone = is_alone && (was_alone || is_heartbeat);
            let report = |(name, limits): &(String, Arc<TenantLimits>)| {
                limits.report(replicas).map(|report| (name.clone(), report))
            };
            let message =
                Message { from: self.own_address, tenants: tenants.iter().filter_map(report).collect() };
            if (is_heartbeat || !message.tenants.is_empty())
                && let Ok(body) = serde_json::to_vec(&message).map(Bytes::from)
            {
                for peer in peers {
                    requests.spawn(send(leader.clone(), peer, body.clone()));
                }
            }
        }
    }
}

async fn send(leader: Arc<Leader>, peer: SocketAddr, body: Bytes) -> BTreeSet<SocketAddr> {
    let exchange = async {
        let request = leader.request_to(peer, reqwest::Method::POST, PATH)?;
        anyhow::Ok(
            request.body(body).timeout(Report::LIFETIME).send().await?.error_for_status()?.json().await?,
        )
    };
    // Expected of a replica that has just stopped.
    exchange
        .await
        .inspect_err(|error| tracing::debug!(%peer, %error, "cannot report calls"))
        .unwrap_or_default()
}

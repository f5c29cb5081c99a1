//! Hearing of a new pod's address from its agent, up to a second before the kubelet reports it.
//!
//! What arrives is only a hint at where to dial. The agent there must still show the tenant's certificate,
//! and where no hint gets through, the pod's status serves.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use meitner_agent::ANNOUNCE_VARIABLE;
use parking_lot::Mutex;
use ring::rand::{SystemRandom, generate};
use serde_json::{Value, json};
use tokio::{net::UdpSocket, sync::oneshot, time::sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::manifests::AGENT_CONTAINER;

const TOKEN_BYTES: usize = 16;

/// By token. Each entry is removed by its [`Arrival`].
type Expected = Arc<Mutex<HashMap<Vec<u8>, oneshot::Sender<IpAddr>>>>;

pub(crate) struct Arrivals {
    address: SocketAddr,
    expected: Expected,
    _listener: AbortOnDropHandle<()>,
}

pub(crate) struct Arrival {
    token: String,
    source: oneshot::Receiver<IpAddr>,
    expected: Expected,
}

impl Arrivals {
    /// Listens on a free UDP port of `ip`, where pods can reach this replica.
    pub async fn listen(ip: IpAddr) -> io::Result<Self> {
        let (socket, expected) = (UdpSocket::bind((ip, 0)).await?, Expected::default());
        let (address, waiting) = (socket.local_addr()?, Arc::clone(&expected));
        let listen = async move {
            let mut token = [0; 2 * TOKEN_BYTES];
            loop {
                let Ok((length, source)) = socket.recv_from(&mut token).await else {
                    sleep(Duration::from_millis(100)).await;
                    continue;
                };
                if let Some(waiter) = waiting.lock().remove(&token[..length]) {
                    let _ = waiter.send(source.ip());
                }
            }
        };
        Ok(Self { address, expected, _listener: AbortOnDropHandle::new(tokio::spawn(listen)) })
    }

    /// Tells the pod's agent to announce itself, unless the owner has added containers: the function may
    /// need them, and they start after the agent.
    pub fn expect(&self, pod: &mut Value) -> Option<Arrival> {
        let [_, agent] = pod["spec"]["containers"].as_array_mut()?.as_mut_slice() else { return None };
        if agent["name"] != AGENT_CONTAINER || !agent["env"].is_null() {
            return None;
        }
        let token = hex::encode(generate::<[u8; TOKEN_BYTES]>(&SystemRandom::new()).ok()?.expose());
        agent["env"] = json!([{"name": ANNOUNCE_VARIABLE, "value": format!("{} {token}", self.address)}]);
        let (sender, source) = oneshot::channel();
        self.expected.lock().insert(token.clone().into_bytes(), sender);
        Some(Arrival { token, source, expected: Arc::clone(&self.expected) })
    }
}

impl Arrival {
    pub async fn source(mut self) -> Option<IpAddr> {
        (&mut self.source).await.ok()
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        self.expected.lock().remove(self.token.as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use meitner_agent::announce;

    use super::*;

    fn pod(containers: &[&str]) -> Value {
        json!({"spec": {"containers": containers.iter().map(|name| json!({"name": name})).collect::<Vec<_>>()}})
    }

    #[tokio::test]
    async fn only_a_pods_own_token_announces_it() {
        let arrivals = Arrivals::listen(Ipv4Addr::LOCALHOST.into()).await.unwrap();
        let mut pods = [(); 2].map(|()| pod(&["python", AGENT_CONTAINER]));
        let [first, mut second] = pods.each_mut().map(|pod| arrivals.expect(pod).unwrap());
        for noise in ["", "guess", &"0".repeat(1000)] {
            announce(&format!("{} {noise}", arrivals.address)).unwrap();
        }
        announce(pods[0]["spec"]["containers"][1]["env"][0]["value"].as_str().unwrap()).unwrap();
        assert_eq!(first.source().await, Some(Ipv4Addr::LOCALHOST.into()));
        assert!(second.source.try_recv().is_err());
        drop(second);
        assert!(arrivals.expected.lock().is_empty());
    }

    #[tokio::test]
    async fn a_pod_with_further_containers_is_left_to_the_kubelet() {
        let arrivals = Arrivals::listen(Ipv4Addr::LOCALHOST.into()).await.unwrap();
        assert!(arrivals.expect(&mut pod(&["python", AGENT_CONTAINER, "proxy"])).is_none());
    }
}

//! A new pod's agent announces its address, up to a second before the kubelet reports it.
//!
//! An announcement only says where to dial: the agent there must still show the tenant's certificate.
//! If it is lost, the address comes from the pod's status.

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

/// By token. Each entry is removed by its [`Announcement`].
type Expected = Arc<Mutex<HashMap<Vec<u8>, oneshot::Sender<IpAddr>>>>;

pub(crate) struct AnnouncementListener {
    address: SocketAddr,
    expected: Expected,
    _listener: AbortOnDropHandle<()>,
}

pub(crate) struct Announcement {
    token: String,
    source: oneshot::Receiver<IpAddr>,
    expected: Expected,
}

impl AnnouncementListener {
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
    pub fn expect(&self, pod: &mut Value) -> Option<Announcement> {
        let [_, agent] = pod["spec"]["containers"].as_array_mut()?.as_mut_slice() else { return None };
        if agent["name"] != AGENT_CONTAINER || !agent["env"].is_null() {
            return None;
        }
        let token = hex::encode(generate::<[u8; TOKEN_BYTES]>(&SystemRandom::new()).ok()?.expose());
        agent["env"] = json!([{"name": ANNOUNCE_VARIABLE, "value": format!("{} {token}", self.address)}]);
        let (sender, source) = oneshot::channel();
        self.expected.lock().insert(token.clone().into_bytes(), sender);
        Some(Announcement { token, source, expected: Arc::clone(&self.expected) })
    }
}

impl Announcement {
    pub async fn source(mut self) -> Option<IpAddr> {
        (&mut self.source).await.ok()
    }
}

impl Drop for Announcement {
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
        let announcements = AnnouncementListener::listen(Ipv4Addr::LOCALHOST.into()).await.unwrap();
        let mut pods = [(); 2].map(|()| pod(&["python", AGENT_CONTAINER]));
        let [first, mut second] = pods.each_mut().map(|pod| announcements.expect(pod).unwrap());
        for noise in ["", "guess", &"0".repeat(1000)] {
            announce(&format!("{} {noise}", announcements.address)).unwrap();
        }
        announce(pods[0]["spec"]["containers"][1]["env"][0]["value"].as_str().unwrap()).unwrap();
        assert_eq!(first.source().await, Some(Ipv4Addr::LOCALHOST.into()));
        assert!(second.source.try_recv().is_err());
        drop(second);
        assert!(announcements.expected.lock().is_empty());
    }

    #[tokio::test]
    async fn a_pod_with_extra_containers_is_left_to_the_kubelet() {
        let announcements = AnnouncementListener::listen(Ipv4Addr::LOCALHOST.into()).await.unwrap();
        assert!(announcements.expect(&mut pod(&["python", AGENT_CONTAINER, "proxy"])).is_none());
    }
}

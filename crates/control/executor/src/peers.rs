//! What a follower asks of the leader. The server carries it between replicas.

use async_trait::async_trait;
use meitner_backend::{Problem, RevisionId};
use meitner_dispatch::Outcome;
use serde::{Deserialize, Serialize};

#[async_trait]
pub trait Peers: Send + Sync + 'static {
    /// Has the leader's [`Executor::handle_peer`](crate::Executor::handle_peer) answer, which takes up to
    /// 10 s. An error says why the leader was not reached; the executor asks again by itself.
    async fn ask_leader(&self, tenant: &str, request: PeerRequest) -> Result<PeerResponse, String>;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
pub enum PeerRequest {
    Instance(InstanceRequest),
    /// Scale this function's Deployment up from zero.
    Wake {
        function: String,
    },
    Report(UseReport),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InstanceRequest {
    pub replica: String,
    #[serde(rename = "holding")]
    pub revision: RevisionId,
    pub other_than: Vec<String>,
    /// How many more instances the follower would like in all, so that they start side by side.
    pub wanted: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct UseReport {
    pub replica: String,
    /// The instances that the follower may send calls to.
    pub held: Vec<String>,
    /// Those of them that it has used since its last report.
    pub used: Vec<String>,
    /// Instances that it has finished with.
    pub released: Vec<String>,
    /// Instances that broke or overran their timeout.
    pub faulty: Vec<String>,
    /// The functions whose Deployments it has used since its last report.
    pub deployments: Vec<String>,
    /// How the latest calls of the revisions in use went.
    pub calls: Vec<(RevisionId, Outcome)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
pub enum PeerResponse {
    /// Attach to this instance.
    Instance {
        name: String,
    },
    /// The function has all the instances that it may have, and the follower knows them all.
    Full,
    /// This replica does not lead, or has not seen that tenant or version yet.
    AskAgain,
    Refused {
        problem: Problem,
    },
    /// A wake or a report has been noted. The follower must drain and release these instances.
    Noted {
        retire: Vec<String>,
    },
}

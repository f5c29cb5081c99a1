//! Builds in builder pods. A pod runs one build at a time, so deleting it cancels exactly that build.

use std::{net::IpAddr, sync::Arc, time::Duration};

use async_trait::async_trait;
use meitner_agent::wire::{self, Command, Report};
use meitner_backend::{BuildBackend, BuildJob, Problem, Reason, TenantBuilders};
use meitner_packaging::{build_command, unpack::Limits};
use meitner_tenancy::Scope;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::{
    Pods,
    agent_client::{Connection, read_report, send_with_code},
    launch::{NewPod, agent_address, random_suffix},
    manifests::{self, WORKLOAD},
    observed::Meta,
    tenant::{TenantState, remove_workloads},
};

const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

impl BuildBackend for Pods {
    fn builders(&self, scope: &Scope) -> Arc<dyn TenantBuilders> {
        Arc::new(Builders { scope: scope.clone(), idle: Arc::default() })
    }
}

struct Builders {
    scope: Scope,
    idle: Arc<Mutex<Vec<IdleBuilder>>>,
}

struct IdleBuilder {
    /// The Environment's UID and generation.
    environment: (String, Option<i64>),
    /// Tells this wait from the pod's earlier ones.
    id: u64,
    pod: NewPod,
    ip: IpAddr,
}

#[async_trait]
impl TenantBuilders for Builders {
    async fn build(&self, job: BuildJob) -> Result<(), Problem> {
        build_command::split(&job.command)
            .map_err(|error| Problem::new(Reason::BuildFailed, error.to_string()))?;
        let tenant = TenantState::of(&self.scope).await?;
        let environment = (job.environment.metadata.uid().to_owned(), job.environment.metadata.generation);
        let (pod, ip, connection) = match self.reuse(&tenant, &environment).await {
            Some(builder) => builder,
            None => {
                let suffix = random_suffix();
                let manifest =
                    tenant.manifest(|it| manifests::pod::builder(it, &job.environment, &suffix))?;
                NewPod::launch(&tenant, manifest, &job.log).await?
            }
        };
        let outcome = tokio::select! {
            outcome = run(connection, &job) => outcome,
            problem = pod.failed() => return Err(problem),
        };
        match outcome {
            Ok(result) => {
                self.keep_idle(IdleBuilder { environment, id: fastrand::u64(..), pod, ip });
                result
            }
            // The pod's status usually says more than the broken connection.
            Err(error) => Err(timeout(Duration::from_secs(2), pod.failed()).await.unwrap_or_else(|_| {
                Problem::new(Reason::InstanceLost, format!("The exchange with the builder failed: {error}."))
            })),
        }
    }

    async fn stop_all(&self) -> Result<(), Problem> {
        self.idle.lock().clear();
        match self.scope.get::<TenantState>().filter(|tenant| tenant.is_leader()) {
            Some(tenant) => remove_workloads(&tenant.api, &format!("{WORKLOAD}=builder")).await,
            None => Ok(()),
        }
    }
}

impl Builders {
    async fn reuse(
        &self,
        tenant: &TenantState,
        environment: &(String, Option<i64>),
    ) -> Option<(NewPod, IpAddr, Connection)> {
        let IdleBuilder { pod, ip, .. } =
            self.idle.lock().extract_if(.., |idle| idle.environment == *environment).next()?;
        pod.pods.view().borrow().objects.get(&pod.name).filter(|pod| pod.problem().is_none())?;
        Some((pod, ip, tenant.dialer.dial(agent_address(ip)).await.ok()?))
    }

    fn keep_idle(&self, builder: IdleBuilder) {
        let (idle, id) = (Arc::clone(&self.idle), builder.id);
        idle.lock().push(builder);
        self.scope.spawn(async move {
            sleep(IDLE_TIMEOUT).await;
            idle.lock().retain(|builder| builder.id != id);
        });
    }
}

/// The inner result is the build's; an outer error leaves the pod in an unknown state.
pub(crate) async fn run(mut connection: Connection, job: &BuildJob) -> std::io::Result<Result<(), Problem>> {
    let keep_archive = job.environment.spec.keep_archive;
    let command =
        Command::Build(wire::Build { command: job.command.clone(), keep_archive, size: job.source.size });
    send_with_code(&mut connection.writer, wire::encode(&command)?, &job.source).await?;
    loop {
        match read_report(&mut connection.reader).await? {
            Report::State(_) => {}
            Report::Log(line) => (job.log)(&line),
            Report::BuildFailed(why) => return Ok(Err(Problem::new(Reason::BuildFailed, why))),
            // The agent checks this too, but it runs beside the tenant's code.
            Report::Built { size } if size > Limits::default().archive_bytes => {
                return Err(std::io::Error::other(format!("a result of {size} bytes is over the limit")));
            }
            Report::Built { size } => {
                let mut output = tokio::fs::File::create(&job.output).await?;
                return wire::copy(&mut connection.reader, &mut output, size).await.map(Ok);
            }
        }
    }
}

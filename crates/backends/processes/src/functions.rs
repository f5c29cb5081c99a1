//! One tenant's instances.

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use futures::stream::BoxStream;
use meitner_backend::{Cluster, Instance, LogLine, LogQuery, Problem, Progress, Template, TenantBackend};
use meitner_limits::DiskAccount;
use meitner_resources::{Environment, Function, Violation};
use parking_lot::Mutex;

use crate::{
    cgroups::TenantShare,
    code_cache::CodeCache,
    container::Container,
    fields::{self, Enforced},
    instance::ProcessInstance,
    logs::LogStore,
    machine::Machine,
    zygote::ZygoteSlot,
};

pub struct Functions(pub Arc<TenantState>);

/// What a tenant's instances have in common.
pub struct TenantState {
    pub machine: Arc<Machine>,
    pub namespace: String,
    pub share: Arc<TenantShare>,
    pub owner: u64,
    pub code: Arc<CodeCache>,
    pub logs: Arc<LogStore>,
    pub zygote: Mutex<Weak<ZygoteSlot>>,
}

impl Functions {
    pub fn new(machine: Arc<Machine>, share: Arc<TenantShare>, account: Arc<DiskAccount>) -> Self {
        let (code, namespace) = (CodeCache::within(&machine.run, account), share.namespace.clone());
        let (logs, zygote) = Default::default();
        Self(Arc::new(TenantState {
            machine,
            namespace,
            share,
            owner: fastrand::u64(..),
            code,
            logs,
            zygote,
        }))
    }
}

#[async_trait]
impl TenantBackend for Functions {
    fn check(&self, environment: &Environment) -> Result<(), Problem> {
        Container::of_runtime(environment).map(drop)
    }

    fn ignored_in_environment(&self, environment: &Environment) -> Vec<Violation> {
        fields::ignored_in_environment(environment, Enforced::on(&self.0.machine))
    }

    fn ignored_in_function(&self, function: &Function) -> Vec<Violation> {
        fields::ignored_in_function(function, Enforced::on(&self.0.machine))
    }

    async fn start(&self, template: Template, _progress: Progress) -> Result<Arc<dyn Instance>, Problem> {
        Ok(Arc::new(ProcessInstance::start(self.0.clone(), template.environment).await?) as _)
    }

    fn cluster(self: Arc<Self>) -> Option<Arc<dyn Cluster>> {
        None
    }

    fn logs(&self, query: LogQuery) -> BoxStream<'static, LogLine> {
        self.0.logs.query(query)
    }

    fn note(&self, function: &str, text: &str) {
        self.0.logs.note(function, text);
    }

    async fn stop_all(&self) -> Result<(), Problem> {
        let TenantState { machine, namespace, share, owner, .. } = &*self.0;
        share.unthrottled(machine.cgroups.as_ref(), machine.supervisors.stop(namespace, Some(*owner))).await;
        self.0.code.clear();
        Ok(())
    }
}

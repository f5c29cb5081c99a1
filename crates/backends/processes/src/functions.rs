//! One tenant's instances.

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use futures::stream::BoxStream;
use meitner_backend::{Cluster, Instance, LogLine, LogQuery, Problem, Progress, Template, TenantBackend};
use meitner_resources::{Environment, Function, Violation};
use parking_lot::Mutex;

use crate::{
    code_cache::CodeCache, container::Container, fields, instance::ProcessInstance, logs::LogStore,
    machine::Machine, zygote::ZygoteSlot,
};

pub struct Functions(pub Arc<TenantState>);

/// What a tenant's instances have in common.
pub struct TenantState {
    pub machine: Arc<Machine>,
    pub namespace: String,
    pub owner: u64,
    pub code: CodeCache,
    pub logs: Arc<LogStore>,
    pub zygote: Mutex<Weak<ZygoteSlot>>,
}

impl Functions {
    pub fn new(machine: Arc<Machine>, namespace: &str) -> Self {
        let (code, namespace) = (CodeCache::within(&machine.run), namespace.to_owned());
        let (logs, zygote) = Default::default();
        Self(Arc::new(TenantState { machine, namespace, owner: fastrand::u64(..), code, logs, zygote }))
    }
}

#[async_trait]
impl TenantBackend for Functions {
    fn check(&self, environment: &Environment) -> Result<(), Problem> {
        Container::of_runtime(environment).map(drop)
    }

    fn ignored_in_environment(&self, environment: &Environment) -> Vec<Violation> {
        fields::ignored_in_environment(environment, self.0.machine.isolation.is_sandboxed())
    }

    fn ignored_in_function(&self, function: &Function) -> Vec<Violation> {
        fields::ignored_in_function(function)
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
        self.0.machine.supervisors.stop(&self.0.namespace, Some(self.0.owner)).await;
        self.0.code.clear();
        Ok(())
    }
}

//! A runtime whose builds do what their source says: `hold` waits for a release, `fail` fails, `panic` panics.

use std::{collections::HashSet, sync::Arc};

use async_trait::async_trait;
use meitner_backend::{BuildBackend, BuildJob, Problem, Reason, TenantBuilders};
use meitner_tenancy::Scope;
use parking_lot::Mutex;
use tokio::sync::watch;

#[derive(Default)]
pub struct FakeBackend {
    /// `start TENANT SOURCE`, `end TENANT SOURCE` and `stop TENANT`, in order.
    events: Mutex<Vec<String>>,
    pub commands: Mutex<Vec<String>>,
    released: watch::Sender<HashSet<String>>,
}

impl FakeBackend {
    pub fn release(&self, source: &str) {
        self.released.send_modify(|released| released.extend([source.to_owned()]));
    }

    pub fn events(&self) -> Vec<String> {
        self.events.lock().clone()
    }

    pub fn has_seen(&self, event: &str) -> bool {
        self.events.lock().iter().any(|it| it == event)
    }

    /// The sources of all builds so far.
    pub fn started(&self) -> Vec<String> {
        let source = |event: &String| Some(event.strip_prefix("start ")?.split_once(' ')?.1.to_owned());
        self.events.lock().iter().filter_map(source).collect()
    }
}

pub struct Runtime(pub Arc<FakeBackend>);

impl BuildBackend for Runtime {
    fn builders(&self, scope: &Scope) -> Arc<dyn TenantBuilders> {
        Arc::new(FakeBuilders { fake_backend: self.0.clone(), tenant: scope.name().to_owned() })
    }
}

struct FakeBuilders {
    fake_backend: Arc<FakeBackend>,
    tenant: String,
}

struct NoteOnDrop<'a>(&'a FakeBackend, String);

impl Drop for NoteOnDrop<'_> {
    fn drop(&mut self) {
        self.0.events.lock().push(self.1.clone());
    }
}

#[async_trait]
impl TenantBuilders for FakeBuilders {
    async fn build(&self, job: BuildJob) -> Result<(), Problem> {
        let Self { fake_backend, tenant } = self;
        let source = std::fs::read_to_string(&job.source.path).unwrap();
        (job.log)(&format!("building {source}"));
        fake_backend.commands.lock().push(job.command);
        fake_backend.events.lock().push(format!("start {tenant} {source}"));
        let _end = NoteOnDrop(fake_backend, format!("end {tenant} {source}"));
        if source.contains("hold") {
            fake_backend.released.subscribe().wait_for(|released| released.contains(&source)).await.unwrap();
            (job.log)("released");
        }
        assert!(!source.contains("panic") || fake_backend.released.borrow().contains(&source), "as asked");
        if source.contains("fail") {
            return Err(Problem::new(Reason::BuildFailed, "the command exited with 1"));
        }
        std::fs::write(job.output, format!("built {source}")).unwrap();
        Ok(())
    }

    async fn stop_all(&self) -> Result<(), Problem> {
        self.fake_backend.events.lock().push(format!("stop {}", self.tenant));
        Ok(())
    }
}
